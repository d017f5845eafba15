#include "server/runtime/request.h"

#include "base/message_sizes.h"
#include "base/refusal.h"
#include "base/status.h"
#include "base/units.h"
#include "server/runtime/reply_size.h"

namespace fanfold::server {

absl::Status DeadlineExceeded() {
  return absl::DeadlineExceededError("the request's timeout passed");
}

Clock::time_point DeadlineAfter(Clock::time_point now, std::chrono::microseconds timeout) {
  const bool limited = timeout.count() > 0 && timeout < std::chrono::years(1);
  return limited ? now + timeout : Clock::time_point::max();
}

Request::~Request() { EndHold(); }

absl::Status Request::Admit() {
  if (context_.draining) {
    context_.metrics.CountRefusal(Refusal::kDraining);
    return absl::UnavailableError("the server is stopping");
  }
  // Info and List need no ticket, so that an operator can inspect an overloaded server.
  if (origin_.method == Method::kInfo || origin_.method == Method::kList) return absl::OkStatus();
  FANFOLD_ASSIGN_OR_RETURN(ticket_, context_.scheduler.Admit(usage().queue));
  return absl::OkStatus();
}

bool Request::Accept(ArgsDecoder decode) {
  CallArgs args;
  absl::Status status = Admit();
  if (status.ok()) status = decode(args);
  if (status.ok()) status = Prepare(args);
  if (!status.ok()) Finish(status);
  return status.ok();
}

void Request::Start() {
  started_ = true;
  cancel_upload_ = nullptr;
  if (transaction_.claims.empty()) return Execute();
  transaction_.on_granted = [self = shared_from_this()] {
    // Dispatch without waiting for the caller's scope: a queued reader holds the tensors, so a
    // writer behind it could not update them in place.
    const Scheduler::DispatchScope dispatch(self->context_.scheduler);
    self->OnGranted();
  };
  context_.store.Begin(transaction_);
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
  if (cancel_upload_) std::exchange(cancel_upload_, nullptr)();
  if (!started_ || (!transaction_.claims.empty() && context_.store.Withdraw(transaction_)))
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
  // Tensors are released before the commit, so that the next writer can update them in place.
  Release();
  for (auto& [key, claim] : transaction_.claims) claim.resident.tensor.data.reset();
  if (granted_ && status.ok()) {
    status = context_.store.Commit(transaction_);
  } else if (granted_) {
    context_.store.Abort(transaction_);
  }
  if (absl::IsResourceExhausted(status) && origin_.method != Method::kCheckpoint)
    context_.metrics.CountRefusal(base::RefusalOf(status));
  // An aborted run comes again by another way, and counts then.
  if (!absl::IsAborted(status))
    context_.metrics.CountRequest(origin_.method, status.code(), Clock::now() - origin_.arrival);
  if (!status.ok()) {
    EndHold();
    reply_memory_.reset();
  }
  status_ = std::move(status);
  origin_.caller->OnFinished(self);
}

absl::StatusOr<Store::Claim*> Request::AddClaim(std::string_view name_space, std::string_view name,
                                                bool writes) {
  if (name.empty()) return base::Invalid("a resident tensor's name cannot be empty");
  if (std::max(name.size(), name_space.size()) > kMaxNameBytes) {
    return base::Invalid("a resident tensor's name and its namespace are each limited to ",
                         kMaxNameBytes, " bytes");
  }
  Store::Claim& claim = transaction_.Add({std::string(name_space), std::string(name)});
  claim.writes |= writes;
  return &claim;
}

absl::Status Request::AddGuards(std::string_view name_space, std::span<const VersionGuard> guards) {
  for (const VersionGuard& guard : guards) {
    FANFOLD_ASSIGN_OR_RETURN(const Store::Claim* claim,
                             AddClaim(name_space, guard.name, /*writes=*/false));
    guards_.emplace_back(claim, guard.version);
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

absl::Status Request::CheckClientLimit(int64_t bytes) const {
  const int64_t others = usage().held_bytes - held_bytes_;
  const int64_t most = context_.pool.limit_bytes() / 4 * 3;
  // A single large request may pass the limit, even with a few small ones beside it.
  if (others <= most / 8 || others + held_bytes_ + bytes <= most) return absl::OkStatus();
  const char* client = on_stream() ? "stream" : "connection";
  return base::OutOfMemory("needs ", base::FormatBytes(bytes), " while this ", client,
                           "'s other requests and unread replies hold ", base::FormatBytes(others),
                           ", and one ", client,
                           " may hold three quarters of the memory; --memory-limit raises it");
}

absl::Status Request::Hold(int64_t bytes) {
  if (bytes > base::kSmallestChunked) FANFOLD_RETURN_IF_ERROR(CheckClientLimit(bytes));
  FANFOLD_RETURN_IF_ERROR(context_.pool.CheckRoom(bytes));
  held_bytes_ += bytes;
  usage().held_bytes += bytes;
  return absl::OkStatus();
}

absl::Status Request::ReserveReply(int64_t bytes) {
  if (bytes <= kLargestUncountedReply) return absl::OkStatus();
  constexpr int64_t kOtherFields = 1024;  // The tag, versions, timings, a LaneOffer and framing.
  bytes += kOtherFields;
  FANFOLD_RETURN_IF_ERROR(base::Annotate(CheckClientLimit(bytes), "the reply"));
  absl::StatusOr<kernels::Buffer> buffer = context_.pool.Allocate(bytes);
  FANFOLD_RETURN_IF_ERROR(base::Annotate(buffer.status(), "the reply"));
  reply_memory_ = std::make_shared<ReplyMemory>(origin_.caller->usage, *std::move(buffer), bytes);
  return absl::OkStatus();
}

}  // namespace fanfold::server
