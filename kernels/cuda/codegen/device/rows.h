// The skeleton of a row kernel. `depth` threads share a row, from one thread to the whole block.
// They sweep it once for each level of reductions, and only the first sweep has to wait for memory.
// A later sweep computes again what it needs, so nothing but the results is stored.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_ROWS_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_ROWS_H_

#include "kernels/cuda/codegen/device/reduce.h"

namespace fanfold::kernels::cuda {

// Every thread of a block calls p.Row(row, busy, position) equally often, since it has barriers. A
// thread past the last of the `rows` is not busy: it is given row 0, and writes nothing.
template <typename P>
__forceinline__ void Rows(const P& p) {
  using Index = typename P::Index;
  Index group = threadIdx.x;
  const auto depth = static_cast<uint32_t>(p.depth.size);
  const ThreadPosition position{1, depth, static_cast<uint32_t>(p.depth.PopCoordinate(group))};
  const Index groups = kBlockThreads / depth;
  for (Index first = blockIdx.x * groups; first < p.rows; first += gridDim.x * groups) {
    const bool busy = first + group < p.rows;
    p.Row(busy ? first + group : 0, busy, position);
  }
}

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_ROWS_H_
