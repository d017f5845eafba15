#include "server/device/routing_device.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/core/invocation.h"
#include "kernels/core/scalar.h"

namespace fanfold::server {
namespace {

using kernels::Device;
using kernels::Plan;

// Whether the plan reads the card's memory, or has a product that only the card can run.
bool NeedsCard(const Plan& plan) {
  const auto multiplies_halves = [](const kernels::Kernel& kernel) {
    const auto* matmul = std::get_if<kernels::MatmulKernel>(&kernel.work);
    return matmul != nullptr && kernels::IsHalf(matmul->a.dtype);
  };
  return plan.has_resident_inputs || std::ranges::any_of(plan.kernels, multiplies_halves);
}

// What a run on the card costs before it computes anything, in the unit of Executable::cost. A
// round trip takes about as long as kInlineCost, and so do 300 kB on the bus.
double CopyCost(const Plan& plan) {
  return kernels::kInlineCost * (1 + static_cast<double>(kernels::InputAndResultBytes(plan)) / 3e5);
}

class RoutingDevice final : public Device {
 public:
  RoutingDevice(std::unique_ptr<Device> card, std::unique_ptr<Device> cpu)
      : card_(std::move(card)), cpu_(std::move(cpu)) {}

  Description Describe() const override {
    Description description = card_->Describe();
    description.threads = std::max(description.threads, cpu_->Describe().threads);
    return description;
  }

  absl::StatusOr<std::shared_ptr<const kernels::Executable>> Prepare(
      Plan plan, const kernels::CompilePoll& poll) const override {
    if (!NeedsCard(plan)) {
      FANFOLD_ASSIGN_OR_RETURN(const auto on_cpu, cpu_->Prepare(std::move(plan), poll));
      if (on_cpu->cost <= CopyCost(on_cpu->plan)) return on_cpu;
      plan = on_cpu->plan;
    }
    return card_->Prepare(std::move(plan), poll);
  }

  void Submit(kernels::Batch batch) override {
    Device& device = DeviceOf(batch);
    device.Submit(std::move(batch));
  }

  void RunInline(kernels::Batch batch) override {
    Device& device = DeviceOf(batch);
    device.RunInline(std::move(batch));
  }

  kernels::DeviceMemory* memory() override { return card_->memory(); }
  absl::Status Health() const override { return card_->Health(); }

 private:
  Device& DeviceOf(const kernels::Batch& batch) {
    return batch.executable->in_device_memory ? *card_ : *cpu_;
  }

  const std::unique_ptr<Device> card_, cpu_;
};

}  // namespace

std::unique_ptr<Device> MakeRoutingDevice(std::unique_ptr<Device> card,
                                          std::unique_ptr<Device> cpu) {
  return std::make_unique<RoutingDevice>(std::move(card), std::move(cpu));
}

}  // namespace fanfold::server
