// The least that a Device can be around the generated kernels: it runs them on the calling thread.

#ifndef FANFOLD_TESTS_KERNELS_CUDA_HOST_DEVICE_H_
#define FANFOLD_TESTS_KERNELS_CUDA_HOST_DEVICE_H_

#include <utility>

#include "base/status.h"
#include "kernels/core/device.h"
#include "kernels/cuda/codegen/lower.h"
#include "tests/kernels/cuda/host_kernel.h"

namespace fanfold::kernels::test {

class HostDevice final : public Device {
 public:
  explicit HostDevice(cuda::LowerOptions options = {}) : options_(std::move(options)) {}

  Description Describe() const override {
    return {.name = "host", .matmul_halves = {DType::kFloat16, DType::kBFloat16}};
  }

  absl::StatusOr<std::shared_ptr<const Executable>> Prepare(
      Plan plan, const CompilePoll& poll) const override {
    auto executable = std::make_shared<HostExecutable>();
    CompileMeter meter(poll);
    FANFOLD_ASSIGN_OR_RETURN(executable->lowered, cuda::Lower(plan, options_, meter));
    executable->scratch_bytes = executable->lowered.scratch_bytes;
    executable->plan = std::move(plan);
    return executable;
  }

  void Submit(Batch batch) override { RunInline(std::move(batch)); }

  void RunInline(Batch batch) override {
    for (Launch* launch : batch.launches)
      launch->status = Run(static_cast<const HostExecutable&>(*batch.executable), *launch);
    batch.done();
  }

 private:
  struct HostExecutable : Executable {
    cuda::LoweredPlan lowered;
  };

  static absl::Status Run(const HostExecutable& executable, const Launch& launch) {
    const cuda::LoweredPlan& plan = executable.lowered;
    const auto address = [](const void* pointer) { return reinterpret_cast<uint64_t>(pointer); };
    std::vector<uint64_t> slots(launch.slots.size());
    std::ranges::transform(launch.slots, slots.begin(), address);
    cuda::FaultRecord fault;
    const cuda::RunAddresses addresses{slots, address(launch.scratch),
                                       plan.faults.empty() ? 0 : address(&fault)};
    for (const auto& step : plan.steps) {
      const auto& kernel = std::get<cuda::KernelLaunch>(step);
      if (kernel.IsNeedless(addresses)) continue;
      FANFOLD_ASSIGN_OR_RETURN(const HostKernel* loaded, HostKernel::Load(kernel.source));
      FANFOLD_RETURN_IF_ERROR(loaded->Run(kernel.blocks, kernel.Parameter(addresses).data()));
    }
    return plan.StatusOf(executable.plan, fault);
  }

  const cuda::LowerOptions options_;
};

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_CUDA_HOST_DEVICE_H_
