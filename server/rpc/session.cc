#include "server/rpc/session.h"

#include "base/status.h"

namespace fanfold::server {
namespace {

// Reading pauses while this many replies wait.
constexpr size_t kMostUnsent = 1024;

// A client that stalls a read or a write for this long loses its RPC, and the memory that it holds.
constexpr std::chrono::seconds kLongestStall{60};

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

}  // namespace

Session::Session(const SessionContext& session_context, bool unary)
    : session_context_(session_context), unary_(unary) {
  context_.AsyncNotifyWhenDone(&closed_);
}

absl::Status Session::Authenticate() {
  if (session_context_.tokens == nullptr || !needs_token()) return absl::OkStatus();
  const auto& metadata = context_.client_metadata();
  const auto found = metadata.find("authorization");
  absl::StatusOr<Scope> scope = session_context_.tokens->Check(
      found == metadata.end() ? std::string_view()
                              : std::string_view(found->second.data(), found->second.size()));
  if (scope.ok()) scope_ = *scope;
  return CountDenial(scope.status());
}

absl::Status Session::CountDenial(absl::Status status) const {
  if (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status))
    session_context_.metrics.CountRefusal(Refusal::kToken);
  return status;
}

void Session::Handle(Event::Kind kind, bool ok) {
  using enum Event::Kind;
  if (kind == kPosted) return RunPosted();
  if (kind == kClosed || (kind == kWritten && !ok)) {
    Abandon(absl::CancelledError("the client has gone"));
  } else if (kind == kWritten) {
    OnWritten();
  }
  absl::MutexLock lock(&mutex_);
  if (kind == kWritten) {
    writing_ = false;
  } else {
    awaited_ = false;
    last_read_ = Clock::now();
    open_ = kind == kArrived && ok;
    if (open_) failure_.Update(Authenticate());
  }
  Advance();
}

void Session::Post(std::function<void()> work) {
  absl::MutexLock lock(&mutex_);
  if (!open_) return;
  posted_work_.push_back(std::move(work));
  if (posted_work_.size() == 1)
    alarm_.emplace().Set(queue_, gpr_inf_past(GPR_CLOCK_MONOTONIC), &posted_);
}

void Session::RunPosted() {
  absl::ReleasableMutexLock taking(&mutex_);
  const std::vector<std::function<void()>> posted = std::exchange(posted_work_, {});
  const bool open = open_;
  taking.Release();
  if (!open) return;
  for (const std::function<void()>& work : posted) work();
  absl::MutexLock lock(&mutex_);
  Advance();
}

StreamLanes::Events Session::StreamEvents() {
  const std::weak_ptr<Session> weak = weak_from_this();
  return {.wake_writer =
              [weak] {
                const std::shared_ptr<Session> self = weak.lock();
                if (self == nullptr) return;
                absl::MutexLock lock(&self->mutex_);
                self->Advance();
              },
          .on_failed =
              [weak](const absl::Status& why) {
                if (const std::shared_ptr<Session> self = weak.lock())
                  self->Post([session = self.get(), why] { session->Abandon(why); });
              },
          .on_read =
              [weak] {
                if (const std::shared_ptr<Session> self = weak.lock())
                  self->last_read_ = Clock::now();
              }};
}

int Session::TakeMessage(bool ok) {
  const Clock::time_point now = Clock::now();
  last_read_ = now;
  bool wanted = false;
  {
    absl::MutexLock lock(&mutex_);
    corked_ = true;
    wanted = failure_.ok() && !finished_;
  }
  absl::StatusOr<int> calls = 0;
  if (!ok) {
    OnHalfClosed();
    if (unary_) calls = base::Invalid("the call ended before its request");
  } else if (wanted) {
    session_context_.metrics.CountBytes(Traffic::kGrpcIn, frame_.Length());
    calls = Take(frame_, now);
  }
  frame_.Clear();
  if (!calls.ok()) Abandon(calls.status());

  absl::MutexLock lock(&mutex_);
  reading_ = false;
  reads_ended_ = !ok || unary_;
  return calls.value_or(0);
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

void Session::Abandon(const absl::Status& why) {
  {
    absl::MutexLock lock(&mutex_);
    failure_.Update(why);
  }
  OnAbandoned(why);
}

void Session::Tick(Clock::time_point now) {
  if (next_deadline_ <= now) next_deadline_ = Expire(now);
  absl::MutexLock lock(&mutex_);
  if (open_ && ((writing_ && now - write_started_ > kLongestStall) ||
                (reading_ && (unary_ || owed_bytes()) && now - last_read_.load() > kLongestStall)))
    context_.TryCancel();
  Advance();
}

void Session::Advance() {
  if (!open_ || finished_ || corked_) return;
  if (!writing_ && failure_.ok() && unsent() > 0) Write();
  if (!writing_) {
    if (const std::optional<absl::Status> ending =
            failure_.ok() ? Ending(reads_ended_) : failure_) {
      writing_ = finished_ = true;
      write_started_ = Clock::now();
      stream_.Finish(ToGrpc(*ending), &written_);
    }
  }
  // The read comes last, so that the write carries the HTTP/2 window update, which a read would
  // send in a packet of its own.
  Read();
}

void Session::Read() {
  if (!open_ || reading_ || reads_ended_ || finished_ || !failure_.ok() || unsent() >= kMostUnsent)
    return;
  reading_ = true;
  stream_.Read(&frame_, &read_);
}

void Session::Write() {
  const absl::StatusOr<grpc::ByteBuffer> frame = NextFrame();
  failure_.Update(frame.status());
  if (!frame.ok()) return;
  session_context_.metrics.CountBytes(Traffic::kGrpcOut, frame->Length());
  writing_ = true;
  write_started_ = Clock::now();
  finished_ = unary_;
  unary_ ? stream_.WriteAndFinish(*frame, {}, grpc::Status::OK, &written_)
         : stream_.Write(*frame, &written_);
}

bool Session::ended() const {
  absl::MutexLock lock(&mutex_);
  return !awaited_ && !open_ && !reading_ && !writing_ && !working() && posted_work_.empty();
}

}  // namespace fanfold::server
