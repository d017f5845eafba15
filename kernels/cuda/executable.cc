#include "kernels/cuda/executable.h"

#include "absl/container/flat_hash_set.h"
#include "kernels/core/invocation.h"

namespace fanfold::kernels::cuda {
namespace {

// Estimates a run's cost from data-sheet rates, in the scheduler's unit, where kInlineCost is about
// 30 us. Every operand is assumed to cross the bus. The cost is always above kInlineCost, since an
// inline caller could only wait, and only queued requests gather into batches.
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
    if (plan.slots[i].kind == Slot::Kind::kInput) roles[i] = Role::kInput;
    if (plan.slots[i].kind == Slot::Kind::kResult) roles[i] = Role::kResult;
  }
  for (const Argument& argument : plan.arguments) roles[argument.slot] = Role::kInput;
  return roles;
}

absl::Status FindRunners(CudaExecutable& executable, Modules& modules, CompileMeter& meter) {
  std::vector<const std::string*> sources;
  for (const auto& step : executable.lowered.steps) {
    if (const auto* launch = std::get_if<KernelLaunch>(&step)) sources.push_back(&launch->source);
  }
  FANFOLD_ASSIGN_OR_RETURN(const auto compiled, modules.Get(sources, meter));
  auto next = compiled.begin();
  absl::flat_hash_set<const Module*> counted;
  for (auto& step : executable.lowered.steps) {
    FANFOLD_RETURN_IF_ERROR(meter.Poll());
    int64_t bytes = kVectorEntryBytes<decltype(executable.runners)::value_type>;
    if (auto* launch = std::get_if<KernelLaunch>(&step)) {
      const std::shared_ptr<Module>& module = *next++;
      // A module keeps its cubin and a copy of its source.
      bytes +=
          counted.insert(module.get()).second ? module->cubin_bytes() : -HeapBytes(launch->source);
      executable.runners.emplace_back(module);
      std::string().swap(launch->source);
    } else {
      executable.runners.emplace_back(*PlanGemm(std::get<MatmulKernel>(step)));
      bytes += 2 * HeapBytes(std::get<MatmulKernel>(step));
    }
    FANFOLD_RETURN_IF_ERROR(meter.Hold(bytes));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const CudaExecutable>> MakeExecutable(Plan plan, Modules& modules,
                                                                     const CompilePoll& poll) {
  CompileMeter meter(poll);
  FANFOLD_RETURN_IF_ERROR(meter.Hold(plan));
  // These bytes cover the working copy of the plan, and the kernels that it gains to copy operands.
  const int64_t working_bytes = 2 * meter.bytes();
  FANFOLD_RETURN_IF_ERROR(meter.Hold(working_bytes));
  auto executable = std::make_shared<CudaExecutable>();
  executable->plan = plan;
  MakeOperandsContiguous(plan);
  const LowerOptions options{
      .leave_matmul = [](const MatmulKernel& kernel) { return PlanGemm(kernel).has_value(); }};
  FANFOLD_ASSIGN_OR_RETURN(executable->lowered, Lower(plan, options, meter));
  executable->status = FindRunners(*executable, modules, meter);
  FANFOLD_RETURN_IF_ERROR(meter.Poll());
  executable->bytes = BlockBytes(sizeof(CudaExecutable) + 16) + meter.bytes() - working_bytes +
                      HeapBytes(plan.slots);
  for (const Slot& slot : plan.slots)
    executable->bytes += sizeof(CudaExecutable::Role) + HeapBytes(slot);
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
