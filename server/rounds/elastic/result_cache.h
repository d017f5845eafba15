// The last results of an elastic job, for workers who are late or who ask again.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_RESULT_CACHE_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_RESULT_CACHE_H_

#include <algorithm>
#include <map>
#include <memory>

#include "base/status.h"
#include "server/rounds/elastic/elastic_round.h"

namespace fanfold::server {

// Keeps the results of the highest keys, separately for steps and for all-reduces. Not thread-safe.
class ResultCache {
 public:
  static constexpr size_t kCount = 4;

  struct Entry {
    ElasticRound round;
    std::shared_ptr<const RoundOutput> output;  // Null once it has been evicted to free memory.
  };

  // Returns null if the round has no entry.
  const Entry* Find(RoundId id) const {
    const Entries& entries = of(id.first);
    const auto found = entries.find(id.second);
    return found == entries.end() ? nullptr : &found->second;
  }

  bool TooOld(RoundId id) const {
    return of(id.first).size() == kCount && id.second < of(id.first).begin()->first;
  }

  // Whether the round is too old, and none of the later rounds that made it so counted the worker.
  bool AdvancedWithout(RoundId id, Contributor worker) const {
    return TooOld(id) && std::ranges::none_of(of(id.first), [&](const auto& entry) {
             return entry.second.round.counts(worker);
           });
  }

  void Insert(RoundId id, Entry entry) {
    Entries& entries = by_kind_[id.first];
    entries.insert_or_assign(id.second, std::move(entry));
    if (entries.size() > kCount) entries.erase(entries.begin());
  }

  void Forget(RoundKind kind) { by_kind_.erase(kind); }

  // The results that may be evicted when memory is short: all but the newest, oldest first.
  std::vector<std::shared_ptr<const RoundOutput>*> Evictable() {
    std::vector<std::shared_ptr<const RoundOutput>*> outputs;
    for (auto& [kind, entries] : by_kind_) {
      for (auto& [key, entry] : entries) {
        if (entry.output != nullptr && key != entries.rbegin()->first)
          outputs.push_back(&entry.output);
      }
    }
    return outputs;
  }

 private:
  using Entries = std::map<uint64_t, Entry>;  // By key.

  const Entries& of(RoundKind kind) const {
    static const Entries kNone;
    const auto found = by_kind_.find(kind);
    return found == by_kind_.end() ? kNone : found->second;
  }

  std::map<RoundKind, Entries> by_kind_;
};

inline absl::Status NoLongerKept(RoundId id) {
  return absl::OutOfRangeError(base::Cat("key ", id.second, " is too old; the last ",
                                         ResultCache::kCount,
                                         " results are kept, or fewer if memory is short"));
}

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_RESULT_CACHE_H_
