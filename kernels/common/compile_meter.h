// Counts the work and the heap of one compile, and calls its CompilePoll.

#ifndef FANFOLD_KERNELS_COMMON_COMPILE_METER_H_
#define FANFOLD_KERNELS_COMMON_COMPILE_METER_H_

#include <algorithm>
#include <cstdint>

#include "absl/status/status.h"
#include "kernels/common/heap_bytes.h"
#include "kernels/core/device.h"

namespace fanfold::kernels {

// Not thread-safe. Once the poll has returned an error, every call returns that error. So code that
// cannot return a status may ignore one, provided that it soon reaches code that can.
class CompileMeter {
 public:
  // `poll` must outlive the meter.
  explicit CompileMeter(const CompilePoll& poll) : poll_(poll) {}
  CompileMeter(const CompileMeter&) = delete;
  CompileMeter& operator=(const CompileMeter&) = delete;

  const absl::Status& status() const { return status_; }
  int64_t bytes() const { return bytes_; }

  // Counts steps of at most about a microsecond each.
  absl::Status Work(int64_t steps = 1) {
    steps_ += steps;
    return steps_ >= kStepsPerPoll ? Poll() : status_;
  }

  // Counts heap bytes, or releases them if `bytes` is negative. Call it before allocating a large
  // block. Filling memory also counts as work, so the total never grows far between polls.
  absl::Status Hold(int64_t bytes) {
    bytes_ += bytes;
    return Work(1 + std::max<int64_t>(bytes, 0) / kBytesPerStep);
  }

  // Counts all that a finished plan owns.
  absl::Status Hold(const Plan& plan);

  absl::Status Poll();

 private:
  friend class ScopedHeap;

  static constexpr int64_t kStepsPerPoll = 512;
  static constexpr int64_t kBytesPerStep = 256;

  // An allowance for what no pass counts: its small objects, and the one term or kernel in
  // progress.
  static constexpr int64_t kUncountedBytes = 32 << 10;

  const CompilePoll& poll_;
  int64_t bytes_ = 0, steps_ = 0;
  absl::Status status_;
};

// Counts heap in a meter until the end of a scope.
class ScopedHeap {
 public:
  explicit ScopedHeap(CompileMeter& meter) : meter_(meter) {}
  ScopedHeap(const ScopedHeap&) = delete;
  ScopedHeap& operator=(const ScopedHeap&) = delete;
  ~ScopedHeap() { meter_.bytes_ -= bytes_; }

  absl::Status Hold(int64_t bytes) {
    bytes_ += bytes;
    return meter_.Hold(bytes);
  }

 private:
  CompileMeter& meter_;
  int64_t bytes_ = 0;
};

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMMON_COMPILE_METER_H_
