#include "kernels/compiler/plan_cache.h"

#include <algorithm>
#include <cstring>

#include "base/status.h"
#include "kernels/compiler/compile.h"
#include "kernels/ops/attributes.h"
#include "kernels/ops/trace.h"

namespace fanfold::kernels {
namespace {

// Every list and string is preceded by its length, so different requests never write the same key.
class PlanKey {
 public:
  PlanKey(const Program& program, std::span<const Input> inputs) {
    Append(program.nodes);
    Append(program.outputs);
    Append(inputs);
  }

  // Appends the values that the plan assumed. Returns whether there were any.
  bool AddAssumptions(const Plan& plan, std::span<const Input> inputs) {
    for (int input : plan.folded_inputs) {
      const Tensor& tensor = inputs[input].tensor;
      Append(tensor.data ? std::string_view(reinterpret_cast<const char*>(tensor.data.get()),
                                            tensor.byte_count())
                         : "");
    }
    for (int input : plan.zero_tested_inputs) Append(IsPlainZero(inputs[input].tensor));
    return !plan.folded_inputs.empty() || !plan.zero_tested_inputs.empty();
  }

  std::string_view bytes() const { return {buffer_.data(), size_}; }

 private:
  // Every request writes a key, in dozens of small pieces. Unlike std::string's append, this is
  // inlined.
  [[gnu::always_inline]] void AppendBytes(const void* bytes, size_t count) {
    if (size_ + count > buffer_.size()) Grow(size_ + count);
    std::memcpy(buffer_.data() + size_, bytes, count);
    size_ += count;
  }

  [[gnu::noinline]] void Grow(size_t size) { buffer_.resize(2 * size); }

  template <typename T>
  void Append(const T& item) {
    if constexpr (std::is_scalar_v<T>) {
      AppendBytes(&item, sizeof(item));
    } else {
      Append(static_cast<uint32_t>(item.size()));
      if constexpr (std::is_convertible_v<T, std::string_view>) {
        AppendBytes(item.data(), item.size());
      } else {
        for (const auto& element : item) Append(element);
      }
    }
  }
  void Append(const Node& node) {
    Append(node.op);
    Append(node.inputs);
    Append(node.outputs);
    Append(node.attributes);
  }
  void Append(const Attribute& attribute) {
    Append(attribute.name);
    Append(static_cast<int8_t>(IsSetting(attribute) ? -1 : attribute.value.index()));
    if (!IsSetting(attribute))
      std::visit([&](const auto& value) { Append(value); }, attribute.value);
  }
  void Append(const Input& input) {
    Append(input.name);
    Append(input.kind);
    Append(input.tensor.dtype);
    Append(input.tensor.shape);
    Append(input.resident_name);
  }

  static constexpr size_t kInlineBytes = 256;

  absl::InlinedVector<char, kInlineBytes> buffer_ =
      absl::InlinedVector<char, kInlineBytes>(kInlineBytes);
  size_t size_ = 0;
};

}  // namespace

std::shared_ptr<const Executable> PlanCache::Find(const Program& program,
                                                  std::span<const Input> inputs) {
  PlanKey key(program, inputs);
  absl::MutexLock lock(&mutex_);
  // The short key lacks assumed values. Any plan under it tells which values complete the key.
  std::shared_ptr<Cached> found = Touch(key.bytes());
  if (found && key.AddAssumptions(found->executable->plan, inputs)) found = Touch(key.bytes());
  return {found, found ? found->executable.get() : nullptr};
}

absl::StatusOr<std::shared_ptr<const Executable>> PlanCache::Add(const Program& program,
                                                                 std::span<const Input> inputs,
                                                                 const CompilePoll& poll) {
  FANFOLD_ASSIGN_OR_RETURN(Plan plan, Compile(program, inputs, {.poll = poll}));
  const auto added = std::make_shared<Cached>();
  FANFOLD_ASSIGN_OR_RETURN(added->executable, device_.Prepare(std::move(plan), poll));
  PlanKey key(program, inputs);
  absl::MutexLock lock(&mutex_);
  std::shared_ptr<Cached> kept = Insert(key.bytes(), added);
  const bool has_two_keys = key.AddAssumptions(added->executable->plan, inputs);
  if (has_two_keys) kept = Insert(key.bytes(), added);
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

std::shared_ptr<PlanCache::Cached> PlanCache::Touch(std::string_view key) {
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->cached;
}

// Returns the key's executable, which is an earlier one if the key was already present.
std::shared_ptr<PlanCache::Cached> PlanCache::Insert(std::string_view key,
                                                     const std::shared_ptr<Cached>& cached) {
  if (auto earlier = Touch(key)) return earlier;
  entries_.push_front({std::string(key), cached});
  by_key_.emplace(entries_.front().key, entries_.begin());
  bytes_ += entries_.front().bytes();
  ++cached->keys;
  return cached;
}

void PlanCache::Erase(Entries::iterator entry) {
  --entry->cached->keys;
  bytes_ -= entry->bytes();
  by_key_.erase(entry->key);
  entries_.erase(entry);
}

}  // namespace fanfold::kernels
