// Forms of a fused kernel that the CPU runs faster, with the same promises.

#ifndef FANFOLD_KERNELS_CPU_TILING_REWRITE_H_
#define FANFOLD_KERNELS_CPU_TILING_REWRITE_H_

#include <optional>
#include <vector>

#include "kernels/core/device.h"

namespace fanfold::kernels::cpu {

// A sum of 16-bit floats widens as it loads, and needs no cast before it.
void DropCastBeforeSum(FusedKernel& kernel);

// A sum over a few long slices, as in [3,N] to [N], becomes an add_n of them, which needs no
// accumulators. Returns the element of its slot at which each of the kernel's inputs starts.
std::vector<int64_t> SumSlicesAsAddN(FusedKernel& kernel);

// Where a kernel's only store copies an input, has it store the loaded value, and returns that
// copy.
std::optional<Executable::Copy> StoreLoadedValue(FusedKernel& kernel);

// Whether the kernel does nothing but reduce one dense tensor, and perhaps copy it.
bool IsPureReduction(const FusedKernel& kernel);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_REWRITE_H_
