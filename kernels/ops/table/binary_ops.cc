// Arithmetic on two operands that broadcast.

#include "kernels/ops/op_call.h"

namespace fanfold::kernels {
namespace {

Value DivNoNan(OpCall& c) {
  const Value zero = IsZero(c[1]);
  // Where the divisor is 0, dividing by 1 keeps an integer from failing, and a gradient from being
  // NaN.
  return ZeroWhere(zero, c[0] / Where(zero, c[1].Like(1), c[1]));
}

// The inner selects keep the masked branch finite, for the sake of second derivatives.
Value PowDerivative(const OpCall& c, Value g, Value z, int i) {
  const Value x = c[0];
  const Value y = c[1];
  if (i == 0)
    return ZeroWhere(IsZero(y), g * y * Apply("pow", {x, ZeroWhere(IsZero(y), y + -1.0)}));
  const Value no_log = x <= x.Like(0);
  return ZeroWhere(no_log, g * z * Apply("log", {Where(no_log, x.Like(1), x)}));
}

Value ToFirstIf(Value first, Value g, int i) {
  return i == 0 ? ZeroUnless(first, g) : ZeroWhere(first, g);
}

}  // namespace

std::vector<Op> BinaryOps() {
  using enum Primitive;
  using enum Domain;
  const std::vector<Operand> xy = {"x", "y"};
  return {
      {"add", xy, kNumbers, {"activation"}, SinglePrimitive<kAdd>, PassGradient},
      {"sub",
       xy,
       kNumbers,
       {"activation"},
       SinglePrimitive<kSub>,
       [](const OpCall&, Value g, Value, int i) { return i == 0 ? g : -g; }},
      {"mul",
       xy,
       kNumbers,
       {"activation"},
       SinglePrimitive<kMul>,
       [](const OpCall& c, Value g, Value, int i) { return g * c[1 - i]; }},
      {"div",
       xy,
       kNumbers,
       {"activation"},
       SinglePrimitive<kDiv>,
       [](const OpCall& c, Value g, Value z, int i) {
         return i == 0 ? g / c[1] : -(g / c[1] * z);
       }},
      {"div_no_nan",
       xy,
       kNumbers,
       {},
       DivNoNan,
       [](const OpCall& c, Value g, Value z, int i) {
         const Value dx = Apply("div_no_nan", {g, c[1]});
         return i == 0 ? dx : -(dx * z);
       }},
      {"pow", xy, kNumbers, {}, SinglePrimitive<kPow>, PowDerivative},
      {"maximum",
       xy,
       kNumbers,
       {},
       SinglePrimitive<kMaximum>,
       [](const OpCall& c, Value g, Value, int i) { return ToFirstIf(c[1] <= c[0], g, i); }},
      {"minimum",
       xy,
       kNumbers,
       {},
       SinglePrimitive<kMinimum>,
       [](const OpCall& c, Value g, Value, int i) { return ToFirstIf(c[0] <= c[1], g, i); }},
      {"squared_difference",
       xy,
       kNumbers,
       {},
       [](OpCall& c) { return Apply("square", {c[0] - c[1]}); }},
      {"floor_div", xy, kNumbers, {}, SinglePrimitive<kFloorDiv>},
      {"floor_mod",
       xy,
       kNumbers,
       {},
       SinglePrimitive<kFloorMod>,
       [](const OpCall& c, Value g, Value, int i) {
         return i == 0 ? g : -(g * Apply("floor_div", {c[0], c[1]}));
       }},
  };
}

}  // namespace fanfold::kernels
