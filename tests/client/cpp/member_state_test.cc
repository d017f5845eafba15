// A worker's state machines, with a driver that only records their actions.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "client/cpp/rounds/elastic_state.h"
#include "client/cpp/rounds/strict_state.h"

namespace fanfold::internal {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr Clock::time_point kStart(seconds(1000));
constexpr seconds kTimeout(10);

class RecordingDriver : public MemberState::Driver {
 public:
  // The actions since the last call.
  std::vector<std::string> Take() { return std::exchange(actions_, {}); }

  // The message of the last round that failed.
  const std::string& last_error() const { return last_error_; }

 private:
  static std::string Describe(const std::optional<Error>& error) {
    return error ? std::string(CodeName(error->code())) : "ok";
  }

  template <typename... Pieces>
  void Record(const Pieces&... pieces) {
    actions_.push_back(base::Cat(pieces...));
  }

  void Connect(int server) override { Record("connect ", server); }
  void Send(RoundId id, uint64_t epoch) override { Record("send ", id, " epoch ", epoch); }
  void Withdraw(RoundId id) override { Record("withdraw ", id); }
  void Finish(RoundId id, std::optional<Error> error) override {
    Record("finish ", id, " ", Describe(error));
    if (error) last_error_ = error->what();
  }
  void Warn(const std::string& /*warning*/) override { Record("warn"); }
  void Admit() override { Record("admit"); }
  void CloseStreams(const std::string& failure) override { Record("close '", failure, "'"); }
  void ReportEnded(const std::optional<Error>& failure) override {
    Record("end ", Describe(failure));
  }

  std::vector<std::string> actions_;
  std::string last_error_;
};

MemberConfig ConfigFor(int servers) {
  MemberConfig config{.timeout = kTimeout, .retry_join_until = kStart};
  for (int i = 0; i < servers; ++i) config.join.add_servers(base::Cat("server", i));
  return config;
}

Error Unavailable() { return {Code::kUnavailable, "gone"}; }

RoundInfo AllReduceAt(Clock::time_point start) {
  return {.kind = v1::Contribution::KIND_ALL_REDUCE, .deadline = start + kTimeout};
}

// A worker that has joined two servers, and has the rounds 1 and 2 open.
class StrictStateTest : public ::testing::Test {
 protected:
  StrictStateTest() {
    state_.Start();
    for (const int server : {0, 1}) state_.OnJoined(server, {});
    for (const RoundId id : {1, 2}) state_.OnRoundStarted(id, AllReduceAt(kStart), kStart);
    EXPECT_THAT(driver_.Take(),
                ElementsAre("connect 0", "connect 1", "admit", "send 1 epoch 0", "send 2 epoch 0"));
  }

  RecordingDriver driver_;
  StrictState state_{ConfigFor(2), driver_};
};

TEST(StrictJoin, ARankThatTheFirstServerRefusesIsClaimedOnNoOther) {
  RecordingDriver driver;
  StrictState state(ConfigFor(2), driver);
  state.Start();
  state.OnStreamLost(0, {Code::kInvalidArgument, "a duplicate rank"}, {}, kStart);
  EXPECT_THAT(driver.Take(), ElementsAre("connect 0", "close 'a duplicate rank'"));
}

TEST_F(StrictStateTest, ALostStreamSparesTheRoundsThatItHadAnswered) {
  state_.OnShardDone(1, std::nullopt, kStart);
  state_.OnStreamLost(0, Unavailable(), {2}, kStart);
  state_.OnRoundStarted(3, AllReduceAt(kStart), kStart);
  EXPECT_THAT(driver_.Take(), ElementsAre("finish 3 UNAVAILABLE"));
  state_.OnShardDone(1, std::nullopt, kStart);
  EXPECT_THAT(driver_.Take(), ElementsAre("finish 1 ok", "close 'gone'"));
  state_.OnStreamsClosed();
  EXPECT_THAT(driver_.Take(), ElementsAre("finish 2 UNAVAILABLE", "end UNAVAILABLE"));
}

TEST_F(StrictStateTest, TheTimeoutCountsFromTheEndOfThePreviousRound) {
  const Clock::time_point later = kStart + seconds(5);
  for (int server = 0; server < 2; ++server) state_.OnShardDone(1, std::nullopt, later);
  EXPECT_EQ(state_.NextDeadline(), later + kTimeout + kServerGrace);
  state_.OnTimer(kStart + kTimeout + kServerGrace);
  EXPECT_THAT(driver_.Take(), ElementsAre("finish 1 ok"));
  state_.OnTimer(state_.NextDeadline());
  state_.OnStreamsClosed();
  EXPECT_THAT(driver_.Take(), ElementsAre(::testing::HasSubstr("silent"),
                                          "finish 2 DEADLINE_EXCEEDED", "end DEADLINE_EXCEEDED"));
}

TEST_F(StrictStateTest, LeavingWaitsForTheOpenRoundsAndRefusesNewOnes) {
  state_.OnLeave();
  state_.OnRoundStarted(3, AllReduceAt(kStart), kStart);
  for (const RoundId id : {1, 1, 2, 2}) state_.OnShardDone(id, std::nullopt, kStart);
  EXPECT_THAT(driver_.Take(), ElementsAre("finish 3 FAILED_PRECONDITION", "finish 1 ok",
                                          "finish 2 ok", "close ''"));
}

// A worker that named no rank, and has joined in epoch 7.
class ElasticStateTest : public ::testing::Test {
 protected:
  ElasticStateTest() {
    state_.Start();
    Join(/*epoch=*/7);
    EXPECT_THAT(driver_.Take(), ElementsAre("connect 0", "admit"));
  }

  void Join(uint64_t epoch) {
    v1::JoinResponse response;
    response.set_rank(3);
    response.set_epoch(epoch);
    for (const char* feature : {"exactly_once", "finite_steps", "average", "master_weights",
                                "narrow_deltas", "job_warnings", "any_rank", "weights_epoch"}) {
      response.add_features(feature);
    }
    state_.OnJoined(0, response);
  }

  void LoseStream(Clock::time_point now) { state_.OnStreamLost(0, Unavailable(), {}, now); }

  RecordingDriver driver_;
  ElasticState state_{ConfigFor(1), driver_};
};

TEST_F(ElasticStateTest, AStepNamesTheEpochInWhichTheWorkerLastGotTheWeights) {
  const RoundInfo step{.kind = v1::Contribution::KIND_STEP};
  state_.OnRoundStarted(1, step, kStart);
  LoseStream(kStart);
  EXPECT_EQ(state_.join_request().rank(), 3);
  EXPECT_TRUE(state_.join_request().rejoin());
  EXPECT_TRUE(state_.join_request().any_rank());
  Join(/*epoch=*/8);
  state_.OnShardDone(1, std::nullopt, kStart);
  state_.OnRoundStarted(2, step, kStart);
  EXPECT_THAT(driver_.Take(), ElementsAre("send 1 epoch 7", "connect 0", "send 1 epoch 7",
                                          "finish 1 ok", "send 2 epoch 8"));
}

TEST_F(ElasticStateTest, DiallingBacksOffAndStopsAtTheTimeoutUntilTheNextRound) {
  LoseStream(kStart);
  Clock::time_point now = kStart;
  for (milliseconds pause(20); now < kStart + kTimeout;
       pause = std::min(2 * pause, milliseconds(1000))) {
    ASSERT_THAT(driver_.Take(), ElementsAre("connect 0"));
    LoseStream(now);
    ASSERT_GE(state_.NextDeadline(), now + pause / 2);
    ASSERT_LE(state_.NextDeadline(), now + pause);
    now = state_.NextDeadline();
    state_.OnTimer(now);
  }
  driver_.Take();
  LoseStream(now);
  EXPECT_EQ(state_.NextDeadline(), kNever);

  state_.OnRoundStarted(1, AllReduceAt(now), now);
  EXPECT_THAT(driver_.Take(), ElementsAre("connect 0"));
  LoseStream(now);
  EXPECT_LE(state_.NextDeadline(), now + milliseconds(20));
}

TEST_F(ElasticStateTest, ASilentServerGetsGraceAndAnUnreachableOneDoesNot) {
  state_.OnRoundStarted(1, AllReduceAt(kStart), kStart);
  driver_.Take();
  state_.OnTimer(kStart + kTimeout);
  EXPECT_THAT(driver_.Take(), IsEmpty());
  const Clock::time_point now = kStart + kTimeout + kServerGrace;
  state_.OnTimer(now);
  EXPECT_THAT(driver_.Take(), ElementsAre("withdraw 1", "finish 1 DEADLINE_EXCEEDED"));

  LoseStream(now);
  state_.OnRoundStarted(2, AllReduceAt(now), now);
  LoseStream(now);
  state_.OnTimer(now + kTimeout);
  EXPECT_THAT(driver_.Take(), ElementsAre("connect 0", "connect 0", "finish 2 UNAVAILABLE"));
}

TEST_F(ElasticStateTest, ARoundThatADrainingServerRefusesGoesToItsSuccessor) {
  state_.OnRoundStarted(1, AllReduceAt(kStart), kStart);
  state_.OnShardDone(1, Unavailable(), kStart);
  LoseStream(kStart);
  Join(/*epoch=*/8);
  EXPECT_THAT(driver_.Take(), ElementsAre("send 1 epoch 0", "connect 0", "send 1 epoch 0"));
}

TEST_F(ElasticStateTest, ARoundThatExpiresWithNoServerSaysWhyItWasCutOff) {
  state_.OnRoundStarted(1, AllReduceAt(kStart), kStart);
  state_.OnStreamLost(0, {Code::kUnavailable, "reset"}, {1}, kStart);
  LoseStream(kStart);
  state_.OnTimer(kStart + kTimeout);
  EXPECT_EQ(driver_.last_error(), "gone; the call had been cut off: reset");
}

}  // namespace
}  // namespace fanfold::internal
