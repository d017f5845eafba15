#include "client/cpp/rounds/job_member.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <random>

#include "client/cpp/calls/utf8.h"
#include "client/cpp/fail.h"

namespace fanfold::internal {
namespace {

// A server that is there answers well within this: at a round's timeout, and to a worker that
// leaves.
constexpr auto kServerGrace = std::chrono::seconds(2);

Clock::time_point WithGrace(Clock::time_point deadline) {
  return deadline == kNever ? kNever : deadline + kServerGrace;
}

v1::JoinRequest MakeJoinRequest(Dispatcher& dispatcher, const std::string& name,
                                const JobOptions& options) {
  RequireUtf8(name, "the job's name");
  if (options.timeout.count() <= 0) FailInvalid("a job's timeout must be positive");
  v1::JoinRequest request;
  request.set_name_space(dispatcher.options().name_space);
  request.set_job(name);
  request.set_world_size(options.world_size);
  if (options.rank) request.set_rank(*options.rank);
  request.set_min_workers(options.min_workers);
  request.set_straggler_wait_micros(
      std::chrono::ceil<std::chrono::microseconds>(options.straggler_wait).count());
  for (const Endpoint& endpoint : dispatcher.endpoints()) {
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

JobMember::JobMember(std::shared_ptr<Dispatcher> dispatcher, v1::JoinRequest request,
                     const JobOptions& options)
    : dispatcher_(std::move(dispatcher)),
      options_(options),
      shares_memory_(std::ranges::any_of(dispatcher_->endpoints(), &Endpoint::shares_memory)),
      request_(std::move(request)),
      links_(request_.servers_size()) {}

std::shared_ptr<JobMember> JobMember::Join(std::shared_ptr<Dispatcher> dispatcher,
                                           const std::string& name, const JobOptions& options) {
  dispatcher->RefuseInCallback();
  EventLoop& loop = dispatcher->loop();
  v1::JoinRequest request = MakeJoinRequest(*dispatcher, name, options);
  const auto make = options.min_workers == 0 ? MakeStrict : MakeElastic;
  std::shared_ptr<JobMember> self = make(std::move(dispatcher), std::move(request), options);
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

std::vector<int> JobMember::contributors() const {
  const std::lock_guard lock(mutex_);
  return contributors_;
}

Result JobMember::Perform(RoundRequest request) {
  dispatcher_->RefuseInCallback();
  return std::move(dispatcher_->Wait(Start(std::move(request)))->result);
}

Future JobMember::Submit(RoundRequest request) {
  return dispatcher_->FutureOf(Start(std::move(request)));
}

std::shared_ptr<Call> JobMember::Start(RoundRequest request) {
  if (dispatcher_->closed()) throw ClosedError();
  EventLoop& loop = dispatcher_->loop();
  const bool elastic = options_.min_workers != 0;
  std::shared_ptr<Round> round;
  try {
    round = std::make_shared<Round>(
        std::move(request), Round::Worker{rank_, options_.world_size, elastic, shares_memory_},
        dispatcher_->memory());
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

void JobMember::Open(const std::shared_ptr<Round>& round) {
  Call& call = *round->call;
  if (dispatcher_->closed()) return dispatcher_->Finish(call, ClosedError());
  if (leaving_) {
    return dispatcher_->Finish(call,
                               Error(Code::kFailedPrecondition, "this worker has left the job"));
  }
  if (failure_) return dispatcher_->Finish(call, failure_);
  open_.push_back(round);
  // It is called only while the round is open, and a membership outlives its open rounds.
  call.cancel = [this, &open = *round] {
    GiveUp(open, {Code::kCancelled, "the round was cancelled"});
  };
  call.deadline = WithGrace(round->deadline);
  if (call.deadline != kNever) {
    dispatcher_->loop().Schedule(call.deadline, &call, [self = shared_from_this(), round] {
      self->GiveUp(*round, self->dispatcher_->closed()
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

void JobMember::Leave() {
  dispatcher_->RefuseInCallback();
  if (dispatcher_->closed()) return;
  dispatcher_->loop().Post([self = shared_from_this()] {
    self->leaving_ = true;
    self->Review();
  });
  dispatcher_->loop().Await(ended_);
}

void JobMember::Quit() {
  if (dispatcher_->closed() || ended_.raised()) return;
  EventLoop& loop = dispatcher_->loop();
  loop.Post([self = shared_from_this()] {
    self->leaving_ = true;
    if (self->open_.empty()) return self->Review();
    self->Abort({Code::kCancelled, "the Job was destroyed during a round"});
  });
  if (!loop.OnPoller()) loop.Await(ended_);
}

void JobMember::Connect(int server, Clock::duration pause) {
  dispatcher_->loop().Schedule(
      Clock::now() + pause, this, [this, self = shared_from_this(), server] {
        if (half_closed_) return;
        request_.set_server_index(server);
        auto link =
            std::make_shared<JobStream>(dispatcher_->loop(), dispatcher_->memory(), self, request_);
        try {
          dispatcher_->endpoints()[server].Open(link);
          links_[server] = std::move(link);
        } catch (const Error& error) {
          Abort(error);
        }
      });
}

void JobMember::OnJoined(const JobStream& link, const v1::JoinResponse& response) {
  if (link.server() == 0) {
    rank_ = response.rank();
    epoch_ = response.epoch();
  }
  if (failure_ || !std::ranges::all_of(links_, [](auto& l) { return l && l->joined(); })) return;
  admitted_ = true;
  Announce(answered_);
}

void JobMember::OnWarning(const std::string& warning) {
  if (options_.on_warning) return options_.on_warning(warning);
  std::fprintf(stderr, "fanfold: warning: %s\n", warning.c_str());
}

void JobMember::OnLinkEnded(const JobStream& link, const Error& error,
                            const std::vector<std::shared_ptr<Round>>& cut_off) {
  links_[link.server()] = nullptr;
  if (half_closed_) return Review();
  if (dispatcher_->closed()) return Abort(ClosedError());
  OnLost(link, error, cut_off);
}

void JobMember::Finish(Round& round, std::optional<Error> error) {
  Close(round, std::move(error));
  Review();
}

void JobMember::Close(Round& round, std::optional<Error> error) {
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
  dispatcher_->Finish(*call, std::move(error));
}

void JobMember::Fail(const Error& error) {
  if (!failure_) failure_ = error;
  Review();
}

void JobMember::Abort(const Error& error) {
  for (const auto& round : open_) round->doomed = true;
  Fail(error);
}

// Doomed rounds end only when the links have. By then no server writes to their memory, and each
// has freed the job's name for the caller to join again.
void JobMember::Review() {
  if ((!failure_ && !leaving_) || !std::ranges::all_of(open_, &Round::doomed)) return;
  if (!std::exchange(half_closed_, true)) {
    const bool tell = failure_ && options_.min_workers == 0;
    for (const auto& link : links_) {
      if (link) link->Leave(tell ? failure_->what() : "");
    }
    dispatcher_->loop().Schedule(Clock::now() + kServerGrace, this, [weak = weak_from_this()] {
      const auto self = weak.lock();
      if (self == nullptr) return;
      for (const auto& link : self->links_) {
        if (link) link->CancelCall();
      }
    });
  }
  if (std::ranges::any_of(links_, [](const auto& link) { return link != nullptr; })) return;
  while (!open_.empty()) Close(*open_.front(), failure_);
  Announce(answered_);
  Announce(ended_);
}

void JobMember::Announce(EventLoop::Signal& signal) {
  if (signal.raised()) return;
  dispatcher_->loop().Expect();
  dispatcher_->loop().Raise(signal);
}

}  // namespace fanfold::internal
