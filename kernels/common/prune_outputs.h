// Cuts a fused kernel down to some of its outputs, for a device that runs it in several parts.

#ifndef FANFOLD_KERNELS_COMMON_PRUNE_OUTPUTS_H_
#define FANFOLD_KERNELS_COMMON_PRUNE_OUTPUTS_H_

#include <vector>

#include "kernels/core/plan.h"

namespace fanfold::kernels {

// Returns the kernel with only these outputs, and only the code and inputs that they need.
FusedKernel PruneOutputs(const FusedKernel& kernel, std::vector<FusedKernel::Output> outputs);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMMON_PRUNE_OUTPUTS_H_
