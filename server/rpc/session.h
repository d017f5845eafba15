// One RPC, as a stream of frames in each direction. A unary call is a stream of one frame each way.

#ifndef FANFOLD_SERVER_RPC_SESSION_H_
#define FANFOLD_SERVER_RPC_SESSION_H_

#include <grpcpp/alarm.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/metrics/metrics.h"
#include "server/security/tokens.h"
#include "server/transport/lanes/stream_lanes.h"

namespace fanfold::server {

// The parts of the server that every session uses.
struct SessionContext {
  Metrics& metrics;
  const Tokens* tokens;  // Null if clients need none.
  const std::atomic<bool>& draining;
  std::atomic<int>& socket_calls;  // The open runs on call sockets.
};

// The state machine of one RPC. It belongs to one Poller, whose thread calls all public methods. It
// pauses reading while the client leaves too many replies unread. The RPC ends when the subclass
// gives a final status, or at once if the client disconnects, breaks the protocol or lacks a token.
class Session : public std::enable_shared_from_this<Session> {
 public:
  // A completion queue's tag.
  struct Event {
    enum class Kind : uint8_t { kArrived, kRead, kWritten, kClosed, kPosted };
    Session* session;
    Kind kind;
  };

  using Stream = grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  Session(const SessionContext& session_context, bool unary);
  virtual ~Session() = default;

  // The queue of its poller.
  void set_queue(grpc::CompletionQueue& queue) { queue_ = &queue; }

  // gRPC fills these in when the RPC arrives.
  grpc::ServerContext& context() { return context_; }
  Stream& stream() { return stream_; }
  Event& arrived() { return arrived_; }

  // Handles kRead, and returns how many runtime requests the message held. It corks the session:
  // replies are held until Uncork, so that those of one batch share a message.
  int TakeMessage(bool ok);
  void Uncork();

  // Starts the next read without waiting for Uncork.
  void ReadOn();

  // Handles every event but kRead.
  void Handle(Event::Kind kind, bool ok);

  // Expires requests, and ends a session that has stalled or should drain.
  void Tick(Clock::time_point now);

  // The earliest deadline of a request, by which Tick must be called.
  Clock::time_point next_deadline() const { return next_deadline_; }

  // Whether no event and no request is outstanding, so that the session can be destroyed.
  bool ended() const;

 protected:
  // These five are called without `mutex_`. Take handles one message and returns as TakeMessage
  // does; its failure ends the RPC. Expire returns the next deadline.
  virtual absl::StatusOr<int> Take(const grpc::ByteBuffer& frame, Clock::time_point now) = 0;
  virtual void OnHalfClosed() {}
  virtual void OnWritten() {}
  virtual void OnAbandoned(const absl::Status& /*why*/) {}
  virtual Clock::time_point Expire(Clock::time_point /*now*/) { return Clock::time_point::max(); }

  // The other virtual methods are called with `mutex_` held. NextFrame requires that unsent() > 0,
  // and its failure ends the RPC.
  virtual size_t unsent() const = 0;
  virtual absl::StatusOr<grpc::ByteBuffer> NextFrame() = 0;

  // The final status of a stream, or nothing if the stream should stay open.
  virtual std::optional<absl::Status> Ending(bool /*half_closed*/) const { return std::nullopt; }

  // Whether work is in progress that will call back into the session.
  virtual bool working() const { return false; }

  // Whether the server is waiting for bytes from the client, so that silence counts as a stall.
  virtual bool owed_bytes() const { return false; }

  // Whether the client needs a token, on a server that has any.
  virtual bool needs_token() const { return true; }

  // Starts whichever of a write, a read and the finish is due. Any thread may call it.
  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Has the poller's thread run `work`, unless the RPC closes first. Any thread may call it.
  void Post(std::function<void()> work) ABSL_LOCKS_EXCLUDED(mutex_);

  // Events that reach this session for as long as it exists.
  StreamLanes::Events StreamEvents();

  // Returns the status, and counts it if it refuses the client's token.
  absl::Status CountDenial(absl::Status status) const;

  const SessionContext session_context_;
  Scope scope_;  // What the client's token allows. It is set before the first Take.
  grpc::ServerContext context_;
  Clock::time_point next_deadline_ = Clock::time_point::max();
  mutable absl::Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);

 private:
  absl::Status Authenticate();
  void Abandon(const absl::Status& why);
  void RunPosted();
  void Read() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Write() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const bool unary_;
  Stream stream_{&context_};
  Event arrived_{this, Event::Kind::kArrived}, read_{this, Event::Kind::kRead};
  Event written_{this, Event::Kind::kWritten}, closed_{this, Event::Kind::kClosed};
  Event posted_{this, Event::Kind::kPosted};
  grpc::CompletionQueue* queue_ = nullptr;
  grpc::ByteBuffer frame_;
  std::atomic<Clock::time_point> last_read_ = Clock::now();  // On the stream or on a lane.
  bool awaited_ = true;                                      // True until the RPC arrives.

  bool open_ ABSL_GUARDED_BY(mutex_) = false;  // Between kArrived and kClosed.
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool corked_ ABSL_GUARDED_BY(mutex_) = false;
  bool reads_ended_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point write_started_ ABSL_GUARDED_BY(mutex_);

  // While there is work, the alarm has put a kPosted event in the queue.
  std::vector<std::function<void()>> posted_work_ ABSL_GUARDED_BY(mutex_);
  std::optional<grpc::Alarm> alarm_ ABSL_GUARDED_BY(mutex_);
};

// A method of a service, and the factory of its sessions.
struct Handler {
  std::string method;
  std::function<std::shared_ptr<Session>(const SessionContext&)> make;
};

class Runtime;
struct RoundsServices;

// These are defined in runtime_session.cc, rounds_session.cc and health_session.cc.
std::vector<Handler> RuntimeHandlers(Runtime& runtime, LaneServer* lanes);
std::vector<Handler> RoundsHandlers(RoundsServices& services);
std::vector<Handler> HealthHandlers();

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_SESSION_H_
