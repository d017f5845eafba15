// Elementwise ops of one operand.

#include <numbers>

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

Value ZeroGradient(const OpCall& /*c*/, Value g, Value /*y*/, int /*i*/) {
  return Zeros(g, g.shape());
}

// A zero or a NaN is its own sign.
Value Sign(OpCall& c) {
  return Where(0 < c[0], c[0].Like(1), Where(c[0] < 0, c[0].Like(-1), c[0]));
}

Value Softplus(OpCall& c) {
  return Apply("relu", {c[0]}) + Apply("log1p", {Apply("exp", {-Apply("abs", {c[0]})})});
}

// The approximation's (1 + tanh(u)) / 2 is written as sigmoid(2u), which does not cancel where u is
// negative.
Value Gelu(OpCall& c) {
  const auto approximate = c.Get<std::string>("approximate", "none");
  const Value x = c[0];
  if (approximate == "none") return 0.5 * x * (Apply("erf", {std::numbers::sqrt2 / 2 * x}) + 1);
  if (approximate != "tanh")
    return c.Fail("approximate must be none or tanh, not ", base::Quote(approximate));
  constexpr double kScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * Apply("sigmoid", {x * (0.044715 * kScale * Apply("square", {x}) + kScale)});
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
      {"log1p",
       {"x"},
       kFloats,
       {},
       SinglePrimitive<kLog1p>,
       [](const OpCall& c, Value g, Value, int) { return g / (c[0] + 1); }},
      {"expm1",
       {"x"},
       kFloats,
       {},
       SinglePrimitive<kExpm1>,
       [](const OpCall& c, Value g, Value, int) { return g * Apply("exp", {c[0]}); }},
      {"sin",
       {"x"},
       kFloats,
       {},
       SinglePrimitive<kSin>,
       [](const OpCall& c, Value g, Value, int) { return g * Apply("cos", {c[0]}); }},
      {"cos",
       {"x"},
       kFloats,
       {},
       SinglePrimitive<kCos>,
       [](const OpCall& c, Value g, Value, int) { return -(g * Apply("sin", {c[0]})); }},
      {"erf",
       {"x"},
       kFloats,
       {},
       SinglePrimitive<kErf>,
       [](const OpCall& c, Value g, Value, int) {
         return g * (2 * std::numbers::inv_sqrtpi * Apply("exp", {-Apply("square", {c[0]})}));
       }},
      {"floor",
       {"x"},
       kNumbers,
       {},
       [](OpCall& c) { return IsFloat(c[0].dtype()) ? c.Elementwise(kFloor) : c[0]; },
       ZeroGradient},
      {"sign", {"x"}, kNumbers, {}, Sign, ZeroGradient},
      {"tanh", {"x"}, kFloats, {}, SinglePrimitive<kTanh>, TanhDerivative},
      {"sigmoid",
       {"x"},
       kFloats,
       {},
       [](OpCall& c) { return 1 / (Apply("exp", {-c[0]}) + 1); },
       SigmoidDerivative},
      {"softplus",
       {"x"},
       kFloats,
       {},
       Softplus,
       [](const OpCall& c, Value g, Value, int) { return g * Apply("sigmoid", {c[0]}); }},
      {"silu", {"x"}, kFloats, {}, [](OpCall& c) { return c[0] * Apply("sigmoid", {c[0]}); }},
      {"gelu", {"x"}, kFloats, {"approximate"}, Gelu},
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
