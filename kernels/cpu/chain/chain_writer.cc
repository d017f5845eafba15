#include "kernels/cpu/chain/chain_writer.h"

#include <algorithm>

#include "kernels/core/scalar.h"
#include "kernels/cpu/chain/interpreter.h"

namespace fanfold::kernels::cpu {
namespace {

using ChainOp = ChainInstruction::Op;

// Returns a primitive's ops for when the running value is its first operand, and its second.
std::optional<std::pair<ChainOp, ChainOp>> ChainOpsOf(Primitive primitive) {
  static constexpr std::pair<Primitive, std::pair<ChainOp, ChainOp>> kChainOps[] = {
      {Primitive::kNeg, {ChainOp::kNeg, {}}},
      {Primitive::kAbs, {ChainOp::kAbs, {}}},
      {Primitive::kSqrt, {ChainOp::kSqrt, {}}},
      {Primitive::kExp, {ChainOp::kExp, {}}},
      {Primitive::kTanh, {ChainOp::kTanh, {}}},
      {Primitive::kAdd, {ChainOp::kAdd, ChainOp::kAdd}},
      {Primitive::kMul, {ChainOp::kMul, ChainOp::kMul}},
      {Primitive::kSub, {ChainOp::kSub, ChainOp::kSubReversed}},
      {Primitive::kDiv, {ChainOp::kDiv, ChainOp::kDivReversed}},
      {Primitive::kMaximum, {ChainOp::kMaximum, ChainOp::kMaximumReversed}},
      {Primitive::kMinimum, {ChainOp::kMinimum, ChainOp::kMinimumReversed}},
      {Primitive::kLess, {ChainOp::kLess, ChainOp::kLessReversed}},
      {Primitive::kLessEqual, {ChainOp::kLessEqual, ChainOp::kLessEqualReversed}},
      {Primitive::kEqual, {ChainOp::kEqual, ChainOp::kEqual}},
      {Primitive::kNotEqual, {ChainOp::kNotEqual, ChainOp::kNotEqual}}};
  for (const auto& [candidate, ops] : kChainOps) {
    if (candidate == primitive) return ops;
  }
  return std::nullopt;
}

// Returns the variant of kLoad or kStore for `dtype`. The variants follow the plain op in the order
// of kOrder.
ChainOp ConvertingOp(ChainOp plain, DType chain, DType dtype) {
  static constexpr DType kOrder[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                     DType::kBool};
  if (dtype == chain) return plain;
  return static_cast<ChainOp>(static_cast<int>(plain) + 1 +
                              (std::ranges::find(kOrder, dtype) - kOrder));
}

class ChainWriter {
 public:
  ChainWriter(const FusedKernel& kernel, DType dtype, std::span<const ChainedValue> values,
              const std::function<int()>& new_strip)
      : code_(kernel.code),
        dtype_(dtype),
        values_(values),
        new_strip_(new_strip),
        uses_left_(code_.size()),
        strips_(code_.size(), kNone) {}

  Chain Write(std::span<const int> segment) && {
    for (int value : segment) {
      for (int operand : code_[value].operands) ++uses_left_[operand];
    }
    for (int value : segment) {
      Compute(code_[value]);
      Finish(value);
    }
    Chain chain{ChooseInterpreter(dtype_), dtype_};
    chain.exact = std::ranges::any_of(
        segment, [&](int value) { return !values_[value].output_instructions.empty(); });
    for (size_t i = 0; i < instructions_.size(); ++i) {
      const bool merges_into_next = instructions_[i].op == ChainOp::kLoad &&
                                    i + 1 < instructions_.size() &&
                                    instructions_[i].save_after.index == ChainInstruction::kNowhere;
      if (merges_into_next) {
        instructions_[i + 1].load_before = instructions_[i].place;
      } else {
        chain.instructions.push_back(instructions_[i]);
      }
    }
    for (int i = 0; i < chain.instructions.size(); ++i) {
      if (chain.instructions[i].op == ChainOp::kAddToRow) chain.row_sums.push_back(i++);
    }
    return chain;
  }

 private:
  static constexpr int kNone = -1;

  void Emit(ChainOp op, int value) {
    const bool moves = strips_[value] == kNone && values_[value].varies;
    const bool can_broadcast =
        op == ChainOp::kLoad || (op >= ChainOp::kCall && op < ChainOp::kSelect);
    instructions_.push_back(
        {op,
         0,
         {static_cast<uint16_t>(strips_[value] == kNone ? value : strips_[value]),
          static_cast<uint8_t>(moves ? ElementBytes(code_[value].dtype) : 0), false,
          can_broadcast && !values_[value].varies}});
  }

  // Saves the running value to a strip if it has further uses. Call it before that value is
  // replaced.
  void SaveIfNeeded() {
    if (running_ == kNone || in_memory_ || uses_left_[running_] == 0) return;
    strips_[running_] = new_strip_();
    instructions_.back().save_after.index = strips_[running_];
  }

  // Makes `value` the running value, for the next instruction to consume.
  void MakeRunning(int value) {
    --uses_left_[value];
    SaveIfNeeded();
    if (value == running_) return;
    const DType held = strips_[value] == kNone ? code_[value].dtype : dtype_;
    Emit(ConvertingOp(ChainOp::kLoad, dtype_, held), value);
  }

  void Use(ChainOp op, int value) {
    --uses_left_[value];
    Emit(op, value);
  }

  bool IsZero(int value) const {
    return code_[value].op == Primitive::kConstant && code_[value].bits == 0;
  }

  void Compute(const Instruction& instruction) {
    const auto& x = instruction.operands;
    const bool narrows = instruction.dtype != dtype_;
    if (instruction.op == Primitive::kAddN && x.size() <= 2 && !narrows) {
      // Two floats add up to the same bits as they do by way of float64.
      Compute({x.size() == 2 ? Primitive::kAdd : Primitive::kCast, dtype_, x});
      instructions_.push_back({ChainOp::kPlusZero});
    } else if (const MathFunction function = ChooseFunction(instruction.op, dtype_);
               function != nullptr && (dtype_ != DType::kFloat32 || !ChainOpsOf(instruction.op))) {
      MakeRunning(x[0]);
      x.size() == 2 ? Use(ChainOp::kCall, x[1]) : instructions_.push_back({ChainOp::kCall});
      instructions_.back().function = function;
    } else if (instruction.op == Primitive::kAddN) {
      SaveIfNeeded();
      for (int operand : x) Use(ChainOp::kAddN, operand);
      (instructions_.end() - std::ssize(x))->extra = x.size() - 1;
    } else if (instruction.op == Primitive::kSelect) {
      MakeRunning(x[0]);
      if (IsZero(x[2])) return Use(ChainOp::kZeroUnless, x[1]);
      if (IsZero(x[1])) return Use(ChainOp::kZeroWhere, x[2]);
      Use(ChainOp::kSelect, x[1]);
      Use(ChainOp::kSelect, x[2]);
    } else if ((instruction.op == Primitive::kMul || instruction.op == Primitive::kAdd) &&
               x[0] == x[1]) {
      --uses_left_[x[0]];
      MakeRunning(x[0]);
      instructions_.push_back(
          {instruction.op == Primitive::kMul ? ChainOp::kSquare : ChainOp::kTwice});
    } else if (const auto ops = ChainOpsOf(instruction.op); x.size() == 2 && ops) {
      const bool second = x[1] == running_;
      MakeRunning(x[second ? 1 : 0]);
      Use(second ? ops->second : ops->first, x[second ? 0 : 1]);
    } else {
      MakeRunning(x[0]);
      if (ops) instructions_.push_back({ops->first});
    }
  }

  // Emits the stores and sums of a value that has just been computed. A narrowing cast happens in
  // its store, so its result is never the running value.
  void Finish(int value) {
    const DType dtype = code_[value].dtype;
    const bool narrows = dtype != dtype_ && dtype != DType::kBool;
    const bool stored = values_[value].uses > (narrows ? 0 : uses_left_[value]);
    if (stored) instructions_.push_back(StoreInstruction(dtype_, dtype, value));
    instructions_.insert(instructions_.end(), values_[value].output_instructions.begin(),
                         values_[value].output_instructions.end());
    running_ = narrows ? kNone : value;
    in_memory_ = stored;
  }

  const std::vector<Instruction>& code_;
  const DType dtype_;
  const std::span<const ChainedValue> values_;
  const std::function<int()>& new_strip_;
  std::vector<int> uses_left_;  // By value: its remaining uses in the segment.
  std::vector<int> strips_;     // By value: the strip that it was saved to.
  std::vector<ChainInstruction> instructions_;
  int running_ = kNone;
  bool in_memory_ = false;  // Whether the running value is also in its place.
};

}  // namespace

std::optional<DType> ChainDType(const FusedKernel& kernel, const Instruction& instruction,
                                bool last_varies) {
  if (IsLeaf(instruction.op)) return std::nullopt;
  const DType from = kernel.code[instruction.operands.back()].dtype;
  const DType to = instruction.dtype;
  if (!IsFloat(from)) return std::nullopt;
  if (instruction.op == Primitive::kCast) {
    // A plain copy of 16-bit floats keeps every bit, and converting a NaN would not.
    if (!IsFloat(to) || (IsHalf(to) && to == from)) return std::nullopt;
    return to == DType::kFloat64 ? to : ComputeDType(from);
  }
  if (instruction.op == Primitive::kPow && last_varies) return std::nullopt;
  const bool runs = instruction.op == Primitive::kAddN
                        ? to == from || from == DType::kFloat64
                        : instruction.op == Primitive::kSelect || ChainOpsOf(instruction.op) ||
                              ChooseFunction(instruction.op, from) != nullptr;
  return runs && !IsHalf(from) ? std::optional(from) : std::nullopt;
}

ChainInstruction StoreInstruction(DType chain, DType dtype, int place) {
  return {ConvertingOp(ChainOp::kStore, chain, dtype),
          0,
          {static_cast<uint16_t>(place), static_cast<uint8_t>(ElementBytes(dtype))}};
}

Chain WriteChain(const FusedKernel& kernel, std::span<const int> segment,
                 std::span<const ChainedValue> values, const std::function<int()>& new_strip) {
  const DType dtype = ChainDType(kernel, kernel.code[segment[0]], false).value_or(DType::kFloat32);
  return ChainWriter(kernel, dtype, values, new_strip).Write(segment);
}

}  // namespace fanfold::kernels::cpu
