// Ops that make masks, combine them and select by them.

#include "kernels/ops/op_call.h"

namespace fanfold::kernels {
namespace {

template <Primitive P>
Value Swapped(OpCall& c) {
  c.BroadcastShape();  // Checked first, so that an error gives the shapes in the user's order.
  return c.Elementwise(P, {c[1], c[0]});
}

}  // namespace

std::vector<Op> MaskOps() {
  using enum Primitive;
  const std::vector<Operand> xy = {"x", "y"};
  return {
      {"less", xy, Domain::kAny, {}, SinglePrimitive<kLess>},
      {"less_equal", xy, Domain::kAny, {}, SinglePrimitive<kLessEqual>},
      {"greater", xy, Domain::kAny, {}, Swapped<kLess>},
      {"greater_equal", xy, Domain::kAny, {}, Swapped<kLessEqual>},
      {"equal", xy, Domain::kAny, {}, SinglePrimitive<kEqual>},
      {"not_equal", xy, Domain::kAny, {}, SinglePrimitive<kNotEqual>},
      {"logical_and", xy, Domain::kBools, {}, SinglePrimitive<kMinimum>},
      {"logical_or", xy, Domain::kBools, {}, SinglePrimitive<kMaximum>},
      {"logical_not", {"x"}, Domain::kBools, {}, [](OpCall& c) { return IsZero(c[0]); }},
      {"where",
       {{"condition", Operand::Role::kCondition}, "x", "y"},
       Domain::kAny,
       {},
       SinglePrimitive<kSelect>,
       [](const OpCall& c, Value g, Value, int i) {
         return i == 1 ? ZeroUnless(c[0], g) : ZeroWhere(c[0], g);
       }},
      {"clip",
       {"x", "lo", "hi"},
       Domain::kNumbers,
       {},
       [](OpCall& c) {
         return Apply("maximum", {Apply("minimum", {c[0], c[2]}), c[1]});
       }},
  };
}

}  // namespace fanfold::kernels
