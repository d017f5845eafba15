#include "tests/server/rounds/fakes.h"

namespace fanfold::server {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using Code = absl::StatusCode;
using testing::ElementsAre;

class StrictJobTest : public RoundsTest {
 protected:
  FakeWorker& a_ = Join({.config = {.world_size = 2}, .rank = 0});
  FakeWorker& b_ = Join({.config = {.world_size = 2}, .rank = 1});
};

TEST_F(StrictJobTest, RoundsMatchByOrderAndEndInOrder) {
  const FakeCall a0 = a_.Give({kAllReduce, {1, 2}}), a1 = a_.Give({kAllReduce, {100}});
  const FakeCall b0 = b_.Give({kAllReduce, {10, 20}}), b1 = b_.Give({kAllReduce, {200}});
  for (const FakeCall* call : {&a1, &b1, &a0}) call->source->SendAll();
  EXPECT_FALSE(a1.sink->closed);
  b0.source->SendAll();
  EXPECT_THAT(a0.sink->values, ElementsAre(11, 22));
  EXPECT_THAT(b1.sink->values, ElementsAre(300));
  EXPECT_THAT(b1.sink->output->contributors, ElementsAre(0, 1));
  EXPECT_TRUE(a1.sink->closed);
}

TEST_F(StrictJobTest, ResultsFlowInWholeStepsBeforeTheUploadsEnd) {
  constexpr int64_t kStep = base::kStripeStepBytes / 4, kSize = kStripeFloats + 5;
  const FakeCall a = a_.Give({kAllReduce, Pattern(kSize, 1)});
  const FakeCall b = b_.Give({kAllReduce, Pattern(kSize, 2)});
  a.source->SendAll();
  b.source->Send(kStep - 1);
  EXPECT_EQ(a.sink->values.size(), 0);
  b.source->Send(kStep);
  EXPECT_EQ(a.sink->values.size(), kStep);
  EXPECT_EQ(a.source->released_bytes, 4 * kStep);
  EXPECT_FALSE(a.sink->closed);
  b.source->SendAll();
  EXPECT_TRUE(a.sink->closed);
  EXPECT_EQ(a.sink->values, Sum(Pattern(kSize, 1), Pattern(kSize, 2)));
}

TEST_F(StrictJobTest, ASinkWithoutRoomHoldsTheRoundAndIsNamed) {
  const FakeCall a = a_.Give({kAllReduce, Pattern(2 * kStripeFloats, 1)});
  const FakeCall b = b_.Give({kAllReduce, Pattern(2 * kStripeFloats, 2)});
  b.sink->room = 1;
  a.source->SendAll();
  b.source->SendAll();
  EXPECT_EQ(a.sink->values.size(), kStripeFloats);
  EXPECT_THAT(jobs_.Report().at(0).open_rounds.at(0).missing, ElementsAre(1));
  b.sink->room = 1;
  b_.member.job->Resume();
  EXPECT_TRUE(a.sink->closed);
}

TEST_F(StrictJobTest, ATimeoutComesAtTheDeadlineAndNamesTheAbsentRank) {
  FakeCall call(kAllReduce, {1});
  call.contribution.deadline = timer_->now() + 10s;
  a_.Give(call).source->SendAll();
  timer_->Advance(10s - 1ns);
  EXPECT_FALSE(a_.channel->ending);
  timer_->Advance(1ns);
  EXPECT_THAT(a_.channel->ending,
              Fails(Code::kAborted, "round 0 (all_reduce) timed out waiting for rank 1"));
  EXPECT_EQ(b_.channel->ending, a_.channel->ending);
}

TEST_F(StrictJobTest, TheRankAtFaultGetsItsOwnCode) {
  b_.member.job->ReportUpload(b_.member.id, 1, absl::InvalidArgumentError("bad bytes"));
  EXPECT_THAT(b_.channel->ending, Fails(Code::kInvalidArgument, "rank 1: bad bytes"));
  EXPECT_THAT(a_.channel->ending, Fails(Code::kAborted, "rank 1: bad bytes"));
}

TEST_F(StrictJobTest, RanksThatDisagreeAreBothNamed) {
  a_.Give({kAllReduce, {1, 2}});
  b_.Give({kAllReduce, {1}});
  EXPECT_THAT(a_.channel->ending,
              Fails(Code::kAborted, R"(rank 1 gave float32[1] "w", but rank 0 gave float32[2])"));
}

TEST_F(StrictJobTest, ASourceThatIsCutOffLosesItsRank) {
  a_.Give({kAllReduce, {1}}).source->SendAll();
  b_.Give({kAllReduce, {1}}).source->Cut();
  EXPECT_THAT(a_.channel->ending, Fails(Code::kAborted, "rank 1 was lost"));
}

TEST_F(StrictJobTest, AFailureIsToldOnlyOnceNothingWritesToTheWorkersMemory) {
  constexpr int64_t kSize = 3 * kStripeFloats;
  const FakeCall a = a_.Give({kAllReduce, Pattern(kSize, 1), std::make_shared<FakeSink>(kSize)});
  a.source->SendAll();
  b_.Give({kAllReduce, Pattern(kSize, 2)}).source->SendAll();
  b_.Lose();
  EXPECT_FALSE(a_.channel->ending);
  ASSERT_TRUE(executor_->RunOne());
  EXPECT_THAT(a_.channel->ending, Fails(Code::kAborted, "rank 1 was lost"));
  EXPECT_FALSE(a.sink->closed);
}

TEST_F(StrictJobTest, ARankLeavesOnlyAfterItsOpenRound) {
  const FakeCall a = a_.Give({kAllReduce, {1}});
  a.source->SendAll();
  a_.member.job->Leave(a_.member.id);
  EXPECT_FALSE(a_.channel->ending);
  b_.Give({kAllReduce, {2}}).source->SendAll();
  EXPECT_THAT(a.sink->values, ElementsAre(3));
  EXPECT_EQ(a_.channel->ending, absl::OkStatus());
  EXPECT_THAT(b_.channel->ending, Fails(Code::kAborted, "rank 0 has left"));
}

TEST_F(StrictJobTest, DrainingFinishesTheOpenRoundAndOpensNoOther) {
  a_.Give({kAllReduce, {1}}).source->SendAll();
  jobs_.Drain();
  EXPECT_FALSE(a_.Give({kAllReduce, {1}}).source->opened());
  const FakeCall b = b_.Give({kAllReduce, {2}});
  b.source->SendAll();
  EXPECT_THAT(b.sink->values, ElementsAre(3));
  EXPECT_THAT(a_.channel->ending, Fails(Code::kUnavailable, "stopping"));
}

}  // namespace

}  // namespace fanfold::server
