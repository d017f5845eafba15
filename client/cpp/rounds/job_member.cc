#include "client/cpp/rounds/job_member.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <random>
#include <utility>

#include "client/cpp/calls/utf8.h"
#include "client/cpp/fail.h"
#include "client/cpp/rounds/elastic_state.h"
#include "client/cpp/rounds/parted_call.h"
#include "client/cpp/rounds/strict_state.h"

namespace fanfold::internal {
namespace {

// A server that has not ended a half-closed stream after this long has it cancelled.
constexpr auto kCloseGrace = std::chrono::seconds(2);

v1::JoinRequest MakeJoinRequest(Dispatcher& dispatcher, const std::string& name,
                                const JobOptions& options, JobMember::Seat seat) {
  RequireUtf8(name, "the job's name");
  if (options.timeout.count() <= 0) FailInvalid("a job's timeout must be positive");
  if (options.durable && options.min_workers == 0)
    FailInvalid("durable is for an elastic job; give min_workers too");
  v1::JoinRequest request;
  request.set_name_space(dispatcher.options().name_space);
  request.set_job(name);
  request.set_world_size(options.world_size);
  if (const auto rank = seat.rank ? seat.rank : options.rank) request.set_rank(*rank);
  request.set_any_rank(options.min_workers != 0 && !options.rank);
  request.set_durable(options.durable);
  request.set_min_workers(options.min_workers);
  request.set_straggler_wait_micros(
      std::chrono::ceil<std::chrono::microseconds>(options.straggler_wait).count());
  for (size_t server = seat.server; server < dispatcher.endpoints().size(); ++server) {
    const std::string& target = dispatcher.endpoints()[server].target();
    RequireUtf8(target, "the target");
    request.add_servers(target);
    if (options.min_workers != 0) break;
  }
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  request.set_host(host.data());
  request.set_pid(getpid());
  request.set_outlasts_others(true);
  std::random_device random;
  request.set_worker_id(std::uniform_int_distribution<uint64_t>(1)(random));
  return request;
}

std::unique_ptr<MemberState> MakeState(Dispatcher& dispatcher, const std::string& name,
                                       const JobOptions& options, JobMember::Seat seat,
                                       MemberState::Driver& driver) {
  MemberConfig config{.join = MakeJoinRequest(dispatcher, name, options, seat),
                      .timeout = options.timeout};
  if (options.min_workers == 0) {
    config.retry_join_until = DeadlineAfter(dispatcher.options().retry_window);
    return std::make_unique<StrictState>(std::move(config), driver);
  }
  config.retry_join_until = DeadlineAfter(options.timeout);
  return std::make_unique<ElasticState>(std::move(config), driver);
}

}  // namespace

JobMember::JobMember(std::shared_ptr<Dispatcher> dispatcher, const std::string& name,
                     JobOptions options, std::shared_ptr<JobNews> news, Seat seat)
    : dispatcher_(std::move(dispatcher)),
      options_(std::move(options)),
      news_(std::move(news)),
      first_server_(seat.server),
      shares_memory_(std::ranges::any_of(dispatcher_->endpoints(), &Endpoint::shares_memory)),
      state_(MakeState(*dispatcher_, name, options_, seat, *this)),
      streams_(state_->join_request().servers_size()) {}

template <typename Event>
void JobMember::Feed(Event event) {
  event(*state_);
  if (ended_.raised()) return;
  if (admitted_ && !join_answered_.raised() && !LanesOpening()) Raise(join_answered_);
  if (closing_ && std::ranges::all_of(streams_, [](const auto& stream) { return !stream; })) {
    return state_->OnStreamsClosed();
  }
  UpdateTimer();
}

template <typename Event>
void JobMember::PostEvent(Event event) {
  loop().Post([self = shared_from_this(), event = std::move(event)] { self->Feed(event); });
}

std::shared_ptr<JobMember> JobMember::Join(std::shared_ptr<Dispatcher> dispatcher,
                                           const std::string& name, const JobOptions& options,
                                           std::shared_ptr<JobNews> news, Seat seat) {
  dispatcher->RefuseInCallback();
  std::shared_ptr<JobMember> member(
      new JobMember(std::move(dispatcher), name, options, std::move(news), seat));
  const Clock::time_point deadline = DeadlineAfter(kServerGrace, DeadlineAfter(options.timeout));
  member->PostEvent([](MemberState& state) { state.Start(); });
  if (!member->loop().Await(member->join_answered_, deadline)) {
    member->PostEvent([](MemberState& state) {
      state.OnAbort(
          {Code::kDeadlineExceeded, "a server did not answer the join within its timeout"});
    });
  } else if (member->admitted_) {
    return member;
  }
  member->loop().Await(member->ended_);
  throw Error(*member->failure_);
}

Result JobMember::Perform(RoundRequest request) {
  dispatcher_->RefuseInCallback();
  return std::move(dispatcher_->Wait(Start(std::move(request)))->result);
}

Future JobMember::Submit(RoundRequest request) {
  return dispatcher_->FutureOf(Start(std::move(request)));
}

void JobMember::Leave() {
  dispatcher_->RefuseInCallback();
  if (dispatcher_->closed()) return;
  ending_ = true;
  PostEvent([](MemberState& state) { state.OnLeave(); });
  loop().Await(ended_);
}

void JobMember::Quit() {
  if (dispatcher_->closed() || ended_.raised()) return;
  PostEvent([this](MemberState& state) {
    state.OnLeave();
    if (!rounds_.empty()) state.OnAbort({Code::kCancelled, "the Job was destroyed during a round"});
  });
  if (!loop().OnPoller()) loop().Await(ended_);
}

Round::Context JobMember::RoundContext(bool may_use_pipes) {
  return {.rank = rank_,
          .world_size = options_.world_size,
          .elastic = elastic(),
          .shares_memory = shares_memory_,
          .pipe_policy = pipe_policy_,
          .pipe = pipe_ && may_use_pipes ? &*pipe_ : nullptr};
}

std::shared_ptr<Call> JobMember::Start(RoundRequest request) {
  if (dispatcher_->closed()) throw ClosedError();
  const RoundTimeout timeout = request.timeout;
  std::shared_ptr<Round> round;
  try {
    round = std::make_shared<Round>(std::move(request), RoundContext(/*may_use_pipes=*/true),
                                    dispatcher_->memory());
  } catch (const Error& error) {
    PostEvent([error](MemberState& state) { state.OnBadCall(error); });
    throw;
  }
  std::shared_ptr<Call> call = round->call;
  round->deadline = DeadlineAfter(timeout.value_or(options_.timeout));
  round->has_own_deadline = timeout || round->point_to_point();
  loop().Expect();
  loop().Enqueue([self = shared_from_this(), round = std::move(round)] { self->Open(round); });
  return call;
}

void JobMember::Open(const std::shared_ptr<Round>& round) {
  if (dispatcher_->closed()) return dispatcher_->Finish(*round->call, ClosedError());
  const RoundId id = next_round_++;
  rounds_.emplace(id, round);
  if (const std::optional<std::string> warning = remainders_.Claim(id, *round)) Warn(*warning);
  // The dispatcher calls this only while the round is open, and a member outlives its open rounds.
  round->call->cancel = [this, id] {
    shared_from_this()->Feed([id](MemberState& state) {
      state.OnCancel(id, {Code::kCancelled, "the round was cancelled"});
    });
  };
  const RoundInfo info{.kind = round->header.kind(),
                       .has_average = !round->header.average().empty(),
                       .deadline = round->deadline,
                       .has_own_deadline = round->has_own_deadline,
                       .fragment = round->header.fragment()};
  Feed([&](MemberState& state) { state.OnRoundStarted(id, info, Clock::now()); });
}

// The timer only ever moves earlier, so most rounds leave it alone. Until the member ends, a timer
// task is always scheduled, even with no deadline. That task keeps the member alive, and it ends
// the member when the client closes, since a loop that stops runs all of its tasks.
void JobMember::UpdateTimer() {
  const Clock::time_point deadline = state_->NextDeadline();
  if (timer_ && *timer_ <= deadline) return;
  CancelTimer();
  timer_ = deadline;
  loop().Schedule(deadline, &timer_, [self = shared_from_this()] { self->OnTimer(); });
}

void JobMember::CancelTimer() {
  if (timer_) loop().Unschedule(*timer_, &timer_);
  timer_.reset();
}

void JobMember::OnTimer() {
  timer_.reset();
  Feed([this](MemberState& state) {
    dispatcher_->closed() ? state.OnAbort(ClosedError()) : state.OnTimer(Clock::now());
  });
}

void JobMember::OnJoined(int server, const v1::JoinResponse& response) {
  if (closing_) return;
  if (server == 0) {
    rank_ = response.rank();
    epoch_ = response.epoch();
    if (!admitted_ && !elastic()) MakePipe(response);
  }
  Feed([&](MemberState& state) { state.OnJoined(server, response); });
}

void JobMember::OnLanesChanged() {
  Feed([this](MemberState& state) { SendWaiting(state); });
}

void JobMember::MakePipe(const v1::JoinResponse& joined) {
  const v1::SendPolicy& policy = joined.policy();
  if (policy.pipe_slots() <= 0 || !streams_[0]->regions()) return;
  pipe_policy_ = policy;
  // The copier's thread must not own the member, whose destructor waits for that thread.
  const auto on_copied = [&loop = loop(), weak = weak_from_this()](RoundId id, bool ok) {
    loop.Post([weak, id, ok] {
      if (const auto self = weak.lock()) self->OnCopiesDone(id, ok);
    });
  };
  const size_t max_pipes = std::ranges::count(joined.features(), "result_ring") > 0 ? 2 : 1;
  pipe_.emplace(streams_[0]->regions(), policy.pipe_slots(), max_pipes, on_copied);
}

void JobMember::OnCopiesDone(RoundId id, bool ok) {
  if (closing_) return;
  Round& round = *rounds_.at(id);
  round.copies_done = true;
  round.pipe_broke = !ok;
  ReleaseHeldShards();
}

void JobMember::OnShardDone(RoundId id, const std::optional<Error>& error) {
  held_shards_.push_back({id, error});
  ReleaseHeldShards();
}

// A broken pipe is reported only if the round otherwise succeeds. If the server has gone, or the
// job has failed, the stream gives the better reason.
void JobMember::ReleaseHeldShards() {
  while (!closing_ && !held_shards_.empty()) {
    DoneShard shard = held_shards_.front();
    const Round& round = *rounds_.at(shard.id);
    if (!shard.error && round.route == Round::Route::kPipe) {
      if (!round.copies_done) return;
      if (round.pipe_broke) {
        shard.error.emplace(Code::kUnavailable, "the shared memory was lost during the round");
      }
    }
    held_shards_.pop_front();
    Feed([&](MemberState& state) {
      if (!shard.error && round.header.probe()) return FollowProbe(shard.id, state);
      state.OnShardDone(shard.id, shard.error, Clock::now());
    });
  }
}

// The pipes carry rounds in turn, and a collective in them may wait for a third rank. So a send or
// a receive keeps off them while one is open.
void JobMember::FollowProbe(RoundId id, MemberState& state) {
  if (probing_.erase(id) == 0) return;
  Round& round = *rounds_.at(id);
  try {
    round.TakeAnswer(RoundContext(!round.point_to_point() || sent_collectives_.empty()),
                     dispatcher_->memory());
    SendNow(id);
  } catch (const Error& error) {
    return state.OnAbort(error);
  }
  SendWaiting(state);
}

// The stream has answered the held shards, so they are not in `cut_off`, and may still succeed.
void JobMember::OnStreamLost(int server, const Error& error, const std::vector<RoundId>& cut_off) {
  streams_[server] = nullptr;
  Feed([&](MemberState& state) {
    if (closing_) return;
    if (dispatcher_->closed()) return state.OnAbort(ClosedError());
    std::vector<RoundId> unanswered = cut_off;
    std::ranges::copy(std::exchange(waiting_, {}), std::back_inserter(unanswered));
    std::ranges::copy(std::exchange(probing_, {}), std::back_inserter(unanswered));
    state.OnStreamLost(server, error, unanswered, Clock::now());
  });
}

void JobMember::Connect(int server) {
  v1::JoinRequest join = state_->join_request();
  join.set_server_index(server);
  Endpoint& endpoint = dispatcher_->endpoints()[first_server_ + server];
  auto stream = std::make_shared<JobStream>(loop(), dispatcher_->memory(), shared_from_this(), join,
                                            options_.timeout);
  try {
    endpoint.Open(stream);
    streams_[server] = std::move(stream);
  } catch (const Error& error) {
    PostEvent([error](MemberState& state) { state.OnAbort(error); });
  }
}

void JobMember::Send(RoundId id, uint64_t weights_epoch) {
  rounds_.at(id)->header.set_weights_epoch(weights_epoch);
  if (!MustWait(id)) return SendNow(id);
  waiting_.insert(id);
}

bool JobMember::LanesOpening() const {
  return std::ranges::any_of(
      streams_, [](const auto& stream) { return stream && stream->lanes().opening(); });
}

// Strict collectives match by their order, so none overtakes one that waits or is probing.
bool JobMember::MustWait(RoundId id) const {
  if (rounds_.at(id)->point_to_point()) return false;
  if (!sent_collectives_.empty() && probing_.contains(*sent_collectives_.rbegin())) return true;
  const bool behind_another = !elastic() && !waiting_.empty() && *waiting_.begin() < id;
  return behind_another || LanesOpening() || !remainders_.IsFree(id);
}

void JobMember::SendWaiting(MemberState& state) {
  // A round that fails here may end others, so each step looks for the next afresh.
  for (RoundId id = 0; !closing_ && waiting_.upper_bound(id) != waiting_.end();) {
    id = *waiting_.upper_bound(id);
    if (MustWait(id)) {
      if (elastic()) continue;
      return;
    }
    waiting_.erase(id);
    try {
      SendNow(id);
    } catch (const Error& error) {
      state.OnShardDone(id, error, Clock::now());
    }
  }
}

void JobMember::SendNow(RoundId id) {
  const std::shared_ptr<Round>& round = rounds_.at(id);
  remainders_.Lend(id, *round, /*in_place=*/!elastic(), dispatcher_->memory());
  if (round->compressed() && round->header.kind() == v1::Contribution::KIND_STEP) {
    std::shared_ptr<const HeldWeights>& held = held_weights_[round->header.fragment()];
    if (!held) held = std::make_shared<HeldWeights>();
    round->held_weights = held;
    round->header.set_held_version(held->version());
  }
  if (!round->point_to_point()) sent_collectives_.insert(sent_collectives_.end(), id);
  if (round->header.probe()) {
    probing_.insert(id);
    return streams_[0]->Send(id, round);
  }
  for (const auto& stream : streams_) stream->Send(id, round);
  if (round->route == Round::Route::kPipe) pipe_->Add(id, round->PipeCopies());
}

// The protocol cannot take back one contribution, and gRPC may still hold its chunks. So the whole
// stream goes, and the other rounds are sent again on the next.
void JobMember::Withdraw(RoundId id) {
  if (waiting_.contains(id)) return;
  if (const auto& stream = streams_[0]) {
    stream->DropShards();
    stream->CancelCall();
  }
}

void JobMember::Finish(RoundId id, std::optional<Error> error) {
  const std::shared_ptr<Round> round = std::move(rounds_.extract(id).mapped());
  const v1::Contribution::Kind kind = round->header.kind();
  if (!error &&
      (kind == v1::Contribution::KIND_ALL_REDUCE || kind == v1::Contribution::KIND_STEP)) {
    const std::lock_guard lock(news_->mutex);
    news_->contributors = round->call->result.contributors;
  }
  if (!error && round->parted) round->parted->CopyTiedResults();
  waiting_.erase(id);
  sent_collectives_.erase(id);
  EndCompression(id, *round, /*succeeded=*/!error);
  // The staging memory returns to the pool first, so that the caller's next round can use it.
  round->items.clear();
  round->received.clear();
  round->parted.reset();
  dispatcher_->Finish(*round->call, std::move(error));
}

void JobMember::EndCompression(RoundId id, const Round& round, bool succeeded) {
  const auto held = held_weights_.find(round.header.fragment());
  if (succeeded && held != held_weights_.end() && round.weights_version != 0) {
    held->second = std::make_shared<HeldWeights>(round.call->result, round.weights_version,
                                                 dispatcher_->memory());
  }
  remainders_.Release(id, round, succeeded, elastic() ? round.counted_tag : id);
  if (!waiting_.empty()) PostEvent([this](MemberState& state) { SendWaiting(state); });
}

void JobMember::Warn(const std::string& warning) {
  if (options_.on_warning) return options_.on_warning(warning);
  std::fprintf(stderr, "fanfold: warning: %s\n", warning.c_str());
}

void JobMember::Admit() { admitted_ = true; }

void JobMember::CloseStreams(const std::string& failure) {
  closing_ = ending_ = true;
  if (pipe_) pipe_->Stop();
  for (const auto& stream : streams_) {
    if (stream) stream->Leave(failure);
  }
  loop().Schedule(Clock::now() + kCloseGrace, this, [weak = weak_from_this()] {
    const auto self = weak.lock();
    if (self == nullptr) return;
    for (const auto& stream : self->streams_) {
      if (stream) stream->CancelCall();
    }
  });
}

void JobMember::ReportEnded(const std::optional<Error>& failure) {
  failure_ = failure;
  if (pipe_) pipe_->Close();
  CancelTimer();
  Raise(join_answered_);
  Raise(ended_);
}

void JobMember::Raise(EventLoop::Signal& signal) {
  if (signal.raised()) return;
  loop().Expect();
  loop().Raise(signal);
}

}  // namespace fanfold::internal
