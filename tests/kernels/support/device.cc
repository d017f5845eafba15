#include "tests/kernels/support/device.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <map>
#include <stdexcept>

#include "absl/cleanup/cleanup.h"
#include "kernels/cpu/cpu_device.h"

namespace fanfold::kernels::test {
namespace {

// Highway numbers its targets best first. One that was not compiled falls to the next that was.
std::map<int64_t, std::string> FindTargets() {
  std::map<std::string, int64_t> masks;
  for (int64_t mask = hwy::SupportedTargets(); mask != 0; mask &= mask - 1) {
    hwy::SetSupportedTargetsForTest(mask);
    masks[MakeTestDevice()->Describe().instruction_set] = mask;
  }
  std::map<int64_t, std::string> targets;
  for (const auto& [name, mask] : masks) targets[-mask] = name;
  return targets;
}

}  // namespace

std::unique_ptr<Device> MakeTestDevice(int threads) { return MakeCpuDevice(threads); }

void OnEveryTarget(const std::function<void()>& body) {
  const absl::Cleanup restore = [] { hwy::SetSupportedTargetsForTest(0); };
  static const auto kTargets = FindTargets();
  for (const auto& [negated_mask, name] : kTargets) {
    hwy::SetSupportedTargetsForTest(-negated_mask);
    SCOPED_TRACE(name);
    try {
      body();
    } catch (const std::runtime_error& error) {
      throw std::runtime_error("on " + name + ": " + error.what());
    }
  }
}

}  // namespace fanfold::kernels::test
