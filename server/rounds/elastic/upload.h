// Receiving an elastic contribution whole, and refusing a step's deltas if they are not finite.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_UPLOAD_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_UPLOAD_H_

#include <functional>
#include <vector>

#include "server/rounds/core/contribution.h"

namespace fanfold::server {

// Gives data to the contribution's tensors that its source already holds whole, and checks them.
// INVALID_ARGUMENT, naming the tensor, if a delta is not finite. Only a step whose weight is above
// 0 is checked.
absl::Status AdoptWholeTensors(Contribution& contribution);

// Fills the contribution's other tensors from its source. Deltas are checked in the same way, as
// they arrive and are still in the processor's cache. Needs the job's lock.
class Upload {
 public:
  // Gives memory to the tensors that have no data, and opens the source.
  static absl::StatusOr<Upload> Start(Contribution& contribution, kernels::BufferPool& pool,
                                      std::function<void()> on_progress);

  // Takes the slices that have arrived. After a failure the contribution must not count.
  absl::Status TakeArrived(const Contribution& contribution);
  bool done() const { return cursor_.done(); }

 private:
  explicit Upload(SliceCursor cursor) : cursor_(std::move(cursor)) {}

  SliceCursor cursor_;
};

// Gives memory to the tensors that have no data, or to none if there is no room for all.
absl::Status AllocateItems(Contribution& contribution, kernels::BufferPool& pool);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_UPLOAD_H_
