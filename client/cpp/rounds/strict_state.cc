#include "client/cpp/rounds/strict_state.h"

#include <algorithm>
#include <utility>

#include "client/cpp/transport/backoff.h"

namespace fanfold::internal {

StrictState::StrictState(MemberConfig config, Driver& driver)
    : MemberState(std::move(config), driver) {}

// The servers are joined in order, so that the first alone decides between two claims to a rank.
void StrictState::OnJoined(int server, const v1::JoinResponse& /*response*/) {
  joined_servers_ = server + 1;
  if (joined_servers_ == config_.join.servers_size()) return driver_.Admit();
  driver_.Connect(joined_servers_);
}

void StrictState::OnOpened(RoundId id, Clock::time_point now) {
  if (const RoundInfo& info = open_.at(id).info; info.has_own_deadline) {
    own_deadlines_.emplace(info.deadline, id);
  } else {
    if (queued_.empty()) last_progress_ = now;
    queued_.insert(queued_.end(), id);
  }
  open_.at(id).open_shards = config_.join.servers_size();
  try {
    driver_.Send(id, /*weights_epoch=*/0);
  } catch (const Error& error) {
    OnAbort(error);
  }
}

void StrictState::OnShardDone(RoundId id, const std::optional<Error>& error,
                              Clock::time_point now) {
  if (error) return OnAbort(*error);
  if (--open_.at(id).open_shards > 0) return;
  if (!queued_.empty() && id == *queued_.begin()) last_progress_ = now;
  queued_.erase(id);
  own_deadlines_.erase({open_.at(id).info.deadline, id});
  Finish(id, std::nullopt);
}

// A rank that has all of its results may leave, and so end the job on one server, while another
// server is still sending those results to this rank. So only the rounds that were cut off fail.
void StrictState::OnStreamLost(int server, const Error& error, const std::vector<RoundId>& cut_off,
                               Clock::time_point now) {
  if (server == joined_servers_ && error.code() == Code::kUnavailable &&
      now + kRetryPause < config_.retry_join_until) {
    dial_at_ = now + kRetryPause;
    return;
  }
  for (const RoundId id : cut_off) open_.at(id).doomed = true;
  Fail(error);
}

Clock::time_point StrictState::SilenceDeadline() const {
  const Clock::time_point queued =
      queued_.empty() ? kNever : DeadlineAfter(config_.timeout, last_progress_);
  const Clock::time_point own = own_deadlines_.empty() ? kNever : own_deadlines_.begin()->first;
  return DeadlineAfter(kServerGrace, std::min(queued, own));
}

Clock::time_point StrictState::NextTimer() const { return std::min(SilenceDeadline(), dial_at_); }

void StrictState::RunTimer(Clock::time_point now) {
  if (SilenceDeadline() <= now) return OnAbort(SilentServerError());
  if (dial_at_ > now) return;
  dial_at_ = kNever;
  driver_.Connect(joined_servers_);
}

}  // namespace fanfold::internal
