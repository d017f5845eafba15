// The sequences of links that get a loop of their own, because choosing each link's op as it comes
// would cost as much as running it. The loops are built from the same links as any other chain, so
// this list changes speed and never a result.

#ifndef FANFOLD_KERNELS_CPU_CHAIN_FORMS_H_
#define FANFOLD_KERNELS_CPU_CHAIN_FORMS_H_

#include <initializer_list>
#include <span>
#include <tuple>

#include "kernels/cpu/chain.h"

namespace fanfold::kernels::cpu {

// A link with an op from `first` to `last`.
struct Form {
  Link::Op first, last;
  bool loads = false;
};

template <Form...>
struct Sequence {};

inline bool Matches(std::initializer_list<Form> forms, std::span<const Link> links) {
  size_t next = 0;
  for (const Form& form : forms) {
    if (next == links.size()) return false;
    const Link& link = links[next];
    next += link.op == Link::Op::kAddToRow ? 2 : 1;
    if (link.op < form.first || link.op > form.last ||
        form.loads != (link.load_before.index != Link::kNowhere)) {
      return false;
    }
  }
  return next == links.size();
}

namespace forms {

using Op = Link::Op;

constexpr Form Just(Op op) { return {op, op}; }
constexpr Form Load(Form form) { return {form.first, form.last, true}; }

inline constexpr Form kArithmetic = {Op::kAdd, Op::kDivReversed};
inline constexpr Form kCompare = {Op::kLess, Op::kLessEqualReversed};
inline constexpr Form kExtreme = {Op::kMaximum, Op::kMinimumReversed};
inline constexpr Form kMask = {Op::kKeep, Op::kDrop};
inline constexpr Form kMul = Just(Op::kMul), kNeg = Just(Op::kNeg), kSquare = Just(Op::kSquare);
inline constexpr Form kAdd = Just(Op::kAdd), kTwice = Just(Op::kTwice), kStore = Just(Op::kStore);
inline constexpr Form kSubtract = {Op::kSub, Op::kSubReversed};
inline constexpr Form kDivide = {Op::kDiv, Op::kDivReversed};
inline constexpr Form kWiden = {Op::kLoadFloat16, Op::kLoadBFloat16};
inline constexpr Form kNarrow = {Op::kStoreFloat16, Op::kStoreBFloat16};

// Whichever way a gradient is reduced, if at all.
inline constexpr Form kEnd = {Op::kAddToRow, Op::kStore};

using AnyFloat =
    std::tuple<Sequence<Load(kStore)>, Sequence<Load(kArithmetic), kStore>,
               Sequence<Load(kArithmetic), kSquare, kStore>,
               // The gradients of add, mul, div and squared_difference.
               Sequence<Load(kStore), kEnd>, Sequence<Load(kMul), kEnd, Load(kMul), kEnd>,
               Sequence<Load(kDivide), kEnd, Load(kDivide), kMul, kNeg, kEnd>,
               Sequence<Load(kSubtract), kTwice, kMul, kEnd, kNeg, kEnd>>;

using Float32Only = std::tuple<
    Sequence<Load(kExtreme), kStore>, Sequence<Load(kArithmetic), kExtreme, kStore>,
    // On 16-bit floats: casts, and arithmetic with one operand that varies or with two.
    Sequence<kWiden, kEnd>, Sequence<Load(kNarrow)>, Sequence<kWiden, kArithmetic, kNarrow>,
    Sequence<kWiden, kArithmetic, kSquare, kNarrow>, Sequence<kWiden, kWiden, kArithmetic, kNarrow>,
    Sequence<kWiden, kWiden, kArithmetic, kSquare, kNarrow>,
    // Their gradients.
    Sequence<kWiden, kMul, kNarrow, kWiden, kMul, kEnd>,
    Sequence<kWiden, kWiden, kMul, kNarrow, kWiden, kMul, kEnd>,
    Sequence<kWiden, kDivide, kNarrow, kWiden, kDivide, kMul, kNeg, kEnd>,
    Sequence<kWiden, kWiden, kDivide, kNarrow, kWiden, kDivide, kMul, kNeg, kEnd>,
    Sequence<kWiden, kWiden, kSubtract, kTwice, kMul, kNarrow, Load(kNeg), kEnd>,
    Sequence<kWiden, kWiden, kWiden, kSubtract, kTwice, kMul, kNarrow, Load(kNeg), kEnd>,
    // A step of Adam.
    Sequence<Load(kSubtract), kMul, kAdd, kStore, Load(kMul), Load(kMul), kMul, kAdd, kStore,
             Load(kMul), Load(kMul), Load(Just(Op::kSqrt)), kAdd, kDivide, kSubtract, kStore>,
    // The gradients of clip, and of tanh or relu after a bias.
    Sequence<Load(kExtreme), kCompare, kMask, kEnd, Load(kCompare), Load(kMask), Load(kMask), kEnd,
             Load(kMask), kEnd>,
    Sequence<Load(kSquare), kArithmetic, kMul, kStore, kEnd>,
    Sequence<Load(kCompare), kMask, kStore, kEnd>>;

}  // namespace forms
}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_CHAIN_FORMS_H_
