#include "server/rpc/session.h"

#include "base/status.h"

namespace fanfold::server {
namespace {

// Reading pauses while this many replies wait.
constexpr size_t kMostUnsent = 1024;

// A client that moves nothing for this long loses its stream, and the memory that it holds.
constexpr std::chrono::seconds kLongestStall{60};

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

}  // namespace

Session::Session(Services& services, std::optional<Method> method)
    : services_(services), method_(method), inbox_(services), outbox_(services.metrics) {
  is_stream = !method;
  context_.AsyncNotifyWhenDone(&closed_);
}

void Session::Handle(Event::Kind kind, bool ok) {
  if (kind == Event::Kind::kClosed || (kind == Event::Kind::kWritten && !ok))
    Abandon(absl::CancelledError("the client has gone"));
  absl::MutexLock lock(&mutex_);
  if (kind == Event::Kind::kWritten) {
    writing_ = false;
  } else {
    awaited_ = false;
    last_read_ = Clock::now();
    open_ = kind == Event::Kind::kArrived && ok;
  }
  Advance();
}

int Session::TakeMessage(bool ok) {
  last_read_ = Clock::now();
  bool wanted = false;
  {
    absl::MutexLock lock(&mutex_);
    corked_ = true;
    wanted = failure_.ok() && !finished_;
  }
  absl::Status status;
  if (!ok) {
    inbox_.EndUploads();
    if (!is_stream) status = base::Invalid("the call ended before its request");
  } else if (wanted) {
    services_.metrics.CountBytes(Traffic::kWireIn, frame_.Length());
    status = is_stream ? TakeStreamFrame(last_read_) : TakeUnaryFrame(last_read_);
  }
  frame_.Clear();
  if (!status.ok()) Abandon(status);

  absl::MutexLock lock(&mutex_);
  reading_ = false;
  reads_ended_ = !ok || !is_stream;
  return std::exchange(calls_taken_, 0);
}

void Session::ReadOn() {
  absl::MutexLock lock(&mutex_);
  Read();
}

void Session::Uncork() {
  absl::MutexLock lock(&mutex_);
  corked_ = false;
  Advance();
}

absl::Status Session::TakeStreamFrame(Clock::time_point now) {
  auto& message = arena_.Fresh<v1::StreamRequest>();
  wire::Chunk chunk;
  FANFOLD_RETURN_IF_ERROR(wire::ParseFrame(frame_, message, chunk));
  for (const v1::Call& call : message.calls())
    FANFOLD_RETURN_IF_ERROR(Accept(call, now, std::chrono::microseconds(call.timeout_micros())));
  if (chunk.size() > 0) inbox_.Receive(message.chunk_tag(), chunk);
  for (uint64_t tag : message.cancel()) inbox_.Cancel(tag);
  return absl::OkStatus();
}

absl::Status Session::TakeUnaryFrame(Clock::time_point now) {
  auto& call = arena_.Fresh<v1::Call>();
  const auto* field =
      v1::Call::descriptor()->FindFieldByNumber(v1::Call::kRun + static_cast<int>(*method_));
  wire::Chunk unused;
  FANFOLD_RETURN_IF_ERROR(
      wire::ParseFrame(frame_, *v1::Call::GetReflection()->MutableMessage(&call, field), unused));
  const auto timeout =
      std::chrono::ceil<std::chrono::microseconds>(std::min<std::chrono::nanoseconds>(
          context_.deadline() - std::chrono::system_clock::now(), std::chrono::years(2)));
  return Accept(call, now, std::max(timeout, std::chrono::microseconds(1)));
}

absl::Status Session::Accept(const v1::Call& call, Clock::time_point now,
                             std::chrono::microseconds timeout) {
  const bool limited = timeout.count() > 0 && timeout < std::chrono::years(1);
  const Clock::time_point deadline = limited ? now + timeout : Clock::time_point::max();
  next_deadline_ = std::min(next_deadline_, deadline);
  ++calls_taken_;
  return inbox_.Accept(call, shared_from_this(), now, deadline);
}

void Session::Abandon(const absl::Status& why) {
  {
    absl::MutexLock lock(&mutex_);
    failure_.Update(why);
    outbox_.Clear();
  }
  inbox_.StopAll(absl::CancelledError(why.message()));
}

void Session::OnFinished(std::shared_ptr<Request> request) {
  absl::MutexLock lock(&mutex_);
  inbox_.Forget(request->origin().tag);
  if (failure_.ok()) outbox_.Add(std::move(request));
  Advance();
}

void Session::Tick(Clock::time_point now) {
  if (next_deadline_ <= now) next_deadline_ = inbox_.Expire(now);
  absl::MutexLock lock(&mutex_);
  const bool awaits_bytes = reading_ && (inbox_.uploading() || !is_stream);
  if (open_ && ((writing_ && now - write_started_ > kLongestStall) ||
                (awaits_bytes && now - last_read_ > kLongestStall)))
    context_.TryCancel();
  Advance();
}

void Session::Advance() {
  if (!open_ || finished_ || corked_) return;
  if (!writing_ && !outbox_.empty()) Write();
  const bool drained = services_.draining && is_stream && !reads_ended_;
  if (!writing_ && (!failure_.ok() || ((reads_ended_ || drained) && inbox_.empty()))) {
    writing_ = finished_ = true;
    write_started_ = Clock::now();
    stream_.Finish(
        ToGrpc(failure_.ok() && drained ? absl::UnavailableError("the server is stopping")
                                        : failure_),
        &written_);
  }
  // After the write, which carries the window update that a read would otherwise send by itself.
  Read();
}

void Session::Read() {
  if (!open_ || reading_ || reads_ended_ || finished_ || !failure_.ok() ||
      outbox_.size() >= kMostUnsent)
    return;
  reading_ = true;
  stream_.Read(&frame_, &read_);
}

void Session::Write() {
  const absl::StatusOr<grpc::ByteBuffer> frame =
      is_stream ? outbox_.NextStreamFrame() : outbox_.TakeUnaryFrame();
  failure_.Update(frame.status());
  if (!frame.ok()) return;
  services_.metrics.CountBytes(Traffic::kWireOut, frame->Length());
  writing_ = true;
  write_started_ = Clock::now();
  finished_ = !is_stream;
  is_stream ? stream_.Write(*frame, &written_)
            : stream_.WriteAndFinish(*frame, {}, grpc::Status::OK, &written_);
}

bool Session::ended() const {
  absl::MutexLock lock(&mutex_);
  return !awaited_ && !open_ && !reading_ && !writing_ && inbox_.empty();
}

}  // namespace fanfold::server
