// Arithmetic on two operands that broadcast.

#include "kernels/ops/call.h"

namespace fanfold::kernels {
namespace {

Value DivNoNan(Call& c) {
  const Value zero = IsZero(c[1]);
  // Dividing by 1 there keeps an integer from failing, and a gradient from being NaN.
  return Drop(zero, c[0] / Where(zero, c[1].Like(1), c[1]));
}

// The inner selects keep the masked branch finite, for the sake of second derivatives.
Value PowDerivative(const Call& c, Value g, Value z, int i) {
  const Value x = c[0];
  const Value y = c[1];
  if (i == 0) return Drop(IsZero(y), g * y * Apply("pow", {x, Drop(IsZero(y), y + -1.0)}));
  const Value no_log = x <= x.Like(0);
  return Drop(no_log, g * z * Apply("log", {Where(no_log, x.Like(1), x)}));
}

Value ToFirstIf(Value first, Value g, int i) { return i == 0 ? Keep(first, g) : Drop(first, g); }

}  // namespace

std::vector<Op> BinaryOps() {
  using enum Primitive;
  using enum Domain;
  const std::vector<Operand> xy = {"x", "y"};
  return {
      {"add", xy, kNumbers, {"activation"}, Just<kAdd>, Unchanged},
      {"sub",
       xy,
       kNumbers,
       {"activation"},
       Just<kSub>,
       [](const Call&, Value g, Value, int i) { return i == 0 ? g : -g; }},
      {"mul",
       xy,
       kNumbers,
       {"activation"},
       Just<kMul>,
       [](const Call& c, Value g, Value, int i) { return g * c[1 - i]; }},
      {"div",
       xy,
       kNumbers,
       {"activation"},
       Just<kDiv>,
       [](const Call& c, Value g, Value z, int i) { return i == 0 ? g / c[1] : -(g / c[1] * z); }},
      {"div_no_nan",
       xy,
       kNumbers,
       {},
       DivNoNan,
       [](const Call& c, Value g, Value z, int i) {
         const Value dx = Apply("div_no_nan", {g, c[1]});
         return i == 0 ? dx : -(dx * z);
       }},
      {"pow", xy, kNumbers, {}, Just<kPow>, PowDerivative},
      {"maximum",
       xy,
       kNumbers,
       {},
       Just<kMaximum>,
       [](const Call& c, Value g, Value, int i) { return ToFirstIf(c[1] <= c[0], g, i); }},
      {"minimum",
       xy,
       kNumbers,
       {},
       Just<kMinimum>,
       [](const Call& c, Value g, Value, int i) { return ToFirstIf(c[0] <= c[1], g, i); }},
      {"squared_difference",
       xy,
       kNumbers,
       {},
       [](Call& c) { return Apply("square", {c[0] - c[1]}); }},
      {"floor_div", xy, kNumbers, {}, Just<kFloorDiv>},
      {"floor_mod",
       xy,
       kNumbers,
       {},
       Just<kFloorMod>,
       [](const Call& c, Value g, Value, int i) {
         return i == 0 ? g : -(g * Apply("floor_div", {c[0], c[1]}));
       }},
  };
}

}  // namespace fanfold::kernels
