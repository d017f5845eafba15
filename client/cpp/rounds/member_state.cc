#include "client/cpp/rounds/member_state.h"

#include <algorithm>
#include <utility>

namespace fanfold::internal {

void MemberState::Start() { driver_.Connect(0); }

void MemberState::OnRoundStarted(RoundId id, const RoundInfo& info, Clock::time_point now) {
  if (leaving_) {
    return driver_.Finish(id, Error(Code::kFailedPrecondition, "this worker has left the job"));
  }
  if (failure_) return driver_.Finish(id, failure_);
  open_.emplace_hint(open_.end(), id, OpenRound{.info = info});
  OnOpened(id, now);
}

void MemberState::OnTimer(Clock::time_point now) {
  if (!closing_) RunTimer(now);
}

void MemberState::OnLeave() {
  leaving_ = true;
  CloseIfSettled();
}

void MemberState::OnAbort(const Error& error) {
  for (auto& [id, round] : open_) round.doomed = true;
  Fail(error);
}

// Doomed rounds wait for this event. By now no server writes to their memory, and each server has
// freed the job's name, so their callers may join again at once.
void MemberState::OnStreamsClosed() {
  for (const auto& [id, round] : std::exchange(open_, {})) driver_.Finish(id, failure_);
  driver_.ReportEnded(failure_);
}

void MemberState::Finish(RoundId id, std::optional<Error> error) {
  open_.erase(id);
  driver_.Finish(id, std::move(error));
  CloseIfSettled();
}

void MemberState::Fail(const Error& error) {
  if (!failure_) failure_ = error;
  CloseIfSettled();
}

void MemberState::CloseIfSettled() {
  if (closing_ || (!failure_ && !leaving_)) return;
  if (!std::ranges::all_of(open_, [](const auto& entry) { return entry.second.doomed; })) return;
  closing_ = true;
  driver_.CloseStreams(failure_ ? DescribeToServers(*failure_) : "");
}

}  // namespace fanfold::internal
