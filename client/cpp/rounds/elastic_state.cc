#include "client/cpp/rounds/elastic_state.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/status.h"

namespace fanfold::internal {
namespace {

// The JoinResponse.features that this client uses.
constexpr std::array kElasticFeatures = {"exactly_once",   "finite_steps",  "average",
                                         "master_weights", "narrow_deltas", "job_warnings",
                                         "any_rank",       "weights_epoch"};

// Whether the server adds a contribution of this kind to those of other workers.
bool IsReduction(v1::Contribution::Kind kind) {
  return kind == v1::Contribution::KIND_ALL_REDUCE || kind == v1::Contribution::KIND_STEP;
}

}  // namespace

ElasticState::ElasticState(MemberConfig config, Driver& driver)
    : MemberState(std::move(config), driver),
      backoff_(config_.join.worker_id()),
      dial_until_(config_.retry_join_until) {
  config_.join.set_any_rank(config_.join.any_rank() || !config_.join.has_rank());
}

void ElasticState::OnJoined(int /*server*/, const v1::JoinResponse& response) {
  stream_ = StreamState::kJoined;
  dial_error_.reset();
  backoff_.Reset();
  if (config_.join.durable() && std::ranges::count(response.features(), "durable") == 0) {
    return OnAbort({Code::kUnimplemented, ServerLacks("the feature durable")});
  }
  missing_features_ = {kElasticFeatures.begin(), kElasticFeatures.end()};
  for (const std::string& feature : response.features()) missing_features_.erase(feature);
  const bool may_count_twice = missing_features_.contains("exactly_once") &&
                               response.epoch() == epoch_ && response.rank() != config_.join.rank();
  epoch_ = response.epoch();
  config_.join.set_rank(response.rank());
  config_.join.set_rejoin(true);

  if (!std::exchange(admitted_, true)) {
    first_epoch_ = epoch_;
    if (!missing_features_.empty()) {
      driver_.Warn(ServerLacks("the features " + absl::StrJoin(missing_features_, ", ")));
    }
    driver_.Admit();
  }

  // The server knows which of the open rounds have counted, so all of them are sent again. The loop
  // is over a copy, since a round may end in it.
  for (const auto& [id, round] : std::map(open_)) {
    if (may_count_twice && IsReduction(round.info.kind)) {
      Finish(id, Error(Code::kAborted,
                       "another worker took this one's rank, under which the call may have "
                       "counted; " +
                           ServerLacks("the feature exactly_once")));
    } else {
      Send(id);
    }
  }
}

void ElasticState::OnOpened(RoundId id, Clock::time_point /*now*/) {
  if (stream_ == StreamState::kJoined) return Send(id);
  if (open_.size() > 1) return;
  // The pauses start afresh, or a short timeout could pass inside a long one.
  backoff_.Reset();
  if (stream_ == StreamState::kNone) Dial();
}

void ElasticState::Send(RoundId id) {
  const RoundInfo& info = open_.at(id).info;
  if (info.has_average && missing_features_.contains("average")) {
    return Finish(id, Error(Code::kUnimplemented, ServerLacks("the feature average")));
  }
  const auto known = weights_epochs_.find(info.fragment);
  const uint64_t weights_epoch = known == weights_epochs_.end() ? first_epoch_ : known->second;
  try {
    driver_.Send(id, info.kind == v1::Contribution::KIND_STEP ? weights_epoch : 0);
  } catch (const Error& error) {
    Finish(id, error);
  }
}

void ElasticState::OnShardDone(RoundId id, const std::optional<Error>& error,
                               Clock::time_point /*now*/) {
  if (error) {
    // A draining server ends the stream next, and the round then goes to its successor.
    if (error->code() != Code::kUnavailable) FailRound(id, *error);
    return;
  }
  const RoundInfo& info = open_.at(id).info;
  if (ReturnsWeights(info.kind)) weights_epochs_[info.fragment] = epoch_;
  Finish(id, std::nullopt);
}

void ElasticState::OnCancel(RoundId id, const Error& error) {
  driver_.Withdraw(id);
  FailRound(id, error);
}

void ElasticState::OnStreamLost(int /*server*/, const Error& error,
                                const std::vector<RoundId>& cut_off, Clock::time_point now) {
  const bool had_joined = std::exchange(stream_, StreamState::kNone) == StreamState::kJoined;
  if (error.code() != Code::kUnavailable) return OnAbort(error);
  for (const RoundId id : cut_off) open_.at(id).last_loss = error.what();
  if (had_joined) {
    dial_until_ = DeadlineAfter(config_.timeout, now);
    return Dial();
  }
  dial_error_ = error;
  if (now < dial_until_ || !open_.empty()) {
    dial_at_ = now + backoff_.Next();
    // A first join that cannot succeed fails at its timeout, and not a pause later.
    if (!admitted_) dial_at_ = std::min(dial_at_, dial_until_);
  } else if (!admitted_) {
    OnAbort(error);
  }
}

void ElasticState::Dial() {
  stream_ = StreamState::kDialling;
  dial_at_ = kNever;
  driver_.Connect(0);
}

RoundId ElasticState::FirstToExpire() const {
  return std::ranges::min_element(open_, {},
                                  [](const auto& entry) { return entry.second.info.deadline; })
      ->first;
}

// A server that cannot be reached will send no error of its own, so it gets no grace.
Clock::time_point ElasticState::NextExpiry() const {
  if (open_.empty()) return kNever;
  const Clock::time_point deadline = open_.at(FirstToExpire()).info.deadline;
  return dial_error_ ? deadline : DeadlineAfter(kServerGrace, deadline);
}

Clock::time_point ElasticState::NextTimer() const { return std::min(dial_at_, NextExpiry()); }

void ElasticState::RunTimer(Clock::time_point now) {
  if (dial_at_ <= now) Dial();
  while (NextExpiry() <= now) {
    const RoundId expired = FirstToExpire();
    if (dial_error_) {
      FailRound(expired, *dial_error_);
    } else {
      OnCancel(expired, SilentServerError());
    }
  }
}

void ElasticState::FailRound(RoundId id, const Error& error) {
  const std::string& loss = open_.at(id).last_loss;
  if (loss.empty()) return Finish(id, error);
  Finish(id, Error(error.code(), base::Cat(error.what(), "; the call had been cut off: ", loss)));
}

std::string ElasticState::ServerLacks(const std::string& features) const {
  return base::Cat("the server at ", config_.join.servers(0),
                   " is older than this client, and lacks ", features);
}

}  // namespace fanfold::internal
