// Receiving an elastic contribution, and refusing a step's deltas if they are not finite.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_UPLOAD_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_UPLOAD_H_

#include <vector>

#include "base/chunk_receiver.h"
#include "server/rounds/core/contribution.h"

namespace fanfold::server {

// INVALID_ARGUMENT, naming the tensor, if a delta that came inside its contribution is not finite.
// Only a step whose weight is above 0 is checked.
absl::Status CheckHeldDeltas(const Contribution& contribution);

// Fills a contribution's chunked tensors. Deltas are checked as above, chunk by chunk, while they
// are in the processor's cache. Not thread-safe.
class Upload {
 public:
  // Expects no bytes.
  Upload() = default;

  // The caller must have given the tensors their memory, and must keep that while chunks come.
  explicit Upload(const Contribution& contribution);

  size_t missing_bytes() const { return receiver_.missing_bytes(); }

  // After a failure the contribution must not count.
  absl::Status Receive(base::ChunkSource& chunk);

 private:
  base::ChunkReceiver receiver_;
  std::vector<NamedTensor> deltas_;  // Empty if nothing is to be checked.
  size_t next_delta_ = 0;
  int64_t next_element_ = 0;
  int64_t unchecked_bytes_ = 0;  // A chunk may end inside an element.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_UPLOAD_H_
