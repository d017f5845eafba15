#include <cmath>

#include "tests/server/rounds/fakes.h"

namespace fanfold::server {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using Code = absl::StatusCode;
using testing::ElementsAre;

class ElasticJobTest : public RoundsTest {
 protected:
  FakeWorker& JoinAs(uint64_t worker_id, JoinParams params = {}) {
    params.config = {.world_size = 3, .min_workers = 2, .straggler_wait = 5s};
    params.worker_id = worker_id;
    return Join(params);
  }

  // Gives the call, sends its bytes if the job wants them, and runs all work that follows.
  FakeCall Send(FakeWorker& worker, FakeCall call, uint64_t key = 0) {
    call.contribution.key = key;
    call = worker.Give(std::move(call));
    executor_->Finish();
    call.source->SendAll();
    executor_->Finish();
    return call;
  }

  static FakeCall Step(Floats deltas, uint64_t weights_epoch = 0) {
    FakeCall call(kStep, std::move(deltas));
    call.contribution.op = ReduceOp::kMean;
    call.contribution.optimizer = {.op = "apply_sgd", .attributes = {{"lr", 1.0}}};
    call.contribution.weights_epoch = weights_epoch;
    return call;
  }

  void Wait(Clock::duration time) {
    timer_->Advance(time);
    executor_->Finish();
  }

  FakeWorker& a_ = JoinAs(1);
  FakeWorker& b_ = JoinAs(2);
};

TEST_F(ElasticJobTest, ARoundClosesAtOnceWhenEveryConnectedWorkerIsIn) {
  const FakeCall a = Send(a_, {kAllReduce, {1}});
  EXPECT_FALSE(a.sink->closed);
  Send(b_, {kAllReduce, {2}});
  EXPECT_THAT(a.sink->values, ElementsAre(3));
}

TEST_F(ElasticJobTest, AStragglerIsAwaitedFromTheQuorumOnAndThenGetsTheCachedResult) {
  FakeWorker& late = JoinAs(3);
  const FakeCall a = Send(a_, {kAllReduce, {1}});
  Wait(1min);
  Send(b_, {kAllReduce, {2}});
  Wait(5s - 1ns);
  EXPECT_FALSE(a.sink->closed);
  Wait(1ns);
  EXPECT_THAT(a.sink->values, ElementsAre(3));

  const FakeCall missed = Send(late, {kAllReduce, {4}});
  EXPECT_FALSE(missed.source->opened());
  EXPECT_THAT(missed.sink->values, ElementsAre(3));
  EXPECT_THAT(missed.sink->output->contributors, ElementsAre(0, 1));
}

TEST_F(ElasticJobTest, HalfAnUploadNeverCounts) {
  FakeWorker& lost = JoinAs(3);
  lost.Give({kAllReduce, {100, 100}}).source->Send(1);
  const FakeCall a = Send(a_, {kAllReduce, {1, 2}});
  Send(b_, {kAllReduce, {10, 20}});
  lost.Lose();
  executor_->Finish();
  EXPECT_THAT(a.sink->values, ElementsAre(11, 22));
}

TEST_F(ElasticJobTest, AWorkerWhoseRankWasTakenGetsAnotherAndCountsOnce) {
  Send(a_, {kAllReduce, {1}});
  a_.Lose();
  FakeWorker& usurper = JoinAs(3, {.rank = 0});
  FakeWorker& back = JoinAs(1, {.rank = 0, .rejoin = true, .any_rank = true});
  EXPECT_EQ(back.rank(), 2);
  const FakeCall again = Send(back, {kAllReduce, {1}});
  EXPECT_FALSE(again.source->opened());
  Send(usurper, {kAllReduce, {10}});
  Send(b_, {kAllReduce, {100}});
  EXPECT_THAT(again.sink->values, ElementsAre(111));
}

TEST_F(ElasticJobTest, WithoutAnyRankAWorkerWhoseRankWasTakenIsRefused) {
  a_.Lose();
  JoinAs(3, {.rank = 0});
  const JoinParams again{.job = {"", "job"},
                         .config = b_.member.job->config(),
                         .rank = 0,
                         .worker_id = 1,
                         .rejoin = true};
  EXPECT_THAT(jobs_.Join(again, std::make_shared<FakeChannel>()).status(),
              Fails(Code::kFailedPrecondition, "another worker has taken rank 0"));
}

TEST_F(ElasticJobTest, ATimeoutFailsOnlyItsCallWhoseTensorsStillCount) {
  FakeCall call(kAllReduce, {1});
  call.contribution.deadline = timer_->now() + 10s;
  Send(a_, call);
  Wait(10s);
  EXPECT_THAT(a_.last_refusal(), Fails(Code::kAborted, "timed out at key 0 with 1 in"));
  EXPECT_FALSE(a_.channel->ending);
  EXPECT_THAT(Send(b_, {kAllReduce, {2}}).sink->values, ElementsAre(3));
}

TEST_F(ElasticJobTest, OnlyTheLastFourResultsAreCached) {
  for (uint64_t key = 0; key < 5; ++key) {
    Send(a_, {kAllReduce, {1}}, key);
    Send(b_, {kAllReduce, {static_cast<float>(key)}}, key);
  }
  EXPECT_THAT(Send(a_, {kAllReduce, {1}}, 1).sink->values, ElementsAre(2));
  Send(a_, {kAllReduce, {1}}, 0);
  EXPECT_THAT(a_.last_refusal(), Fails(Code::kOutOfRange, "key 0 is too old"));
}

TEST_F(ElasticJobTest, AStepIsTakenOnceAndRefusesADeltaThatIsNotFinite) {
  Send(a_, {kInit, {10, 10}});
  Send(a_, Step({1, NAN}));
  EXPECT_THAT(a_.last_refusal(), Fails(Code::kInvalidArgument, "element 1 is NaN"));
  Send(a_, Step({1, 2}));
  EXPECT_THAT(Send(b_, Step({3, 4})).sink->values, ElementsAre(8, 7));
  const FakeCall repeated = Send(b_, Step({3, 4}));
  EXPECT_THAT(repeated.sink->values, ElementsAre(8, 7));
  EXPECT_EQ(repeated.sink->output->step, 1);
}

TEST_F(ElasticJobTest, DeltasFromAnotherEpochCountOnlyAtTheJobsOwnStep) {
  const uint64_t other_epoch = a_.channel->epoch ^ 1;
  Send(a_, {kInit, {10}});
  const FakeCall ahead = Send(a_, Step({1}, other_epoch), 7);
  EXPECT_FALSE(ahead.source->opened());
  EXPECT_THAT(ahead.sink->values, ElementsAre(10));
  EXPECT_EQ(ahead.sink->output->step, 0);
  EXPECT_THAT(ahead.sink->output->contributors, testing::IsEmpty());

  Send(a_, Step({1}, a_.channel->epoch), 7);
  EXPECT_THAT(a_.last_refusal(), Fails(Code::kFailedPrecondition, "the weights are at step 0"));

  Send(a_, Step({1}, other_epoch));
  EXPECT_THAT(Send(b_, Step({3}, other_epoch)).sink->values, ElementsAre(8));
}

TEST_F(ElasticJobTest, ARepeatedStepFromAnotherEpochLearnsThatItCounted) {
  const uint64_t other_epoch = a_.channel->epoch ^ 1;
  Send(a_, {kInit, {10}});
  Send(a_, Step({1}, other_epoch));
  Send(b_, Step({3}));
  const FakeCall repeated = Send(a_, Step({1}, other_epoch));
  EXPECT_THAT(repeated.sink->values, ElementsAre(8));
  EXPECT_THAT(repeated.sink->output->contributors, ElementsAre(0, 1));
}

TEST_F(ElasticJobTest, AJobThatARejoinStartsWaitsForAbsentRanks) {
  a_.Lose();
  b_.Lose();
  FakeWorker& first = JoinAs(1, {.rank = 0, .rejoin = true});
  const FakeCall a = Send(first, {kAllReduce, {1}});
  Send(JoinAs(2, {.rank = 1, .rejoin = true}), {kAllReduce, {2}});
  Wait(2s - 1ns);
  EXPECT_FALSE(a.sink->closed);
  Wait(1ns);
  EXPECT_THAT(a.sink->values, ElementsAre(3));
}

}  // namespace

}  // namespace fanfold::server
