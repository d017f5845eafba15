// What a stream has yet to write, and how that is cut into messages.

#ifndef FANFOLD_CLIENT_CPP_OUTBOX_H_
#define FANFOLD_CLIENT_CPP_OUTBOX_H_

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <deque>
#include <vector>

#include "client/cpp/exchange.h"

namespace fanfold::internal {

// A message takes the waiting calls, then one chunk, from each upload in turn. So a small call
// waits for a chunk, not for a tensor. Not thread-safe.
class Outbox {
 public:
  explicit Outbox(size_t calls_per_message) : calls_per_message_(calls_per_message) {}

  bool HasMessage() const { return !calls_.empty() || CanUpload() || !cancels_.empty(); }

  // Whether more calls would not fit in the next message.
  bool full() const { return calls_.size() >= calls_per_message_; }

  // The exchange must live until it is sent and uploaded, or removed.
  void Add(Exchange& exchange) { calls_.push_back(&exchange); }
  void Remove(Exchange& exchange);

  // The tag's call must have been sent.
  void AddCancel(uint64_t tag) { cancels_.push_back(tag); }

  // StreamResponse.chunk_limit.
  void SetChunkLimit(uint64_t limit) { chunk_limit_ = limit; }

  // From now on nothing waits for the server, so the stream may half-close once there is no
  // message.
  void StopPacing() { paced_ = false; }

  // Requires HasMessage(). Marks the exchanges in it as sent.
  grpc::ByteBuffer NextMessage();

 private:
  bool CanUpload() const { return !uploads_.empty() && (!paced_ || chunk_bytes_ < chunk_limit_); }
  grpc::Slice TakeCalls();

  const size_t calls_per_message_;
  std::deque<Exchange*> calls_;
  std::deque<Exchange*> uploads_;
  std::vector<uint64_t> cancels_;
  bool paced_ = true;
  uint64_t chunk_bytes_ = 0;
  uint64_t chunk_limit_ = UINT64_MAX;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_OUTBOX_H_
