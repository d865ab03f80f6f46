// Runs one forward and one backward pass of the kernels on the host, as csrc/binding.cpp does on a GPU.
// Options come as name=value. Reads u, x and dy from stdin and writes y, du and dx to stdout, densely.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "backward.cu"
#include "forward.cu"
#include "project.cu"

using namespace householder;

void require(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "driver: %s\n", message);
  std::_Exit(1);
}

// A NaN-filled matrix, between bands of NaN which AddressSanitizer guards too. Pages between distant rows
// are never touched, so a stride past 2³² costs nothing.
class GuardedMatrix {
 public:
  Matrix matrix;

  GuardedMatrix(Dtype dtype, int64_t rows, int64_t columns, int64_t padding = 0, int64_t step = 1,
          int64_t offset = 0)
      : itemsize(dtype == Dtype::Float32 ? 4 : 2), row_bytes(((columns - 1) * step + 1) * itemsize) {
    const int64_t row_stride = columns * step + padding;
    size = (rows * row_stride + offset + 1) * itemsize + 2 * kBand;
    mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(mapping != MAP_FAILED, "out of address space");
    char* first = static_cast<char*>(mapping) + kBand + offset * itemsize;
    matrix = {first, dtype, rows, columns, 0, row_stride, step};
    for (int64_t r = 0; r < rows; ++r) std::memset(get_address(r, 0) - kBand, 0xFF, row_bytes + 2 * kBand);
    for (int64_t r = 0; r < rows; ++r) ASAN_POISON_MEMORY_REGION(get_address(r, 0) - kBand, row_bytes + 2 * kBand);
    for (int64_t r = 0; r < rows; ++r) ASAN_UNPOISON_MEMORY_REGION(get_address(r, 0), row_bytes);
  }

  float* get_floats() const { return static_cast<float*>(matrix.data); }

  // The same rows, viewed as a batch of matrices.
  Matrix split_batch(int64_t batch) const {
    const Matrix& m = matrix;
    const int64_t rows = m.rows / batch, batch_stride = batch > 1 ? rows * m.row_stride : 0;
    return {m.data, m.dtype, rows, m.columns, batch_stride, m.row_stride, m.column_stride};
  }

  void read_input() {
    for (int64_t r = 0; r < matrix.rows; ++r)
      for (int64_t c = 0; c < matrix.columns; ++c)
        require(std::fread(get_address(r, c), itemsize, 1, stdin) == 1, "the input is too short");
    mprotect(mapping, size, PROT_READ);
  }

  void write_output() const {
    ASAN_UNPOISON_MEMORY_REGION(mapping, size);
    const char *begin = get_address(0, 0), *end = get_address(matrix.rows, 0);
    for (int i = 0; i < kBand; ++i) require((begin[-1 - i] & end[i] & 0xFF) == 0xFF, "a guard band changed");
    std::fwrite(begin, 1, end - begin, stdout);
  }

 private:
  static constexpr int kBand = 4096;
  int64_t itemsize, row_bytes, size;
  void* mapping;

  char* get_address(int64_t r, int64_t c) const {
    return static_cast<char*>(matrix.data) + (r * matrix.row_stride + c * matrix.column_stride) * itemsize;
  }
};

int main(int count, char** arguments) {
  std::map<std::string, double> options;
  for (int i = 1; i < count; ++i) {
    const char* equals = std::strchr(arguments[i], '=');
    options[std::string(arguments[i], equals - arguments[i])] = std::atof(equals + 1);
  }
  const auto get_option = [&](const char* name) { return static_cast<int64_t>(options.at(name)); };
  host::reverse_order = get_option("reverse_order");
  host::dropped_barrier = get_option("dropped_barrier");
  const int64_t batch = get_option("batch"), rows = get_option("rows");
  const int64_t width = get_option("width"), k = get_option("k");
  const Dtype dtype = Dtype(get_option("dtype")), u_dtype = Dtype(get_option("u_dtype"));

  const auto read_matrix = [&](Dtype dtype, int64_t rows) {
    GuardedMatrix guarded(dtype, batch * rows, width, get_option("padding"), get_option("step"), get_option("offset"));
    guarded.read_input();
    return guarded.split_batch(batch);
  };
  const Matrix u = read_matrix(u_dtype, k), x = read_matrix(dtype, rows), dy = read_matrix(dtype, rows);
  const auto make_pass = [&](bool backward) {
    const Plan plan(batch, k, rows, width, backward, get_option("multiprocessor_count"));
    const GuardedMatrix dots(Dtype::Float32, 1, plan.get_dots_size() - get_option("workspace_deficit"));
    const float epsilon = options.at("epsilon");
    return Pass{plan, u, x, backward ? dy : Matrix{}, get_option("transpose") != 0, epsilon, dots.get_floats()};
  };

  const GuardedMatrix y(dtype, batch * rows, width), dx(dtype, batch * rows, width);
  const GuardedMatrix du(Dtype::Float32, batch * k, width);
  require(forward(make_pass(false), y.split_batch(batch), nullptr) == cudaSuccess, "a forward launch failed");
  const Pass pass = make_pass(true);
  const GuardedMatrix partial_du(Dtype::Float32, 1, pass.plan.row_groups * batch * k * width);
  const Matrix dx_output = get_option("needs_dx") ? dx.split_batch(batch) : Matrix{};
  require(backward(pass, du.get_floats(), dx_output, partial_du.get_floats(), nullptr) == cudaSuccess,
          "a backward launch failed");
  require(host::launch_count <= 5, "more than five launches");
  for (const GuardedMatrix* output : {&y, &du, &dx}) output->write_output();
}
