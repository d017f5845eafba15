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

absl::Status LoweredPlan::StatusOf(const Plan& plan, const FaultRecord& record) const {
  if (record.code == 0) return absl::OkStatus();
  const uint32_t number = kFirstFaultCode - record.code;
  if (number >= faults.size())
    return absl::InternalError(base::Cat("a kernel reported the unknown fault ", record.code));
  Fault fault = faults[number];
  if (fault.index_check >= 0) {
    uint64_t value = 0;
    for (int i = 0; i < 4; ++i) value |= (record.bad_index[i] & 0xFFFF) << 16 * i;
    const uint64_t position = ~record.bad_index[0] >> 16 & ((uint64_t{1} << 41) - 1);
    fault.bad_index = Fault::BadIndex{static_cast<int64_t>(value), static_cast<int64_t>(position)};
  }
  return FaultStatus(plan, fault);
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
    int64_t bytes = kVectorEntryBytes<Fault> * (faults.size() - first_fault);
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
