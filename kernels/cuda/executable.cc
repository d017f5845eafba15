#include "kernels/cuda/executable.h"

#include "kernels/core/invocation.h"

namespace fanfold::kernels::cuda {
namespace {

// From data-sheet rates, in the scheduler's unit, where kInlineCost is about 30 us. Every operand
// is taken to cross the bus. No cost is inline, since the caller could only wait; and queueing is
// what lets requests gather into batches.
double EstimateCost(const CudaExecutable& executable) {
  constexpr double kLaunchMicros = 4, kBusBytesPerMicro = 1e4, kCardBytesPerMicro = 1e6;
  constexpr double kProductsPerMicro = 1e7, kStepsPerMicro = 2e6;
  double micros = kLaunchMicros * executable.runners.size() +
                  InputAndResultBytes(executable.plan) / kBusBytesPerMicro +
                  executable.workspace_bytes / kCardBytesPerMicro;
  for (const Kernel& kernel : executable.plan.kernels) {
    if (const auto* fused = std::get_if<FusedKernel>(&kernel.work))
      micros += ElementCount(fused->extents) / kStepsPerMicro * fused->code.size();
    if (const auto* matmul = std::get_if<MatmulKernel>(&kernel.work))
      micros += ElementCount(matmul->batch) / kProductsPerMicro * matmul->m * matmul->n * matmul->k;
  }
  return std::max(kInlineCost + 1, micros / 30 * kInlineCost);
}

std::vector<CudaExecutable::Role> RolesOf(const Plan& plan) {
  using Role = CudaExecutable::Role;
  std::vector<Role> roles(plan.slots.size(), Role::kWorkspace);
  for (size_t i = 0; i < roles.size(); ++i) {
    if (plan.slots[i].kind == Slot::Kind::kInput) roles[i] = Role::kGiven;
    if (plan.slots[i].kind == Slot::Kind::kResult) roles[i] = Role::kResult;
  }
  for (const Argument& argument : plan.arguments) roles[argument.slot] = Role::kGiven;
  return roles;
}

absl::Status FindRunners(CudaExecutable& executable, Modules& modules) {
  for (auto& step : executable.lowered.steps) {
    if (auto* launch = std::get_if<KernelLaunch>(&step)) {
      FANFOLD_ASSIGN_OR_RETURN(auto module, modules.Get(launch->source));
      executable.runners.emplace_back(std::move(module));
      std::string().swap(launch->source);
    } else {
      executable.runners.emplace_back(*PlanGemm(std::get<MatmulKernel>(step)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::shared_ptr<const CudaExecutable> MakeExecutable(Plan plan, Modules& modules) {
  auto executable = std::make_shared<CudaExecutable>();
  executable->plan = plan;
  MakeOperandsContiguous(plan);
  executable->lowered = Lower(plan, {.leave_matmul = [](const MatmulKernel& kernel) {
                                return PlanGemm(kernel).has_value();
                              }});
  executable->status = FindRunners(*executable, modules);
  executable->roles = RolesOf(plan);
  executable->slots = std::move(plan.slots);
  executable->workspace_bytes = plan.workspace_bytes;
  executable->scratch_bytes = AddBytes(executable->lowered.scratch_bytes,
                                       plan.workspace_bytes - executable->plan.workspace_bytes);
  executable->in_device_memory = true;
  executable->cost = EstimateCost(*executable);
  return executable;
}

}  // namespace fanfold::kernels::cuda
