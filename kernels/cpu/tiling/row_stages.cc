#include "kernels/cpu/tiling/row_stages.h"

#include <algorithm>
#include <optional>

#include "kernels/cpu/tiling/tile_program.h"

namespace fanfold::kernels::cpu {
namespace {

// A later stage computes a value again if that takes at most this many simple operations.
constexpr int kMaxRecomputedCost = 2;

// Past this much memory for a box, values are computed again whatever they cost.
constexpr int64_t kMaxKeptBytes = 2 << 20;

// Stage 2n computes what each row has after n reductions, and stage 2n + 1 what each point has
// then.
class StageSplitter {
 public:
  StageSplitter(const FusedKernel& kernel, const Shape& box)
      : kernel_(kernel), box_(box), kept_(kernel.code.size()) {
    for (const Instruction& instruction : kernel.code) values_.push_back(Describe(instruction));
    outputs_.resize(std::ranges::max(values_, {}, &Value::stage).stage / 2 * 2 + 2);
    Postpone();
  }

  RowStages Split() && {
    for (const FusedKernel::Output& output : kernel_.outputs) AddOutput(output);
    // Going backwards, a stage knows all that later ones want from it.
    for (int stage = static_cast<int>(outputs_.size()) - 1; stage >= 0; --stage) {
      if (!outputs_[stage].empty()) result_.stages.push_back(Write(stage));
    }
    std::ranges::reverse(result_.stages);
    result_.box_bytes += kMaxShuffledBytes;  // Loops read past the last value.
    return std::move(result_);
  }

 private:
  enum class Variation : uint8_t { kNothing, kRow, kPoint };

  struct Value {
    Variation variation = Variation::kNothing;
    int stage = 0;  // The first that can have it and, after Postpone, needs it.
    int cost = 0;   // Of computing it from the inputs, and from the values of its row.
  };

  Value Describe(const Instruction& instruction) const {
    if (IsReduction(instruction.op))
      return {Variation::kRow, (values_[instruction.operands[0]].stage | 1) + 1};
    Value value;
    if (instruction.op == Primitive::kLoad || instruction.op == Primitive::kIota) {
      const Shape& strides = kernel_.inputs[instruction.input].strides;
      if (std::ranges::max(strides) > 0) value.variation = Variation::kRow;
      if (strides.back() != 0) value.variation = Variation::kPoint;
    }
    for (int operand : instruction.operands) {
      value.variation = std::max(value.variation, values_[operand].variation);
      value.stage = std::max(value.stage, values_[operand].stage);
      if (values_[operand].variation == Variation::kPoint) value.cost += values_[operand].cost;
    }
    using enum Primitive;
    const Primitive op = instruction.op;
    const bool simple = (op >= kCast && op <= kAbs) || (op >= kAdd && op <= kMul) || op >= kLess;
    if (!IsLeaf(op))
      value.cost = std::min(value.cost + (simple ? 1 : kMaxRecomputedCost + 1), 1 << 16);
    if (value.variation == Variation::kPoint) value.stage |= 1;
    return value;
  }

  // Moves each point's value to the first stage that needs it, so that fewer values are kept.
  void Postpone() {
    std::vector<int> needed(values_.size(), std::ssize(outputs_) - 1);
    for (const FusedKernel::Output& output : kernel_.outputs)
      needed[output.value] = values_[output.value].stage | 1;
    for (size_t index = values_.size(); index-- > 0;) {
      const Instruction& instruction = kernel_.code[index];
      Value& value = values_[index];
      if (value.variation == Variation::kPoint) value.stage = needed[index];
      for (int operand : instruction.operands) {
        needed[operand] =
            std::min(needed[operand], value.stage - (IsReduction(instruction.op) ? 1 : 0));
      }
    }
  }

  // A reduction that is also an instruction is done once, and copied to the output.
  void AddOutput(FusedKernel::Output output) {
    const auto same = std::ranges::find_if(kernel_.code, [&](const Instruction& instruction) {
      return instruction.op == output.store_op && instruction.dtype == output.access.dtype &&
             instruction.operands[0] == output.value;
    });
    if (!output.reduces() || output.access.strides.back() != 0 || same == kernel_.code.end()) {
      outputs_[values_[output.value].stage | 1].push_back(std::move(output));
      return;
    }
    const auto value = static_cast<int>(same - kernel_.code.begin());
    outputs_[values_[value].stage].push_back({std::move(output.access), value});
  }

  // Returns where the box keeps a value for `stage` to read, or nothing if that stage computes it.
  // A value's first reader here has an earlier stage write it.
  std::optional<Access> Keep(int index, int stage) {
    const Instruction& instruction = kernel_.code[index];
    const Value& value = values_[index];
    const bool reduces = IsReduction(instruction.op), per_row = value.variation == Variation::kRow;
    if (!reduces &&
        (value.stage == stage || IsLeaf(instruction.op) || value.variation == Variation::kNothing))
      return std::nullopt;
    if (kept_[index]) return kept_[index];
    const int64_t element_bytes = ElementBytes(instruction.dtype);
    const int64_t count = ElementCount(box_) / (per_row ? box_.back() : 1);
    const int64_t end = result_.box_bytes + RoundUp(count * element_bytes, kCacheLine);
    if (!per_row && (value.cost <= kMaxRecomputedCost || end > kMaxKeptBytes)) return std::nullopt;

    const Access access{TileProgram::kBoxSlot, instruction.dtype,
                        per_row ? RowStrides(kernel_.extents) : DenseStrides(kernel_.extents),
                        std::exchange(result_.box_bytes, end) / element_bytes};
    if (reduces) {
      outputs_[value.stage - 1].push_back({access, instruction.operands[0], instruction.op});
    } else {
      outputs_[value.stage].push_back({access, index});
    }
    return kept_[index] = access;
  }

  FusedKernel Write(int stage) {
    const size_t rank = kernel_.extents.size() - (stage % 2 == 0 ? 1 : 0);
    FusedKernel part{{kernel_.extents.begin(), kernel_.extents.begin() + rank}};
    std::vector<int> renumbered(kernel_.code.size(), -1);
    // The recursion is at most as deep as the kernel's code is long.
    const auto emit = [&](const auto& self, int index) -> int {
      if (renumbered[index] >= 0) return renumbered[index];
      Instruction instruction = kernel_.code[index];
      std::optional<Access> input = Keep(index, stage);
      if (input) {
        instruction = {Primitive::kLoad, instruction.dtype};
      } else if (instruction.op == Primitive::kLoad || instruction.op == Primitive::kIota) {
        input = kernel_.inputs[instruction.input];
      }
      if (input) {
        input->strides.resize(rank);
        instruction.input = static_cast<int>(part.inputs.size());
        part.inputs.push_back(*std::move(input));
      }
      for (int& operand : instruction.operands) operand = self(self, operand);
      part.code.push_back(std::move(instruction));
      return renumbered[index] = static_cast<int>(part.code.size()) - 1;
    };
    std::ranges::stable_sort(outputs_[stage], {}, &FusedKernel::Output::value);
    for (FusedKernel::Output output : outputs_[stage]) {
      output.value = emit(emit, output.value);
      output.access.strides.resize(rank);
      part.outputs.push_back(std::move(output));
    }
    return part;
  }

  const FusedKernel& kernel_;
  const Shape& box_;
  std::vector<Value> values_;
  std::vector<std::optional<Access>> kept_;
  std::vector<std::vector<FusedKernel::Output>> outputs_;  // By stage, with the kernel's values.
  RowStages result_;
};

}  // namespace

RowStages SplitIntoStages(const FusedKernel& kernel, const Shape& box) {
  return StageSplitter(kernel, box).Split();
}

}  // namespace fanfold::kernels::cpu
