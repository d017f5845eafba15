// One RPC: a stream, or a unary call served as a stream of one request.

#ifndef FANFOLD_SERVER_RPC_SESSION_H_
#define FANFOLD_SERVER_RPC_SESSION_H_

#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>

#include <optional>

#include "server/rpc/inbox.h"
#include "server/rpc/outbox.h"

namespace fanfold::server {

// Belongs to one completion queue, whose thread calls everything but OnFinished. It reads while its
// replies are being read, and ends when the client has half-closed or the server drains, and
// nothing is owed; or at once when the client goes or breaks the protocol.
class Session final : public Caller, public std::enable_shared_from_this<Session> {
 public:
  // A completion queue's tag.
  struct Event {
    enum class Kind : uint8_t { kArrived, kRead, kWritten, kClosed };
    Session* session;
    Kind kind;
  };

  using Stream = grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  // `method` is the unary call's, or nothing for the stream.
  Session(Services& services, std::optional<Method> method);

  // For the request that waits for this session's RPC.
  grpc::ServerContext& context() { return context_; }
  Stream& stream() { return stream_; }
  Event& arrived() { return arrived_; }
  std::optional<Method> method() const { return method_; }

  // For kRead. Returns how many calls the message held. Their replies gather until Uncork, which
  // should follow a Scheduler::Dispatch.
  int TakeMessage(bool ok);
  void Uncork();

  // Asks for the next message without waiting for Uncork.
  void ReadOn();

  // For the other events.
  void Handle(Event::Kind kind, bool ok);

  // Expires requests, and ends a session that has stalled or should drain.
  void Tick(Clock::time_point now);

  // When Tick is next needed for a deadline.
  Clock::time_point next_deadline() const { return next_deadline_; }

  // Whether no event and no request is outstanding.
  bool ended() const;

  void OnFinished(std::shared_ptr<Request> request) override;

 private:
  absl::Status TakeStreamFrame(Clock::time_point now);
  absl::Status TakeUnaryFrame(Clock::time_point now);
  absl::Status Accept(const v1::Call& call, Clock::time_point now,
                      std::chrono::microseconds timeout);
  void Abandon(const absl::Status& why);

  // Starts whichever of a write, a read and the finish is due.
  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Read() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Write() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Services& services_;
  const std::optional<Method> method_;
  grpc::ServerContext context_;
  Stream stream_{&context_};
  Event arrived_{this, Event::Kind::kArrived}, read_{this, Event::Kind::kRead};
  Event written_{this, Event::Kind::kWritten}, closed_{this, Event::Kind::kClosed};

  grpc::ByteBuffer frame_;
  MessageArena arena_;
  Inbox inbox_;
  Clock::time_point next_deadline_ = Clock::time_point::max();
  int calls_taken_ = 0;  // From the current message.
  bool awaited_ = true;  // No RPC has arrived yet.

  mutable absl::Mutex mutex_;
  Outbox outbox_ ABSL_GUARDED_BY(mutex_);
  bool open_ ABSL_GUARDED_BY(mutex_) = false;  // Between kArrived and kClosed.
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool corked_ ABSL_GUARDED_BY(mutex_) = false;
  bool reads_ended_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point last_read_ = Clock::now();
  Clock::time_point write_started_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_SESSION_H_
