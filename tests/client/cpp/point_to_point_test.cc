// Sends and receives, and the calls that ask the server for their results' shapes. The tests in
// tests/rounds check every collective's values, with both clients in one job.

#include "tests/client/cpp/ranks.h"

namespace fanfold::test {
namespace {

FANFOLD_OVER_EACH_PATH(PointToPoint);

// Past every window, and enough for the pipes.
constexpr int64_t kPastWindows = 6'000'001;

TEST_P(PointToPoint, ASendPassesACollectiveThatWaitsForAThirdRank) {
  Ranks ranks(TargetOf(SharedServer()), 3);
  const Tensor ones = Ramp(kPastWindows, 1, 0);
  std::vector<Future> sums;
  const auto all_reduce = [&](int rank) {
    sums.push_back(ranks[rank].SubmitAllReduce(ones, {.out = {Ramp(kPastWindows)}}));
  };
  all_reduce(0);
  all_reduce(1);
  const Future sent = ranks[0].SubmitSend(Ramp(kPastWindows), 1);
  EXPECT_TRUE(IsRamp(ranks[1].Recv(0), kPastWindows, 0));
  EXPECT_THAT(sent.Get().contributors, ElementsAre(0));
  EXPECT_FALSE(sums[0].done());
  all_reduce(2);
  for (const Future& sum : sums) EXPECT_TRUE(IsRamp(sum.Get(), kPastWindows, 3, 0));
}

TEST_P(PointToPoint, TagsMatchInAnyOrderAndEachKeepsItsOwn) {
  Ranks ranks(TargetOf(SharedServer()), 2);
  std::vector<Future> sends;
  sends.reserve(4);
  for (int i = 0; i < 4; ++i)
    sends.push_back(ranks[0].SubmitSend(Ramp(kPastWindows / 4, i), 1, i % 2));
  for (const int i : {1, 0, 3, 2})
    EXPECT_TRUE(IsRamp(ranks[1].Recv(0, i % 2), kPastWindows / 4, i));
  for (const Future& sent : sends) EXPECT_EQ(sent.error(), nullptr);
}

TEST_P(PointToPoint, AReceiveFromAnyRankSaysWhichAfterAnotherHasLeft) {
  Ranks ranks(TargetOf(SharedServer()), 3);
  ranks[0].Leave();
  const Future received = ranks[1].SubmitRecv(kAnyRank, 5);
  ranks[2].Send({{"b", Ramp(2)}, {"a", Ramp(3)}}, 1, 5);
  EXPECT_THAT(received.Get().contributors, ElementsAre(2));
  EXPECT_THAT(received.Get().names, ElementsAre("a", "b"));
  EXPECT_FAILS(ranks[1].Recv(0), kAborted, "has left");
}

TEST_P(PointToPoint, CollectivesKeepTheirOrderBehindOneThatAsksForItsShapes) {
  Ranks ranks(TargetOf(SharedServer()), 2);
  std::vector<Future> gathers, sums;
  for (int rank = 0; rank < 2; ++rank) {
    gathers.push_back(ranks[rank].SubmitUnevenAllGather(Ramp(rank + 1)));
    sums.push_back(ranks[rank].SubmitAllReduce(Ramp(3)));
  }
  for (const Future& gather : gathers) EXPECT_TRUE(IsRamp(gather.Get()[1], 2, 0));
  for (const Future& sum : sums) EXPECT_TRUE(IsRamp(sum.Get(), 3, 0, 2));
}

TEST_P(PointToPoint, AnAllToAllMayReplaceItsInput) {
  Ranks ranks(TargetOf(SharedServer()), 2);
  ranks.Together([&](Job& job, int rank) {
    const Tensor x = Ramp(2 * kLarge, static_cast<float>(rank) / 2);
    job.AllToAll(x, {.out = {x}});
    EXPECT_TRUE(IsRamp(x.Slice(0, kLarge), kLarge, rank * kLarge));
    EXPECT_TRUE(IsRamp(x.Slice(kLarge, 2 * kLarge), kLarge, rank * kLarge + 0.5F));
  });
}

}  // namespace
}  // namespace fanfold::test
