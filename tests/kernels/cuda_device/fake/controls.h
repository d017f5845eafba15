// What a test can do to the fake of the CUDA driver, cuBLAS and NVRTC.

#ifndef FANFOLD_TESTS_KERNELS_CUDA_DEVICE_FAKE_CONTROLS_H_
#define FANFOLD_TESTS_KERNELS_CUDA_DEVICE_FAKE_CONTROLS_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/synchronization/mutex.h"

namespace fanfold::kernels::test {

// When a stream does what was queued on it. A real one may do any of these.
enum class Timing : uint8_t {
  kLate,   // Only when the host waits for it, which shows a missing wait.
  kEarly,  // At once, which shows a buffer that is handed over while still in use.
  kMixed,  // Some stream takes a step or two at each call, by a seeded choice.
};

struct FakeControls {
  // Guards the rest, and the whole fake.
  absl::Mutex mutex;

  Timing timing = Timing::kMixed;
  int64_t capacity_bytes = int64_t{8} << 30;

  // The call that brings this to 0 fails, and is named in `failed`.
  int calls_until_failure = 0;
  std::string failed;

  // The launch that brings this to 0 faults when it runs, and sets `sticky`, which fails every
  // call. It starts from the environment variable FAKE_CUDA_FAULTING_LAUNCH.
  int launches_until_fault = 0;
  bool sticky = false;

  // A copy to the card of at least this many bytes blocks its caller, until this is raised.
  int64_t held_from_bytes = INT64_MAX;
  int held = 0;

  std::map<std::string, int> calls;  // By function.
  int64_t uploaded_bytes = 0, downloaded_bytes = 0;
  int live_handles = 0;  // Allocations, streams, events, modules and all else that is released.
};

// The fake library exports a FakeControls* under this name.
inline constexpr const char* kFakeControlsSymbol = "fanfold_fake_controls";

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_CUDA_DEVICE_FAKE_CONTROLS_H_
