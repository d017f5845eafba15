// The skeleton of a scan. A thread sums one chunk of one line in order, as the CPU does, so both
// give the same bits.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_SCAN_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_SCAN_H_

#include "kernels/cuda/codegen/device/common.h"

namespace fanfold::kernels::cuda {

// The members are those of ScanKernel. The `items` form a grid of [outer, chunks, inner].
template <typename P>
__forceinline__ void Scan(const P& p) {
  using Index = typename P::Index;
  using Result = typename P::Result;
  using W = Wide<Result>;
  for (Index item = FirstItem(); item < p.items; item += GridThreads()) {
    Index outer = item;
    const Index column = p.inner.PopCoordinate(outer);
    const Index start = p.chunks.PopCoordinate(outer) * P::kChunk;
    const Index length = p.length - start < P::kChunk ? p.length - start : P::kChunk;
    W sum = 0;
    if constexpr (P::kHasStarts) sum = p.starts[item];
#pragma unroll 4
    for (Index i = 0; i < length; ++i) {
      const Index at =
          (outer * p.length + start + (P::kReverse ? length - 1 - i : i)) * p.inner.size + column;
      const W before = sum;
      sum = EvaluateBinary<Primitive::kAdd>(sum, Convert<W>(p.x[at]));
      if constexpr (!P::kTotals) p.out[at] = Convert<Result>(P::kExclusive ? before : sum);
    }
    if constexpr (P::kTotals) p.out[item] = Convert<Result>(sum);
  }
}

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_SCAN_H_
