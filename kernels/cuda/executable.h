// A plan, as the kernel launches and cuBLAS calls that run it on the card.

#ifndef FANFOLD_KERNELS_CUDA_EXECUTABLE_H_
#define FANFOLD_KERNELS_CUDA_EXECUTABLE_H_

#include "kernels/core/device.h"
#include "kernels/cuda/codegen/lower.h"
#include "kernels/cuda/gemm_plan.h"
#include "kernels/cuda/modules.h"

namespace fanfold::kernels::cuda {

struct CudaExecutable : Executable {
  // What a slot holds, which decides whether it is uploaded or downloaded. Arguments count as
  // inputs.
  enum class Role : uint8_t { kInput, kResult, kWorkspace };

  // If a kernel did not compile, every run fails with this status.
  absl::Status status;

  // The plan's slots and workspace, followed by those of the operands that are copied for cuBLAS.
  std::vector<Slot> slots;
  std::vector<Role> roles;
  int64_t workspace_bytes = 0;

  LoweredPlan lowered;  // The launches' sources have been removed.

  // One for each of `lowered.steps`.
  std::vector<std::variant<std::shared_ptr<Module>, GemmPlan>> runners;
};

// Blocks while the kernels compile. It polls only between kernels, since NVRTC cannot be
// interrupted.
absl::StatusOr<std::shared_ptr<const CudaExecutable>> MakeExecutable(Plan plan, Modules& modules,
                                                                     const CompilePoll& poll);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_EXECUTABLE_H_
