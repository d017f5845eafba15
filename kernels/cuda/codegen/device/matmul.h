// The skeleton of the matrix products that cuBLAS does not run. It takes integers, and any strides.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_MATMUL_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_MATMUL_H_

#include "kernels/cuda/codegen/device/common.h"

namespace fanfold::kernels::cuda {

// c[m, n] = a[m, k] b[k, n], under the strides a_row, a_column, b_row and b_column. Each of the
// `tasks` is a square of c, in a grid of [batch, row_tiles, column_tiles]; p.BatchOffsets finds its
// operands.
template <typename P>
__forceinline__ void Matmul(const P& p) {
  using Index = typename P::Index;
  using T = typename P::Result;
  using W = Wide<T>;
  constexpr uint32_t kSide = P::kSide;
  static_assert(kSide * kSide == kBlockThreads);
  __shared__ W a[kSide][kSide];
  __shared__ W b[kSide][kSide];
  const uint32_t x = threadIdx.x % kSide, y = threadIdx.x / kSide;

  for (Index task = blockIdx.x; task < p.tasks; task += gridDim.x) {
    Index batch = task;
    const Index column = p.column_tiles.PopCoordinate(batch) * kSide + x;
    const Index row = p.row_tiles.PopCoordinate(batch) * kSide + y;
    Index a_at = row * p.a_row, b_at = column * p.b_column;
    p.BatchOffsets(batch, a_at, b_at);

    W sum = 0;
    for (Index first = 0; first < p.k; first += kSide) {
      a[y][x] = row < p.m && first + x < p.k ? Convert<W>(p.a[a_at + (first + x) * p.a_column]) : 0;
      b[y][x] = column < p.n && first + y < p.k ? Convert<W>(p.b[b_at + (first + y) * p.b_row]) : 0;
      __syncthreads();
      if (row < p.m && column < p.n) {
#pragma unroll
        for (uint32_t i = 0; i < kSide; ++i)
          sum = static_cast<W>(AsUnsigned(sum) + AsUnsigned(a[y][i]) * AsUnsigned(b[i][x]));
      }
      __syncthreads();
    }
    if (row < p.m && column < p.n) p.c[(batch * p.m + row) * p.n + column] = Convert<T>(sum);
  }
}

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_MATMUL_H_
