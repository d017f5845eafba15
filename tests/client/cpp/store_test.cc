#include "tests/client/cpp/helpers.h"
#include "tests/support/scratch_folder.h"

namespace fanfold::test {
namespace {

FANFOLD_OVER_EACH_PATH(Store);

TEST_P(Store, PutsGetsListsAndDeletes) {
  const Resident w = client_.Put("w \u00e9/..", Ramp(kLarge));
  client_.Put("a", {1, 2});
  EXPECT_THAT(w.shape, ElementsAre(kLarge));
  EXPECT_TRUE(IsRamp(client_.Run("add", {w, 1}), kLarge, 1));
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(IsRamp(client_.Get(w.name), kLarge, 0));
  const Tensor out = Ramp(kLarge, 9);
  EXPECT_EQ(client_.GetWithVersion(w.name, {.out = {out}}).second, w.version);
  EXPECT_TRUE(IsRamp(out, kLarge, 0));

  const std::vector<Resident> listed = client_.List();
  ASSERT_EQ(listed.size(), 2);
  EXPECT_EQ(listed[0].dtype, DType::kInt64);
  EXPECT_EQ(listed[1].name, w.name);
  client_.Delete("a");
  EXPECT_FAILS(client_.Get("a"), kNotFound, "\"a\"");
  EXPECT_FAILS(client_.Delete("a"), kNotFound, "\"a\"");
}

TEST_P(Store, PutsAllOfSeveral) {
  const std::vector<Resident> put = client_.PutAll({{"w", Ramp(kLarge)}, {"b", Ramp(2, 5)}});
  ASSERT_EQ(put.size(), 2);
  EXPECT_EQ(put[1].name, "b");
  EXPECT_TRUE(IsRamp(client_.Get("w"), kLarge, 0));
  const auto again = client_.PutAllIfAbsent({{"b", Ramp(1)}, {"c", Ramp(3)}});
  EXPECT_FALSE(again[0].second);
  EXPECT_TRUE(again[1].second);
  EXPECT_TRUE(IsRamp(client_.Get("b"), 2, 5));
}

TEST_P(Store, PutAllChecksFirstAndNamesWhatFails) {
  const Tensors::Named good = {"a", Ramp(1)};
  EXPECT_FAILS(client_.PutAll({good, {"b", Tensor()}}), kInvalidArgument, "\"b\"");
  EXPECT_FAILS(client_.PutAll({good, good}), kInvalidArgument, "twice");
  EXPECT_FAILS(client_.PutAll(Ramp(1)), kInvalidArgument, "needs a name");
  EXPECT_FAILS(client_.PutAll({good}, {.if_version = {{"a", 0}}}), kInvalidArgument, "if_version");
  EXPECT_TRUE(client_.List().empty());
  EXPECT_FAILS(client_.PutAll({good, {std::string(5000, 'n'), Ramp(1)}}), kInvalidArgument,
               "after 1 of 2 tensors");
}

TEST_P(Store, APutKeepsNothingOfItsStagingMemory) {
  client_.Put("first", Ramp(kLarge));
  client_.Put("second", Ramp(kLarge, 5));
  EXPECT_TRUE(IsRamp(client_.Get("first"), kLarge, 0));
}

TEST_P(Store, NamespacesSeparateNames) {
  client_.Put("w", 1);
  Client other(TargetOf(SharedServer()), OwnNamespace());
  EXPECT_THAT(other.List(), testing::IsEmpty());
  EXPECT_FAILS(other.Run("neg", {Resident{"w"}}), kNotFound, "\"w\"");
}

TEST_P(Store, GuardsHoldBackWrites) {
  const auto [first, stored] = client_.PutIfAbsent("w", Ramp(2));
  const auto [kept, stored_again] = client_.PutIfAbsent("w", Ramp(3));
  EXPECT_TRUE(stored);
  EXPECT_FALSE(stored_again);
  EXPECT_EQ(kept.version, first.version);

  const CallOptions guard = {.if_version = {{"w", first.version}}};
  const Result added = client_.Run("assign_add", {first, 1}, {}, guard);
  ASSERT_EQ(added.updated.size(), 1);
  EXPECT_NE(added.updated[0].version, first.version);
  EXPECT_FAILS(client_.Run("assign_add", {Resident{"w"}, 1}, {}, guard), kFailedPrecondition,
               "\"w\"");
  EXPECT_FAILS(client_.Put("w", 0, guard), kFailedPrecondition, "\"w\"");
  EXPECT_FAILS(client_.Delete("w", guard), kFailedPrecondition, "\"w\"");
  EXPECT_TRUE(IsRamp(client_.Get("w"), 2, 1));
}

TEST_P(Store, AWrongOutFailsBeforeTheUpdate) {
  const Resident w = client_.Put("w", Ramp(2));
  EXPECT_FAILS(client_.Run("assign_add", {w, 1}, {}, {.out = {Ramp(3)}}), kInvalidArgument, "[3]");
  EXPECT_FAILS(client_.Get("w", {.out = {Ramp(3)}}), kInvalidArgument, "[3]");
  EXPECT_TRUE(IsRamp(client_.Get("w"), 2, 0));
}

TEST_P(Store, SubmittedUpdatesRunInOrderEachWithTheSettingsOfItsTime) {
  client_.Put("w", Floats({1}, {0}));
  Program p;
  const Value step = p.Op("apply_sgd", {Resident{"w"}, Floats({1}, {-1})});
  p.Output("w", step);
  std::vector<Future> futures;
  for (int lr = 1; lr <= 100; ++lr) {
    p.SetAttribute(step, {"lr", lr});
    futures.push_back(client_.Submit(p));
  }
  for (int n = 1; n <= 100; ++n) {
    EXPECT_THAT(Values(futures[n - 1].Get()), ElementsAre(n * (n + 1) / 2));
  }
}

TEST(StoreOverTcp, ListsMoreThanOnePage) {
  Client client(CommonServer().tcp(), {.name_space = "many"});
  for (int i = 0; i < 2500; ++i) client.Put(std::to_string(10000 + i), i);
  const std::vector<Resident> listed = client.List();
  ASSERT_EQ(listed.size(), 2500);
  EXPECT_EQ(listed.back().name, "12499");
}

TEST(StoreOverTcp, ACheckpointOutlivesTheServer) {
  EXPECT_FAILS(Client(CommonServer().tcp()).Checkpoint(), kFailedPrecondition, "--state-dir");
  const ScratchFolder state;
  ServerProcess server({"--state-dir=" + state.path()});
  Client client(server.tcp());
  client.Put("w", Ramp(5));
  EXPECT_EQ(client.Checkpoint().tensors, 1);
  server.Restart();
  EXPECT_TRUE(IsRamp(client.Get("w"), 5, 0));
}

}  // namespace
}  // namespace fanfold::test
