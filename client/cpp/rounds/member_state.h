// The decisions of a job's worker, as a state machine with no I/O, thread, lock or clock.
//
// This base class keeps the open rounds, and ends the worker's membership. StrictState and
// ElasticState decide what a result, a lost stream, a timeout or a cancel means. The Python client
// has the same classes.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_MEMBER_STATE_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_MEMBER_STATE_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/clock.h"
#include "fanfold/error.h"
#include "fanfold/v1/rounds.pb.h"

namespace fanfold::internal {

// Numbers a worker's rounds in call order. It is also the tag of the round's contributions.
using RoundId = uint64_t;

// The server's own error for a late round names the missing ranks, so the worker waits this much
// longer than the timeout before it gives up on the server.
inline constexpr auto kServerGrace = std::chrono::seconds(2);

inline bool ReturnsWeights(v1::Contribution::Kind kind) {
  return kind == v1::Contribution::KIND_LATEST || kind == v1::Contribution::KIND_STEP;
}

struct MemberConfig {
  v1::JoinRequest join;
  // JobOptions::timeout.
  std::chrono::nanoseconds timeout;
  // Until this time, a first join that finds no server is tried again.
  Clock::time_point retry_join_until;
};

// What the state needs to know of a round.
struct RoundInfo {
  v1::Contribution::Kind kind = v1::Contribution::KIND_UNSPECIFIED;
  bool has_average = false;
  // When the server should give up on the round.
  Clock::time_point deadline = kNever;
  // Whether the round was given a timeout of its own, or is point-to-point.
  bool has_own_deadline = false;
  std::string fragment = {};
};

// Not thread-safe: events must come one at a time.
class MemberState {
 public:
  // Carries out what the state decides. An action must not feed an event back to the state.
  class Driver {
   public:
    virtual ~Driver() = default;

    // Opens a stream to a server, and sends join_request(). OnJoined or OnStreamLost follows.
    virtual void Connect(int server) = 0;

    // Sends each server its shard of the round. Throws Error if the round cannot be sent.
    virtual void Send(RoundId id, uint64_t weights_epoch) = 0;

    // Stops using an elastic round's tensors. If that takes cutting the stream, OnStreamLost
    // follows.
    virtual void Withdraw(RoundId id) = 0;

    // Gives the round's caller its outcome. Called once for each OnRoundStarted.
    virtual void Finish(RoundId id, std::optional<Error> error) = 0;

    virtual void Warn(const std::string& warning) = 0;

    // Every server has admitted the worker, for the first time.
    virtual void Admit() = 0;

    // Drops all shards, tells the servers `failure` unless it is empty, and closes the streams.
    // The streams then cause no event but OnStreamsClosed.
    virtual void CloseStreams(const std::string& failure) = 0;

    // The last action. `failure` is empty if the worker left in good order.
    virtual void ReportEnded(const std::optional<Error>& failure) = 0;
  };

  virtual ~MemberState() = default;

  const v1::JoinRequest& join_request() const { return config_.join; }

  // When OnTimer is next due. Any event may change it, and an early OnTimer does no harm.
  Clock::time_point NextDeadline() const { return closing_ ? kNever : NextTimer(); }

  // Dials the first server.
  void Start();

  virtual void OnJoined(int server, const v1::JoinResponse& response) = 0;
  void OnRoundStarted(RoundId id, const RoundInfo& info, Clock::time_point now);

  // One server's whole result is in place, or the server has refused the round.
  virtual void OnShardDone(RoundId id, const std::optional<Error>& error,
                           Clock::time_point now) = 0;

  // A stream has ended, or a dial has failed. `cut_off` lists the rounds left unanswered.
  virtual void OnStreamLost(int server, const Error& error, const std::vector<RoundId>& cut_off,
                            Clock::time_point now) = 0;

  // The caller gives up on an open round.
  virtual void OnCancel(RoundId id, const Error& error) = 0;

  // The client has refused a call's arguments, so the call started no round.
  virtual void OnBadCall(const Error& error) = 0;

  void OnTimer(Clock::time_point now);

  // Ends the membership once the open rounds have ended.
  void OnLeave();

  // Ends the membership without waiting, and fails the open rounds.
  void OnAbort(const Error& error);

  void OnStreamsClosed();

 protected:
  struct OpenRound {
    RoundInfo info;
    // The round can no longer succeed, and fails once the streams have closed.
    bool doomed = false;
    // Strict: how many servers have yet to answer.
    int open_shards = 0;
    // Elastic: why the last stream that carried the round was lost, if one was.
    std::string last_loss;
  };

  MemberState(MemberConfig config, Driver& driver) : config_(std::move(config)), driver_(driver) {}

  // Called when a round has been added to open_.
  virtual void OnOpened(RoundId id, Clock::time_point now) = 0;

  // NextDeadline and OnTimer, while the streams are not closing.
  virtual Clock::time_point NextTimer() const = 0;
  virtual void RunTimer(Clock::time_point now) = 0;

  // What to tell the servers of a failure, or nothing.
  virtual std::string DescribeToServers(const Error& failure) const = 0;

  static Error SilentServerError() {
    return {Code::kDeadlineExceeded, "a server was still silent after the round's timeout"};
  }

  // Ends one open round.
  void Finish(RoundId id, std::optional<Error> error);

  // Ends the membership once the rounds that are not doomed have ended. The first failure is kept,
  // and fails the doomed rounds and all later ones.
  void Fail(const Error& error);

  MemberConfig config_;
  Driver& driver_;
  std::map<RoundId, OpenRound> open_;

 private:
  void CloseIfSettled();

  std::optional<Error> failure_;
  bool leaving_ = false;
  bool closing_ = false;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_MEMBER_STATE_H_
