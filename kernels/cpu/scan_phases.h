// The phase of a scan. Each of its chunks is summed in order, by one thread.

#ifndef FANFOLD_KERNELS_CPU_SCAN_PHASES_H_
#define FANFOLD_KERNELS_CPU_SCAN_PHASES_H_

#include "kernels/core/plan.h"
#include "kernels/cpu/parallel/phase.h"

namespace fanfold::kernels::cpu {

void AppendPhases(const ScanKernel& kernel, Phases& phases);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_SCAN_PHASES_H_
