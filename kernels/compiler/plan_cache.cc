#include "kernels/compiler/plan_cache.h"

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
    bytes_.reserve(256);
    Put(program.nodes);
    Put(program.outputs);
    Put(inputs);
  }

  // Whether the plan assumed anything.
  bool AddAssumptions(const Plan& plan, std::span<const Input> inputs) {
    for (int input : plan.folded_inputs) {
      const Tensor& tensor = inputs[input].tensor;
      Put(tensor.data ? std::string_view(reinterpret_cast<const char*>(tensor.data.get()),
                                         tensor.byte_count())
                      : "");
    }
    for (int input : plan.zero_tested_inputs) Put(IsPlainZero(inputs[input].tensor));
    return !plan.folded_inputs.empty() || !plan.zero_tested_inputs.empty();
  }

  const std::string& bytes() const { return bytes_; }

 private:
  template <typename T>
  void Put(const T& item) {
    if constexpr (std::is_scalar_v<T>) {
      bytes_.append(reinterpret_cast<const char*>(&item), sizeof(item));
    } else {
      Put(static_cast<uint32_t>(item.size()));
      if constexpr (std::is_convertible_v<T, std::string_view>) {
        bytes_.append(item);
      } else {
        for (const auto& element : item) Put(element);
      }
    }
  }
  void Put(const Node& node) {
    Put(node.op);
    Put(node.inputs);
    Put(node.outputs);
    Put(node.attributes);
  }
  void Put(const Attribute& attribute) {
    Put(attribute.name);
    Put(static_cast<int8_t>(IsSetting(attribute) ? -1 : attribute.value.index()));
    if (!IsSetting(attribute)) std::visit([&](const auto& value) { Put(value); }, attribute.value);
  }
  void Put(const Input& input) {
    Put(input.name);
    Put(input.kind);
    Put(input.tensor.dtype);
    Put(input.tensor.shape);
    Put(input.resident_name);
  }

  std::string bytes_;
};

// A rough figure, which includes a device's tables for each operand.
int64_t EstimateBytes(const Plan& plan) {
  int64_t bytes = 1024 + 80 * plan.labels.size() + sizeof(Slot) * plan.slots.size();
  for (const Kernel& kernel : plan.kernels) {
    const auto* fused = std::get_if<FusedKernel>(&kernel.work);
    bytes += 768 + (fused != nullptr ? 224 * fused->code.size() +
                                           256 * (fused->inputs.size() + fused->outputs.size())
                                     : 0);
  }
  return bytes;
}

}  // namespace

std::shared_ptr<const Executable> PlanCache::Find(const Program& program,
                                                  std::span<const Input> inputs) {
  PlanKey key(program, inputs);
  absl::MutexLock lock(&mutex_);
  // Any plan under the short key tells which values complete it.
  std::shared_ptr<const Executable> found = Touch(key.bytes());
  return found && key.AddAssumptions(found->plan, inputs) ? Touch(key.bytes()) : found;
}

absl::StatusOr<std::shared_ptr<const Executable>> PlanCache::Add(const Program& program,
                                                                 std::span<const Input> inputs) {
  FANFOLD_ASSIGN_OR_RETURN(Plan plan, Compile(program, inputs));
  std::shared_ptr<const Executable> executable = device_.Prepare(std::move(plan));
  const int64_t bytes = EstimateBytes(executable->plan) + executable->code_bytes;
  PlanKey key(program, inputs);
  absl::MutexLock lock(&mutex_);
  std::shared_ptr<const Executable> kept = Insert(key.bytes(), executable, bytes);
  if (key.AddAssumptions(executable->plan, inputs)) kept = Insert(key.bytes(), executable, bytes);
  // The newest program stays whatever its size, under both of its keys.
  while (bytes_ > capacity_ && entries_.size() > 2) {
    bytes_ -= entries_.back().bytes;
    by_key_.erase(entries_.back().key);
    entries_.pop_back();
  }
  return kept;
}

std::shared_ptr<const Executable> PlanCache::Touch(std::string_view key) {
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->executable;
}

std::shared_ptr<const Executable> PlanCache::Insert(
    const std::string& key, const std::shared_ptr<const Executable>& executable, int64_t bytes) {
  if (auto earlier = Touch(key)) return earlier;
  entries_.push_front({key, executable, bytes + static_cast<int64_t>(key.size())});
  by_key_.emplace(entries_.front().key, entries_.begin());
  bytes_ += entries_.front().bytes;
  return executable;
}

}  // namespace fanfold::kernels
