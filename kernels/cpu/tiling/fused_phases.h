// The phases of a fused kernel: one that runs its boxes, and then any that combine partial sums.

#ifndef FANFOLD_KERNELS_CPU_TILING_FUSED_PHASES_H_
#define FANFOLD_KERNELS_CPU_TILING_FUSED_PHASES_H_

#include "kernels/core/plan.h"
#include "kernels/cpu/parallel/phase.h"

namespace fanfold::kernels::cpu {

void AppendPhases(const FusedKernel& kernel, Phases& phases);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_FUSED_PHASES_H_
