// Each collective, through sinks of both kinds in one round.

#include <set>

#include "server/rounds/collectives/collective.h"
#include "server/rounds/strict/strict_round.h"
#include "tests/server/rounds/fakes.h"

namespace fanfold::server {
namespace {

class CollectivesTest : public RoundsTest {
 protected:
  static constexpr int64_t kSize = kStripeFloats + 3;

  // Rank 0's sink is in place, with room for `floats`. Those of ranks 1 and 2 queue. Each rank has
  // at most one part to give, of one tensor.
  std::vector<std::shared_ptr<FakeSink>> Run(const Collective& collective, int64_t floats,
                                             const Collective::Arguments& arguments = {},
                                             size_t expected_at_root = 0) {
    JobContext context{pool_, store_, resident_memory_, nullptr, metrics_, *executor_, *timer_};
    const JobConfig config{.world_size = 3};
    StrictRound round(collective, {0, 1, 2}, /*key=*/0, config, context);
    std::vector<std::shared_ptr<FakeSink>> sinks;
    for (int rank = 0; rank < 3; ++rank) {
      sinks.push_back(rank == 0 ? std::make_shared<FakeSink>(floats)
                                : std::make_shared<FakeSink>());
      FakeCall call(collective.kind(), Pattern(kSize, rank), sinks.back());
      call.contribution.rank = rank;
      if (rank == arguments.root)
        call.contribution.expected.assign(expected_at_root, call.contribution.items[0]);
      EXPECT_TRUE(collective.Validate(arguments, 3, call.contribution).ok());
      EXPECT_TRUE(round.Add(call.contribution, [] {}).ok());
      call.source->SendAll();
    }
    StrictRound::Batch batch = round.TakeBatch(64 * kSize);
    for (auto router = batch.rbegin(); router != batch.rend(); ++router)
      EXPECT_TRUE(round.Route(*router).ok());
    round.Deliver(batch);
    EXPECT_TRUE(round.Finish());
    for (const auto& sink : sinks) EXPECT_TRUE(sink->closed);
    return sinks;
  }

  static Floats Total() {
    return Sum(Sum(Pattern(kSize, 0), Pattern(kSize, 1)), Pattern(kSize, 2));
  }
};

TEST_F(CollectivesTest, AllReduce) {
  for (const auto& sink : Run(AllReduce(), kSize)) EXPECT_EQ(sink->values, Total());
}

TEST_F(CollectivesTest, Broadcast) {
  for (const auto& sink : Run(Broadcast(), kSize, {.root = 2}))
    EXPECT_EQ(sink->values, Pattern(kSize, 2));
}

TEST_F(CollectivesTest, AllGatherIsByRankInPlaceAndByStripeInAQueue) {
  Floats by_rank, first_stripes, tails;
  for (int rank = 0; rank < 3; ++rank) {
    const Floats row = Pattern(kSize, rank);
    by_rank.insert(by_rank.end(), row.begin(), row.end());
    first_stripes.insert(first_stripes.end(), row.begin(), row.begin() + kStripeFloats);
    tails.insert(tails.end(), row.begin() + kStripeFloats, row.end());
  }
  Floats by_stripe = first_stripes;
  by_stripe.insert(by_stripe.end(), tails.begin(), tails.end());
  const auto sinks = Run(AllGather(), 3 * kSize);
  EXPECT_EQ(sinks[0]->values, by_rank);
  EXPECT_EQ(sinks[1]->values, by_stripe);
  EXPECT_THAT(sinks[1]->output->items.at(0).tensor.shape, testing::ElementsAre(3, kSize));
  EXPECT_EQ(sinks[1]->announced_bytes, 3 * kSize * 4);
}

TEST_F(CollectivesTest, ReduceGivesOnlyItsRootAResult) {
  for (const int root : {0, 1}) {
    const auto sinks = Run(Reduce(), root == 0 ? kSize : 0, {.root = root}, 1);
    for (int rank = 0; rank < 3; ++rank) {
      const Floats expected = rank == root ? Total() : Floats();
      EXPECT_EQ(sinks[rank]->values, expected);
      EXPECT_EQ(sinks[rank]->announced_bytes, 4 * expected.size());
      EXPECT_EQ(sinks[rank]->output->items.size(), rank == root ? 1 : 0);
    }
  }
}

TEST_F(CollectivesTest, GatherQueuesEachRanksPartWhole) {
  Floats by_rank;
  for (int rank = 0; rank < 3; ++rank)
    std::ranges::copy(Pattern(kSize, rank), std::back_inserter(by_rank));
  const auto sinks = Run(Gather(), 0, {.root = 2}, 3);
  EXPECT_EQ(sinks[2]->values, by_rank);
  EXPECT_EQ(sinks[1]->announced_bytes, 0);
}

TEST(Parts, EachPartOfAnAllToAllHasOneSenderAndOneReceiver) {
  constexpr int kRanks = 5;
  std::set<std::pair<int, int>> pairs;
  for (int rank = 0; rank < kRanks; ++rank) {
    const base::Parts parts = base::PartsOf(base::PartedKind::kAllToAll, rank, kRanks, 0);
    EXPECT_TRUE(std::ranges::is_sorted(parts.given) && std::ranges::is_sorted(parts.received));
    for (const int part : parts.given) {
      EXPECT_EQ(base::AllToAllSender(part, kRanks), rank);
      pairs.emplace(rank, base::AllToAllReceiver(part, kRanks));
    }
    for (const int part : parts.received) EXPECT_EQ(base::AllToAllReceiver(part, kRanks), rank);
  }
  EXPECT_EQ(pairs.size(), kRanks * kRanks);
}

TEST(Collectives, RefuseBadArguments) {
  constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;
  Contribution one_tensor{.items = {{"w"}}};
  EXPECT_THAT(AllReduce().Validate({.op = "median"}, 2, one_tensor), Fails(kInvalid, "median"));
  EXPECT_THAT(Broadcast().Validate({.root = 2}, 2, one_tensor), Fails(kInvalid, "root 2"));
  EXPECT_THAT(Barrier().Validate({}, 2, one_tensor), Fails(kInvalid, "no tensors"));
  EXPECT_THAT(AllToAll().Validate({}, 2, one_tensor), Fails(kInvalid, "2 parts"));
  EXPECT_THAT(Send().Validate({}, 2, one_tensor), Fails(kInvalid, "must be a probe"));
  Contribution probe{.items = {{"w"}}, .probe = true, .peer = 0};
  EXPECT_THAT(Send().Validate({}, 2, probe), Fails(kInvalid, "rank 0 itself"));
  probe.ties = {1};
  EXPECT_THAT(CheckContribution(probe, 2), Fails(kInvalid, "ties"));
}

}  // namespace

}  // namespace fanfold::server
