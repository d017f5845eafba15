// A worker of a strict job: each round is striped over all servers, and any failure ends the job.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_STRICT_STATE_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_STRICT_STATE_H_

#include <set>
#include <vector>

#include "client/cpp/rounds/member_state.h"

namespace fanfold::internal {

class StrictState final : public MemberState {
 public:
  StrictState(MemberConfig config, Driver& driver);

  void OnJoined(int server, const v1::JoinResponse& response) override;
  void OnShardDone(RoundId id, const std::optional<Error>& error, Clock::time_point now) override;
  void OnStreamLost(int server, const Error& error, const std::vector<RoundId>& cut_off,
                    Clock::time_point now) override;
  void OnCancel(RoundId /*id*/, const Error& error) override { OnAbort(error); }

  // The job ends, since the other ranks would otherwise wait for this one until their timeout.
  void OnBadCall(const Error& error) override { Fail(error); }

 private:
  void OnOpened(RoundId id, Clock::time_point now) override;
  Clock::time_point NextTimer() const override;
  void RunTimer(Clock::time_point now) override;
  std::string DescribeToServers(const Error& failure) const override { return failure.what(); }

  // When to conclude that a server has gone silent.
  Clock::time_point SilenceDeadline() const;

  // The servers are joined in order, so this is also the next one to dial.
  int joined_servers_ = 0;
  // When to dial again, after a join that found no server.
  Clock::time_point dial_at_ = kNever;
  // The open rounds that have the job's timeout, and when the oldest became the oldest. They queue
  // behind each other, so the timeout counts from then.
  std::set<RoundId> queued_;
  Clock::time_point last_progress_;
  // The other open rounds.
  std::set<std::pair<Clock::time_point, RoundId>> own_deadlines_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_STRICT_STATE_H_
