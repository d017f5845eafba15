// The phases of matrix products. A task computes blocks of the result, whose sizes depend on shapes
// alone.

#ifndef FANFOLD_KERNELS_CPU_MATMUL_MATMUL_PHASES_H_
#define FANFOLD_KERNELS_CPU_MATMUL_MATMUL_PHASES_H_

#include "kernels/core/plan.h"
#include "kernels/cpu/parallel/phase.h"

namespace fanfold::kernels::cpu {

void AppendPhases(const MatmulKernel& kernel, Phases& phases);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_MATMUL_MATMUL_PHASES_H_
