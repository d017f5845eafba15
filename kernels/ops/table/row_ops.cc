// Ops that reduce each row and use the result along it. They are formulas like any other: the
// compiler finds their row kernels, as it does for the same formulas written by hand.

#include "kernels/ops/op_call.h"

namespace fanfold::kernels {
namespace {

// Subtracting a row's maximum keeps exp from overflowing. The results do not depend on that
// maximum, so it needs no gradient.
Value Shifted(Value x, int64_t axis) {
  return x - Apply("stop_gradient", {ReduceOver("max", x, {axis})});
}

int64_t AxisOrLast(const OpCall& c) { return c.Axis(c.Get<int64_t>("axis", -1), c[0].rank()); }

Value Softmax(OpCall& c) {
  const Value powers = Apply("exp", {Shifted(c[0], AxisOrLast(c))});
  return powers / ReduceOver("sum", powers, {AxisOrLast(c)});
}

Value SoftmaxDerivative(const OpCall& c, Value g, Value y, int /*i*/) {
  return y * (g - ReduceOver("sum", g * y, {AxisOrLast(c)}));
}

// Divides each row of `x` by the root of its mean square, and scales it by the weight.
Value Normalize(const OpCall& c, Value x) {
  for (size_t i = 1; i < c.operands().size(); ++i) {
    if (BroadcastsTo(c[i].shape(), c[0].shape())) continue;
    return c.Fail(c.op()->operands[i].name, " of shape ", FormatShape(c[i].shape()),
                  " does not broadcast to shape ", FormatShape(c[0].shape()));
  }
  const Value epsilon = Coefficient(c, c.Setting("epsilon", 1e-5, NotNegative()));
  return x * Apply("rsqrt", {ReduceOver("mean", Apply("square", {x}), {-1}) + epsilon}) * c[1];
}

Value LayerNorm(OpCall& c) { return Normalize(c, c[0] - ReduceOver("mean", c[0], {-1})) + c[2]; }

// The parts of a cross-entropy. The label's power is kept apart from the others, since a confident
// model's loss and gradient would otherwise round away beside it.
struct LabelledRows {
  explicit LabelledRows(const OpCall& c)
      : is_label(MaskOfIndices(c, c[1], c[0].shape().back())),
        shifted(Shifted(c[0], -1)),
        powers(Apply("exp", {shifted})),
        at_label(ReduceOver("sum", ZeroUnless(is_label, shifted), {-1})),
        other_powers(ReduceOver("sum", ZeroWhere(is_label, powers), {-1})) {}

  const Value is_label, shifted, powers, at_label, other_powers;
};

Value CrossEntropy(OpCall& c) {
  const Shape& shape = c[0].shape();
  if (shape.empty() || c[1].shape() != Shape(shape.begin(), shape.end() - 1)) {
    return c.Fail("labels of shape ", FormatShape(c[1].shape()),
                  " must hold one class for each row of logits of shape ", FormatShape(shape));
  }
  const LabelledRows rows(c);
  const Value log_total = Apply("log1p", {rows.other_powers + Apply("expm1", {rows.at_label})});
  return Reshape(log_total - rows.at_label, c[1].shape());
}

Value CrossEntropyDerivative(const OpCall& c, Value g, Value /*y*/, int /*i*/) {
  const LabelledRows rows(c);
  const Value total = rows.other_powers + Apply("exp", {rows.at_label});
  return Where(rows.is_label, -rows.other_powers, rows.powers) * (ExpandDims(g, -1) / total);
}

}  // namespace

std::vector<Op> RowOps() {
  return {
      {"softmax", {"x"}, Domain::kFloats, {"axis"}, Softmax, SoftmaxDerivative},
      {"layer_norm", {"x", "weight", "bias"}, Domain::kFloats, {"epsilon"}, LayerNorm},
      {"rms_norm",
       {"x", "weight"},
       Domain::kFloats,
       {"epsilon"},
       [](OpCall& c) { return Normalize(c, c[0]); }},
      {"cross_entropy",
       {"logits", {"labels", Operand::Role::kIndex}},
       Domain::kFloats,
       {},
       CrossEntropy,
       CrossEntropyDerivative},
  };
}

}  // namespace fanfold::kernels
