// The last results of an elastic job, for workers who are late or who ask again.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_RESULT_CACHE_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_RESULT_CACHE_H_

#include <algorithm>
#include <map>
#include <memory>

#include "base/status.h"
#include "server/rounds/elastic/elastic_round.h"

namespace fanfold::server {

// Steps and all-reduces each keep those of their highest keys. Not thread-safe.
class ResultCache {
 public:
  static constexpr size_t kCount = 4;

  struct Kept {
    ElasticRound round;
    std::shared_ptr<const RoundOutput> output;  // Null once it has given way to a later round.
  };

  // Null if there is none.
  const Kept* Find(RoundId id) const {
    const auto& kept = of(id.first);
    const auto found = kept.find(id.second);
    return found == kept.end() ? nullptr : &found->second;
  }

  bool TooOld(RoundId id) const {
    return of(id.first).size() == kCount && id.second < of(id.first).begin()->first;
  }

  // Whether it is too old, and the worker is in none of the rounds that made it so.
  bool PassedBy(RoundId id, Contributor worker) const {
    return TooOld(id) && std::ranges::none_of(of(id.first), [&](const auto& entry) {
             return entry.second.round.counts(worker);
           });
  }

  void Keep(RoundId id, Kept result) {
    auto& kept = kinds_[Index(id.first)];
    kept.insert_or_assign(id.second, std::move(result));
    if (kept.size() > kCount) kept.erase(kept.begin());
  }

  void Forget(RoundKind kind) { kinds_[Index(kind)].clear(); }

  // The outcomes that may give way when memory is short: all but the newest, oldest first.
  std::vector<std::shared_ptr<const RoundOutput>*> Spare() {
    std::vector<std::shared_ptr<const RoundOutput>*> spare;
    for (auto& kept : kinds_) {
      for (auto& [key, result] : kept) {
        if (result.output != nullptr && key != kept.rbegin()->first)
          spare.push_back(&result.output);
      }
    }
    return spare;
  }

 private:
  static size_t Index(RoundKind kind) { return static_cast<size_t>(kind); }
  const std::map<uint64_t, Kept>& of(RoundKind kind) const { return kinds_[Index(kind)]; }

  std::array<std::map<uint64_t, Kept>, static_cast<size_t>(RoundKind::kStep) + 1> kinds_;
};

inline absl::Status NoLongerKept(RoundId id) {
  return absl::OutOfRangeError(base::Cat("key ", id.second, " is too old; the last ",
                                         ResultCache::kCount,
                                         " results are kept, or fewer if memory is short"));
}

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_RESULT_CACHE_H_
