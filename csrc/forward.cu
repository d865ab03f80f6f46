// y = x - p V with p = x Vᵀ S⁻¹, in two launches: the projection, then this kernel.
#include "tiles.cuh"

namespace householder {
namespace {

template <int K>
struct ForwardShared {
  Row v[K];
  Coefficients<K> p;
  float gram[K][K];
};

// Grid: column tiles × row groups × batch. Each block solves for its own rows, which saves a launch.
template <int K>
__global__ void __launch_bounds__(kThreads) forward_kernel(const Pass pass, const Matrix y) {
  ForwardShared<K>& s = get_shared_memory<ForwardShared<K>>();
  const Plan& plan = pass.plan;
  stage_vectors(s.v, pass.u, 0, blockIdx.x);
  gather_gram(pass, s.gram);

#pragma unroll 1
  for (int64_t tile = blockIdx.y; tile < plan.row_tiles; tile += plan.row_groups) {
    const PackedFragment<> x = load_fragment(pass.x, tile * kTileRows, blockIdx.x);
    gather_dots(pass, plan.gram_tiles + tile, s.p.at[0], s.p.kStride);
    __syncthreads();
    if (threadIdx.x < kTileRows) solve_coefficients(pass, s.gram, s.p, threadIdx.x, pass.transpose);
    __syncthreads();
    Fragment<> fragment = unpack_fragment(x, pass.x.dtype);
    subtract_product(fragment, s.p, s.v, plan.k);
    store_fragment(y, tile * kTileRows, blockIdx.x, fragment);
    __syncthreads();
  }
}

}  // namespace

cudaError_t forward(const Pass& pass, Matrix y, cudaStream_t stream) {
  if (const cudaError_t error = project(pass, stream); error != cudaSuccess) return error;
  return dispatch_capacity(pass.plan.k, [&](auto capacity) {
    constexpr int K = std::max(16, decltype(capacity)::value);  // here a smaller K saves no registers
    const dim3 grid(pass.plan.column_tiles, pass.plan.row_groups, pass.plan.batch);
    return launch_kernel<ForwardShared<K>>(forward_kernel<K>, grid, stream, pass, y);
  });
}

}  // namespace householder
