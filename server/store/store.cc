#include "server/store/store.h"

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "base/status.h"

namespace fanfold::server {

// Versions start from the clock, so that a restarted server does not reuse the versions that it
// gave out after its last checkpoint.
Store::Store(kernels::BufferPool& pool)
    : pool_(pool), last_version_(absl::ToUnixMicros(absl::Now())) {}

absl::Status Store::ReserveName(const Key& key, Entry& entry) {
  constexpr int64_t kEntryBytes = 512;
  if (entry.resident.version != 0) return absl::OkStatus();
  FANFOLD_ASSIGN_OR_RETURN(entry.overhead,
                           pool_.Reserve(kEntryBytes + key.name_space.size() + key.name.size()));
  return absl::OkStatus();
}

void Store::Set(Entry& entry, Resident resident) {
  if (entry.resident.version != 0) {
    --totals_.tensors;
    totals_.bytes -= entry.resident.tensor.byte_count();
  }
  entry.resident = std::move(resident);
  if (entry.resident.version != 0) {
    ++totals_.tensors;
    totals_.bytes += entry.resident.tensor.byte_count();
  }
  ++totals_.generation;
}

absl::Status Store::Restore(const Key& key, Resident resident) {
  absl::MutexLock lock(&mutex_);
  last_version_ = std::max(last_version_, resident.version);
  FANFOLD_RETURN_IF_ERROR(ReserveName(key, entries_[key]));
  Set(entries_[key], std::move(resident));
  return absl::OkStatus();
}

void Store::Enqueue(Transaction& transaction) {
  for (const auto& [key, claim] : transaction.claims) {
    std::vector<Transaction*>& queue = entries_[key].queue;
    if (!queue.empty()) ++transaction.blocked_queues;
    queue.push_back(&transaction);
  }
  if (transaction.blocked_queues == 0) ready_.push_back(&transaction);
  Grant();
}

void Store::Begin(Transaction& transaction) {
  absl::MutexLock lock(&mutex_);
  Enqueue(transaction);
}

void Store::ClaimAndWait(Transaction& transaction, const Key& prefix, bool writes) {
  const auto granted = std::make_shared<absl::Notification>();
  transaction.on_granted = [granted] { granted->Notify(); };
  {
    absl::MutexLock lock(&mutex_);
    for (auto it = entries_.lower_bound(prefix);
         it != entries_.end() && it->first.StartsWith(prefix); ++it)
      transaction.Add(it->first).writes |= writes;
    Enqueue(transaction);
  }
  granted->WaitForNotification();
}

void Store::SetOverwrites(Transaction& transaction, bool overwrites) {
  absl::MutexLock lock(&mutex_);
  transaction.overwrites = overwrites;
  if (!overwrites) CompleteSnapshot(transaction);
}

absl::StatusOr<std::map<Key, Resident>> Store::TakeSnapshot(absl::Duration timeout) {
  absl::MutexLock lock(&mutex_);
  for (const auto& [key, entry] : entries_) {
    // A granted transaction is first in the queues of the names that it writes, and in no others.
    Transaction* writer = entry.queue.empty() ? nullptr : entry.queue.front();
    if (writer != nullptr && writer->overwrites) {
      snapshot_awaits_.try_emplace(writer, key);
    } else if (entry.resident.version != 0) {
      snapshot_.emplace_hint(snapshot_.end(), key, entry.resident);
    }
  }
  mutex_.AwaitWithTimeout(absl::Condition(this, &Store::IsSnapshotComplete), timeout);
  std::map<Key, Resident> snapshot = std::exchange(snapshot_, {});
  if (snapshot_awaits_.empty()) return snapshot;
  const Key key = std::exchange(snapshot_awaits_, {}).begin()->second;
  return absl::ResourceExhaustedError(base::Cat(
      "a request has been updating ", base::Quote(key.name), " in namespace ",
      base::Quote(key.name_space), " in place for ", absl::FormatDuration(timeout),
      "; with room for a second copy under --memory-limit, a checkpoint would not wait for it"));
}

// If a snapshot waits for this transaction, adds the current tensors of the names that it writes.
void Store::CompleteSnapshot(Transaction& transaction) {
  if (snapshot_awaits_.erase(&transaction) == 0) return;
  for (const auto& [key, claim] : transaction.claims) {
    const auto entry = entries_.find(key);
    if (claim.writes && entry != entries_.end() && entry->second.resident.version != 0)
      snapshot_.emplace(key, entry->second.resident);
  }
}

void Store::Leave(Transaction& transaction, const Key& key) {
  const auto entry = entries_.find(key);
  std::vector<Transaction*>& queue = entry->second.queue;
  const bool was_first = queue.front() == &transaction;
  std::erase(queue, &transaction);
  if (queue.empty()) {
    if (entry->second.resident.version == 0) entries_.erase(entry);
  } else if (was_first && --queue.front()->blocked_queues == 0) {
    ready_.push_back(queue.front());
  }
}

// One thread at a time runs the callbacks, in a loop. Otherwise a queue of transactions that each
// commit within their callback would become a deep recursion.
void Store::Grant() {
  if (std::exchange(granting_, true)) return;
  while (!ready_.empty()) {
    Transaction& transaction = *ready_.front();
    ready_.pop_front();
    for (auto& [key, claim] : transaction.claims) {
      claim.resident = entries_[key].resident;
      if (!claim.writes) Leave(transaction, key);
    }
    std::function<void()> on_granted = std::exchange(transaction.on_granted, nullptr);
    mutex_.Unlock();
    std::exchange(on_granted, nullptr)();
    mutex_.Lock();
  }
  granting_ = false;
}

bool Store::Withdraw(Transaction& transaction) {
  std::function<void()> on_granted;  // Destroyed after the lock is released.
  absl::MutexLock lock(&mutex_);
  if (transaction.blocked_queues == 0) return false;
  for (const auto& [key, claim] : transaction.claims) Leave(transaction, key);
  transaction.blocked_queues = 0;
  on_granted = std::exchange(transaction.on_granted, nullptr);
  Grant();
  return true;
}

absl::Status Store::ChooseVersions(Transaction& transaction) {
  for (auto& [key, claim] : transaction.claims) {
    if (!claim.writes || !claim.replacement || claim.next_version != 0) continue;
    FANFOLD_RETURN_IF_ERROR(ReserveName(key, entries_[key]));
    claim.next_version = ++last_version_;
  }
  return absl::OkStatus();
}

absl::Status Store::Prepare(Transaction& transaction) {
  absl::MutexLock lock(&mutex_);
  return ChooseVersions(transaction);
}

absl::Status Store::Commit(Transaction& transaction) {
  absl::MutexLock lock(&mutex_);
  absl::Status status = ChooseVersions(transaction);
  for (auto& [key, claim] : transaction.claims) {
    if (!claim.writes) continue;
    if (status.ok() && (claim.replacement || claim.erase)) {
      claim.resident = claim.erase ? Resident()
                                   : Resident{*std::exchange(claim.replacement, std::nullopt),
                                              claim.next_version};
      Set(entries_[key], claim.resident);
    }
    if (entries_[key].resident.version == 0) entries_[key].overhead = {};
    claim.resident.tensor.data.reset();
    Leave(transaction, key);
  }
  CompleteSnapshot(transaction);
  Grant();
  return status;
}

void Store::Abort(Transaction& transaction) {
  for (auto& [key, claim] : transaction.claims) {
    claim.replacement.reset();
    claim.erase = false;
  }
  Commit(transaction).IgnoreError();
}

std::vector<std::pair<std::string, Resident>> Store::List(const Key& after, size_t count) const {
  absl::MutexLock lock(&mutex_);
  std::vector<std::pair<std::string, Resident>> found;
  for (auto it = entries_.upper_bound(after);
       it != entries_.end() && it->first.name_space == after.name_space && found.size() < count;
       ++it) {
    const auto& [tensor, version] = it->second.resident;
    if (version != 0)
      found.emplace_back(it->first.name, Resident{{tensor.dtype, tensor.shape}, version});
  }
  return found;
}

std::vector<std::pair<std::string, Resident>> Store::Select(const Key& prefix,
                                                            std::string_view suffix) const {
  absl::MutexLock lock(&mutex_);
  std::vector<std::pair<std::string, Resident>> found;
  for (auto it = entries_.lower_bound(prefix); it != entries_.end() && it->first.StartsWith(prefix);
       ++it) {
    if (it->second.resident.version != 0 && it->first.name.ends_with(suffix))
      found.emplace_back(it->first.name, it->second.resident);
  }
  return found;
}

bool Store::HasAny(const Key& prefix) const {
  absl::MutexLock lock(&mutex_);
  auto it = entries_.lower_bound(prefix);
  while (it != entries_.end() && it->second.resident.version == 0) ++it;
  return it != entries_.end() && it->first.StartsWith(prefix);
}

uint64_t Store::NextVersion(uint64_t floor) {
  absl::MutexLock lock(&mutex_);
  return last_version_ = std::max(last_version_, floor) + 1;
}

Store::Totals Store::totals() const {
  absl::MutexLock lock(&mutex_);
  return totals_;
}

}  // namespace fanfold::server
