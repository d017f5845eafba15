#include "kernels/compiler/plan_cache.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/compiler/compile.h"

namespace fanfold::kernels {

std::shared_ptr<const Executable> PlanCache::Find(const ProgramKey& program,
                                                  std::span<const Input> inputs) {
  InputsKey key(inputs);
  absl::MutexLock lock(&mutex_);
  // The short key lacks assumed values. Any plan under it tells which values complete the key.
  std::shared_ptr<Cached> found = Touch(PlanKey::Of(program, key));
  if (found && key.AddAssumptions(found->executable->plan, inputs))
    found = Touch(PlanKey::Of(program, key));
  return {found, found ? found->executable.get() : nullptr};
}

absl::StatusOr<std::shared_ptr<const Executable>> PlanCache::Add(const Program& program,
                                                                 std::span<const Input> inputs,
                                                                 const CompilePoll& poll) {
  const auto added = std::make_shared<Cached>();
  FANFOLD_ASSIGN_OR_RETURN(added->executable, CompileFor(device_, program, inputs, {.poll = poll}));
  const ProgramKey program_key(program);
  InputsKey key(inputs);
  absl::MutexLock lock(&mutex_);
  std::shared_ptr<Cached> kept = Insert(PlanKey::Of(program_key, key), added);
  const bool has_two_keys = key.AddAssumptions(added->executable->plan, inputs);
  if (has_two_keys) kept = Insert(PlanKey::Of(program_key, key), added);
  if (const absl::Status fits = FitCapacity(/*kept=*/has_two_keys ? 2 : 1); !fits.ok()) {
    while (added->keys > 0) Erase(std::ranges::find(entries_, added, &Entry::cached));
    return base::Annotate(fits, "keeping the compiled program");
  }
  return std::shared_ptr<const Executable>(kept, kept->executable.get());
}

// Drops the least recently used entries, but not the `kept` newest.
absl::Status PlanCache::FitCapacity(size_t kept) {
  while (bytes_ > capacity_ && entries_.size() > kept) {
    const std::shared_ptr<Cached>& oldest = entries_.back().cached;
    if (oldest->keys == 1 && oldest.use_count() > 1)
      FANFOLD_RETURN_IF_ERROR(CountAgainstPool(*oldest));
    Erase(std::prev(entries_.end()));
  }
  Cached& newest = *entries_.front().cached;
  return newest.executable->bytes > capacity_ ? CountAgainstPool(newest) : absl::OkStatus();
}

absl::Status PlanCache::CountAgainstPool(Cached& cached) {
  if (cached.memory) return absl::OkStatus();
  FANFOLD_ASSIGN_OR_RETURN(cached.memory, pool_.Reserve(cached.executable->bytes));
  return absl::OkStatus();
}

std::shared_ptr<PlanCache::Cached> PlanCache::Touch(const PlanKey& key) {
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->cached;
}

// Returns the key's executable, which is an earlier one if the key was already present.
std::shared_ptr<PlanCache::Cached> PlanCache::Insert(const PlanKey& key,
                                                     const std::shared_ptr<Cached>& cached) {
  if (auto earlier = Touch(key)) return earlier;
  entries_.push_front(
      {std::string(key.program), key.program_hash, std::string(key.inputs), cached});
  by_key_.emplace(entries_.front().key(), entries_.begin());
  bytes_ += entries_.front().bytes();
  ++cached->keys;
  return cached;
}

void PlanCache::Erase(Entries::iterator entry) {
  --entry->cached->keys;
  bytes_ -= entry->bytes();
  by_key_.erase(entry->key());
  entries_.erase(entry);
}

}  // namespace fanfold::kernels
