// Ops that make masks, combine them and select by them.

#include "kernels/ops/call.h"

namespace fanfold::kernels {
namespace {

template <Primitive P>
Value Swapped(Call& c) {
  c.BroadcastShape();  // So that an error gives the shapes in the user's order.
  return c.Elementwise(P, {c[1], c[0]});
}

}  // namespace

std::vector<Op> MaskOps() {
  using enum Primitive;
  const std::vector<Operand> xy = {"x", "y"};
  return {
      {"less", xy, Domain::kAny, {}, Just<kLess>},
      {"less_equal", xy, Domain::kAny, {}, Just<kLessEqual>},
      {"greater", xy, Domain::kAny, {}, Swapped<kLess>},
      {"greater_equal", xy, Domain::kAny, {}, Swapped<kLessEqual>},
      {"equal", xy, Domain::kAny, {}, Just<kEqual>},
      {"not_equal", xy, Domain::kAny, {}, Just<kNotEqual>},
      {"logical_and", xy, Domain::kBools, {}, Just<kMinimum>},
      {"logical_or", xy, Domain::kBools, {}, Just<kMaximum>},
      {"logical_not", {"x"}, Domain::kBools, {}, [](Call& c) { return IsZero(c[0]); }},
      {"where",
       {{"condition", Operand::Role::kCondition}, "x", "y"},
       Domain::kAny,
       {},
       Just<kSelect>,
       [](const Call& c, Value g, Value, int i) { return i == 1 ? Keep(c[0], g) : Drop(c[0], g); }},
      {"clip",
       {"x", "lo", "hi"},
       Domain::kNumbers,
       {},
       [](Call& c) {
         return Apply("maximum", {Apply("minimum", {c[0], c[2]}), c[1]});
       }},
  };
}

}  // namespace fanfold::kernels
