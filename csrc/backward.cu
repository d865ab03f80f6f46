// dx = dy - q V and dV = M V - pᵀ dy - qᵀ x, in three launches: the projection, one pass over x and dy that
// stores each row group's partial sum of dV, and their reduction. No atomics, so the order is fixed.
#include "tiles.cuh"

namespace householder {
namespace {

template <int K>
struct BackwardShared {
  Row v[K];
  Row tile[kTileRows];  // dy, then x
  Coefficients<K> p, q;
  float gram[K][K];
  float M[K][K];
};

__device__ __forceinline__ float dot(float4 a, float4 b) {
  return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

// sum += cᵀ tile, for the column of the tile that this thread owns.
template <int K>
__device__ __forceinline__ void add_product(float (&sum)[K], const Coefficients<K>& c, int k,
                                            const Row (&tile)[kTileRows]) {
  __syncthreads();
  const int slot = threadIdx.x;
#pragma unroll 1
  for (int r = 0; r < kTileRows; r += 4) {
    const float4 column = {tile[r].slot[slot], tile[r + 1].slot[slot], tile[r + 2].slot[slot],
                           tile[r + 3].slot[slot]};
#pragma unroll
    for (int j = 0; j < K; ++j) {
      if (j % 4 == 0 && j >= k) break;
      sum[j] += dot(load_float4(&c.at[j][r]), column);
    }
  }
  __syncthreads();
}

// Grid: column tiles × row groups × batch. M is a sum over rows, so each group applies its partial sum.
template <int K>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const Pass pass, const Matrix dx, float* partial_du) {
  BackwardShared<K>& s = get_shared_memory<BackwardShared<K>>();
  const Plan& plan = pass.plan;
  const int k = plan.k;
  stage_vectors(s.v, pass.u, 0, blockIdx.x);
  gather_gram(pass, s.gram);
  for (int i = threadIdx.x; i < k * k; i += kThreads) s.M[i / k][i % k] = 0;
  // add_product reads four vectors at a time, and so up to three beyond the last.
  if (const int j = k + threadIdx.x / kTileRows; j < K)
    s.p.at[j][threadIdx.x % kTileRows] = s.q.at[j][threadIdx.x % kTileRows] = 0;

  float sum[K] = {};
#pragma unroll 1
  for (int64_t tile = blockIdx.y; tile < plan.row_tiles; tile += plan.row_groups) {
    const PackedFragment<> dy = load_fragment(pass.dy, tile * kTileRows, blockIdx.x);
    const PackedFragment<> x = load_fragment(pass.x, tile * kTileRows, blockIdx.x);
    gather_dots(pass, plan.gram_tiles + tile, s.p.at[0], s.p.kStride);
    gather_dots(pass, plan.gram_tiles + plan.row_tiles + tile, s.q.at[0], s.q.kStride);
    __syncthreads();
    if (threadIdx.x < 2 * kTileRows) {
      const bool is_q = threadIdx.x >= kTileRows;
      solve_coefficients(pass, s.gram, is_q ? s.q : s.p, threadIdx.x % kTileRows, pass.transpose != is_q);
    }
    __syncthreads();
    Fragment<> fragment = unpack_fragment(dy, pass.dy.dtype);
    stage_fragment(s.tile, fragment);
    if (dx.data) {
      subtract_product(fragment, s.q, s.v, k);
      store_fragment(dx, tile * kTileRows, blockIdx.x, fragment);
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < k * k; i += kThreads) {
      const int a = i / k, b = i % k;
      const int earlier = (a < b) != pass.transpose ? a : b, later = a + b - earlier;
      float product = 0;
#pragma unroll 2
      for (int r = 0; r < kTileRows; r += 4)
        product += dot(load_float4(&s.p.at[earlier][r]), load_float4(&s.q.at[later][r]));
      s.M[a][b] += product;
    }
    add_product(sum, s.p, k, s.tile);
    stage_fragment(s.tile, unpack_fragment(x, pass.x.dtype));
    add_product(sum, s.q, k, s.tile);
  }

  // The barriers in add_product have made all of M visible.
  const int64_t column = int64_t{blockIdx.x} * kTileColumns + Row::get_slot_column(threadIdx.x);
  if (column >= pass.x.columns) return;
  float* out = partial_du + (int64_t{blockIdx.y} * plan.batch + blockIdx.z) * k * pass.x.columns + column;
#pragma unroll 1
  for (int i = 0; i < k; ++i) {
    const float v = s.v[i].slot[threadIdx.x];
#pragma unroll
    for (int j = 0; j < K; ++j)
      if (j < k) sum[j] -= s.M[i][j] * v;
  }
#pragma unroll
  for (int j = 0; j < K; ++j)
    if (j < k) out[j * pass.x.columns] = -sum[j];
}

constexpr int kWarps = 4, kSumWidth = kThreads / kWarps;

struct SumShared {
  float part[kWarps][kSumWidth];
};

// Grid: blocks of 32 elements of du. Each warp sums every fourth group.
__global__ void __launch_bounds__(kThreads)
    sum_groups_kernel(float* partial_du, int groups, float* du, int64_t size) {
  SumShared& s = get_shared_memory<SumShared>();
  const int warp = threadIdx.x / kSumWidth, i = threadIdx.x % kSumWidth;
  const int64_t element = int64_t{blockIdx.x} * kSumWidth + i;
  const int count = element < size ? (groups - warp + kWarps - 1) / kWarps : 0;
  s.part[warp][i] = sum_strided(partial_du + warp * size + element, count, kWarps * size);
  __syncthreads();
  if (warp == 0 && element < size)
    du[element] = (s.part[0][i] + s.part[1][i]) + (s.part[2][i] + s.part[3][i]);
}

}  // namespace

cudaError_t backward(const Pass& pass, float* du, Matrix dx, float* partial_du, cudaStream_t stream) {
  if (const cudaError_t error = project(pass, stream); error != cudaSuccess) return error;
  const cudaError_t error = dispatch_capacity(pass.plan.k, [&](auto capacity) {
    constexpr int K = decltype(capacity)::value;
    const dim3 grid(pass.plan.column_tiles, pass.plan.row_groups, pass.plan.batch);
    return launch_kernel<BackwardShared<K>>(backward_kernel<K>, grid, stream, pass, dx, partial_du);
  });
  if (error != cudaSuccess) return error;
  const int64_t size = pass.plan.batch * pass.u.rows * pass.u.columns;
  const dim3 grid(ceil_div(size, kSumWidth));
  return launch_kernel<SumShared>(sum_groups_kernel, grid, stream, partial_du, pass.plan.row_groups, du, size);
}

}  // namespace householder
