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

absl::StatusOr<LoweredPlan> Lower(const Plan& plan, const LowerOptions& options,
                                  CompileMeter& meter) {
  Lowering lowering{plan, options};
  const auto& [steps, scratch_bytes, faults] = lowering.lowered;
  for (const Kernel& kernel : plan.kernels) {
    // Printing one kernel can take a few hundred microseconds.
    FANFOLD_RETURN_IF_ERROR(meter.Poll());
    const size_t first_step = steps.size(), first_fault = faults.size();
    lowering.scratch_bounds.resize(1);
    std::visit([&](const auto& work) { AppendLaunches(work, lowering); }, kernel.work);
    int64_t bytes = 0;
    for (const absl::Status& fault : std::span(faults).subspan(first_fault))
      bytes += BlockBytes(128 + fault.message().size());
    for (const auto& step : std::span(steps).subspan(first_step)) {
      const auto* launch = std::get_if<KernelLaunch>(&step);
      bytes += kVectorEntryBytes<decltype(step)> +
               (launch == nullptr ? HeapBytes(std::get<MatmulKernel>(step))
                                  : HeapBytes(launch->source) + HeapBytes(launch->words) +
                                        HeapBytes(launch->relocations));
    }
    FANFOLD_RETURN_IF_ERROR(meter.Hold(bytes));
  }
  return std::move(lowering.lowered);
}

}  // namespace fanfold::kernels::cuda
