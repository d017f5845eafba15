// How large a reply will be, known before the request changes anything.

#ifndef FANFOLD_SERVER_RUNTIME_REPLY_SIZE_H_
#define FANFOLD_SERVER_RUNTIME_REPLY_SIZE_H_

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/runtime/calls.h"

namespace fanfold::server {

// A reply up to this size takes nothing from the memory budget, so a full server can still answer.
inline constexpr int64_t kLargestUncountedReply = 16 << 10;

// An upper bound on the message that carries a reply's tensors.
class ReplySize {
 public:
  ReplySize(bool as_lists, bool on_stream) : as_lists_(as_lists), on_stream_(on_stream) {}

  // Each fails if the message would pass the protocol's limit. Neither reads the tensor's data.
  absl::Status AddOutput(const OutputTensor& output);
  absl::Status AddHeader(std::string_view name, const kernels::Tensor& tensor);

  // The bound leaves out the up to 1 MiB of small raw tensors that a stream sends in the message.
  int64_t bytes() const { return bytes_; }

 private:
  const bool as_lists_, on_stream_;
  int64_t bytes_ = 0;
};

// The memory that an explanation holds until it is sent. Fails if it would not fit in a message.
absl::StatusOr<int64_t> ExplanationReplyBytes(const kernels::Explanation& explanation);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RUNTIME_REPLY_SIZE_H_
