// The first launch of both passes: the dot products of the vectors with the rows of V, x and dy.
// With few rows the columns are split as well, so that the work still spreads over the multiprocessors.
#include "tiles.cuh"

namespace householder {
namespace {

template <int K>
struct ProjectShared {
  Row v[K];
  float lane_sums[K * kTileRows][kLanes + 1];
};

// Grid: projected tiles × column slices of each block of K vectors × batch.
template <int K>
__global__ void __launch_bounds__(kThreads) project_kernel(const Pass pass) {
  ProjectShared<K>& s = get_shared_memory<ProjectShared<K>>();
  const Plan& plan = pass.plan;
  const int slice = blockIdx.y % plan.slices, first = blockIdx.y / plan.slices * K;
  const int count = clamp_max(plan.k - first, K);

  Matrix source = pass.u;
  int64_t row_tile = blockIdx.x;
  if (row_tile >= plan.gram_tiles + plan.row_tiles) {
    source = pass.dy;
    row_tile -= plan.gram_tiles + plan.row_tiles;
  } else if (row_tile >= plan.gram_tiles) {
    source = pass.x;
    row_tile -= plan.gram_tiles;
  }

  float sum[K][kThreadRows] = {};
  const int64_t begin = int64_t{slice} * plan.tiles_per_slice;
#pragma unroll 1
  for (int64_t tile = begin; tile < begin + plan.tiles_per_slice && tile < plan.column_tiles; ++tile) {
    const PackedFragment<> packed = load_fragment(source, row_tile * kTileRows, tile);
    stage_vectors(s.v, pass.u, first, tile);
    __syncthreads();
    const Fragment<> fragment = unpack_fragment(packed, source.dtype);
#pragma unroll
    for (int j = 0; j < K; ++j) {
      if (j % 4 == 0 && j >= count) break;
      const RowSegment vector = s.v[j].read();
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r)
#pragma unroll
        for (int i = 0; i < kThreadColumns; ++i) sum[j][r] += fragment.row[r].at[i] * vector.at[i];
    }
    __syncthreads();
  }

#pragma unroll
  for (int j = 0; j < K; ++j)
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r)
      s.lane_sums[j * kTileRows + get_band_index() * kThreadRows + r][get_lane_index()] = sum[j][r];
  __syncthreads();
  float* dots = pass.dots + blockIdx.z * plan.dots_per_item +
                ((int64_t{blockIdx.x} * plan.slices + slice) * plan.k + first) * kTileRows;
#pragma unroll 1
  for (int i = threadIdx.x; i < count * kTileRows; i += kThreads) {
    const float* sums = s.lane_sums[i];
    float total = 0;
#pragma unroll
    for (int l = 0; l < kLanes; l += 4) total += (sums[l] + sums[l + 1]) + (sums[l + 2] + sums[l + 3]);
    dots[i] = total;
  }
}

template <int K>
cudaError_t launch_project(const Pass& pass, cudaStream_t stream) {
  const dim3 grid(pass.plan.projected_tiles, pass.plan.slices * ceil_div(pass.plan.k, K), pass.plan.batch);
  return launch_kernel<ProjectShared<K>>(project_kernel<K>, grid, stream, pass);
}

}  // namespace

cudaError_t project(const Pass& pass, cudaStream_t stream) {
  return pass.plan.k <= 4 ? launch_project<4>(pass, stream) : launch_project<16>(pass, stream);
}

}  // namespace householder
