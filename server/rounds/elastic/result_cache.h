// The last results of an elastic job, for workers who are late or who ask again.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_RESULT_CACHE_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_RESULT_CACHE_H_

#include <algorithm>
#include <map>
#include <memory>

#include "base/status.h"
#include "server/rounds/elastic/elastic_round.h"

namespace fanfold::server {

// Keeps the results of the highest keys, separately for all-reduces and for each fragment's steps.
// Not thread-safe.
class ResultCache {
 public:
  static constexpr size_t kCount = 4;

  struct Entry {
    ElasticRound round;
    std::shared_ptr<const RoundOutput> output;  // Null once it has been evicted to free memory.
  };

  // Returns null if the round has no entry.
  const Entry* Find(const RoundId& id) const {
    const Entries& entries = of(id);
    const auto found = entries.find(id.key);
    return found == entries.end() ? nullptr : &found->second;
  }

  bool TooOld(const RoundId& id) const {
    return of(id).size() == kCount && id.key < of(id).begin()->first;
  }

  // Whether the round is too old, and none of the later rounds that made it so counted the worker.
  bool AdvancedWithout(const RoundId& id, Contributor worker) const {
    return TooOld(id) && std::ranges::none_of(of(id), [&](const auto& entry) {
             return entry.second.round.counts(worker);
           });
  }

  // The rank is at this step of the fragment, and so will ask for no earlier one.
  void RecordStep(int rank, const std::string& fragment, uint64_t step) {
    series_[{kStep, fragment}].steps[rank] = step;
  }

  void Insert(const RoundId& id, Entry entry) {
    // Each earlier result of a step is a whole copy of the weights.
    constexpr int64_t kLargestModelAlwaysKept = 16 << 20;
    const bool large = entry.round.footprint.weights > kLargestModelAlwaysKept;
    Series& series = series_[{id.kind, id.fragment}];
    Entries& entries = series.entries;
    entries.insert_or_assign(id.key, std::move(entry));
    if (entries.size() > kCount) entries.erase(entries.begin());
    if (!large) return;
    uint64_t first_wanted = id.key;
    for (const auto& [rank, step] : series.steps) {
      if (step >= entries.begin()->first) first_wanted = std::min(first_wanted, step);
    }
    for (auto& [key, older] : entries) {
      if (key < first_wanted) older.output = nullptr;
    }
  }

  void ForgetSteps(const std::string& fragment) { series_.erase({kStep, fragment}); }

  // The results that may be evicted when memory is short: all but the newest, oldest first.
  std::vector<std::shared_ptr<const RoundOutput>*> Evictable() {
    std::vector<std::shared_ptr<const RoundOutput>*> outputs;
    for (auto& [name, series] : series_) {
      for (auto& [key, entry] : series.entries) {
        if (entry.output != nullptr && key != series.entries.rbegin()->first)
          outputs.push_back(&entry.output);
      }
    }
    return outputs;
  }

 private:
  using Entries = std::map<uint64_t, Entry>;  // By key.

  struct Series {
    Entries entries;
    std::map<int, uint64_t> steps;  // By rank.
  };

  const Entries& of(const RoundId& id) const {
    static const Entries kNone;
    const auto found = series_.find({id.kind, id.fragment});
    return found == series_.end() ? kNone : found->second.entries;
  }

  std::map<std::pair<RoundKind, std::string>, Series> series_;  // By kind and fragment.
};

inline absl::Status NoLongerKept(const RoundId& id) {
  return absl::OutOfRangeError(base::Cat(
      "key ", id.key, " is too old; the last ", ResultCache::kCount,
      " results are kept, or fewer if memory is short or every worker has gone past them"));
}

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_RESULT_CACHE_H_
