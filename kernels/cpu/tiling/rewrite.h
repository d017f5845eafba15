// Rewrites of a fused kernel into forms that the CPU runs faster, with the same guarantees.

#ifndef FANFOLD_KERNELS_CPU_TILING_REWRITE_H_
#define FANFOLD_KERNELS_CPU_TILING_REWRITE_H_

#include <optional>
#include <vector>

#include "kernels/core/device.h"

namespace fanfold::kernels::cpu {

// Removes the cast before a sum of 16-bit floats, since the sum's loop widens them as it loads.
void DropCastBeforeSum(FusedKernel& kernel);

// Turns a sum over a few long slices, as in [3,N] to [N], into an add_n, which needs no
// accumulators.
void SumSlicesAsAddN(FusedKernel& kernel);

// If the kernel's only store copies an input, makes it store the loaded value with no cast, and
// returns that copy.
std::optional<Executable::Copy> StoreLoadedValue(FusedKernel& kernel);

// Whether the kernel does nothing but reduce one dense tensor, and perhaps copy it.
bool IsPureReduction(const FusedKernel& kernel);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_REWRITE_H_
