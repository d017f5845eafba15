// Receiving an elastic contribution whole, and measuring a step's deltas as they arrive.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_UPLOAD_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_UPLOAD_H_

#include <functional>
#include <optional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/rounds/elastic/held_contribution.h"

namespace fanfold::server {

// Gives data to the contribution's tensors that its source already holds whole, and checks them.
// INVALID_ARGUMENT, naming the tensor, if a delta is not finite. Only a step whose weight is above
// 0 is checked.
absl::Status AdoptWholeTensors(Contribution& contribution);

// Fills the contribution's other tensors from its source. Deltas are checked in the same way, as
// they arrive and are still in the processor's cache. Thread-safe, and needs no job's lock, so that
// workers' uploads do not wait for each other.
class Upload {
 public:
  // Opens the source.
  Upload(HeldContribution held, kernels::BufferPool& pool, std::function<void()> on_progress);

  // Takes the slices that have arrived. Returns nothing while more must come. After a failure the
  // contribution must not count.
  std::optional<absl::Status> TakeArrived();

  // Call it once, after TakeArrived has returned success.
  HeldContribution Finish();

  int64_t bytes() const { return bytes_; }

 private:
  absl::Status Take(const Slice& slice) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  int64_t bytes_ = 0;

  absl::Mutex mutex_;
  HeldContribution held_ ABSL_GUARDED_BY(mutex_);
  SliceCursor cursor_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::vector<long double> squares_ ABSL_GUARDED_BY(mutex_);  // Their sum, for each tensor.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_UPLOAD_H_
