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

  // The card's compute capability, and NVRTC's version, as 10 * major + minor. NVRTC's targets
  // are those of 13.0 from `oldest_target` on.
  int architecture = 90;
  int nvrtc_version = 0;  // The newest.
  int oldest_target = 75;

  // Each of these three is text to look for in a kernel's source, where empty matches nothing.
  // A `faulting` kernel sets `sticky`, which fails every call. A `wrong` one writes
  // nothing; `wrong` may also be "cuBLAS", whose products then lose what TF32 would. The first two
  // start from the environment variables FAKE_CUDA_FAULTING and FAKE_CUDA_WRONG.
  std::string faulting, wrong;
  std::string spilling;  // It spills unless it is compiled for one block.
  bool sticky = false;

  // A compilation waits until this many are running at once.
  int compilations_to_gather = 0;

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
