#include "kernels/cuda/codegen/lower.h"

#include "kernels/cuda/codegen/launch_writer.h"

namespace fanfold::kernels::cuda {

std::vector<uint64_t> KernelLaunch::Parameter(const RunAddresses& addresses) const {
  std::vector<uint64_t> parameter = words;
  for (const auto [word, base] : relocations) {
    if (base >= 0) {
      parameter[word] += addresses.slots[base];
    } else {
      parameter[word] += base == Relocation::kScratch ? addresses.scratch : addresses.fault;
    }
  }
  return parameter;
}

absl::Status LoweredPlan::StatusOf(uint32_t fault) const {
  if (fault == 0) return absl::OkStatus();
  const uint32_t index = kFirstFaultCode - fault;
  if (index < faults.size()) return faults[index];
  return absl::InternalError(base::Cat("a kernel reported the unknown fault ", fault));
}

LoweredPlan Lower(const Plan& plan, const LowerOptions& options) {
  Lowering lowering{plan, options};
  for (const Kernel& kernel : plan.kernels) {
    lowering.scratch_bounds.resize(1);
    std::visit([&](const auto& work) { AppendLaunches(work, lowering); }, kernel.work);
  }
  return std::move(lowering.lowered);
}

}  // namespace fanfold::kernels::cuda
