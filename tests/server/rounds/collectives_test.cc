// Each collective, through sinks of both kinds in one round.

#include "server/rounds/collectives/collective.h"
#include "server/rounds/strict/strict_round.h"
#include "tests/server/rounds/fakes.h"

namespace fanfold::server {
namespace {

class CollectivesTest : public RoundsTest {
 protected:
  static constexpr int64_t kSize = kStripeFloats + 3;

  // Rank 0's sink is in place, with room for `floats`. Those of ranks 1 and 2 queue.
  std::vector<std::shared_ptr<FakeSink>> Run(const Collective& collective, int64_t floats,
                                             const Collective::Arguments& arguments = {}) {
    JobContext context{pool_, store_, resident_memory_, nullptr, metrics_, *executor_, *timer_};
    std::optional<StrictRound> round;
    std::vector<std::shared_ptr<FakeSink>> sinks;
    for (int rank = 0; rank < 3; ++rank) {
      sinks.push_back(rank == 0 ? std::make_shared<FakeSink>(floats)
                                : std::make_shared<FakeSink>());
      FakeCall call(collective.kind(), Pattern(kSize, rank), sinks.back());
      EXPECT_TRUE(collective.Validate(arguments, 3, call.contribution).ok());
      if (!round) round.emplace(collective, call.contribution, JobConfig{.world_size = 3}, context);
      EXPECT_TRUE(round->Add(rank, call.contribution, [] {}).ok());
      call.source->SendAll();
    }
    StrictRound::Batch batch = round->TakeBatch(4 * kSize);
    for (auto router = batch.rbegin(); router != batch.rend(); ++router)
      EXPECT_TRUE(round->Route(*router).ok());
    round->Deliver(batch);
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

// The root alone gets a result, which is the last rank's tensor.
class LastToRoot final : public Collective {
 public:
  RoundKind kind() const override { return {99, "last_to_root"}; }
  absl::Status Validate(const Arguments& arguments, int /*world_size*/,
                        Contribution& contribution) const override {
    contribution.root = arguments.root;
    return absl::OkStatus();
  }
  kernels::Shape ResultShape(const Contribution& contribution, size_t item, int rank,
                             int /*world_size*/) const override {
    return rank == contribution.root ? contribution.items[item].tensor.shape : kernels::Shape{0};
  }
  int64_t ResultBytes(const Contribution& contribution, int64_t input_bytes, int rank,
                      int /*world_size*/) const override {
    return rank == contribution.root ? input_bytes : 0;
  }
  absl::Status Route(SliceRouter& router) const override {
    return router.Forward(router.world_size() - 1, router.contribution(0).root,
                          router.slice().offset);
  }
};

TEST_F(CollectivesTest, ResultsMayDifferByRank) {
  for (const int root : {0, 1}) {
    const auto sinks = Run(LastToRoot(), root == 0 ? kSize : 0, {.root = root});
    for (int rank = 0; rank < 3; ++rank) {
      const Floats expected = rank == root ? Pattern(kSize, 2) : Floats();
      EXPECT_EQ(sinks[rank]->values, expected);
      EXPECT_EQ(sinks[rank]->announced_bytes, 4 * expected.size());
      EXPECT_THAT(sinks[rank]->output->items.at(0).tensor.shape,
                  testing::ElementsAre(expected.size()));
    }
  }
}

TEST(Collectives, RefuseBadArguments) {
  constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;
  Contribution one_tensor{.items = {{"w"}}};
  EXPECT_THAT(AllReduce().Validate({.op = "median"}, 2, one_tensor), Fails(kInvalid, "median"));
  EXPECT_THAT(Broadcast().Validate({.root = 2}, 2, one_tensor), Fails(kInvalid, "root 2"));
  EXPECT_THAT(Barrier().Validate({}, 2, one_tensor), Fails(kInvalid, "no tensors"));
}

}  // namespace

}  // namespace fanfold::server
