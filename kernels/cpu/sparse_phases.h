// The phases of gather and scatter. A scatter adds its updates in an order that does not depend on
// the number of threads.

#ifndef FANFOLD_KERNELS_CPU_SPARSE_PHASES_H_
#define FANFOLD_KERNELS_CPU_SPARSE_PHASES_H_

#include "kernels/core/plan.h"
#include "kernels/cpu/parallel/phase.h"

namespace fanfold::kernels::cpu {

void AppendPhases(const GatherKernel& kernel, Phases& phases);
void AppendPhases(const ScatterKernel& kernel, Phases& phases);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_SPARSE_PHASES_H_
