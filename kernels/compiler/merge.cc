#include "kernels/compiler/merge.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "kernels/compiler/expression.h"

namespace fanfold::kernels {
namespace {

constexpr size_t kMaxInstructions = 128;
constexpr size_t kMaxOutputs = 24;

// A row goes to one thread, so a few long rows are faster as separate kernels, which cut them up.
constexpr int64_t kMinLongRows = 16;
constexpr int64_t kMaxPointsOfFewRows = 1 << 16;

// The accumulators of longer rows would leave the cache, so their columns are summed separately.
constexpr int64_t kMaxSummedWidth = 1 << 13;

// The most stored terms that one merge computes again. It also bounds the depth of the recursion.
constexpr size_t kMaxInlinedTerms = 16;

// Whether a row kernel could hold this one. A float64 sum of columns may take only so many
// consecutive additions, which a row kernel's tasks would exceed.
bool FitsRowKernel(const FusedKernel& kernel) {
  const int64_t width = kernel.extents.back(), points = ElementCount(kernel.extents);
  Shape column_strides(kernel.extents.size());
  column_strides.back() = 1;
  return width <= kMaxRowWidth &&
         (points / width >= kMinLongRows || points <= kMaxPointsOfFewRows) && !CanFail(kernel) &&
         std::ranges::all_of(kernel.outputs, [&](const FusedKernel::Output& output) {
           return !output.reduces() || ReducesRows(kernel, output) ||
                  (output.access.strides == column_strides && width <= kMaxSummedWidth &&
                   kernel.code[output.value].dtype != DType::kFloat64);
         });
}

// Returns the kernel's output that holds, at each point, what `input` would read there.
const FusedKernel::Output* OutputRead(const MergeContext& context, const FusedKernel& kernel,
                                      const Access& input) {
  const auto found = std::ranges::find(kernel.outputs, input, &FusedKernel::Output::access);
  const bool current = context.writers[input.slot] == context.target;
  return current && found != kernel.outputs.end() ? &*found : nullptr;
}

bool IsKnownEarlier(const MergeContext& context, const Access& input) {
  return input.slot == Access::kNoSlot || context.writers[input.slot] < context.target;
}

// Adds the code of other kernels to a target.
class Importer {
 public:
  Importer(const MergeContext& context, Kernel& target)
      : context_(context), kernel_(std::get<FusedKernel>(target.work)), origins_(target.origins) {}

  bool Add(const Kernel& part) {
    const std::optional<int> value = Import(part);
    kernel_.outputs.push_back(std::get<FusedKernel>(part.work).outputs[0]);
    kernel_.outputs.back().value = value.value_or(0);
    return value.has_value();
  }

 private:
  // Returns the value of the part's output. A part with one axis fewer has a point for each row.
  std::optional<int> Import(const Kernel& part) {
    const auto& code = std::get<FusedKernel>(part.work);
    origins_.insert(origins_.end(), part.origins.begin(), part.origins.end());
    std::vector<int> values;
    for (Instruction instruction : code.code) {
      for (int& operand : instruction.operands) operand = values[operand];
      if (instruction.op == Primitive::kLoad || instruction.op == Primitive::kIota) {
        Access input = code.inputs[instruction.input];
        input.strides.resize(kernel_.extents.size());
        if (!IsKnownEarlier(context_, input)) {
          const std::optional<int> computed = Compute(input);
          if (!computed) return std::nullopt;
          values.push_back(*computed);
          continue;
        }
        instruction.input = Intern(kernel_, input);
      }
      values.push_back(Intern(kernel_, instruction));
    }
    return values[code.outputs[0].value];
  }

  // Returns the value that `input` would read, where the target or a later kernel writes it.
  std::optional<int> Compute(const Access& input) {
    const FusedKernel::Output* output = OutputRead(context_, kernel_, input);
    if (output != nullptr && !output->reduces()) return output->value;
    if (input.strides != RowStrides(kernel_.extents) || input.offset != 0) return std::nullopt;
    if (output != nullptr)
      return Intern(kernel_, Instruction{output->store_op, input.dtype, {output->value}});

    const Graph& graph = context_.graph;
    const Shape rows(kernel_.extents.begin(), kernel_.extents.end() - 1);
    if (!IsElementwise(graph[input.slot].op) || IterationShape(graph, input.slot) != rows)
      return std::nullopt;
    if (const auto [known, added] = inlined_.try_emplace(input.slot); !added) return known->second;
    if (inlined_.size() > kMaxInlinedTerms) return std::nullopt;
    const std::optional<int> value = Import(KernelOf(graph, context_.storage, input.slot));
    inlined_[input.slot] = value;
    return value;
  }

  const MergeContext& context_;
  FusedKernel& kernel_;
  std::vector<int>& origins_;
  absl::flat_hash_map<int, std::optional<int>> inlined_;  // By slot.
};

}  // namespace

bool ReducesRows(const FusedKernel& kernel, const FusedKernel::Output& output) {
  return output.reduces() && kernel.extents.size() > 1 &&
         output.access.strides == RowStrides(kernel.extents);
}

bool Merge(const MergeContext& context, const Kernel& part, Kernel& target) {
  const auto& kernel = std::get<FusedKernel>(target.work);
  const auto& added = std::get<FusedKernel>(part.work);
  if (kernel.outputs.size() == kMaxOutputs) return false;
  const bool needs_rows = !std::ranges::all_of(added.inputs, [&](const Access& input) {
    if (IsKnownEarlier(context, input)) return true;
    const FusedKernel::Output* output = OutputRead(context, kernel, input);
    return output != nullptr && !output->reduces();
  });
  if (!needs_rows && !IsRowKernel(kernel)) {
    return kernel.code.size() + added.code.size() <= kMaxInstructions &&
           Importer(context, target).Add(part);
  }

  // Unrelated work would gain nothing in a row kernel, and could no longer be done in place.
  const bool related = std::ranges::any_of(added.inputs, [&](const Access& input) {
    return !IsKnownEarlier(context, input) || std::ranges::count(kernel.inputs, input) > 0;
  });
  if (kernel.extents.size() < 2 || !related || !FitsRowKernel(kernel) || !FitsRowKernel(added))
    return false;
  context.graph.meter().Work(std::ssize(kernel.code)).IgnoreError();
  Kernel merged = target;
  const auto& result = std::get<FusedKernel>(merged.work);
  if (!Importer(context, merged).Add(part) || !IsRowKernel(result) || CanFail(result) ||
      result.code.size() > kMaxInstructions)
    return false;
  target = std::move(merged);
  return true;
}

}  // namespace fanfold::kernels
