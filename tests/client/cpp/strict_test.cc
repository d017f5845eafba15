#include <array>

#include "tests/client/cpp/ranks.h"

namespace fanfold::test {
namespace {

// Every way for a round's bytes to travel. The lists have three servers, so kLarge reaches each.
class Strict : public ::testing::TestWithParam<std::string> {
 protected:
  static std::vector<std::string> Targets() {
    const ServerProcess& a = CommonServer();
    if (GetParam() == "tcp") return std::vector(3, a.tcp());
    if (GetParam() == "chunks") return std::vector(3, ServerWithoutLanes().tcp());
    if (GetParam() == "unix") return std::vector(3, a.unix_socket());
    if (GetParam() == "either") return {a.unix_socket(), a.tcp(), a.unix_socket()};
    static const ServerProcess b;
    static const ServerProcess c;
    if (GetParam() == "tcp_list") return std::vector(3, a.tcp() + "," + b.tcp() + "," + c.tcp());
    return std::vector(3, a.unix_socket() + "," + b.tcp() + "," + ServerWithoutLanes().tcp());
  }

  Ranks ranks_{Targets()};
};
INSTANTIATE_TEST_SUITE_P(, Strict,
                         ::testing::Values("tcp", "chunks", "unix", "either", "tcp_list",
                                           "mixed_list"),
                         [](const auto& test) { return test.param; });

TEST_P(Strict, SumsAreThoseOfFloat64AtEverySize) {
  // Either side of the inline limit, of a step and of a stripe.
  for (const int64_t size : {0, 1, 16'383, 16'384, 65'537, 262'144, 262'145}) {
    const Tensor sum = SumOfNoise(size, 3);
    ranks_.Together([&](Job& job, int rank) {
      EXPECT_TRUE(SameBits(job.AllReduce(Noise(size, rank)), sum)) << size;
      EXPECT_THAT(job.contributors(), ElementsAre(0, 1, 2));
    });
  }
}

TEST_P(Strict, OpsAndWeights) {
  ranks_.Together([](Job& job, int rank) {
    const Tensor x({2}, std::vector<double>{1.0 + rank, -2.0 * rank});
    EXPECT_THAT(Values(job.AllReduce(x, {.op = "min"})), ElementsAre(1, -4));
    EXPECT_THAT(Values(job.AllReduce(x, {.op = "max"})), ElementsAre(3, 0));
    EXPECT_THAT(Values(job.AllReduce(x, {.op = "mean", .weight = rank == 2 ? 2.0 : 1.0})),
                ElementsAre(2.25, -2.5));
    EXPECT_TRUE(
        IsRamp(job.AllReduce(Ramp(kLarge, rank), {.weight = rank == 1 ? 1.0 : 0.0}), kLarge, 1));
  });
}

TEST_P(Strict, NamedTensorsMatchByNameAndKeepTheCallersOrder) {
  const Tensor sum = SumOfNoise(kLarge, 3);
  ranks_.Together([&](Job& job, int rank) {
    std::vector<Tensors::Named> tensors = {
        {"w", Noise(kLarge, rank)},
        {"count", Tensor({}, std::vector<int64_t>{(int64_t{1} << 60) + rank})},
        {"empty", Tensor::Zeros(DType::kBFloat16, {0, 3})},
        {"bytes", Tensor({3}, std::vector<uint8_t>{1, 100, static_cast<uint8_t>(rank)})}};
    // More small tensors than one message may hold inline.
    for (int i = 0; i < 30; ++i) tensors.emplace_back(std::to_string(i), Ramp(16'000, i + rank));
    std::rotate(tensors.begin(), tensors.begin() + rank, tensors.end());

    const Result result = job.AllReduce(tensors);
    ASSERT_EQ(result.names.size(), tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) EXPECT_EQ(result.names[i], tensors[i].first);
    EXPECT_TRUE(SameBits(result["w"], sum));
    EXPECT_EQ(result["count"].values<int64_t>()[0], (int64_t{3} << 60) + 3);
    EXPECT_THAT(result["empty"].shape(), ElementsAre(0, 3));
    EXPECT_THAT(Values(result["bytes"]), ElementsAre(3, 44, 3));
    for (int i = 0; i < 30; ++i)
      EXPECT_TRUE(IsRamp(result[std::to_string(i)], 16'000, 3 * i + 3, 3));
  });
}

TEST_P(Strict, OutMayOverlapTheInput) {
  ranks_.Together([](Job& job, int rank) {
    for (const int64_t size : {int64_t{5}, 3 * kLarge}) {
      std::vector<float> memory(size);
      const Tensor unowned = FillRamp(Tensor::Wrap(DType::kFloat32, {size}, memory.data()), rank);
      job.AllReduce(unowned, {.out = {unowned}});
      EXPECT_TRUE(IsRamp(unowned, size, 3, 3));

      const Tensor both = Ramp(2 * size, rank);
      const Tensor later = both.Slice(size / 2, size / 2 + size);
      job.AllReduce(both.Slice(0, size), {.out = {later}});
      EXPECT_TRUE(IsRamp(later, size, 3, 3));

      const Tensor a = Ramp(size, 1);
      const Tensor b = Ramp(size, 2);
      job.AllReduce({{"a", a}, {"b", b}}, {.out = {b, a}});
      EXPECT_TRUE(IsRamp(b, size, 3, 3));
      EXPECT_TRUE(IsRamp(a, size, 6, 3));
    }
  });
}

TEST_P(Strict, BroadcastAndAllGather) {
  ranks_.Together([](Job& job, int rank) {
    for (const int64_t size : {int64_t{3}, kLarge}) {
      const Tensor x = Ramp(size, rank);
      EXPECT_TRUE(IsRamp(job.Broadcast(x, 2), size, 2));
      const Result all = job.AllGather({{"x", x}, {"rank", Tensor({}, std::vector{rank})}});
      EXPECT_THAT(all["x"].shape(), ElementsAre(3, size));
      EXPECT_THAT(Values(all["rank"]), ElementsAre(0, 1, 2));
      for (int r = 0; r < 3; ++r) EXPECT_TRUE(IsRamp(all["x"].Slice(r, r + 1), size, r));
      job.Broadcast(x, 1, {x});
      EXPECT_TRUE(IsRamp(x, size, 1));

      const Tensor rows = Tensor::Zeros(DType::kFloat32, {3, size});
      job.AllGather(FillRamp(rows.Slice(0, 1).Reshape({size}), 10 * rank), {rows});
      for (int r = 0; r < 3; ++r) EXPECT_TRUE(IsRamp(rows.Slice(r, r + 1), size, 10 * r));
    }
  });
}

TEST_P(Strict, ABarrierWaitsForTheLastRank) {
  const std::array early = {ranks_[0].SubmitBarrier(), ranks_[1].SubmitBarrier()};
  EXPECT_FALSE(early[0].WaitFor(milliseconds(20)));
  ranks_[2].Barrier();
  for (const Future& future : early) EXPECT_EQ(future.error(), nullptr);
}

TEST_P(Strict, OneThreadKeepsMoreRoundsInFlightThanAServerAllows) {
  constexpr int kRounds = 1100;
  const auto size_of = [](int round) { return round % 400 == 1 ? kLarge : 4; };
  std::vector<Future> futures;
  for (int rank = 0; rank < 3; ++rank) {
    for (int i = 0; i < kRounds; ++i) {
      futures.push_back(ranks_[rank].SubmitAllReduce(Ramp(size_of(i), i + rank)));
    }
  }
  for (int i = 0; i < 3 * kRounds; ++i) {
    const int round = i % kRounds;
    ASSERT_TRUE(IsRamp(futures[i].Get(), size_of(round), 3 * round + 3, 3)) << i;
  }
}

TEST_P(Strict, ARankMayLeaveWhileOthersStillReadTheLastRound) {
  ranks_.Together([](Job& job, int rank) {
    const Future last = job.SubmitAllReduce(Ramp(3 * kLarge, rank));
    job.Leave();
    EXPECT_TRUE(last.done());
    EXPECT_TRUE(IsRamp(last.Get(), 3 * kLarge, 3, 3));
    job.Leave();
    EXPECT_FAILS(job.Barrier(), kFailedPrecondition, "has left");
  });
  for (const JobInfo& job : ranks_.clients[0].Jobs()) EXPECT_NE(job.name, ranks_.name);
}

TEST(StrictOverUnix, SharedTensorsAreReducedWhereTheyLieAndStagingIsUsedAgain) {
  const ServerProcess server;
  Ranks ranks(server.unix_socket(), 2);
  std::vector<Tensor> shared;
  for (Client& client : ranks.clients)
    shared.push_back(client.SharedEmpty(DType::kFloat32, {kLarge}));
  ranks.Together([&](Job& job, int rank) {
    job.AllReduce(FillRamp(shared[rank], rank), {.out = {shared[rank]}});
    EXPECT_TRUE(IsRamp(shared[rank], kLarge, 1, 2));
    job.AllReduce(Ramp(kLarge, 5), {.out = {shared[rank]}});
    EXPECT_TRUE(IsRamp(shared[rank], kLarge, 10, 2));
  });
  EXPECT_EQ(server.MappedRegions(), 2);
  ranks.Together([&](Job& job, int /*rank*/) {
    for (int i = 0; i < 5; ++i)
      EXPECT_TRUE(IsRamp(job.AllReduce(Ramp(kLarge, i)), kLarge, 2 * i, 2));
  });
  EXPECT_EQ(server.MappedRegions(), 4);
}

TEST(StrictOverTcp, ARoundOfManyChunksIsSummed) {
  Ranks ranks(CommonServer().tcp(), 2);
  constexpr int64_t kSize = 6'500'001;
  ranks.Together([](Job& job, int rank) {
    EXPECT_TRUE(IsRamp(job.AllReduce(Ramp(kSize, rank)), kSize, 1, 2));
  });
}

TEST(StrictOverUnix, WhatIsTooLargeToStageUsesTheSocket) {
  const ServerProcess server({"--memory-limit=64MiB"});
  // A job with two servers has no pipe.
  Ranks ranks(server.unix_socket() + "," + CommonServer().unix_socket(), 2);
  constexpr int64_t kSize = 5'000'000;
  ranks.Together([](Job& job, int rank) {
    EXPECT_TRUE(IsRamp(job.AllReduce(Ramp(kSize, rank)), kSize, 1, 2));
  });
  EXPECT_EQ(server.MappedRegions(), 0);
}

}  // namespace
}  // namespace fanfold::test
