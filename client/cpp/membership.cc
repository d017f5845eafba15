#include "client/cpp/membership.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <random>

#include "client/cpp/fail.h"

namespace fanfold::internal {
namespace {

// A server that is there answers well within this: at a round's timeout, and to a worker that
// leaves.
constexpr auto kServerGrace = std::chrono::seconds(2);

Clock::time_point WithGrace(Clock::time_point deadline) {
  return deadline == kNever ? kNever : deadline + kServerGrace;
}

v1::JoinRequest MakeJoinRequest(Session& session, const std::string& name,
                                const JobOptions& options) {
  RequireUtf8(name, "the job's name");
  if (options.timeout.count() <= 0) FailInvalid("a job's timeout must be positive");
  v1::JoinRequest request;
  request.set_name_space(session.options().name_space);
  request.set_job(name);
  request.set_world_size(options.world_size);
  if (options.rank) request.set_rank(*options.rank);
  request.set_min_workers(options.min_workers);
  request.set_straggler_wait_micros(
      std::chrono::ceil<std::chrono::microseconds>(options.straggler_wait).count());
  for (const Endpoint& endpoint : session.endpoints()) {
    RequireUtf8(endpoint.target(), "the target");
    request.add_servers(endpoint.target());
    if (options.min_workers != 0) break;
  }
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  request.set_host(host.data());
  request.set_pid(getpid());
  std::random_device random;
  request.set_worker_id(std::uniform_int_distribution<uint64_t>(1)(random));
  return request;
}

}  // namespace

Membership::Membership(std::shared_ptr<Session> session, v1::JoinRequest request,
                       const JobOptions& options)
    : session_(std::move(session)),
      options_(options),
      shares_memory_(std::ranges::any_of(session_->endpoints(), &Endpoint::shares_memory)),
      request_(std::move(request)),
      links_(request_.servers_size()) {}

std::shared_ptr<Membership> Membership::Join(std::shared_ptr<Session> session,
                                             const std::string& name, const JobOptions& options) {
  session->RefuseInCallback();
  Loop& loop = session->loop();
  v1::JoinRequest request = MakeJoinRequest(*session, name, options);
  const auto make = options.min_workers == 0 ? MakeStrict : MakeElastic;
  std::shared_ptr<Membership> self = make(std::move(session), std::move(request), options);
  for (int server = 0; server < std::ssize(self->links_); ++server) self->Connect(server);
  if (!loop.Await(self->answered_, WithGrace(DeadlineAfter(options.timeout)))) {
    loop.Post([self] {
      self->Abort({Code::kDeadlineExceeded, "a server did not answer the join within its timeout"});
    });
  } else if (self->admitted_) {
    return self;
  }
  loop.Await(self->ended_);
  throw Error(*self->failure_);
}

std::vector<int> Membership::contributors() const {
  const std::lock_guard lock(mutex_);
  return contributors_;
}

Result Membership::Perform(RoundRequest request) {
  session_->RefuseInCallback();
  return std::move(session_->Wait(Start(std::move(request)))->result);
}

Future Membership::Submit(RoundRequest request) {
  return session_->FutureOf(Start(std::move(request)));
}

std::shared_ptr<Call> Membership::Start(RoundRequest request) {
  if (session_->closed()) throw ClosedError();
  Loop& loop = session_->loop();
  const bool elastic = options_.min_workers != 0;
  std::shared_ptr<Round> round;
  try {
    round = std::make_shared<Round>(
        std::move(request), Round::Seat{rank_, options_.world_size, elastic, shares_memory_},
        session_->memory());
  } catch (const Error& error) {
    // The other ranks would otherwise wait for this one until their timeout.
    if (!elastic) loop.Post([self = shared_from_this(), error] { self->Fail(error); });
    throw;
  }
  std::shared_ptr<Call> call = round->call;
  round->deadline = DeadlineAfter(options_.timeout);
  loop.Expect();
  loop.Enqueue([self = shared_from_this(), round = std::move(round)] { self->Open(round); });
  return call;
}

void Membership::Open(const std::shared_ptr<Round>& round) {
  Call& call = *round->call;
  if (session_->closed()) return session_->Finish(call, ClosedError());
  if (leaving_) {
    return session_->Finish(call, Error(Code::kFailedPrecondition, "this worker has left the job"));
  }
  if (failure_) return session_->Finish(call, failure_);
  open_.push_back(round);
  // It is called only while the round is open, and a membership outlives its open rounds.
  call.cancel = [this, &open = *round] {
    GiveUp(open, {Code::kCancelled, "the round was cancelled"});
  };
  call.deadline = WithGrace(round->deadline);
  if (call.deadline != kNever) {
    session_->loop().Schedule(call.deadline, &call, [self = shared_from_this(), round] {
      self->GiveUp(*round, self->session_->closed()
                               ? ClosedError()
                               : Error(Code::kDeadlineExceeded,
                                       "a server was still silent after the round's timeout"));
    });
  }
  try {
    Send(round);
  } catch (const Error& error) {
    GiveUp(*round, error);
  }
}

void Membership::Leave() {
  session_->RefuseInCallback();
  if (session_->closed()) return;
  session_->loop().Post([self = shared_from_this()] {
    self->leaving_ = true;
    self->Review();
  });
  session_->loop().Await(ended_);
}

void Membership::Quit() {
  if (session_->closed() || ended_.raised()) return;
  Loop& loop = session_->loop();
  loop.Post([self = shared_from_this()] {
    self->leaving_ = true;
    if (self->open_.empty()) return self->Review();
    self->Abort({Code::kCancelled, "the Job was destroyed during a round"});
  });
  if (!loop.OnDriver()) loop.Await(ended_);
}

void Membership::Connect(int server, Clock::duration pause) {
  session_->loop().Schedule(Clock::now() + pause, this, [this, self = shared_from_this(), server] {
    if (half_closed_) return;
    request_.set_server_index(server);
    auto link = std::make_shared<JobLink>(session_->loop(), session_->memory(), self, request_);
    try {
      session_->endpoints()[server].Open(link);
      links_[server] = std::move(link);
    } catch (const Error& error) {
      Abort(error);
    }
  });
}

void Membership::OnJoined(const JobLink& link, const v1::JoinResponse& response) {
  if (link.server() == 0) {
    rank_ = response.rank();
    epoch_ = response.epoch();
  }
  if (failure_ || !std::ranges::all_of(links_, [](auto& l) { return l && l->joined(); })) return;
  admitted_ = true;
  Announce(answered_);
}

void Membership::OnWarning(const std::string& warning) {
  if (options_.on_warning) return options_.on_warning(warning);
  std::fprintf(stderr, "fanfold: warning: %s\n", warning.c_str());
}

void Membership::OnLinkEnded(const JobLink& link, const Error& error,
                             const std::vector<std::shared_ptr<Round>>& cut_off) {
  links_[link.server()] = nullptr;
  if (half_closed_) return Review();
  if (session_->closed()) return Abort(ClosedError());
  OnLost(link, error, cut_off);
}

void Membership::Finish(Round& round, std::optional<Error> error) {
  Close(round, std::move(error));
  Review();
}

void Membership::Close(Round& round, std::optional<Error> error) {
  const v1::Contribution::Kind kind = round.header.kind();
  if (!error &&
      (kind == v1::Contribution::KIND_ALL_REDUCE || kind == v1::Contribution::KIND_STEP)) {
    const std::lock_guard lock(mutex_);
    contributors_ = round.call->result.contributors;
  }
  const std::shared_ptr<Call> call = round.call;
  // The caller's next round should find this one's staging free.
  round.items.clear();
  open_.erase(std::ranges::find(open_, &round, &std::shared_ptr<Round>::get));
  session_->Finish(*call, std::move(error));
}

void Membership::Fail(const Error& error) {
  if (!failure_) failure_ = error;
  Review();
}

void Membership::Abort(const Error& error) {
  for (const auto& round : open_) round->doomed = true;
  Fail(error);
}

// Doomed rounds end only when the links have. By then no server writes to their memory, and each
// has freed the job's name for the caller to join again.
void Membership::Review() {
  if ((!failure_ && !leaving_) || !std::ranges::all_of(open_, &Round::doomed)) return;
  if (!std::exchange(half_closed_, true)) {
    const bool tell = failure_ && options_.min_workers == 0;
    for (const auto& link : links_) {
      if (link) link->Leave(tell ? failure_->what() : "");
    }
    session_->loop().Schedule(Clock::now() + kServerGrace, this, [weak = weak_from_this()] {
      const auto self = weak.lock();
      if (self == nullptr) return;
      for (const auto& link : self->links_) {
        if (link) link->Cut();
      }
    });
  }
  if (std::ranges::any_of(links_, [](const auto& link) { return link != nullptr; })) return;
  while (!open_.empty()) Close(*open_.front(), failure_);
  Announce(answered_);
  Announce(ended_);
}

void Membership::Announce(Loop::Signal& signal) {
  if (signal.raised()) return;
  session_->loop().Expect();
  session_->loop().Raise(signal);
}

}  // namespace fanfold::internal
