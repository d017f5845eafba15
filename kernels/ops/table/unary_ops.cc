// Elementwise ops of one operand.

#include "kernels/core/scalar.h"
#include "kernels/ops/op_call.h"

namespace fanfold::kernels {
namespace {

// Value::Like saturates, so for uint8 a lower bound of -1 becomes 0.
template <int kLow, int kHigh>
Value Clamp(OpCall& c) {
  return Apply("clip", {c[0], c[0].Like(kLow), c[0].Like(kHigh)});
}

template <int kLow, int kHigh>
Value ClampDerivative(const OpCall& c, Value g, Value /*y*/, int /*i*/) {
  return ZeroUnless((kLow < c[0]) & (c[0] < kHigh), g);
}

// Computes the slope from x. Far from 0, the results of sigmoid and tanh round to 1, so the slope
// cannot be recovered from them.
Value SigmoidSlope(Value x) {
  const Value tail = Apply("exp", {-Apply("abs", {x})});
  return tail / Apply("square", {tail + 1});
}

Value TanhDerivative(const OpCall& c, Value g, Value y, int /*i*/) {
  return g * DifferentiatedAs(4 * SigmoidSlope(c[0] + c[0]), 1 - Apply("square", {y}));
}

// Near 0 the result rounds to 0.5, while the second derivative is proportional to y - 0.5. So that
// difference is computed from x.
Value SigmoidDerivative(const OpCall& c, Value g, Value y, int /*i*/) {
  const Value centred = DifferentiatedAs(0.5 * Apply("tanh", {0.5 * c[0]}), y + -0.5);
  return g * DifferentiatedAs(SigmoidSlope(c[0]), 0.25 - Apply("square", {centred}));
}

Value CastFormula(OpCall& c) {
  const DType dtype = c.GetDType(std::nullopt);
  Graph& graph = c.graph();
  const TermId stored =
      c[0].dtype() == dtype ? graph.Narrow(c[0].term(), dtype) : graph.Cast(c[0].term(), dtype);
  return c.Wrap(graph.Cast(stored, ComputeDType(dtype)), dtype);
}

}  // namespace

std::vector<Op> UnaryOps() {
  using enum Primitive;
  using enum Domain;
  return {
      {"neg",
       {"x"},
       kNumbers,
       {},
       SinglePrimitive<kNeg>,
       [](const OpCall&, Value g, Value, int) { return -g; }},
      {"abs",
       {"x"},
       kNumbers,
       {},
       SinglePrimitive<kAbs>,
       [](const OpCall& c, Value g, Value, int) {
         return Where(0 < c[0], g, ZeroUnless(c[0] < 0, -g));
       }},
      {"square",
       {"x"},
       kNumbers,
       {},
       [](OpCall& c) { return c[0] * c[0]; },
       [](const OpCall& c, Value g, Value, int) { return g * (c[0] + c[0]); }},
      {"sqrt",
       {"x"},
       kFloats,
       {},
       SinglePrimitive<kSqrt>,
       [](const OpCall&, Value g, Value y, int) { return g / (y + y); }},
      {"rsqrt",
       {"x"},
       kFloats,
       {},
       [](OpCall& c) { return 1 / Apply("sqrt", {c[0]}); },
       [](const OpCall&, Value g, Value y, int) { return -0.5 * g * (y * y * y); }},
      {"exp",
       {"x"},
       kFloats,
       {},
       SinglePrimitive<kExp>,
       [](const OpCall&, Value g, Value y, int) { return g * y; }},
      {"log",
       {"x"},
       kFloats,
       {},
       SinglePrimitive<kLog>,
       [](const OpCall& c, Value g, Value, int) { return g / c[0]; }},
      {"tanh", {"x"}, kFloats, {}, SinglePrimitive<kTanh>, TanhDerivative},
      {"sigmoid",
       {"x"},
       kFloats,
       {},
       [](OpCall& c) { return 1 / (Apply("exp", {-c[0]}) + 1); },
       SigmoidDerivative},
      {"relu",
       {"x"},
       kNumbers,
       {},
       [](OpCall& c) {
         return Apply("maximum", {c[0], c[0].Like(0)});
       },
       [](const OpCall&, Value g, Value y, int) { return ZeroUnless(0 < y, g); }},
      {"relu6", {"x"}, kNumbers, {}, Clamp<0, 6>, ClampDerivative<0, 6>},
      {"relu_n1_to_1", {"x"}, kNumbers, {}, Clamp<-1, 1>, ClampDerivative<-1, 1>},
      {"cast",
       {{"x", Operand::Role::kConverted}},
       kAny,
       {"dtype"},
       CastFormula,
       [](const OpCall& c, Value g, Value, int) { return Cast(g, c[0].dtype()); }},
      {"stop_gradient", {"x"}, kAny, {}, [](OpCall& c) { return c.Wrap(c[0].term()); }},
  };
}

}  // namespace fanfold::kernels
