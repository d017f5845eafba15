#include "kernels/cpu/chain/chain_writer.h"

#include <algorithm>

#include "kernels/core/scalar.h"
#include "kernels/cpu/chain/interpreter.h"

namespace fanfold::kernels::cpu {
namespace {

using LinkOp = Link::Op;

// A primitive's link when the running value is its first operand, and when it is its second.
std::optional<std::pair<LinkOp, LinkOp>> LinksOf(Primitive primitive) {
  static constexpr std::pair<Primitive, std::pair<LinkOp, LinkOp>> kLinks[] = {
      {Primitive::kNeg, {LinkOp::kNeg, {}}},
      {Primitive::kAbs, {LinkOp::kAbs, {}}},
      {Primitive::kSqrt, {LinkOp::kSqrt, {}}},
      {Primitive::kAdd, {LinkOp::kAdd, LinkOp::kAdd}},
      {Primitive::kMul, {LinkOp::kMul, LinkOp::kMul}},
      {Primitive::kSub, {LinkOp::kSub, LinkOp::kSubReversed}},
      {Primitive::kDiv, {LinkOp::kDiv, LinkOp::kDivReversed}},
      {Primitive::kMaximum, {LinkOp::kMaximum, LinkOp::kMaximumReversed}},
      {Primitive::kMinimum, {LinkOp::kMinimum, LinkOp::kMinimumReversed}},
      {Primitive::kLess, {LinkOp::kLess, LinkOp::kLessReversed}},
      {Primitive::kLessEqual, {LinkOp::kLessEqual, LinkOp::kLessEqualReversed}},
      {Primitive::kEqual, {LinkOp::kEqual, LinkOp::kEqual}},
      {Primitive::kNotEqual, {LinkOp::kNotEqual, LinkOp::kNotEqual}}};
  for (const auto& [candidate, links] : kLinks) {
    if (candidate == primitive) return links;
  }
  return std::nullopt;
}

// The variant of kLoad or kStore, which are each followed by theirs in this order.
LinkOp Converting(LinkOp plain, DType chain, DType dtype) {
  static constexpr DType kOrder[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                     DType::kBool};
  if (dtype == chain) return plain;
  return static_cast<LinkOp>(static_cast<int>(plain) + 1 +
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

  Chain Write(std::span<const int> stretch) && {
    for (int value : stretch) {
      for (int operand : code_[value].operands) ++uses_left_[operand];
    }
    for (int value : stretch) {
      Compute(code_[value]);
      Finish(value);
    }
    Chain chain{ChooseInterpreter(dtype_), dtype_};
    chain.exact =
        std::ranges::any_of(stretch, [&](int value) { return !values_[value].endings.empty(); });
    for (size_t i = 0; i < links_.size(); ++i) {
      const bool rides = links_[i].op == LinkOp::kLoad && i + 1 < links_.size() &&
                         links_[i].save_after.index == Link::kNowhere;
      if (rides) {
        links_[i + 1].load_before = links_[i].place;
      } else {
        chain.links.push_back(links_[i]);
      }
    }

    return chain;
  }

 private:
  static constexpr int kNone = -1;

  void Emit(LinkOp op, int value) {
    const bool moves = strips_[value] == kNone && values_[value].varies;
    links_.push_back({op,
                      0,
                      {static_cast<uint16_t>(strips_[value] == kNone ? value : strips_[value]),
                       static_cast<uint8_t>(moves ? ElementBytes(code_[value].dtype) : 0)}});
  }

  // Before the running value is lost.
  void SaveIfNeeded() {
    if (running_ == kNone || in_memory_ || uses_left_[running_] == 0) return;
    strips_[running_] = new_strip_();
    links_.back().save_after.index = strips_[running_];
  }

  // Makes `value` the running value, for the next link to use up.
  void Bring(int value) {
    --uses_left_[value];
    SaveIfNeeded();
    if (value == running_) return;
    const DType held = strips_[value] == kNone ? code_[value].dtype : dtype_;
    Emit(Converting(LinkOp::kLoad, dtype_, held), value);
  }

  void Use(LinkOp op, int value) {
    --uses_left_[value];
    Emit(op, value);
  }

  bool IsZero(int value) const {
    return code_[value].op == Primitive::kConstant && code_[value].bits == 0;
  }

  void Compute(const Instruction& instruction) {
    const auto& x = instruction.operands;
    if (instruction.op == Primitive::kAddN) {
      SaveIfNeeded();
      for (int operand : x) Use(LinkOp::kAddN, operand);
      (links_.end() - std::ssize(x))->extra = x.size() - 1;
    } else if (instruction.op == Primitive::kSelect) {
      Bring(x[0]);
      if (IsZero(x[2])) return Use(LinkOp::kKeep, x[1]);
      if (IsZero(x[1])) return Use(LinkOp::kDrop, x[2]);
      Use(LinkOp::kSelect, x[1]);
      Use(LinkOp::kSelect, x[2]);
    } else if ((instruction.op == Primitive::kMul || instruction.op == Primitive::kAdd) &&
               x[0] == x[1]) {
      --uses_left_[x[0]];
      Bring(x[0]);
      links_.push_back({instruction.op == Primitive::kMul ? LinkOp::kSquare : LinkOp::kTwice});
    } else if (const auto links = LinksOf(instruction.op); x.size() == 2 && links) {
      const bool second = x[1] == running_;
      Bring(x[second ? 1 : 0]);
      Use(second ? links->second : links->first, x[second ? 0 : 1]);
    } else {
      Bring(x[0]);
      if (links) links_.push_back({links->first});
    }
  }

  // A narrowing cast happens as its value is stored, so that value never runs.
  void Finish(int value) {
    const DType dtype = code_[value].dtype;
    const bool narrows = dtype != dtype_ && dtype != DType::kBool;
    const bool stored = values_[value].uses > (narrows ? 0 : uses_left_[value]);
    if (stored) links_.push_back(StoreLink(dtype_, dtype, value));
    links_.insert(links_.end(), values_[value].endings.begin(), values_[value].endings.end());
    running_ = narrows ? kNone : value;
    in_memory_ = stored;
  }

  const std::vector<Instruction>& code_;
  const DType dtype_;
  const std::span<const ChainedValue> values_;
  const std::function<int()>& new_strip_;
  std::vector<int> uses_left_;  // By value, in the stretch.
  std::vector<int> strips_;     // By value: where it was saved.
  std::vector<Link> links_;
  int running_ = kNone;
  bool in_memory_ = false;  // The running value is in its place too.
};

}  // namespace

std::optional<DType> ChainDType(const FusedKernel& kernel, const Instruction& instruction) {
  if (IsLeaf(instruction.op)) return std::nullopt;
  const DType from = kernel.code[instruction.operands.back()].dtype;
  const DType to = instruction.dtype;
  if (!IsFloat(from)) return std::nullopt;
  if (instruction.op == Primitive::kCast) {
    // A plain copy of 16-bit floats keeps every bit, and converting a NaN would not.
    if (!IsFloat(to) || (IsHalf(to) && to == from)) return std::nullopt;
    return to == DType::kFloat64 ? to : ComputeDType(from);
  }
  const bool runs = instruction.op == Primitive::kAddN
                        ? to == from || from == DType::kFloat64
                        : instruction.op == Primitive::kSelect || LinksOf(instruction.op);
  return runs && !IsHalf(from) ? std::optional(from) : std::nullopt;
}

Link StoreLink(DType chain, DType dtype, int place) {
  return {Converting(LinkOp::kStore, chain, dtype),
          0,
          {static_cast<uint16_t>(place), static_cast<uint8_t>(ElementBytes(dtype))}};
}

Chain WriteChain(const FusedKernel& kernel, std::span<const int> stretch,
                 std::span<const ChainedValue> values, const std::function<int()>& new_strip) {
  const DType dtype = ChainDType(kernel, kernel.code[stretch[0]]).value_or(DType::kFloat32);
  return ChainWriter(kernel, dtype, values, new_strip).Write(stretch);
}

}  // namespace fanfold::kernels::cpu
