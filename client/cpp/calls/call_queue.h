// What a stream has yet to write, and how that is cut into messages.

#ifndef FANFOLD_CLIENT_CPP_CALLS_CALL_QUEUE_H_
#define FANFOLD_CLIENT_CPP_CALLS_CALL_QUEUE_H_

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <deque>
#include <vector>

#include "client/cpp/calls/call_attempt.h"

namespace fanfold::internal {

// A message holds the waiting calls and then one chunk. Uploads take turns to give that chunk. So a
// small call waits behind one chunk, and not behind a whole tensor. It does no I/O. Not
// thread-safe.
class CallQueue {
 public:
  explicit CallQueue(size_t calls_per_message) : calls_per_message_(calls_per_message) {}

  bool HasMessage() const { return !calls_.empty() || CanUpload() || !cancels_.empty(); }

  // Whether more calls would not fit in the next message.
  bool full() const { return calls_.size() >= calls_per_message_; }

  // The attempt must live until it is sent and uploaded, or removed.
  void Add(CallAttempt& attempt) { calls_.push_back(&attempt); }
  void Remove(CallAttempt& attempt);

  // The tag's call must have been sent.
  void AddCancel(uint64_t tag) { cancels_.push_back(tag); }

  // StreamResponse.chunk_limit.
  void SetChunkLimit(uint64_t limit) { chunk_limit_ = limit; }

  // Stops obeying the chunk limit. HasMessage is then false only when all has been written, so the
  // stream may half-close.
  void StopPacing() { paced_ = false; }

  // Requires HasMessage(). Marks the attempts in the message as sent.
  grpc::ByteBuffer NextMessage();

 private:
  bool CanUpload() const { return !uploads_.empty() && (!paced_ || chunk_bytes_ < chunk_limit_); }
  grpc::Slice TakeCalls();

  const size_t calls_per_message_;
  std::deque<CallAttempt*> calls_;
  std::deque<CallAttempt*> uploads_;
  std::vector<uint64_t> cancels_;
  bool paced_ = true;
  uint64_t chunk_bytes_ = 0;
  uint64_t chunk_limit_ = UINT64_MAX;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CALLS_CALL_QUEUE_H_
