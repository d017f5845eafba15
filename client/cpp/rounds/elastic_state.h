// A worker of an elastic job: it has one server, its rounds fail one by one, and it joins again
// when the server is lost.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_ELASTIC_STATE_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_ELASTIC_STATE_H_

#include <map>
#include <set>
#include <string>

#include "client/cpp/rounds/member_state.h"
#include "client/cpp/transport/backoff.h"

namespace fanfold::internal {

class ElasticState final : public MemberState {
 public:
  ElasticState(MemberConfig config, Driver& driver);

  void OnJoined(int server, const v1::JoinResponse& response) override;
  void OnShardDone(RoundId id, const std::optional<Error>& error, Clock::time_point now) override;
  void OnStreamLost(int server, const Error& error, const std::vector<RoundId>& cut_off,
                    Clock::time_point now) override;
  void OnCancel(RoundId id, const Error& error) override;
  void OnBadCall(const Error& /*error*/) override {}

 private:
  enum class StreamState { kNone, kDialling, kJoined };

  void OnOpened(RoundId id, Clock::time_point now) override;
  Clock::time_point NextTimer() const override;
  void RunTimer(Clock::time_point now) override;
  std::string DescribeToServers(const Error& /*failure*/) const override { return ""; }

  void Dial();
  void Send(RoundId id);

  // When the next open round fails for lack of an answer, and which it is if there is any.
  Clock::time_point NextExpiry() const;
  RoundId FirstToExpire() const;

  // Fails a round, and adds to the message why it was last cut off. Otherwise a proxy that cuts
  // every attempt would show only as a timeout.
  void FailRound(RoundId id, const Error& error);

  // A message that says what the server lacks.
  std::string ServerLacks(const std::string& features) const;

  StreamState stream_ = StreamState::kDialling;
  Backoff backoff_;
  Clock::time_point dial_at_ = kNever;
  // After this time the worker dials only while it has an open round.
  Clock::time_point dial_until_;
  // Why the last dial failed, until one succeeds.
  std::optional<Error> dial_error_;

  bool admitted_ = false;
  std::set<std::string> missing_features_;
  uint64_t epoch_ = 0;
  uint64_t first_epoch_ = 0;
  // By fragment, the epoch in which the caller last got its weights. See
  // Contribution.weights_epoch.
  std::map<std::string, uint64_t> weights_epochs_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_ELASTIC_STATE_H_
