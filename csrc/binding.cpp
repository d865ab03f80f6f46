// The Python binding: argument checks, allocation, device guard and stream. One call runs one pass.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <tuple>

#include "householder.h"

namespace {

using householder::Dtype;
using householder::Matrix;

Dtype get_dtype(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kHalf) return Dtype::Float16;
  if (tensor.scalar_type() == at::kBFloat16) return Dtype::BFloat16;
  TORCH_CHECK_TYPE(tensor.scalar_type() == at::kFloat,
                   "the kernels take float32, float16 and bfloat16, got ", tensor.scalar_type());
  return Dtype::Float32;
}

int64_t get_batch_size(const at::Tensor& tensor) { return tensor.dim() == 3 ? tensor.size(0) : 1; }

Matrix to_matrix(const at::Tensor& tensor) {
  void* data = const_cast<void*>(tensor.const_data_ptr());
  TORCH_CHECK_VALUE(data, "the kernels cannot read a tensor that has no storage");
  const int64_t batch_stride = get_batch_size(tensor) > 1 ? tensor.stride(0) : 0;
  return {data, get_dtype(tensor), tensor.size(-2), tensor.size(-1),
          batch_stride, tensor.stride(-2), tensor.stride(-1)};
}

// The kernels accept any strides. A copy is faster only for a large input with strided columns.
at::Tensor copy_if_strided(const at::Tensor& tensor) {
  const bool copy = tensor.is_neg() || (tensor.stride(-1) > 1 && tensor.numel() > (1 << 22));
  return copy ? tensor.clone(at::MemoryFormat::Contiguous) : tensor;
}

void check_inputs(const at::Tensor& u, const at::Tensor& x) {
  TORCH_CHECK_VALUE((x.dim() == 2 || x.dim() == 3) && u.dim() == x.dim() && get_batch_size(u) == get_batch_size(x) &&
                        u.size(-1) == x.size(-1) && x.numel() > 0,
                    "u must be [k, m] and x a non-empty [rows, m], or batches of them, got ", u.sizes(),
                    " and ", x.sizes());
  TORCH_CHECK_VALUE(u.size(-2) >= 1 && u.size(-2) <= householder::kMaxReflections,
                    "the kernels take 1 to ", householder::kMaxReflections, " vectors, got ", u.size(-2));
  TORCH_CHECK_VALUE(get_batch_size(x) <= householder::kMaxBatch, "the kernels take a batch of at most ",
                    householder::kMaxBatch, ", got ", get_batch_size(x));
  TORCH_CHECK_VALUE(x.is_cuda() && u.device() == x.device(), "u and x must be on one CUDA device, got ",
                    u.device(), " and ", x.device());
}

householder::Plan make_plan(const at::Tensor& u, const at::Tensor& x, bool backward) {
  int multiprocessor_count = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&multiprocessor_count, cudaDevAttrMultiProcessorCount, x.get_device()));
  const int batch = static_cast<int>(get_batch_size(x)), k = static_cast<int>(u.size(-2));
  return {batch, k, x.size(-2), x.size(-1), backward, multiprocessor_count};
}

// The workspace comes from torch's allocator, which orders its reuse on the stream and follows graph capture.
at::Tensor allocate_workspace(int64_t float_count, const at::Tensor& x) {
  return at::empty({float_count}, x.options().dtype(at::kFloat));
}

at::Tensor forward(at::Tensor u, at::Tensor x, bool transpose, float epsilon) {
  check_inputs(u, x);
  const c10::cuda::CUDAGuard guard(x.device());
  u = copy_if_strided(u), x = copy_if_strided(x);
  const householder::Plan plan = make_plan(u, x, false);
  const at::Tensor y = at::empty(x.sizes(), x.options()), workspace = allocate_workspace(plan.get_dots_size(), x);
  float* dots = workspace.data_ptr<float>();
  const householder::Pass pass{plan, to_matrix(u), to_matrix(x), {}, transpose, epsilon, dots};
  C10_CUDA_CHECK(householder::forward(pass, to_matrix(y), c10::cuda::getCurrentCUDAStream()));
  return y;
}

std::tuple<at::Tensor, std::optional<at::Tensor>> backward(at::Tensor u, at::Tensor x, at::Tensor dy,
                                                           bool transpose, float epsilon, bool needs_dx) {
  check_inputs(u, x);
  TORCH_CHECK_VALUE(dy.sizes() == x.sizes() && dy.dtype() == x.dtype() && dy.device() == x.device(),
                    "dy must have the shape, dtype and device of x");
  const c10::cuda::CUDAGuard guard(x.device());
  u = copy_if_strided(u), x = copy_if_strided(x), dy = copy_if_strided(dy);
  const householder::Plan plan = make_plan(u, x, true);
  const at::Tensor du = at::empty(u.sizes(), u.options().dtype(at::kFloat));
  std::optional<at::Tensor> dx;
  if (needs_dx) dx = at::empty(x.sizes(), x.options());
  const at::Tensor workspace = allocate_workspace(plan.get_dots_size() + plan.row_groups * u.numel(), x);
  float* dots = workspace.data_ptr<float>();
  const householder::Pass pass{plan, to_matrix(u), to_matrix(x), to_matrix(dy), transpose, epsilon, dots};
  C10_CUDA_CHECK(householder::backward(pass, du.data_ptr<float>(), dx ? to_matrix(*dx) : Matrix{},
                                       dots + plan.get_dots_size(), c10::cuda::getCurrentCUDAStream()));
  return {du, dx};
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("forward", &forward, "y, given u, x, transpose and epsilon");
  module.def("backward", &backward, "(du in fp32, dx), given u, x, dy, transpose, epsilon and needs_dx");
}
