#include "server/rpc/request.h"

#include "base/refusal.h"
#include "base/status.h"
#include "base/units.h"

namespace fanfold::server {

absl::Status DeadlineExceeded() {
  return absl::DeadlineExceededError("the request's timeout passed");
}

Clock::time_point DeadlineAfter(Clock::time_point now, std::chrono::microseconds timeout) {
  const bool limited = timeout.count() > 0 && timeout < std::chrono::years(1);
  return limited ? now + timeout : Clock::time_point::max();
}

Request::~Request() { EndHold(); }

bool Request::Accept(const v1::Call& call) {
  const absl::Status status = [&]() -> absl::Status {
    if (services().draining) {
      services().metrics.CountRefusal(Refusal::kDraining);
      return absl::UnavailableError("the server is stopping");
    }
    if (call.timeout_micros() < 0) return base::Invalid("timeout_micros is negative");
    // These two are answered at once, and are how one looks into an overloaded server.
    if (origin_.method != Method::kInfo && origin_.method != Method::kList) {
      FANFOLD_ASSIGN_OR_RETURN(ticket_, services().scheduler.Admit(share().queue));
    }
    return Decode(call);
  }();
  if (!status.ok()) Finish(status);
  return status.ok();
}

void Request::Start() {
  started_ = true;
  if (transaction_.claims.empty()) return Execute();
  transaction_.on_granted = [self = shared_from_this()] {
    const Scheduler::DispatchScope dispatch(self->services().scheduler);
    self->OnGranted();
  };
  services().store.Begin(transaction_);
}

void Request::OnGranted() {
  granted_ = true;
  if (const absl::Status live = CheckLive(Clock::now()); !live.ok()) return Finish(live);
  for (const auto& [claim, version] : guards_) {
    if (claim->resident.version == version) continue;
    return Finish(absl::FailedPreconditionError(
        base::Cat("resident tensor ", base::Quote(claim->key.name), " is at version ",
                  claim->resident.version,
                  claim->resident.version == 0 ? " (it does not exist)" : "", ", not ", version)));
  }
  Execute();
}

void Request::Stop(absl::Status why) {
  if (stopped_) return;
  stop_status_ = std::move(why);
  stopped_ = true;
  if (!started_ || (!transaction_.claims.empty() && services().store.Withdraw(transaction_)))
    return Finish(stop_status_);
  Interrupt();
}

absl::Status Request::CheckLive(Clock::time_point now) const {
  if (stopped_) return stop_status_;
  return now < origin_.deadline ? absl::OkStatus() : DeadlineExceeded();
}

void Request::Finish(absl::Status status) {
  const std::shared_ptr<Request> self = shared_from_this();
  ticket_.reset();
  // First, so that the next writer finds itself the only holder of the tensors.
  Release();
  for (auto& [key, claim] : transaction_.claims) claim.resident.tensor.data.reset();
  if (granted_ && status.ok()) {
    status = services().store.Commit(transaction_);
  } else if (granted_) {
    services().store.Abort(transaction_);
  }
  if (absl::IsResourceExhausted(status) && origin_.method != Method::kCheckpoint)
    services().metrics.CountRefusal(base::RefusalOf(status));
  services().metrics.CountRequest(origin_.method, status.code(), Clock::now() - origin_.arrival);
  if (!status.ok()) {
    EndHold();
    reply_memory_.reset();
  }
  status_ = std::move(status);
  origin_.caller->OnFinished(self);
}

void Request::WriteReply(v1::Reply& reply, wire::ChunkSender& chunks) {
  reply.set_tag(origin_.tag);
  if (status_.ok()) return WriteResponse(reply, chunks);
  reply.set_code(static_cast<int>(status_.code()));
  reply.set_message(std::string(status_.message()));
}

void Request::Later(std::function<void()> work) {
  services().blocking_pool.Post([self = shared_from_this(), work = std::move(work)] {
    const absl::Status live = self->CheckLive(Clock::now());
    live.ok() ? work() : self->Finish(live);
  });
}

absl::StatusOr<Store::Claim*> Request::Claim(const std::string& name_space, const std::string& name,
                                             bool writes) {
  if (name.empty()) return base::Invalid("a resident tensor's name cannot be empty");
  if (std::max(name.size(), name_space.size()) > kMaxNameBytes) {
    return base::Invalid("a resident tensor's name and its namespace are each limited to ",
                         kMaxNameBytes, " bytes");
  }
  Store::Claim& claim = transaction_.Add({name_space, name});
  claim.writes |= writes;
  return &claim;
}

absl::Status Request::Guard(const std::string& name_space,
                            const google::protobuf::RepeatedPtrField<v1::VersionGuard>& guards) {
  for (const v1::VersionGuard& guard : guards) {
    FANFOLD_ASSIGN_OR_RETURN(const Store::Claim* claim, Claim(name_space, guard.name(), false));
    guards_.emplace_back(claim, guard.version());
  }
  return absl::OkStatus();
}

absl::Status Request::CheckExists(const Store::Claim& claim) {
  if (claim.resident.version != 0) return absl::OkStatus();
  const std::string where =
      claim.key.name_space.empty() ? "" : " in namespace " + base::Quote(claim.key.name_space);
  return absl::NotFoundError(
      base::Cat("there is no resident tensor ", base::Quote(claim.key.name), where));
}

absl::Status Request::CheckShare(int64_t bytes) const {
  const int64_t others = share().held_bytes - held_bytes_;
  const int64_t most = services().pool.limit_bytes() / 4 * 3;
  // One large request may take it all, even with a few small ones beside it.
  if (others <= most / 8 || others + held_bytes_ + bytes <= most) return absl::OkStatus();
  const char* client = on_stream() ? "stream" : "connection";
  return base::OutOfMemory("needs ", base::FormatBytes(bytes), " while this ", client,
                           "'s other requests and unread replies hold ", base::FormatBytes(others),
                           ", and one ", client,
                           " may hold three quarters of the memory; --memory-limit raises it");
}

absl::Status Request::Hold(int64_t bytes) {
  if (bytes > wire::kSmallestChunked) FANFOLD_RETURN_IF_ERROR(CheckShare(bytes));
  FANFOLD_RETURN_IF_ERROR(services().pool.CheckRoom(bytes));
  held_bytes_ += bytes;
  share().held_bytes += bytes;
  return absl::OkStatus();
}

absl::Status Request::ReserveReply(int64_t bytes) {
  if (bytes <= kLargestUncountedReply) return absl::OkStatus();
  constexpr int64_t kOtherFields = 256;  // The tag, versions, timings and their framing.
  bytes += kOtherFields;
  FANFOLD_RETURN_IF_ERROR(base::Annotate(CheckShare(bytes), "the reply"));
  absl::StatusOr<kernels::Buffer> buffer = services().pool.Allocate(bytes);
  FANFOLD_RETURN_IF_ERROR(base::Annotate(buffer.status(), "the reply"));
  reply_memory_ = std::make_shared<ReplyMemory>(origin_.caller->share, *std::move(buffer), bytes);
  return absl::OkStatus();
}

}  // namespace fanfold::server
