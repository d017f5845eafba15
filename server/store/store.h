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

  std::string name_space, name;
};

struct Resident {
  kernels::Tensor tensor;
  uint64_t version = 0;  // 0 if there is no such tensor.
};

// Thread-safe, and only ClaimAndWait and TakeSnapshot block. Each name has a line, which
// transactions join in one global order, so they cannot deadlock. One at the head of all its lines
// gets its snapshot, leaves the lines of the names it only reads, and leaves the others when it
// ends.
class Store {
 public:
  struct Claim {
    Key key;
    bool writes = false;

    // The snapshot. Before Commit, a writer sets `replacement`, or `erase`, or neither.
    Resident resident;
    std::optional<kernels::Tensor> replacement;
    bool erase = false;
  };

  struct Transaction {
    // The claim on `key`, added if there is none. Only before Begin.
    Claim& Add(const Key& key) { return claims.try_emplace(key, Claim{key}).first->second; }

    std::map<Key, Claim> claims;

    // Called once the snapshot is taken, on any thread, with no lock held. It must not block.
    std::function<void()> on_granted;

    // Only the store uses these.
    size_t blocked_queues = 0;
    bool overwrites = false;
  };

  struct Totals {
    int64_t tensors = 0, bytes = 0;
    uint64_t generation = 0;  // Changes with every commit.
  };

  explicit Store(kernels::BufferPool& pool);

  // Before serving.
  absl::Status Restore(const Key& key, Resident resident);

  // The transaction must last until Withdraw succeeds, or until Commit or Abort.
  void Begin(Transaction& transaction);

  // Begins with a further claim on every name that starts as `prefix` does, and waits to be
  // granted.
  void ClaimAndWait(Transaction& transaction, const Key& prefix, bool writes);

  // A granted transaction calls this before it looks for tensors that it alone holds, to write over
  // them in place. `overwrites` is false if it then found none.
  void SetOverwrites(Transaction& transaction, bool overwrites);

  // Every tensor, with all that was committed before the call and no part of any later commit. It
  // joins no line, so no transaction waits for it. It waits only for those that are overwriting,
  // whose old values are gone, and includes their commits; after `timeout` it fails instead. For
  // one thread at a time.
  absl::StatusOr<std::map<Key, Resident>> TakeSnapshot(absl::Duration timeout);

  // Takes a transaction out of line unless it was granted already, and says whether it did.
  bool Withdraw(Transaction& transaction);

  // Applies all changes or, if the budget has no room for a new name, none. The claims then hold
  // the new residents.
  absl::Status Commit(Transaction& transaction);
  void Abort(Transaction& transaction);

  // At most `count` tensors, without their data, whose names sort after after.name.
  std::vector<std::pair<std::string, Resident>> List(const Key& after, size_t count) const;

  Totals totals() const;

 private:
  struct Entry {
    Resident resident;
    kernels::BufferPool::Reservation overhead;
    std::vector<Transaction*> queue;
  };

  absl::Status ReserveName(const Key& key, Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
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
  std::map<Key, Entry> entries_ ABSL_GUARDED_BY(mutex_);  // Those with a tensor or a queue.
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
