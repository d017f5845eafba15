// Resident tensors, and the order in which requests reach them.

#ifndef FANFOLD_SERVER_STORE_STORE_H_
#define FANFOLD_SERVER_STORE_STORE_H_

#include <compare>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/core/buffer_pool.h"

namespace fanfold::server {

inline constexpr int kMaxNameBytes = 1024;

struct Key {
  auto operator<=>(const Key&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm.

  bool StartsWith(const Key& prefix) const {
    return name_space == prefix.name_space && name.starts_with(prefix.name);
  }

  std::string name_space, name;
};

struct Resident {
  kernels::Tensor tensor;
  uint64_t version = 0;  // 0 if there is no such tensor.
};

// Thread-safe, and only ClaimAndWait and TakeSnapshot block. Each name has a queue of transactions.
// A transaction enters all its queues at once, so transactions cannot deadlock. When it is first in
// all of them it is granted: it gets a snapshot of its tensors, and leaves the queues of the names
// that it only reads. It leaves the others when it commits or aborts.
class Store {
 public:
  struct Claim {
    Key key;
    bool writes = false;

    // `resident` is the snapshot, set when the transaction is granted. Before Commit, a writer sets
    // `replacement`, or `erase`, or neither.
    Resident resident;
    std::optional<kernels::Tensor> replacement;
    bool erase = false;

    uint64_t next_version = 0;  // Set by Prepare, if there is a replacement.
  };

  struct Transaction {
    // Returns the claim on `key`, and adds one if there is none. Call it only before Begin.
    Claim& Add(const Key& key) { return claims.try_emplace(key, Claim{key}).first->second; }

    std::map<Key, Claim> claims;

    // Called once the snapshot is taken, on any thread, with no lock held. It must not block.
    std::function<void()> on_granted;

    // Only the store uses these: the number of queues in which the transaction is not first, and
    // what SetOverwrites was given.
    size_t blocked_queues = 0;
    bool overwrites = false;
  };

  struct Totals {
    int64_t tensors = 0, bytes = 0;
    uint64_t generation = 0;  // Changes with every commit.
  };

  explicit Store(kernels::BufferPool& pool);

  // Adds a tensor from a checkpoint. Call it only before the first transaction.
  absl::Status Restore(const Key& key, Resident resident);

  // Queues the transaction, which must live until Withdraw succeeds, or until Commit or Abort.
  void Begin(Transaction& transaction);

  // Adds a claim on every name that starts with `prefix`, begins, and blocks until the transaction
  // is granted.
  void ClaimAndWait(Transaction& transaction, const Key& prefix, bool writes);

  // Tells TakeSnapshot whether a granted transaction will write over its tensors in place. Set it
  // before checking that nothing else holds their memory, and clear it if none will be overwritten.
  void SetOverwrites(Transaction& transaction, bool overwrites);

  // Returns every tensor, with all that was committed before the call and no partial commit. It
  // enters no queue, so no transaction waits for it. It waits only for transactions that overwrite
  // in place, whose old values are gone, and includes their commits; after `timeout` it fails
  // instead. Only one thread may call it at a time.
  absl::StatusOr<std::map<Key, Resident>> TakeSnapshot(absl::Duration timeout);

  // Removes a transaction from its queues unless it is already granted, and returns whether it did.
  bool Withdraw(Transaction& transaction);

  // For a writer that must know its outcome before it commits: reserves the new names, and chooses
  // the replacements' versions. Commit then cannot fail.
  absl::Status Prepare(Transaction& transaction);

  // Applies all changes or, if the budget has no room for a new name, none. The claims then hold
  // the new residents.
  absl::Status Commit(Transaction& transaction);
  void Abort(Transaction& transaction);

  // Returns up to `count` tensors of the namespace whose names sort after after.name, without data.
  std::vector<std::pair<std::string, Resident>> List(const Key& after, size_t count) const;

  // Returns the committed tensors whose names have that start and that end, in order.
  std::vector<std::pair<std::string, Resident>> Select(const Key& prefix,
                                                       std::string_view suffix = "") const;

  // Whether any tensor's name has that start.
  bool HasAny(const Key& prefix) const;

  // Returns a number above `floor` and above every version, and below all later ones.
  uint64_t NextVersion(uint64_t floor = 0);

  Totals totals() const;

 private:
  struct Entry {
    Resident resident;
    kernels::BufferPool::Reservation overhead;
    std::vector<Transaction*> queue;
  };

  absl::Status ReserveName(const Key& key, Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status ChooseVersions(Transaction& transaction) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Set(Entry& entry, Resident resident) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Enqueue(Transaction& transaction) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Leave(Transaction& transaction, const Key& key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CompleteSnapshot(Transaction& transaction) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsSnapshotComplete() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return snapshot_awaits_.empty();
  }
  void Grant() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  kernels::BufferPool& pool_;
  mutable absl::Mutex mutex_;
  std::map<Key, Entry> entries_ ABSL_GUARDED_BY(mutex_);  // Names with a tensor or a queue.
  std::deque<Transaction*> ready_ ABSL_GUARDED_BY(mutex_);
  bool granting_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t last_version_ ABSL_GUARDED_BY(mutex_);
  Totals totals_ ABSL_GUARDED_BY(mutex_);

  // What TakeSnapshot has so far, and the transactions that it waits for, each with one of its
  // names.
  std::map<Key, Resident> snapshot_ ABSL_GUARDED_BY(mutex_);
  std::map<const Transaction*, Key> snapshot_awaits_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_STORE_STORE_H_
