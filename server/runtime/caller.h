// The source of requests, and what it holds of the queue and the memory.

#ifndef FANFOLD_SERVER_RUNTIME_CALLER_H_
#define FANFOLD_SERVER_RUNTIME_CALLER_H_

#include <atomic>
#include <memory>
#include <span>

#include "server/scheduler/scheduler.h"

namespace fanfold::server {

class Request;

// What one client is using. A client is a stream, or all the unary calls of one connection.
struct ClientUsage {
  Scheduler::ClientQueue queue;
  std::atomic<int64_t> held_bytes = 0;  // Its uploads, and its results until they are sent.
};

// Pool memory for one reply's message, which counts as the client's while it lives.
class ReplyMemory {
 public:
  ReplyMemory(std::shared_ptr<ClientUsage> usage, kernels::Buffer buffer, int64_t size)
      : usage_(std::move(usage)), buffer_(std::move(buffer)), size_(size) {
    usage_->held_bytes += size_;
  }
  ReplyMemory(const ReplyMemory&) = delete;
  ~ReplyMemory() { usage_->held_bytes -= size_; }

  std::span<std::byte> bytes() const { return {buffer_.get(), static_cast<size_t>(size_)}; }

 private:
  const std::shared_ptr<ClientUsage> usage_;
  const kernels::Buffer buffer_;
  const int64_t size_;
};

// One stream or unary call, which submits requests and sends their replies.
class Caller {
 public:
  virtual ~Caller() = default;

  // Called once for each request, on any thread.
  virtual void OnFinished(std::shared_ptr<Request> request) = 0;

  bool is_stream = false;               // Only a stream can carry chunks.
  std::shared_ptr<ClientUsage> usage;   // Must be set before the caller's first request.
  int64_t max_reply_bytes = INT64_MAX;  // A call socket has a limit below that of a message.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RUNTIME_CALLER_H_
