// A plan as steps on the card.

#ifndef FANFOLD_KERNELS_CUDA_EXECUTABLE_H_
#define FANFOLD_KERNELS_CUDA_EXECUTABLE_H_

#include "kernels/core/device.h"
#include "kernels/cuda/codegen/lower.h"
#include "kernels/cuda/gemm_plan.h"
#include "kernels/cuda/modules.h"

namespace fanfold::kernels::cuda {

struct CudaExecutable : Executable {
  // What the plan's slot holds, which decides how it reaches the card or leaves it.
  enum class Role : uint8_t { kInput, kResult, kWorkspace };

  // If a kernel did not compile, every run ends with this.
  absl::Status status;

  // The plan's slots and workspace, and after them those of operands that are copied for cuBLAS.
  std::vector<Slot> slots;
  std::vector<Role> roles;
  int64_t workspace_bytes = 0;

  LoweredPlan lowered;                                                   // Without its sources.
  std::vector<std::variant<std::shared_ptr<Module>, GemmPlan>> runners;  // By step.
};

// Blocks while kernels compile. It polls between kernels, since NVRTC cannot be interrupted.
absl::StatusOr<std::shared_ptr<const CudaExecutable>> MakeExecutable(Plan plan, Modules& modules,
                                                                     const CompilePoll& poll);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_EXECUTABLE_H_
