#include <cmath>

#include "tests/client/cpp/ranks.h"

namespace fanfold::test {
namespace {

using ::testing::DoubleNear;
using ::testing::IsEmpty;

FANFOLD_OVER_EACH_TRANSPORT(Elastic);

TEST_P(Elastic, AStragglerIsLeftOutAndThenGetsTheSameResult) {
  Ranks ranks(TargetOf(CommonServer()), 3, {.min_workers = 2, .straggler_wait = milliseconds(20)});
  const Tensor sum = SumOfNoise(kLarge, 2);
  const Future first = ranks[0].SubmitAllReduce(Noise(kLarge, 0), {.key = 7});
  for (const int rank : {1, 2}) {
    const Tensor x = Noise(kLarge, rank);
    ranks[rank].AllReduce(x, {.key = 7, .out = {x}});
    EXPECT_TRUE(SameBits(x, sum));
    EXPECT_THAT(ranks[rank].contributors(), ElementsAre(0, 1));
  }
  EXPECT_TRUE(SameBits(first.Get(), sum));
  EXPECT_THAT(first.Get().contributors, ElementsAre(0, 1));
}

TEST_P(Elastic, RoundsMatchByKeyAndFailAlone) {
  Ranks ranks(TargetOf(CommonServer()), 2, {.min_workers = 2});
  EXPECT_FAILS(ranks[0].AllReduce(Ramp(4)), kInvalidArgument, "needs a key");
  EXPECT_FAILS(ranks[0].AllReduce(Ramp(kLarge), {.weight = -1, .key = 0}), kInvalidArgument,
               "weight");
  EXPECT_FAILS(ranks[0].Barrier(), kInvalidArgument, "strict");
  EXPECT_FAILS(ranks[0].Latest(), kFailedPrecondition, "weights");
  const Future one = ranks[0].SubmitAllReduce(Ramp(kLarge, 1), {.key = 1});
  const Future two = ranks[0].SubmitAllReduce(Ramp(kLarge, 2), {.op = "mean", .key = 2});
  const Future cancelled = ranks[0].SubmitAllReduce(Ramp(4), {.key = 3});
  cancelled.Cancel();
  EXPECT_FAILS(cancelled.Get(), kCancelled, "cancelled");
  EXPECT_TRUE(IsRamp(ranks[1].AllReduce(Ramp(kLarge, 4), {.op = "mean", .key = 2}), kLarge, 3));
  EXPECT_TRUE(IsRamp(ranks[1].AllReduce(Ramp(kLarge, 4), {.key = 1}), kLarge, 5, 2));
  EXPECT_TRUE(IsRamp(one.Get(), kLarge, 5, 2));
  EXPECT_TRUE(IsRamp(two.Get(), kLarge, 3));
}

TEST_P(Elastic, RanksAreHandedOutAndTakingOneFencesItsHolder) {
  const JobOptions any = {.world_size = 4, .min_workers = 1};
  const Job first = client_.Join("j", any);
  Job second = client_.Join("j", any);
  EXPECT_EQ(second.rank(), 1);
  EXPECT_EQ(second.epoch(), first.epoch());
  const Job successor = client_.Join("j", {.rank = 1, .world_size = 4, .min_workers = 1});
  EXPECT_FAILS(second.AllReduce(Ramp(4), {.key = 0}), kFailedPrecondition, "rank 1");
}

TEST_P(Elastic, StepAppliesSgdOnceToTheMean) {
  Ranks ranks(TargetOf(CommonServer()), 2, {.min_workers = 2});
  const Tensor count({}, std::vector<int64_t>{9});
  EXPECT_EQ(ranks[0].Init({{"w", Ramp(kLarge)}, {"b", Ramp(2)}, {"count", count}}), 0);
  ranks[1].Init({{"w", Ramp(kLarge, 100)}, {"b", Ramp(2, 100)}, {"count", count}});
  const Sgd sgd = {.lr = 0.5, .momentum = 0.5, .nesterov = true};
  ranks.Together([&](Job& job, int rank) {
    // The mean is 4, so the velocity is 4 and then 6, and the weights fall by 3 and then by 3.5.
    const Tensors deltas = {{"w", Ramp(kLarge, 3 + 2 * rank, 0)}, {"b", Ramp(2, 4, 0)}};
    job.Step(deltas, 0, sgd);
    for (int repeat = 0; repeat < 2; ++repeat) {
      const Result next = job.Step(deltas, 1, sgd);
      EXPECT_EQ(next.step, 2);
      EXPECT_THAT(next.names, ElementsAre("w", "b", "count"));
      EXPECT_THAT(next.contributors, ElementsAre(0, 1));
      EXPECT_TRUE(IsRamp(next["w"], kLarge, -6.5));
    }
    EXPECT_FAILS(job.Step(deltas, 5, sgd), kFailedPrecondition, "5");
  });
  const Result latest = ranks[1].Latest();
  EXPECT_THAT(latest.names, ElementsAre("b", "count", "w"));
  EXPECT_TRUE(IsRamp(latest["b"], 2, -6.5));

  ranks.clients[0].Abort(ranks.name, {.remove_weights = true});
  EXPECT_FAILS(ranks[1].Latest(), kAborted, "abort");
  EXPECT_FAILS(ranks.clients[0].Get(ranks.name + "/step"), kNotFound, "step");
}

TEST_P(Elastic, StepAppliesAdamWithEverySetting) {
  Job job = client_.Join("j", {.world_size = 1, .min_workers = 1});
  const Adam adam = {.lr = 0.1, .beta1 = 0.5, .beta2 = 0.8, .epsilon = 0.01, .weight_decay = 0.2};
  double w = 2;
  double m = 0;
  double v = 0;
  job.Init(Tensor({}, std::vector{w}));
  for (int t = 1; t <= 3; ++t) {
    const double g = t * t - 2;
    m = 0.5 * m + 0.5 * g;
    v = 0.8 * v + 0.2 * g * g;
    w = w * (1 - 0.1 * 0.2) -
        0.1 * m / (1 - std::pow(0.5, t)) / (std::sqrt(v / (1 - std::pow(0.8, t))) + 0.01);
    EXPECT_THAT(Values(job.Step(Tensor({}, std::vector{g}), t - 1, adam)),
                ElementsAre(DoubleNear(w, 1e-12)));
  }
}

TEST_P(Elastic, AfterACrashWorkersGoOnFromTheCheckpoint) {
  const ScratchFolder folder;
  ServerProcess server({"--state-dir=" + folder.path()});
  Ranks ranks(TargetOf(server), 2, {.min_workers = 2});
  const Tensor ones = Ramp(kLarge, 1, 0);
  const auto step = [&](uint64_t key) {
    ranks.Together([&](Job& job, int /*rank*/) {
      const Result next = job.Step(ones, key, Sgd{.lr = 1});
      EXPECT_TRUE(IsRamp(next, kLarge, -1.0F - key));
    });
  };
  ranks[0].Init(Ramp(kLarge));
  step(0);
  ranks.clients[0].Checkpoint();
  step(1);
  const uint64_t epoch = ranks[0].epoch();
  const Future cut_off = ranks[0].SubmitStep(ones, 2, Sgd{.lr = 1});
  server.Restart();
  for (const Result& back : {cut_off.Get(), ranks[1].Step(ones, 2, Sgd{.lr = 1})}) {
    EXPECT_EQ(back.step, 1);
    EXPECT_THAT(back.contributors, IsEmpty());
    EXPECT_TRUE(IsRamp(back, kLarge, -1));
  }
  EXPECT_NE(ranks[0].epoch(), epoch);
  step(1);

  // A server that is stopped in good order loses no step.
  server.Stop();
  const Future waiting = ranks[0].SubmitAllReduce(ones, {.key = 0});
  server.Restart();
  step(2);
  EXPECT_TRUE(IsRamp(ranks[1].AllReduce(ones, {.key = 0}), kLarge, 2, 0));
  EXPECT_TRUE(IsRamp(waiting.Get(), kLarge, 2, 0));
}

TEST_P(Elastic, ACallGivesUpAtItsTimeoutAndTheNextOneDialsAgain) {
  ServerProcess server;
  Ranks ranks(TargetOf(server), 1, {.min_workers = 1, .timeout = milliseconds(500)});
  server.Kill();
  EXPECT_FAILS(ranks[0].AllReduce(Ramp(4), {.key = 0}), kUnavailable, TargetOf(server));
  server.Restart();
  EXPECT_TRUE(IsRamp(ranks[0].AllReduce(Ramp(4), {.key = 0}), 4, 0));
}

TEST(ElasticRounds, AWorkerWhoseRankWasTakenMeanwhileGetsAnother) {
  ServerProcess server;
  Client client(server.tcp());
  const JobOptions any = {.world_size = 2, .min_workers = 2};
  Job job = client.Join("j", any);
  // A callback that blocks keeps this client from noticing the restart.
  std::promise<void> blocked;
  std::promise<void> resume;
  client.Submit("neg", {1}).OnDone([&](const Future&) {
    blocked.set_value();
    resume.get_future().wait();
  });
  blocked.get_future().wait();
  server.Restart();
  Client other(server.tcp());
  Job newcomer = other.Join("j", any);
  const Future waiting = newcomer.SubmitAllReduce(Ramp(4), {.key = 0});
  resume.set_value();
  EXPECT_TRUE(IsRamp(job.AllReduce(Ramp(4), {.key = 0}), 4, 0, 2));
  EXPECT_EQ(newcomer.rank(), 0);
  EXPECT_EQ(job.rank(), 1);
}

}  // namespace
}  // namespace fanfold::test
