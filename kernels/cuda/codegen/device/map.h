// The skeleton of a fused kernel that only stores.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_MAP_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_MAP_H_

#include "kernels/cuda/codegen/device/pack.h"

namespace fanfold::kernels::cuda {

// p.Fetch(kept, swept, point) reads all inputs of one pack before p.Compute(point, sums) writes any
// of its outputs. No other thread touches that pack, so a result may overwrite an input.
template <typename P>
__forceinline__ void Map(const P& p) {
  for (typename P::Index pack = FirstItem(); pack < p.kept_packs; pack += GridThreads()) {
    typename P::Point point;
    typename P::Sums none;
    p.Fetch(pack, 0, point);
    KeepLoadsBeforeStores();
    p.Compute(point, none);
  }
}

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_MAP_H_
