// The device under test. The rest of the suite knows it only through these.

#ifndef FANFOLD_TESTS_KERNELS_SUPPORT_DEVICE_H_
#define FANFOLD_TESTS_KERNELS_SUPPORT_DEVICE_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/core/device.h"

namespace fanfold::kernels::test {

// Whether the environment variable FANFOLD_TEST_DEVICE is `cuda`, or `cuda-or-skip`, under which a
// machine with no card exits with 77. Otherwise the CPU is tested.
bool TestsCuda();

// Keep one at a time: the thread limits of CPU devices that live together combine to the lowest.
std::unique_ptr<Device> MakeTestDevice(int threads = 2);

struct Target {
  int64_t mask;  // Highway's.
  std::string name;
};

// The instruction sets that OnEveryTarget takes on a machine with these of Highway's targets.
std::vector<Target> FindTargets(int64_t supported);

// Calls `body` once with each of the device's instruction sets that this machine has, best first.
// Failures inside it name the set.
void OnEveryTarget(const std::function<void()>& body);

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_SUPPORT_DEVICE_H_
