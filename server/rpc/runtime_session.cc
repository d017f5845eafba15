// The Runtime service: its stream, and each unary call as a stream of one request.

#include "base/status.h"
#include "server/rpc/call_lanes.h"
#include "server/rpc/codec/call_codec.h"
#include "server/rpc/codec/lanes_codec.h"
#include "server/rpc/outbox.h"
#include "server/rpc/session.h"
#include "server/runtime/inbox.h"

namespace fanfold::server {
namespace {

// How many chunk bytes a paced client may have in flight. It ranges from Linux's default for one
// TCP connection to gRPC's largest window.
int64_t UploadWindow(int64_t memory_limit) {
  return std::clamp<int64_t>(memory_limit / 64, 4 << 20, 32 << 20);
}

// Thread-safe. The usage of each connection, which its unary calls share. gRPC tells TCP
// connections apart by their peer's address, and gives all connections to a Unix socket the same
// one.
class Connections {
 public:
  std::shared_ptr<ClientUsage> UsageOf(const std::string& peer) {
    absl::MutexLock lock(&mutex_);
    if (usages_.size() >= sweep_size_) {
      absl::erase_if(usages_, [](const auto& entry) { return entry.second.expired(); });
      sweep_size_ = 2 * usages_.size() + 64;
    }
    std::weak_ptr<ClientUsage>& known = usages_[peer];
    std::shared_ptr<ClientUsage> usage = known.lock();
    if (usage == nullptr) known = usage = std::make_shared<ClientUsage>();
    return usage;
  }

 private:
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::weak_ptr<ClientUsage>> usages_ ABSL_GUARDED_BY(mutex_);
  size_t sweep_size_ ABSL_GUARDED_BY(mutex_) = 0;
};

// A stream ends once every request is answered and the client has half-closed or the server drains.
class RuntimeSession final : public Session, public Caller {
 public:
  // `method` is the method of a unary call, and empty for Stream.
  RuntimeSession(const SessionContext& session_context, Runtime& runtime, LaneServer* lane_server,
                 std::optional<Method> method, std::shared_ptr<Connections> connections)
      : Session(session_context, method.has_value()),
        lane_server_(lane_server),
        method_(method),
        connections_(std::move(connections)),
        upload_window_(UploadWindow(runtime.info().memory_limit_bytes)),
        programs_(runtime.programs()),
        inbox_(runtime, session_context.metrics),
        outbox_(session_context.metrics) {
    is_stream = !method;
    if (is_stream) usage = std::make_shared<ClientUsage>();
  }

  ~RuntimeSession() override {
    if (is_stream) programs_.ForgetAll(*usage);
  }

 private:
  absl::StatusOr<int> Take(const grpc::ByteBuffer& frame, Clock::time_point now) override {
    if (!is_stream) return TakeUnaryFrame(frame, now);
    const auto received = arena_.New<v1::StreamRequest>();
    v1::StreamRequest& message = *received;
    wire::Chunk chunk;
    FANFOLD_RETURN_IF_ERROR(wire::ParseFrame(frame, message, chunk));
    if (message.has_lanes()) FANFOLD_RETURN_IF_ERROR(TakeLaneRequest(message.lanes()));
    for (const v1::Call& call : message.calls()) {
      if (call.lane_tag() != 0)
        FANFOLD_RETURN_IF_ERROR(CheckLaneTag(call.lane_tag(), lanes_.get()));
      FANFOLD_RETURN_IF_ERROR(Accept(call, now, std::chrono::microseconds(call.timeout_micros())));
      if (call.lane_tag() != 0) UploadOnLanes(call);
    }
    chunk_bytes_ += chunk.size();
    if (message.paced()) RaiseChunkLimit();
    if (chunk.size() > 0) inbox_.Receive(message.chunk_tag(), chunk);
    for (uint64_t tag : message.cancel()) inbox_.Cancel(tag);
    for (const std::string& token : message.forget_programs()) programs_.Forget(*usage, token);
    return message.calls_size();
  }

  absl::Status TakeLaneRequest(const v1::LaneRequest& request) {
    if (request.wanted() && lanes_ == nullptr && lane_server_ != nullptr) {
      absl::MutexLock lock(&mutex_);
      lanes_ = StreamLanes::Create(*lane_server_, StreamKind::kCalls, upload_window_, /*peers=*/1,
                                   StreamEvents());
      outbox_.AttachLanes(lanes_.get());
    }
    return OpenLanes(request, lanes_.get());
  }

  void UploadOnLanes(const v1::Call& call) {
    const std::shared_ptr<Request> request = inbox_.FindUnstarted(call.tag());
    if (request != nullptr && request->upload().missing_bytes() > 0) {
      ReceiveOnLanes(lanes_, call.lane_tag(), *request,
                     [this, alive = weak_from_this(), upload = std::weak_ptr(request)] {
                       if (const std::shared_ptr<Session> self = alive.lock())
                         Post([this, upload] { inbox_.OnUploaded(upload.lock()); });
                     });
    }
    lanes_->FinishAnnouncing(call.lane_tag());
  }

  // Lets a paced client send more. The limit rises by at least a quarter of the window, since each
  // rise may cost a message.
  void RaiseChunkLimit() {
    if (chunk_bytes_ + upload_window_ < chunk_limit_ + upload_window_ / 4) return;
    chunk_limit_ = chunk_bytes_ + upload_window_;
    absl::MutexLock lock(&mutex_);
    outbox_.SetChunkLimit(chunk_limit_);
  }

  absl::StatusOr<int> TakeUnaryFrame(const grpc::ByteBuffer& frame, Clock::time_point now) {
    usage = connections_->UsageOf(context_.peer());
    const auto call = arena_.New<v1::Call>();
    const auto* field =
        v1::Call::descriptor()->FindFieldByNumber(v1::Call::kRun + static_cast<int>(*method_));
    wire::Chunk unused;
    FANFOLD_RETURN_IF_ERROR(wire::ParseFrame(
        frame, *v1::Call::GetReflection()->MutableMessage(call.get(), field), unused));
    const auto timeout =
        std::chrono::ceil<std::chrono::microseconds>(std::min<std::chrono::nanoseconds>(
            context_.deadline() - std::chrono::system_clock::now(), std::chrono::years(2)));
    FANFOLD_RETURN_IF_ERROR(Accept(*call, now, std::max(timeout, std::chrono::microseconds(1))));
    return 1;
  }

  absl::Status Accept(const v1::Call& call, Clock::time_point now,
                      std::chrono::microseconds timeout) {
    const Clock::time_point deadline = DeadlineAfter(now, timeout);
    next_deadline_ = std::min(next_deadline_, deadline);
    return AcceptCall(call, {shared_from_this(), this}, now, deadline, inbox_,
                      CountDenial(CheckAllowed(call, scope_)));
  }

  void OnFinished(std::shared_ptr<Request> request) override {
    absl::MutexLock lock(&mutex_);
    inbox_.Forget(request->origin().tag);
    if (failure_.ok()) outbox_.Add(std::move(request));
    Advance();
  }

  void OnAbandoned(const absl::Status& why) override {
    {
      absl::MutexLock lock(&mutex_);
      outbox_.Clear();
    }
    inbox_.StopAll(absl::CancelledError(why.message()));
    if (lanes_ != nullptr) lanes_->Close();
  }

  std::optional<absl::Status> Ending(bool half_closed) const override {
    if (!(half_closed || (is_stream && session_context_.draining)) || working())
      return std::nullopt;
    // A client gives up on its call socket when its stream ends.
    if (is_stream && session_context_.draining && session_context_.socket_calls > 0)
      return std::nullopt;
    if (lanes_ != nullptr && lanes_->group().open_sends() > 0) return std::nullopt;
    return half_closed ? absl::OkStatus() : absl::UnavailableError("the server is stopping");
  }

  absl::StatusOr<grpc::ByteBuffer> NextFrame() override {
    return is_stream ? outbox_.NextStreamFrame() : outbox_.TakeUnaryFrame();
  }

  void OnHalfClosed() override { inbox_.EndUploads(); }
  Clock::time_point Expire(Clock::time_point now) override { return inbox_.Expire(now); }
  size_t unsent() const override { return outbox_.size(); }
  bool working() const override { return !inbox_.empty(); }
  bool owed_bytes() const override { return inbox_.uploading(); }

  LaneServer* const lane_server_;  // Null if the server offers no lanes.
  const std::optional<Method> method_;
  const std::shared_ptr<Connections> connections_;
  const int64_t upload_window_;
  KeptPrograms& programs_;
  std::shared_ptr<StreamLanes> lanes_;  // Null until the client asks. Set with mutex_ held.
  MessageArena arena_;
  Inbox inbox_;
  Outbox outbox_;  // Guarded by mutex_.
  int64_t chunk_bytes_ = 0, chunk_limit_ = 0;
};

}  // namespace

std::vector<Handler> RuntimeHandlers(Runtime& runtime, LaneServer* lanes) {
  const auto connections = std::make_shared<Connections>();
  std::vector<Handler> handlers;
  for (size_t i = 0; i <= kMethodNames.size(); ++i) {
    const auto method =
        i < kMethodNames.size() ? std::optional(static_cast<Method>(i)) : std::nullopt;
    handlers.push_back(
        {method ? std::string(kMethodNames[i]) : "Stream",
         [&runtime, lanes, method, connections](const SessionContext& session_context) {
           return std::make_shared<RuntimeSession>(session_context, runtime, lanes, method,
                                                   connections);
         }});
  }
  return handlers;
}

}  // namespace fanfold::server
