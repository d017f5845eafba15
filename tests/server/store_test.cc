#include "server/store/store.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <list>
#include <thread>

namespace fanfold::server {
namespace {

class StoreTest : public testing::Test {
 protected:
  // Each letter is a name to read, or in upper case to write.
  Store::Transaction& Begin(const std::string& names) {
    Store::Transaction& transaction = transactions_.emplace_back();
    for (char name : names)
      transaction.Add({"", {static_cast<char>(std::tolower(name))}}).writes =
          std::isupper(name) != 0;
    transaction.on_granted = [this, names] { granted_.push_back(names); };
    store_.Begin(transaction);
    return transaction;
  }

  void Write(Store::Transaction& transaction) {
    for (auto& [key, claim] : transaction.claims)
      claim.replacement = *pool_.AllocateTensor(DType::kInt8, {1});
    ASSERT_TRUE(store_.Commit(transaction).ok());
  }

  static uint64_t VersionOf(Store::Transaction& transaction, const char* name) {
    return transaction.claims.at({"", name}).resident.version;
  }

  kernels::BufferPool pool_{1 << 20};
  Store store_{pool_};
  std::list<Store::Transaction> transactions_;
  std::vector<std::string> granted_;
};

TEST_F(StoreTest, ACommitWithNoRoomForItsNewNamesChangesNothing) {
  Write(Begin("A"));
  const uint64_t before = VersionOf(Begin("a"), "a");
  Store::Transaction& transaction = Begin("ABC");
  for (auto& [key, claim] : transaction.claims)
    claim.replacement = *pool_.AllocateTensor(DType::kInt8, {1});
  const int64_t room_for_one_name = 600;
  const auto rest = pool_.Reserve(pool_.limit_bytes() - pool_.used_bytes() - room_for_one_name);
  ASSERT_TRUE(rest.ok());

  EXPECT_TRUE(absl::IsResourceExhausted(store_.Commit(transaction)));
  EXPECT_EQ(store_.totals().tensors, 1);
  EXPECT_EQ(VersionOf(Begin("a"), "a"), before);
  EXPECT_TRUE(pool_.CheckRoom(room_for_one_name).ok());
}

TEST_F(StoreTest, APrefixClaimsOnlyItsOwnNamesInItsOwnNamespace) {
  for (const Key& key : {Key{"", "job"}, Key{"", "job/a"}, Key{"", "job/b"}, Key{"", "job2/a"},
                         Key{"other", "job/c"}})
    ASSERT_TRUE(store_.Restore(key, {*pool_.AllocateTensor(DType::kInt8, {1}), 1}).ok());
  Store::Transaction transaction;
  store_.ClaimAndWait(transaction, Key{"", "job/"}, false);
  EXPECT_THAT(transaction.claims,
              testing::ElementsAre(testing::Key(Key{"", "job/a"}), testing::Key(Key{"", "job/b"})));
}

TEST_F(StoreTest, AReaderSeesAllOfAnEarlierWriteAndHoldsUpNoLaterOne) {
  Store::Transaction& writer = Begin("AB");
  Store::Transaction& reader = Begin("ab");
  Begin("B");
  Begin("c");
  EXPECT_THAT(granted_, testing::ElementsAre("AB", "c"));
  Write(writer);
  EXPECT_THAT(granted_, testing::ElementsAre("AB", "c", "ab", "B"));
  for (const char* name : {"a", "b"}) {
    EXPECT_NE(VersionOf(reader, name), 0);
    EXPECT_EQ(VersionOf(reader, name), VersionOf(writer, name));
  }
}

TEST_F(StoreTest, ASnapshotPassesAWriterThatIsNotOverwriting) {
  Write(Begin("A"));
  Store::Transaction& writer = Begin("AB");
  const std::map<Key, Resident> snapshot = *store_.TakeSnapshot(absl::ZeroDuration());
  EXPECT_THAT(snapshot, testing::ElementsAre(testing::Key(Key{"", "a"})));
  EXPECT_EQ(snapshot.at({"", "a"}).version, VersionOf(writer, "a"));
}

TEST_F(StoreTest, ASnapshotIncludesAllOfAnOverwriteAndHoldsUpNoWriter) {
  Write(Begin("AC"));
  const kernels::Buffer old_c = Begin("c").claims.begin()->second.resident.tensor.data;
  const int64_t holders = old_c.use_count();
  Store::Transaction& overwriter = Begin("AB");
  store_.SetOverwrites(overwriter, true);
  auto taken = std::async(std::launch::async,
                          [&] { return *store_.TakeSnapshot(absl::InfiniteDuration()); });
  while (old_c.use_count() == holders) std::this_thread::yield();

  Write(Begin("CD"));
  EXPECT_EQ(granted_.back(), "CD");
  Store::Transaction& next = Begin("A");
  Write(overwriter);
  Write(next);

  const std::map<Key, Resident> snapshot = taken.get();
  ASSERT_EQ(snapshot.size(), 3);
  for (const char* name : {"a", "b"})
    EXPECT_EQ(snapshot.at({"", name}).version, VersionOf(overwriter, name));
  EXPECT_EQ(snapshot.at({"", "c"}).tensor.data, old_c);
}

TEST_F(StoreTest, ASnapshotGivesUpOnAnOverwriteThatDoesNotEnd) {
  Write(Begin("AB"));
  Store::Transaction& overwriter = Begin("B");
  store_.SetOverwrites(overwriter, true);
  EXPECT_THAT(std::string(store_.TakeSnapshot(absl::Milliseconds(1)).status().message()),
              testing::HasSubstr("updating \"b\""));
  Write(overwriter);
  EXPECT_EQ(store_.TakeSnapshot(absl::ZeroDuration())->size(), 2);
}

TEST_F(StoreTest, WithdrawingFreesThoseBehind) {
  Store::Transaction& holder = Begin("A");
  Store::Transaction& waiter = Begin("AB");
  Begin("B");
  EXPECT_FALSE(store_.Withdraw(holder));
  EXPECT_TRUE(store_.Withdraw(waiter));
  EXPECT_THAT(granted_, testing::ElementsAre("A", "B"));
}

TEST_F(StoreTest, AnAbortChangesNothing) {
  Store::Transaction& first = Begin("A");
  Write(first);
  Store::Transaction& aborted = Begin("A");
  aborted.claims.begin()->second.erase = true;
  store_.Abort(aborted);
  EXPECT_EQ(VersionOf(Begin("a"), "a"), VersionOf(first, "a"));
  EXPECT_EQ(store_.totals().tensors, 1);
}

TEST_F(StoreTest, ALongLineThatEndsAtOnceIsNoRecursion) {
  Store::Transaction& holder = Begin("A");
  int depth = 0;
  int deepest = 0;
  for (int i = 0; i < 100; ++i) {
    Store::Transaction& next = Begin("A");
    next.on_granted = [&] {
      deepest = std::max(deepest, ++depth);
      Write(next);
      --depth;
    };
  }
  Write(holder);
  EXPECT_EQ(deepest, 1);
  EXPECT_EQ(store_.totals().generation, 101);
}

}  // namespace
}  // namespace fanfold::server
