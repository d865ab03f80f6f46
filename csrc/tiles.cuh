// Device code that the kernels share. A block of 128 threads works on a tile of 32 rows by 128 columns, of
// which each thread holds 4 rows by 8 columns in fp32. Out-of-bounds elements are loaded as zero.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "householder.h"

extern __shared__ float4 shared_memory[];

namespace householder {

constexpr int kThreads = 128;
constexpr int kThreadColumns = 8;  // 16 bytes in half precision
constexpr int kLanes = kTileColumns / kThreadColumns;  // threads across a tile
constexpr int kBands = kThreads / kLanes;              // threads down a tile
constexpr int kThreadRows = kTileRows / kBands;
static_assert(kThreadRows == 4 && kThreads == kTileColumns, "the kernels assume both sizes");

__device__ __forceinline__ int get_lane_index() { return threadIdx.x % kLanes; }
__device__ __forceinline__ int get_band_index() { return threadIdx.x / kLanes; }
__device__ __forceinline__ int clamp_max(int64_t value, int limit) { return value < limit ? value : limit; }

// ---- Global memory ----

// Eight consecutive elements of a row, and R such segments: one thread's fragment of a tile.
struct RowSegment {
  float at[kThreadColumns];
};
template <int R = kThreadRows>
struct Fragment {
  RowSegment row[R];
};

// The same in the storage dtype. Loading separately from unpacking overlaps the loads with other work.
struct PackedRowSegment {
  uint32_t word[kThreadColumns];
};
template <int R = kThreadRows>
struct PackedFragment {
  PackedRowSegment row[R];
};

// The address of a thread's fragment in its block's matrix of the batch, and its in-bounds extent.
template <int R>
struct FragmentView {
  char* first;
  int64_t pitch;  // bytes from row to row
  int rows, columns;

  __device__ __forceinline__ FragmentView(const Matrix& a, int64_t first_row, int64_t column_tile) {
    const int64_t row = first_row + get_band_index() * R;
    const int64_t column = column_tile * kTileColumns + get_lane_index() * kThreadColumns;
    const int itemsize = a.dtype == Dtype::Float32 ? 4 : 2;
    const int64_t offset = blockIdx.z * a.batch_stride + row * a.row_stride + column * a.column_stride;
    first = static_cast<char*>(a.data) + offset * itemsize;
    pitch = a.row_stride * itemsize;
    rows = column < a.columns ? clamp_max(a.rows - row, R) : 0;
    columns = clamp_max(a.columns - column, kThreadColumns);
  }
};

// Edges, odd widths and strided columns are loaded element by element. If inlined, this path's addresses
// would need a hundred registers.
static __device__ __noinline__ PackedRowSegment load_elements(const void* first, int64_t stride, int count,
                                                          bool fp32) {
  PackedRowSegment packed = {};
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) {
    if (i < count && fp32) packed.word[i] = __ldg(static_cast<const uint32_t*>(first) + i * stride);
    if (i < count && !fp32)
      packed.word[i / 2] |= uint32_t{__ldg(static_cast<const uint16_t*>(first) + i * stride)} << (i % 2 * 16);
  }
  return packed;
}

// Loads this thread's fragment of the tile that starts at `first_row`.
template <int R = kThreadRows>
__device__ __forceinline__ PackedFragment<R> load_fragment(const Matrix& a, int64_t first_row, int64_t column_tile) {
  const FragmentView<R> view(a, first_row, column_tile);
  const bool fp32 = a.dtype == Dtype::Float32;
  PackedFragment<R> packed = {};
  if (a.aligned && view.columns == kThreadColumns) {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const uint4* source = reinterpret_cast<const uint4*>(view.first + r * view.pitch);
      const uint4 low = r < view.rows ? __ldg(source) : uint4{};
      const uint4 high = r < view.rows && fp32 ? __ldg(source + 1) : uint4{};
      packed.row[r] = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
  } else {
#pragma unroll
    for (int r = 0; r < R; ++r)
      if (r < view.rows)
        packed.row[r] =
            load_elements(view.first + r * view.pitch, a.column_stride, view.columns, fp32);
  }
  return packed;
}

template <Dtype dtype, int R>
__device__ __forceinline__ Fragment<R> unpack_as(const PackedFragment<R>& packed) {
  Fragment<R> fragment;
#pragma unroll
  for (int r = 0; r < R; ++r)
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) {
      const uint32_t bits = packed.row[r].word[i / 2] >> (i % 2 * 16);
      fragment.row[r].at[i] = dtype == Dtype::Float16    ? __half2float(__ushort_as_half(bits))
                           : dtype == Dtype::BFloat16 ? __uint_as_float(bits << 16)
                                                      : __uint_as_float(packed.row[r].word[i]);
    }
  return fragment;
}

template <int R>
__device__ __forceinline__ Fragment<R> unpack_fragment(const PackedFragment<R>& packed, Dtype dtype) {
  if (dtype == Dtype::Float16) return unpack_as<Dtype::Float16>(packed);
  if (dtype == Dtype::BFloat16) return unpack_as<Dtype::BFloat16>(packed);
  return unpack_as<Dtype::Float32>(packed);
}

__device__ __forceinline__ uint32_t round_to_16_bits(float value, Dtype dtype) {
  return dtype == Dtype::Float16 ? __half_as_ushort(__float2half_rn(value))
                                 : __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

__device__ __forceinline__ void store_element(void* first, int64_t i, Dtype dtype, float value) {
  if (dtype == Dtype::Float32) static_cast<float*>(first)[i] = value;
  else static_cast<uint16_t*>(first)[i] = round_to_16_bits(value, dtype);
}

static __device__ __noinline__ void store_elements(void* first, int count, Dtype dtype, RowSegment segment) {
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i)
    if (i < count) store_element(first, i, dtype, segment.at[i]);
}

__device__ __forceinline__ uint4 pack_halves(const RowSegment& segment, Dtype dtype) {
  uint32_t word[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    word[i] = round_to_16_bits(segment.at[2 * i], dtype) | round_to_16_bits(segment.at[2 * i + 1], dtype) << 16;
  return {word[0], word[1], word[2], word[3]};
}

__device__ __forceinline__ void store_fragment(const Matrix& a, int64_t first_row, int64_t column_tile,
                                      const Fragment<>& fragment) {
  const FragmentView<kThreadRows> view(a, first_row, column_tile);
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    if (r >= view.rows) break;
    void* target = view.first + r * view.pitch;
    const float* v = fragment.row[r].at;
    if (!a.aligned || view.columns < kThreadColumns) {
      store_elements(target, view.columns, a.dtype, fragment.row[r]);
    } else if (a.dtype == Dtype::Float32) {
      static_cast<float4*>(target)[0] = {v[0], v[1], v[2], v[3]};
      static_cast<float4*>(target)[1] = {v[4], v[5], v[6], v[7]};
    } else {
      *static_cast<uint4*>(target) = pack_halves(fragment.row[r], a.dtype);
    }
  }
}

// ---- Shared memory ----

template <class Layout>
__device__ __forceinline__ Layout& get_shared_memory() {
  return *reinterpret_cast<Layout*>(shared_memory);
}

__device__ __forceinline__ float4 load_float4(const float* first) {
  return *reinterpret_cast<const float4*>(first);
}

// A row of a tile. All lanes' first four columns come before their last four, which avoids bank conflicts.
struct alignas(16) Row {
  float slot[kTileColumns];

  static __device__ __forceinline__ int get_slot_column(int slot) {
    return slot % (4 * kLanes) / 4 * kThreadColumns + slot / (4 * kLanes) * 4 + slot % 4;
  }
  __device__ __forceinline__ RowSegment read() const {
    const float4 a = load_float4(slot + 4 * get_lane_index()), b = load_float4(slot + 4 * (kLanes + get_lane_index()));
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
  __device__ __forceinline__ void write(const RowSegment& s) {
    reinterpret_cast<float4*>(slot)[get_lane_index()] = {s.at[0], s.at[1], s.at[2], s.at[3]};
    reinterpret_cast<float4*>(slot)[kLanes + get_lane_index()] = {s.at[4], s.at[5], s.at[6], s.at[7]};
  }
};

// One coefficient for each vector and row of a tile. The padding spreads the vectors over the banks.
template <int K>
struct alignas(16) Coefficients {
  static constexpr int kStride = kTileRows + 4;
  float at[K][kStride];
};

template <int K, int R>
__device__ __forceinline__ void stage_fragment(Row (&rows)[K], const Fragment<R>& fragment) {
#pragma unroll
  for (int r = 0; r < R; ++r)
    if (get_band_index() * R + r < K) rows[get_band_index() * R + r].write(fragment.row[r]);
}

// Fills v with one tile of columns of the K vectors from `first` on.
template <int K>
__device__ __forceinline__ void stage_vectors(Row (&v)[K], const Matrix& u, int first, int64_t column_tile) {
  stage_fragment(v, unpack_fragment(load_fragment<(K + kBands - 1) / kBands>(u, first, column_tile), u.dtype));
}

// Sums `count` values with the given `stride`, with eight loads in flight.
__device__ __forceinline__ float sum_strided(const float* values, int count, int64_t stride) {
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += 8) {
    float v[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] = first + i < count ? __ldg(values + (first + i) * stride) : 0;
    sum += ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
  }
  return sum;
}

// out[j * stride + r] = row r of a projected tile · vector j, from the slices that project() stored.
__device__ __forceinline__ void gather_dots(const Pass& pass, int64_t tile, float* out, int stride,
                                            int rows = kTileRows) {
  const int size = pass.plan.k * kTileRows, slices = pass.plan.slices;
  const float* dots = pass.dots + blockIdx.z * pass.plan.dots_per_item + tile * slices * size;
#pragma unroll 1
  for (int i = threadIdx.x; i < size; i += kThreads)
    if (i % kTileRows < rows)
      out[i / kTileRows * stride + i % kTileRows] = sum_strided(dots + i, slices, size);
}

template <int K>
__device__ __forceinline__ void gather_gram(const Pass& pass, float (&gram)[K][K]) {
#pragma unroll 1
  for (int first = 0; first < pass.plan.k; first += kTileRows)
    gather_dots(pass, first / kTileRows, &gram[0][first], K, pass.plan.k - first);
}

// Turns one row's dot products a into a S⁻¹, or a S⁻ᵀ if `reverse`, by substitution.
template <int K>
__device__ __forceinline__ void solve_coefficients(const Pass& pass, const float (&gram)[K][K], Coefficients<K>& c,
                                      int row, bool reverse) {
  const int k = pass.plan.k;
#pragma unroll 1
  for (int step = 0; step < k; ++step) {
    const int j = reverse ? k - 1 - step : step, first_solved = reverse ? j + 1 : 0;
    float earlier = 0;
#pragma unroll 4
    for (int i = first_solved; i < first_solved + step; ++i) earlier += c.at[i][row] * gram[j][i];
    c.at[j][row] = 2 * (c.at[j][row] - earlier) / (gram[j][j] + pass.epsilon);
  }
}

// fragment -= c V
template <int K>
__device__ __forceinline__ void subtract_product(Fragment<>& fragment, const Coefficients<K>& c, const Row (&v)[K],
                                                 int k) {
#pragma unroll 1
  for (int j = 0; j < k; ++j) {
    const RowSegment vector = v[j].read();
    const float4 coefficients = load_float4(&c.at[j][get_band_index() * kThreadRows]);
    const float weight[] = {coefficients.x, coefficients.y, coefficients.z, coefficients.w};
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r)
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i) fragment.row[r].at[i] -= weight[r] * vector.at[i];
  }
}

// ---- Launching ----

// Calls `launch` with the smallest capacity K that holds k vectors.
template <class Launch>
cudaError_t dispatch_capacity(int k, Launch launch) {
  if (k <= 4) return launch(std::integral_constant<int, 4>{});
  if (k <= 16) return launch(std::integral_constant<int, 16>{});
  return launch(std::integral_constant<int, kMaxReflections>{});
}

template <class Layout, class... Parameters>
cudaError_t launch_kernel(void (*kernel)(Parameters...), dim3 grid, cudaStream_t stream, Parameters... arguments) {
  static_assert(sizeof(Layout) <= 99 * 1024, "more shared memory than sm_86, sm_89 and sm_120 allow per block");
  if (sizeof(Layout) > 48 * 1024) {
    const cudaError_t error =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Layout));
    if (error != cudaSuccess) return error;
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = sizeof(Layout);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace householder
