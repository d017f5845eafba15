// The skeleton of a fused kernel that only stores.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_MAP_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_MAP_H_

#include "kernels/cuda/codegen/device/pack.h"

namespace fanfold::kernels::cuda {

// p.Fetch(kept, swept, point) reads all inputs of one pack before p.Compute(point, sums) writes any
// of its outputs. No other thread touches that pack, so a result may overwrite an input. A block
// takes kUnroll * kBlockThreads consecutive packs at a time, and has all their loads in flight.
template <typename P>
__forceinline__ void Map(const P& p) {
  using Index = typename P::Index;
  for (Index first = Index{blockIdx.x} * P::kUnroll * kBlockThreads + threadIdx.x;
       first < p.kept_packs; first += Index{GridThreads()} * P::kUnroll) {
    typename P::Point points[P::kUnroll];
    typename P::Sums none;
#pragma unroll
    for (int u = 0; u < P::kUnroll; ++u) {
      if (first + u * kBlockThreads < p.kept_packs)
        p.Fetch(first + u * kBlockThreads, 0, points[u]);
    }
    KeepLoadsBeforeStores();
#pragma unroll
    for (int u = 0; u < P::kUnroll; ++u) {
      if (first + u * kBlockThreads < p.kept_packs) p.Compute(points[u], none);
    }
  }
}

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_MAP_H_
