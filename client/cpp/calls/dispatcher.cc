#include "client/cpp/calls/dispatcher.h"

#include <thread>

#include "absl/strings/ascii.h"
#include "client/cpp/calls/utf8.h"
#include "client/cpp/fail.h"
#include "client/cpp/transport/backoff.h"

namespace fanfold::internal {
namespace {

// A message is sent once it holds this many calls. The server then has work while the client
// prepares more, which gains more than the extra message costs.
constexpr size_t kCallsPerMessage = 32;

constexpr auto kSkipFailedTargetFor = std::chrono::seconds(1);
constexpr auto kKeepIdleRegionsFor = std::chrono::seconds(5);

std::deque<Endpoint> MakeEndpoints(const std::vector<std::string>& targets,
                                   const ClientOptions& options) {
  if (targets.empty()) FailInvalid("there is no target to connect to");
  RequireUtf8(options.name_space, "the namespace");
  std::deque<Endpoint> endpoints;
  for (const std::string& target : targets) endpoints.emplace_back(target, options);
  return endpoints;
}

}  // namespace

void ParseResponse(const std::string& bytes, google::protobuf::MessageLite& response) {
  if (!response.ParseFromString(bytes)) {
    Fail(Code::kInternal, "the server's answer is not a valid ", response.GetTypeName());
  }
}

Dispatcher::Dispatcher(const std::vector<std::string>& targets, ClientOptions options,
                       bool fetch_info)
    : options_(std::move(options)),
      endpoints_(MakeEndpoints(targets, options_)),
      server_(fetch_info ? FetchServerFacts() : ServerFacts()),
      memory_(server_.memory_limit),
      stream_shared_{loop_, memory_, options_.pack_calls ? kCallsPerMessage : 1,
                     server_.offers_lanes, std::bind_front(&Dispatcher::Settle, this)} {
  TrimPeriodically();
}

void Dispatcher::Close() {
  closed_ = true;
  for (Endpoint& endpoint : endpoints_) endpoint.Close();
  loop_.Stop();
  memory_.Trim(kNever);
}

void Dispatcher::KeepError(std::shared_ptr<const Error> error) {
  const std::lock_guard lock(kept_mutex_);
  if (kept_errors_.size() == kKeptErrors) kept_errors_.pop_front();
  kept_errors_.push_back(std::move(error));
}

Dispatcher::ServerFacts Dispatcher::FetchServerFacts() {
  v1::InfoResponse info;
  ParseResponse(CallUnaryOnAny(0, endpoints_.size(), "/fanfold.v1.Runtime/Info", "", kNever), info);
  ServerFacts facts{.memory_limit = static_cast<size_t>(info.limits().memory_limit_bytes())};
  facts.offers_lanes = std::ranges::count(info.features(), "lanes") > 0;
  for (const v1::InfoResponse::Op& op : info.ops()) {
    if (op.kind() != "update") facts.read_only_ops.insert(absl::AsciiStrToLower(op.name()));
  }
  return facts;
}

Error Dispatcher::WithUnknownOutcome(Code code, const char* message, const Request& request) const {
  const bool may_write = request.MayWrite(server_.read_only_ops);
  return {code, base::Cat(message, may_write ? "; its updates may have been made" : "")};
}

std::string Dispatcher::CallUnary(const std::string& method, const std::string& request,
                                  const CallOptions& options, size_t target) {
  RefuseInCallback();
  const Clock::time_point deadline = DeadlineAfter(options.timeout);
  // The first failure may only mean that the server has restarted since the client connected.
  try {
    return endpoints_[target].CallUnary(method, request, deadline);
  } catch (const Error& error) {
    if (error.code() != Code::kUnavailable) throw;
  }
  return CallUnaryOnAny(target, target + 1, method, request, deadline);
}

std::string Dispatcher::CallUnaryOnAny(size_t begin, size_t end, const std::string& method,
                                       const std::string& request, Clock::time_point deadline) {
  const auto retry_until = std::min(DeadlineAfter(options_.retry_window), deadline);
  for (;; std::this_thread::sleep_for(kRetryPause)) {
    std::string failures;
    for (size_t i = begin; i < end; ++i) {
      try {
        return endpoints_[i].CallUnary(method, request, deadline);
      } catch (const Error& error) {
        if (error.code() != Code::kUnavailable) throw;
        absl::StrAppend(&failures, i == begin ? "" : "; ", error.what());
      }
    }
    if (Clock::now() + kRetryPause >= retry_until) throw Error(Code::kUnavailable, failures);
  }
}

std::string Dispatcher::AwaitLanes(Clock::time_point deadline) {
  return endpoints_[0].OpenStream(stream_shared_)->lanes().AwaitOpening(deadline);
}

std::shared_ptr<Region> Dispatcher::AllocateShared(size_t size) {
  const auto endpoint = std::ranges::find_if(endpoints_, &Endpoint::shares_memory);
  if (endpoint == endpoints_.end()) {
    Fail(Code::kFailedPrecondition,
         "shared memory needs a unix: target, and the shared_memory option");
  }
  // Idle staging regions count against the server's memory limit too, so they go first.
  memory_.regions().Trim(kNever);
  std::shared_ptr<Region> region = memory_.regions().TakeUnpooled(size);
  region->Token(endpoint->OpenStream(stream_shared_)->regions());
  region->UseHugePages();
  return region;
}

void Dispatcher::RefuseInCallback() const {
  if (loop_.OnPoller()) {
    Fail(Code::kFailedPrecondition, "a completion callback cannot wait for the client; use Submit");
  }
}

std::shared_ptr<Call> Dispatcher::Perform(Request request) {
  RefuseInCallback();
  return Wait(Start(std::move(request), /*waits=*/true));
}

std::shared_ptr<Call> Dispatcher::Wait(std::shared_ptr<Call> call) {
  if (!call->done.raised()) loop_.Await(call->done);
  if (call->error) throw Error(*call->error);
  return call;
}

Future Dispatcher::FutureOf(std::shared_ptr<Call> call) {
  Future future(shared_from_this(), std::move(call));
  loop_.EnsurePoller();
  return future;
}

bool Dispatcher::Await(Call& call, Clock::time_point deadline) {
  if (call.done.raised()) return true;
  RefuseInCallback();
  return loop_.Await(call.done, deadline);
}

void Dispatcher::Cancel(const std::shared_ptr<Call>& call) {
  if (call->done.raised()) return;
  loop_.Post([this, call] {
    if (call->done.raised() || std::exchange(call->cancelled, true)) return;
    if (call->cancel) return std::exchange(call->cancel, nullptr)();
    const std::shared_ptr<CallStream> stream = call->stream.lock();
    if (stream && stream->Cancel(call->tag)) return;
    Finish(*call, Error(Code::kCancelled, "the call was cancelled"));
  });
}

std::shared_ptr<Call> Dispatcher::Start(Request request, bool waits) {
  request.Validate();
  auto call = std::make_shared<Call>();
  call->deadline = DeadlineAfter(request.options.timeout);
  call->request = std::move(request);
  const std::optional<AttemptOutcome> outcome = Dispatch(call, waits);
  loop_.Expect();
  if (outcome && outcome->error) {
    loop_.Enqueue([this, call, outcome] { Settle(call, *outcome); });
  } else if (outcome) {
    Finish(*call, std::nullopt);  // No other thread knows of the call.
  }
  if (call->deadline != kNever) {
    loop_.Schedule(call->deadline, call.get(), [this, weak = std::weak_ptr(call)] {
      if (const auto expired = weak.lock()) Expire(*expired);
    });
  }
  return call;
}

std::shared_ptr<CallStream> Dispatcher::ChooseStream(const Request& request) {
  if (endpoints_.size() == 1 || request.IsStateful())
    return endpoints_[0].OpenStream(stream_shared_);
  // A target gets calls only once its stream is up, so a silent host delays no call.
  const size_t turn = turn_++;
  const Clock::time_point now = Clock::now();
  Endpoint* least_recently_failed = &endpoints_[turn % endpoints_.size()];
  for (size_t i = 0; i < endpoints_.size(); ++i) {
    Endpoint& endpoint = endpoints_[(turn + i) % endpoints_.size()];
    const Clock::time_point failed_at = endpoint.failed_at();
    if (failed_at < least_recently_failed->failed_at()) least_recently_failed = &endpoint;
    if (failed_at != Clock::time_point() && now < failed_at + kSkipFailedTargetFor) continue;
    if (auto stream = endpoint.OpenStream(stream_shared_); stream->connected()) return stream;
  }
  return least_recently_failed->OpenStream(stream_shared_);
}

std::optional<AttemptOutcome> Dispatcher::Dispatch(const std::shared_ptr<Call>& call, bool waits) {
  while (true) {
    const std::shared_ptr<CallStream> stream = ChooseStream(call->request);
    call->stream = stream;
    call->tag = next_tag_++;
    std::unique_ptr<CallAttempt> attempt = Encode(call, call->tag, options_.name_space, memory_,
                                                  stream->regions(), stream->programs());
    if (auto outcome = waits ? stream->RunHere(*attempt) : std::nullopt) return outcome;
    if (stream->Send(std::move(attempt))) return std::nullopt;
  }
}

void Dispatcher::Settle(const std::shared_ptr<Call>& call, AttemptOutcome outcome) {
  if (!outcome.error || outcome.error->code() != Code::kUnavailable) {
    return Finish(*call, std::move(outcome.error));
  }
  if (closed_) outcome.error = ClosedError();
  if (outcome.sent && !call->request.IsRepeatable(server_.read_only_ops)) {
    if (outcome.answered) return Finish(*call, std::move(outcome.error));
    return Finish(*call,
                  WithUnknownOutcome(outcome.error->code(), outcome.error->what(), call->request));
  }
  const auto when = closed_ || call->cancelled ? std::nullopt : NextAttempt(*call);
  if (!when) return Finish(*call, std::move(outcome.error));
  call->result = {};
  call->stream.reset();
  // A retry that is due goes at once, so that a call submitted meanwhile is unlikely to overtake
  // it.
  if (*when == Clock::time_point()) return Retry(call);
  loop_.Schedule(*when, call.get(), [this, call] { Retry(call); });
}

// Each target that could take the call gets one more try at once. That includes the one that
// failed, whose server may have been replaced already.
std::optional<Clock::time_point> Dispatcher::NextAttempt(Call& call) {
  if (call.retries == 0) call.retry_until = DeadlineAfter(options_.retry_window);
  if (call.retries++ < (call.request.IsStateful() ? 1 : endpoints_.size())) {
    return Clock::time_point();
  }
  const Clock::time_point next = Clock::now() + kRetryPause;
  return next < call.retry_until ? std::optional(next) : std::nullopt;
}

void Dispatcher::Retry(const std::shared_ptr<Call>& call) {
  if (call->done.raised()) return;
  try {
    Dispatch(call);
  } catch (const Error& error) {
    Finish(*call, error);
  }
}

void Dispatcher::Expire(Call& call) {
  if (call.done.raised()) return;
  if (const std::shared_ptr<CallStream> stream = call.stream.lock()) stream->Withdraw(call.tag);
  Finish(call, closed_
                   ? ClosedError()
                   : WithUnknownOutcome(Code::kDeadlineExceeded,
                                        "the call did not end within its timeout", call.request));
}

void Dispatcher::Finish(Call& call, std::optional<Error> error) {
  if (call.deadline != kNever) loop_.Unschedule(call.deadline, &call);
  if (error) call.error = std::make_shared<const Error>(*std::move(error));
  if (call.error) call.result = {};
  call.request = {};
  loop_.Raise(call.done);
}

void Dispatcher::TrimPeriodically() {
  if (closed_) return;
  const Clock::time_point now = Clock::now();
  memory_.Trim(now - kKeepIdleRegionsFor);
  loop_.Schedule(now + kKeepIdleRegionsFor, this, [this] { TrimPeriodically(); });
}

}  // namespace fanfold::internal
