#include "kernels/cpu/cpu_device.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/common/compile_meter.h"
#include "kernels/cpu/matmul/matmul_phases.h"
#include "kernels/cpu/parallel/executor.h"
#include "kernels/cpu/scan_phases.h"
#include "kernels/cpu/simd/simd.h"
#include "kernels/cpu/sparse_phases.h"
#include "kernels/cpu/tiling/fused_phases.h"

namespace fanfold::kernels {
namespace {

using cpu::CpuExecutable;

// The cost of starting a phase, beyond that of its tasks.
constexpr double kPhaseCost = 1024;

class CpuDevice final : public Device {
 public:
  CpuDevice() = default;
  explicit CpuDevice(int threads) : executor_(threads, TbbThreadLimit(threads)) {}

  Description Describe() const override {
    return {"cpu", cpu::InstructionSet(), executor_.threads()};
  }

  absl::StatusOr<std::shared_ptr<const Executable>> Prepare(
      Plan plan, const CompilePoll& poll) const override {
    CompileMeter meter(poll);
    FANFOLD_RETURN_IF_ERROR(meter.Hold(plan));
    auto executable = std::make_shared<CpuExecutable>();
    cpu::Phases& phases = executable->phases;
    for (int k = 0; k < plan.kernels.size(); ++k) {
      // Lowering one kernel can take a few hundred microseconds.
      FANFOLD_RETURN_IF_ERROR(meter.Poll());
      const size_t first = phases.size();
      if (k == plan.first_update_kernel) executable->first_update_phase = first;
      std::visit([&](const auto& work) { cpu::AppendPhases(work, phases); }, plan.kernels[k].work);
      for (const auto& phase : std::span(phases).subspan(first)) {
        executable->scratch_bytes = std::max(executable->scratch_bytes, phase->scratch_bytes);
        executable->cost += kPhaseCost + phase->cost;
        if (phase->optional_copy) executable->optional_copies.push_back(*phase->optional_copy);
        FANFOLD_RETURN_IF_ERROR(meter.Hold(cpu::kPhaseBytes + phase->owned_bytes +
                                           kVectorEntryBytes<void*> +
                                           kVectorEntryBytes<Executable::Copy>));
      }
    }
    FANFOLD_RETURN_IF_ERROR(meter.Hold(BlockBytes(sizeof(CpuExecutable) + 16)));
    FANFOLD_RETURN_IF_ERROR(meter.Poll());
    executable->bytes = meter.bytes();
    executable->plan = std::move(plan);
    return executable;
  }

  void Submit(Batch batch) override { executor_.Submit(std::move(batch)); }
  void RunInline(Batch batch) override { executor_.RunInline(std::move(batch)); }

 private:
  cpu::Executor executor_;
};

}  // namespace

std::unique_ptr<Device> MakeCpuDevice(int threads) { return std::make_unique<CpuDevice>(threads); }

std::unique_ptr<Device> MakeInlineCpuDevice() { return std::make_unique<CpuDevice>(); }

int64_t CountCpuTasks(const Executable& executable) {
  const cpu::Phases& phases = static_cast<const CpuExecutable&>(executable).phases;
  return phases.empty() ? 0 : (*std::ranges::max_element(phases, {}, &cpu::Phase::cost))->tasks;
}

}  // namespace fanfold::kernels
