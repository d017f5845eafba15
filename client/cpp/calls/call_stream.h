// One Runtime.Stream call, which carries all of a client's calls to one server until it breaks.

#ifndef FANFOLD_CLIENT_CPP_CALLS_CALL_STREAM_H_
#define FANFOLD_CLIENT_CPP_CALLS_CALL_STREAM_H_

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>

#include "client/cpp/calls/call_attempt.h"
#include "client/cpp/calls/call_queue.h"
#include "client/cpp/transport/bidi_call.h"
#include "client/cpp/transport/call_socket.h"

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
  // The event loop, memory and settings that all of a client's streams use. It outlives them.
  struct Shared {
    EventLoop& loop;
    Memory& memory;
    size_t calls_per_message;
    // Whether the server's Info lists lanes.
    bool wants_lanes;
    // Called on the poller at the end of each attempt whose call is not yet done.
    std::function<void(const std::shared_ptr<Call>&, AttemptOutcome)> settle;
  };

  // `call_socket` is null unless the server is on this host.
  CallStream(const Shared& shared, std::unique_ptr<CallSocket> call_socket);

  // When the stream ended, or its server said that it is stopping. Zero if neither has happened.
  Clock::time_point failed_at() const { return failed_at_; }

  // Whether the stream has ended or its server is stopping. It then takes no more calls.
  bool failed() const { return ended() || failed_at() != Clock::time_point(); }

  KeptPrograms& programs() { return programs_; }

  // Makes the attempt on this thread, through the call socket. Returns nothing if it should be sent
  // on the stream.
  std::optional<AttemptOutcome> RunHere(CallAttempt& attempt);

  // Returns false, having done nothing, if the stream has failed.
  bool Send(std::unique_ptr<CallAttempt> attempt);

  // Cancels the attempt with this tag. Returns true if the server has yet to answer it, in which
  // case that answer settles the call. On the poller only.
  bool Cancel(uint64_t tag);

  // As Cancel, and also gives up on a result that is still arriving. Once this returns, the stream
  // no longer touches the call's tensors.
  bool Withdraw(uint64_t tag);

 private:
  bool HasMessage() const override { return queue_.HasMessage() || lanes().has_request(); }
  grpc::ByteBuffer NextMessage() override;
  bool ExpectsMessage() const override { return !attempts_.empty() || lanes().opening(); }
  void Deliver(const grpc::ByteBuffer& frame) override;
  void OnEnded(const Error& error) override;
  void OnLanesChanged() override;
  void OnTransferDone(uint64_t tag) override;

  // These three require the lock. Unqueue stops whatever the attempt has yet to write.
  bool MustWaitForLanes(const CallAttempt& attempt) const;
  void Enqueue(CallAttempt& attempt);
  void Unqueue(CallAttempt& attempt);

  // Calls step(attempt) for the tag, and settles the call if its reply is then complete or it has
  // failed.
  template <typename Step>
  void Advance(uint64_t tag, Step step);
  std::unique_ptr<CallAttempt> Remove(uint64_t tag);

  // For a server that is stopping: takes no more calls, and half-closes after the uploads.
  void Drain();
  void HalfCloseIfDrained();

  const Shared& shared_;
  std::atomic<Clock::time_point> failed_at_;
  KeptPrograms programs_;
  const std::unique_ptr<CallSocket> call_socket_;

  // Guarded by BidiCall's lock. Only the poller removes an attempt, so the poller may use one
  // without the lock.
  std::unordered_map<uint64_t, std::unique_ptr<CallAttempt>> attempts_;
  CallQueue queue_;
  // The attempts that wait for the first lanes, in order.
  std::deque<CallAttempt*> held_;
  // The queued attempts whose lane upload starts once they are sent, in order.
  std::deque<CallAttempt*> unannounced_;
  bool flush_posted_ = false;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CALLS_CALL_STREAM_H_
