// The Householder chain H* = I - Vᵀ S⁻¹ V on a GPU: the interface between the binding and the kernels.
// The symbols are those of fused_peft/ops/householder/torch_backend.py. Nothing here depends on torch.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

namespace householder {

constexpr int kMaxReflections = 64;
constexpr int kMaxBatch = 65535;  // the batch is the z axis of every grid
constexpr int kTileRows = 32;
constexpr int kTileColumns = 128;

// A run-time value, not a template argument: u and x may differ, and nvcc builds each kernel once.
enum class Dtype : int { Float32, Float16, BFloat16 };

// A batch of matrices.
struct Matrix {
  void* data = nullptr;
  Dtype dtype = Dtype::Float32;
  int64_t rows = 0, columns = 0, batch_stride = 0, row_stride = 0, column_stride = 1;
  bool aligned = false;  // whether every row is dense and starts on a multiple of 16 bytes

  Matrix() = default;
  Matrix(void* data, Dtype dtype, int64_t rows, int64_t columns, int64_t batch_stride, int64_t row_stride,
         int64_t column_stride)
      : data(data), dtype(dtype), rows(rows), columns(columns), batch_stride(batch_stride),
        row_stride(row_stride), column_stride(column_stride) {
    const int itemsize = dtype == Dtype::Float32 ? 4 : 2;
    aligned = column_stride == 1 && reinterpret_cast<uintptr_t>(data) % 16 == 0 &&
              batch_stride * itemsize % 16 == 0 && (rows == 1 || row_stride * itemsize % 16 == 0);
  }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The launch geometry of one pass. It depends only on the shapes and the multiprocessor count, and it fixes
// the order of every sum, so results are bitwise reproducible.
struct Plan {
  int batch, k;
  int64_t gram_tiles, row_tiles, column_tiles;
  int64_t projected_tiles;  // row tiles of V, then x, then in the backward pass dy
  int tiles_per_slice, slices;  // the projection splits its dot products into slices of columns
  int row_groups;               // the other kernels give each block one tile of columns and a group of rows
  int64_t dots_per_item;

  Plan(int batch, int k, int64_t rows, int64_t columns, bool backward, int multiprocessor_count)
      : batch(batch), k(k), gram_tiles(ceil_div(k, kTileRows)), row_tiles(ceil_div(rows, kTileRows)),
        column_tiles(ceil_div(columns, kTileColumns)),
        projected_tiles(gram_tiles + (backward ? 2 : 1) * row_tiles) {
    // Every block of the next kernel sums the slices for its rows, so more slices would cost more than they gain.
    const int64_t max_slices = std::max(16, 256 / k);
    const int64_t target_slices = std::min(ceil_div(4 * multiprocessor_count, batch * projected_tiles), max_slices);
    tiles_per_slice = static_cast<int>(ceil_div(column_tiles, target_slices));
    slices = static_cast<int>(ceil_div(column_tiles, tiles_per_slice));
    const int64_t target_groups = ceil_div((backward ? 8 : 16) * multiprocessor_count, batch * column_tiles);
    row_groups = static_cast<int>(ceil_div(row_tiles, ceil_div(row_tiles, target_groups)));
    dots_per_item = projected_tiles * slices * k * kTileRows;
  }

  int64_t get_dots_size() const { return batch * dots_per_item; }
};

// One pass over a problem with at least one item, one row, one column and one vector.
struct Pass {
  Plan plan;
  Matrix u, x, dy;  // dy is empty in the forward pass
  bool transpose;
  float epsilon;  // added to |u|², so that a zero vector is the identity
  float* dots;    // [batch, projected_tiles, slices, k, kTileRows], written by project()
};

// Each enqueues its kernels and returns the first launch error. Outputs are contiguous.
cudaError_t project(const Pass& pass, cudaStream_t stream);
cudaError_t forward(const Pass& pass, Matrix y, cudaStream_t stream);
// dx may be empty, if no gradient is needed. partial_du is a workspace, [row_groups, batch, k, columns].
cudaError_t backward(const Pass& pass, float* du, Matrix dx, float* partial_du, cudaStream_t stream);

}  // namespace householder
