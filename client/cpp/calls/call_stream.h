// One Runtime.Stream call, which carries all of a client's calls to one server until it breaks.

#ifndef FANFOLD_CLIENT_CPP_CALLS_CALL_STREAM_H_
#define FANFOLD_CLIENT_CPP_CALLS_CALL_STREAM_H_

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>

#include "client/cpp/calls/call_attempt.h"
#include "client/cpp/calls/call_queue.h"
#include "client/cpp/transport/bidi_call.h"

namespace fanfold::internal {

// How an attempt at a call ended.
struct AttemptOutcome {
  std::optional<Error> error;
  // Whether the server may have seen the call, and whether it said what became of it.
  bool sent = true;
  bool answered = true;
};

// Thread-safe unless a method says otherwise.
class CallStream final : public BidiCall {
 public:
  // What the streams of a client have in common. It outlives them.
  struct Shared {
    EventLoop& loop;
    Memory& memory;
    size_t calls_per_message;
    // Called on the poller at the end of each attempt whose call is not yet done.
    std::function<void(const std::shared_ptr<Call>&, AttemptOutcome)> settle;
  };

  explicit CallStream(const Shared& shared);

  // When it last ended, or said that its server is stopping.
  Clock::time_point failed_at() const { return failed_at_; }

  // Whether it takes no more calls, for either of those reasons.
  bool failed() const { return ended() || failed_at() != Clock::time_point(); }

  // Returns false, having done nothing, if the stream has failed.
  bool Send(std::unique_ptr<CallAttempt> attempt);

  // Stops the work on a tag. Returns true if its call will be settled all the same, when the server
  // answers. On the poller only.
  bool Cancel(uint64_t tag);

 private:
  bool HasMessage() const override { return queue_.HasMessage(); }
  grpc::ByteBuffer NextMessage() override { return queue_.NextMessage(); }
  bool ExpectsMessage() const override { return !attempts_.empty(); }
  void Deliver(const grpc::ByteBuffer& frame) override;
  void OnEnded(const Error& error) override;

  // Lets `step` work on the tag's attempt, and settles the call if it is then whole or has failed.
  template <typename Step>
  void Advance(uint64_t tag, Step step);
  std::unique_ptr<CallAttempt> Remove(uint64_t tag);

  // For a server that is stopping: takes no more calls, and half-closes after the uploads.
  void Drain();

  const Shared& shared_;
  std::atomic<Clock::time_point> failed_at_;

  // Under the link's lock. Only the poller removes an attempt, so it may use one without it.
  std::unordered_map<uint64_t, std::unique_ptr<CallAttempt>> attempts_;
  CallQueue queue_;
  bool flush_posted_ = false;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CALLS_CALL_STREAM_H_
