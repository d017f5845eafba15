// Including this turns off Abseil's deadlock detection for the process, where it is unsound.
//
// Debian builds Abseil with detection on. From Abseil 20240116, code built with NDEBUG, as gRPC is,
// no longer tells the detector when it destroys a mutex. A new mutex at the same address then
// inherits the old one's lock order, and the detector aborts a correct program.

#ifndef FANFOLD_BASE_DEADLOCK_DETECTION_H_
#define FANFOLD_BASE_DEADLOCK_DETECTION_H_

#include "absl/synchronization/mutex.h"

#if ABSL_LTS_RELEASE_VERSION >= 20240116
namespace fanfold::base {

// This is set before main, so a program can still choose otherwise.
[[maybe_unused]] inline const bool kDeadlockDetectionIsOff = [] {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  return true;
}();

}  // namespace fanfold::base
#endif

#endif  // FANFOLD_BASE_DEADLOCK_DETECTION_H_
