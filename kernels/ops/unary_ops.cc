// Elementwise ops of one operand.

#include "kernels/core/scalar.h"
#include "kernels/ops/call.h"

namespace fanfold::kernels {
namespace {

// Like saturates, so for uint8 a lower bound of -1 is 0.
template <int kLow, int kHigh>
Value Clamp(Call& c) {
  return Apply("clip", {c[0], c[0].Like(kLow), c[0].Like(kHigh)});
}

template <int kLow, int kHigh>
Value ClampDerivative(const Call& c, Value g, Value /*y*/, int /*i*/) {
  return Keep((kLow < c[0]) & (c[0] < kHigh), g);
}

// Far from 0, the results of sigmoid and tanh round to 1 and no longer tell their slopes.
Value SigmoidSlope(Value x) {
  const Value tail = Apply("exp", {-Apply("abs", {x})});
  return tail / Apply("square", {tail + 1});
}

Value TanhDerivative(const Call& c, Value g, Value y, int /*i*/) {
  return g * DifferentiatedAs(4 * SigmoidSlope(c[0] + c[0]), 1 - Apply("square", {y}));
}

// Near 0 the result rounds to 0.5, and the second derivative is proportional to what is lost.
Value SigmoidDerivative(const Call& c, Value g, Value y, int /*i*/) {
  const Value centred = DifferentiatedAs(0.5 * Apply("tanh", {0.5 * c[0]}), y + -0.5);
  return g * DifferentiatedAs(SigmoidSlope(c[0]), 0.25 - Apply("square", {centred}));
}

Value CastFormula(Call& c) {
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
      {"neg", {"x"}, kNumbers, {}, Just<kNeg>, [](const Call&, Value g, Value, int) { return -g; }},
      {"abs",
       {"x"},
       kNumbers,
       {},
       Just<kAbs>,
       [](const Call& c, Value g, Value, int) { return Where(0 < c[0], g, Keep(c[0] < 0, -g)); }},
      {"square",
       {"x"},
       kNumbers,
       {},
       [](Call& c) { return c[0] * c[0]; },
       [](const Call& c, Value g, Value, int) { return g * (c[0] + c[0]); }},
      {"sqrt",
       {"x"},
       kFloats,
       {},
       Just<kSqrt>,
       [](const Call&, Value g, Value y, int) { return g / (y + y); }},
      {"rsqrt",
       {"x"},
       kFloats,
       {},
       [](Call& c) { return 1 / Apply("sqrt", {c[0]}); },
       [](const Call&, Value g, Value y, int) { return -0.5 * g * (y * y * y); }},
      {"exp",
       {"x"},
       kFloats,
       {},
       Just<kExp>,
       [](const Call&, Value g, Value y, int) { return g * y; }},
      {"log",
       {"x"},
       kFloats,
       {},
       Just<kLog>,
       [](const Call& c, Value g, Value, int) { return g / c[0]; }},
      {"tanh", {"x"}, kFloats, {}, Just<kTanh>, TanhDerivative},
      {"sigmoid",
       {"x"},
       kFloats,
       {},
       [](Call& c) { return 1 / (Apply("exp", {-c[0]}) + 1); },
       SigmoidDerivative},
      {"relu",
       {"x"},
       kNumbers,
       {},
       [](Call& c) {
         return Apply("maximum", {c[0], c[0].Like(0)});
       },
       [](const Call&, Value g, Value y, int) { return Keep(0 < y, g); }},
      {"relu6", {"x"}, kNumbers, {}, Clamp<0, 6>, ClampDerivative<0, 6>},
      {"relu_n1_to_1", {"x"}, kNumbers, {}, Clamp<-1, 1>, ClampDerivative<-1, 1>},
      {"cast",
       {{"x", Operand::Role::kConverted}},
       kAny,
       {"dtype"},
       CastFormula,
       [](const Call& c, Value g, Value, int) { return Cast(g, c[0].dtype()); }},
      {"stop_gradient", {"x"}, kAny, {}, [](Call& c) { return c.Wrap(c[0].term()); }},
  };
}

}  // namespace fanfold::kernels
