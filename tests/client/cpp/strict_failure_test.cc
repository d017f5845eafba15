#include "tests/client/cpp/ranks.h"

namespace fanfold::test {
namespace {

FANFOLD_OVER_EACH_TRANSPORT(StrictFailure);

TEST_P(StrictFailure, ABadJoinIsRefused) {
  const Job first = client_.Join("j", {.rank = 0, .world_size = 2});
  EXPECT_FAILS(client_.Join("j", {.rank = 0, .world_size = 2}), kInvalidArgument, "rank 0");
  EXPECT_FAILS(client_.Join("j", {.rank = 1, .world_size = 3}), kInvalidArgument, "world");
  EXPECT_FAILS(client_.Join("k", {.world_size = 2}), kInvalidArgument, "rank");
  EXPECT_FAILS(client_.Join("\xff", {.rank = 0, .world_size = 1}), kInvalidArgument, "UTF-8");
  EXPECT_FAILS(client_.Join("k", {.rank = 0, .world_size = 1, .timeout = seconds(0)}),
               kInvalidArgument, "timeout");
}

TEST_P(StrictFailure, AMismatchEndsTheJobAndTheRanksJoinAgain) {
  Ranks ranks(TargetOf(CommonServer()), 2);
  const uint64_t epoch = ranks[0].epoch();
  ranks.Together([&](Job& job, int rank) {
    EXPECT_FAILS(job.AllReduce(Ramp(kLarge + rank)), kAborted, "rank 1");
    EXPECT_FAILS(job.Barrier(), kAborted, "rank 0");
    job = ranks.clients[rank].Join(ranks.name, {.rank = rank, .world_size = 2});
    EXPECT_NE(job.epoch(), epoch);
    EXPECT_TRUE(IsRamp(job.AllReduce(Ramp(kLarge)), kLarge, 0, 2));
  });
}

TEST_P(StrictFailure, AMistakeThatOnlyOneClientSeesReachesTheOthers) {
  const Tensor x = Ramp(4);
  const std::pair<std::function<void(Job&)>, const char*> mistakes[] = {
      {[&](Job& job) { job.AllReduce(x, {.out = {Ramp(5)}}); }, "out is float32 [5]"},
      {[&](Job& job) { job.AllReduce(x, {.key = 1}); }, "call order"},
      {[&](Job& job) { job.AllGather(x, {x}); }, "result is float32 [2,4]"},
      {[&](Job& job) {
         job.AllReduce({{"a", x}, {"a", x}});
       },
       "two tensors"},
      {[&](Job& job) {
         job.AllReduce({{"a", x}, {"b", x}}, {.out = {x, x}});
       },
       "overlap"},
      {[&](Job& job) { job.Broadcast(Tensor()); }, "no value"}};
  for (const auto& mistake : mistakes) {
    Ranks ranks(TargetOf(CommonServer()), 2);
    const Future waiting = ranks[0].SubmitAllReduce(x);
    EXPECT_FAILS(mistake.first(ranks[1]), kInvalidArgument, mistake.second);
    EXPECT_FAILS(waiting.Get(), kAborted, mistake.second);
    EXPECT_FAILS(waiting.Get(), kAborted, "rank 1");
  }
}

TEST_P(StrictFailure, ALostOrLateRankIsNamed) {
  Ranks lost(TargetOf(CommonServer()), 3);
  const Future waiting = lost[0].SubmitAllReduce(Ramp(kLarge));
  lost.clients.pop_back();
  EXPECT_FAILS(waiting.Get(), kAborted, "rank 2");
  EXPECT_FAILS(lost[1].Barrier(), kAborted, "rank 2");
  EXPECT_FAILS(lost[2].Barrier(), kCancelled, "closed");

  Ranks late(TargetOf(CommonServer()), 2, {.timeout = milliseconds(300)});
  EXPECT_FAILS(late[0].Barrier(), kAborted, "rank 1");
}

TEST_P(StrictFailure, CancellingARoundOrDroppingItsJobEndsTheJob) {
  for (const bool drop : {false, true}) {
    Ranks ranks(TargetOf(CommonServer()), 3);
    const Future other = ranks[0].SubmitAllReduce(Ramp(kLarge));
    const Future own = ranks[2].SubmitAllReduce(Ramp(kLarge));
    drop ? ranks.jobs.pop_back() : own.Cancel();
    EXPECT_FAILS(own.Get(), kCancelled, drop ? "destroyed" : "cancelled");
    EXPECT_FAILS(other.Get(), kAborted, "rank 2");
  }
}

TEST_P(StrictFailure, ACallbackMayStartARoundButNotWaitForOne) {
  Job job = client_.Join("j", {.rank = 0, .world_size = 1});
  std::promise<Future> next;
  job.SubmitBarrier().OnDone([&](const Future&) {
    EXPECT_FAILS(job.Barrier(), kFailedPrecondition, "callback");
    next.set_value(job.SubmitAllReduce(Ramp(4, 7)));
  });
  EXPECT_TRUE(IsRamp(next.get_future().get().Get(), 4, 7));
}

TEST_P(StrictFailure, LosingOneServerOfAListEndsTheJobOnAll) {
  ServerProcess second;
  Ranks ranks(TargetOf(CommonServer()) + "," + TargetOf(second), 2);
  const Future waiting = ranks[0].SubmitAllReduce(Ramp(kLarge));
  second.Kill();
  ASSERT_NE(waiting.error(), nullptr);
  EXPECT_THAT(waiting.error()->what(), ::testing::HasSubstr(TargetOf(second)));
  for (const JobInfo& job : Client(CommonServer().tcp()).Jobs()) EXPECT_NE(job.name, ranks.name);

  second.Restart();
  ranks.Together([&](Job& job, int rank) {
    job.Leave();
    job = ranks.clients[rank].Join("again", {.rank = rank, .world_size = 2});
    EXPECT_TRUE(IsRamp(job.AllReduce(Ramp(kLarge)), kLarge, 0, 2));
  });
}

TEST(StrictRounds, ASilentServerDoesNotHangAWorker) {
  const ServerProcess server;
  Ranks ranks(server.tcp(), 1, {.timeout = milliseconds(100)});
  server.Pause();
  EXPECT_FAILS(ranks[0].AllReduce(Ramp(kLarge)), kDeadlineExceeded, "silent");
}

TEST(StrictRounds, JobsShowsWhoIsMissingAndAbortEndsTheWait) {
  const ServerProcess a;
  const ServerProcess b;
  Ranks ranks(a.tcp() + "," + b.tcp(), 2, {.world_size = 3});
  const Future waiting = ranks[1].SubmitBarrier();
  Client observer(std::vector{a.unix_socket(), b.unix_socket()});
  const JobInfo job = AwaitJob(observer, ranks.name, [&](const JobInfo& seen) {
    return seen.target == b.unix_socket() && !seen.open_rounds.empty();
  });
  EXPECT_EQ(observer.Jobs().size(), 2);
  EXPECT_EQ(job.world_size, 3);
  EXPECT_EQ(job.workers.at(1).pid, getpid());
  EXPECT_EQ(job.open_rounds[0].kind, "barrier");
  EXPECT_THAT(job.open_rounds[0].arrived, ElementsAre(1));
  EXPECT_THAT(job.open_rounds[0].missing, ElementsAre(0, 2));

  observer.Abort(ranks.name);
  EXPECT_FAILS(waiting.Get(), kAborted, "abort");
  EXPECT_THAT(observer.Jobs(), ::testing::IsEmpty());
  EXPECT_FAILS(observer.Abort(ranks.name), kNotFound, ranks.name);
}

}  // namespace
}  // namespace fanfold::test
