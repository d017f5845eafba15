#include "tests/kernels/support/device.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <iostream>
#include <stdexcept>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/cuda_device.h"

namespace fanfold::kernels::test {
namespace {

std::string_view DeviceSetting() {
  const char* setting = std::getenv("FANFOLD_TEST_DEVICE");
  return setting != nullptr ? setting : "cpu";
}

// Opening one takes a second, so each lasts for the whole program.
Device& SharedCudaDevice(bool pack) {
  static auto& devices = *new std::array<std::unique_ptr<Device>, 2>;
  std::unique_ptr<Device>& device = devices[pack ? 1 : 0];
  if (device) return *device;
  auto opened = LoadCudaDevice({.pack = pack});
  if (!opened.ok()) {
    std::cerr << "No card: " << opened.status().message() << '\n';
    std::_Exit(DeviceSetting() == "cuda-or-skip" ? 77 : 1);
  }
  device = *std::move(opened);
  return *device;
}

// Like a device of its own, it waits for its batches when it is destroyed.
class BorrowedDevice final : public Device {
 public:
  explicit BorrowedDevice(Device& device) : device_(device) {}
  ~BorrowedDevice() override {
    const auto idle = [this] { return running_ == 0; };
    absl::MutexLock lock(&mutex_, absl::Condition(&idle));
  }

  Description Describe() const override { return device_.Describe(); }
  absl::StatusOr<std::shared_ptr<const Executable>> Prepare(
      Plan plan, const CompilePoll& poll) const override {
    return device_.Prepare(std::move(plan), poll);
  }
  void Submit(Batch batch) override { device_.Submit(Counted(std::move(batch))); }
  void RunInline(Batch batch) override { device_.RunInline(Counted(std::move(batch))); }

 private:
  Batch Counted(Batch batch) {
    absl::MutexLock lock(&mutex_);
    ++running_;
    batch.done = [this, done = std::move(batch.done)] {
      done();
      absl::MutexLock lock(&mutex_);
      --running_;
    };
    return batch;
  }

  Device& device_;
  absl::Mutex mutex_;
  int running_ = 0;
};

// So that a missing card is reported before any test passes without it.
class CardCheck final : public testing::Environment {
  void SetUp() override {
    if (TestsCuda()) SharedCudaDevice(false);
  }
};
[[maybe_unused]] const auto* const kCardCheck = testing::AddGlobalTestEnvironment(new CardCheck);

}  // namespace

bool TestsCuda() { return DeviceSetting().starts_with("cuda"); }

// A card has no thread count, so there it picks the layout. By default each tensor has its own
// allocation, where an overrun shows.
std::unique_ptr<Device> MakeTestDevice(int threads) {
  if (TestsCuda()) return std::make_unique<BorrowedDevice>(SharedCudaDevice(/*pack=*/threads != 2));
  return MakeCpuDevice(threads);
}

// Highway numbers its targets best first. One that was not compiled falls to the next that was.
std::vector<Target> FindTargets(int64_t supported) {
  const absl::Cleanup restore = [] { hwy::SetSupportedTargetsForTest(0); };
  std::vector<Target> targets;
  for (int64_t mask = supported; mask != 0; mask &= mask - 1) {
    hwy::SetSupportedTargetsForTest(mask);
    std::string name = MakeInlineCpuDevice()->Describe().instruction_set;
    if (!targets.empty() && targets.back().name == name) targets.pop_back();
    targets.push_back({mask, std::move(name)});
  }
  return targets;
}

void OnEveryTarget(const std::function<void()>& body) {
  if (TestsCuda()) return body();
  const absl::Cleanup restore = [] { hwy::SetSupportedTargetsForTest(0); };
  static const auto kTargets = FindTargets(hwy::SupportedTargets());
  for (const auto& [mask, name] : kTargets) {
    hwy::SetSupportedTargetsForTest(mask);
    SCOPED_TRACE(name);
    try {
      body();
    } catch (const std::runtime_error& error) {
      throw std::runtime_error("on " + name + ": " + error.what());
    }
  }
}

}  // namespace fanfold::kernels::test
