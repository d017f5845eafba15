// Ops that change resident tensors. Each gives the new value of its first operand, with no
// gradient.

#include <cmath>
#include <limits>

#include "kernels/core/scalar.h"
#include "kernels/ops/op_call.h"
#include "kernels/ops/trace.h"

namespace fanfold::kernels {
namespace {

Value Update(const OpCall& c, int operand, Value value) {
  const std::string_view name = c.op()->operands[operand].name;
  return c.trace().AddUpdate(c[operand], name.substr(0, name.find('?')), value);
}

Argument::Setting Fraction() {
  return {0, 0, std::nextafter(1.0, 0.0), "at least 0 and less than 1"};
}

// State may be float32 beside 16-bit weights. Both compute in float32, so no conversion is needed.
Value State(const OpCall& c, int operand) { return c.Wrap(c[operand].term()); }

constexpr double kSmallestFloat16 = 0x1p-24, kLargestFloat16 = 65504;
constexpr double kSmallestBFloat16 = 0x1p-133, kLargestBFloat16 = 0x1.FEp127;

// Clamps a positive v to the finite, nonzero range of a 16-bit dtype. Adam divides by the root of
// v, so a v that rounded to 0 would throw its weight far away, and one that rounded to infinity
// would freeze the weight for good.
Value KeepInRange(Value v, DType stored) {
  if (!IsHalf(stored)) return v;
  const bool is_bfloat16 = stored == DType::kBFloat16;
  const Value smallest = v.Like(is_bfloat16 ? kSmallestBFloat16 : kSmallestFloat16);
  const Value largest = v.Like(is_bfloat16 ? kLargestBFloat16 : kLargestFloat16);
  v = Where(0 < v, Apply("maximum", {v, smallest}), v);
  return Where(v < std::numeric_limits<double>::infinity(), Apply("minimum", {v, largest}), v);
}

// Estimates v from m where a float16 v was clamped. The squares of ordinary gradients reach both
// ends of float16's range, and there the stored v is only a bound. At the low end, gradients of one
// sign that produced this m added at most `ratio` m^2 to v, and exactly that if only the first was
// nonzero. At the high end, a v of m^2 keeps the weight's change near the learning rate.
Value RecoverFloat16Moment(Value v, Value m, Value ratio) {
  const Value square = m * m;
  const Value bound = square * ratio;
  const Value smallest = v.Like(kSmallestFloat16);
  const Value large = Where(Equal(v, v.Like(kLargestFloat16)), Apply("maximum", {v, square}), v);
  return Where(v <= smallest, Where(0 < bound, Apply("minimum", {bound, smallest}), v), large);
}

// The largest v / m^2 that one gradient can have left, if it came in the last `steps` steps.
Value LargestMomentRatio(Value beta1, Value beta2, Value steps) {
  const Value growth = Apply("maximum", {beta2 / (beta1 * beta1), beta1.Like(1)});
  return (1 - beta2) / Apply("square", {1 - beta1}) * Apply("pow", {growth, steps + -1.0});
}

bool CheckStateShapes(const OpCall& c, int count) {
  for (int i = 1; i < count && !c.failed(); ++i) {
    if (c[i].shape() == c[0].shape()) continue;
    c.Fail(c.op()->operands[i].name.substr(0, 1), " has shape ", FormatShape(c[i].shape()),
           " but w has shape ", FormatShape(c[0].shape()));
  }
  return !c.failed();
}

Value ApplySgd(OpCall& c) {
  const bool has_velocity = c.operands().size() == 3;
  const bool nesterov = c.Get("nesterov", false);
  if (!CheckStateShapes(c, c.operands().size())) return c[0];
  if (nesterov && !has_velocity) return c.Fail("nesterov needs the operand v");
  const Argument::Setting allowed =
      has_velocity ? NotNegative() : Argument::Setting{0, 0, 0, "0 without the operand v"};
  const Value momentum = Coefficient(c, c.Setting("momentum", 0, allowed));
  Value direction = c[1];
  if (has_velocity) {
    const Value velocity = momentum * State(c, 2) + c[1];
    Update(c, 2, velocity);
    direction = nesterov ? c[1] + momentum * velocity : velocity;
  }
  return Update(c, 0, c[0] - Coefficient(c, c.Setting("lr", 1e-3, NotNegative())) * direction);
}

Value ApplyAdam(OpCall& c) {
  if (!CheckStateShapes(c, 4)) return c[0];
  if (c[4].dtype() != DType::kInt64 || ElementCount(c[4].shape()) != 1) {
    return c.Fail("step must be one int64, not ", DTypeName(c[4].dtype()),
                  FormatShape(c[4].shape()));
  }
  const auto convention = c.Get<std::string>("convention", "pytorch");
  if (convention != "pytorch" && convention != "tensorflow") {
    return c.Fail("unknown convention ", base::Quote(convention), "; use pytorch or tensorflow");
  }
  const Value lr = c.Setting("lr", 1e-3, NotNegative());
  const Value beta1 = c.Setting("beta1", 0.9, Fraction());
  const Value beta2 = c.Setting("beta2", 0.999, Fraction());
  const Value epsilon = c.Setting("epsilon", 1e-8, NotNegative());
  const Value decay = c.Setting("weight_decay", 0, NotNegative());
  const auto k = [&](Value setting) { return Coefficient(c, setting); };

  const Value step = Cast(Reshape(c.trace().CountStep(c[4]), {}), DType::kFloat64);
  const Value correction1 = 1 - Apply("pow", {beta1, step});
  const Value root_correction2 = Apply("sqrt", {1 - Apply("pow", {beta2, step})});
  const Value g = c[1];
  const Value old_m = State(c, 2);
  Value old_v = State(c, 3);
  if (c[3].dtype() == DType::kFloat16)
    old_v = RecoverFloat16Moment(old_v, old_m, k(LargestMomentRatio(beta1, beta2, step + -1.0)));
  const Value m = old_m + k(1 - beta1) * (g - old_m);
  const Value v = k(beta2) * old_v + k(1 - beta2) * g * g;
  Update(c, 2, m);
  Update(c, 3, KeepInRange(v, c[3].dtype()));
  // PyTorch adds epsilon to the corrected root of v, and TensorFlow to the uncorrected one.
  const Value offset = convention == "pytorch" ? epsilon * root_correction2 : epsilon;
  const Value change =
      k(lr * root_correction2 / correction1) * m / (Apply("sqrt", {v}) + k(offset));
  return Update(c, 0, k(1 - lr * decay) * c[0] - change);
}

}  // namespace

std::vector<Op> UpdateOps() {
  constexpr Operand::Role kState = Operand::Role::kState;
  return {
      {"assign", {"w", "x"}, Domain::kAny, {}, [](OpCall& c) { return Update(c, 0, c[1]); }},
      {"assign_add",
       {"w", "x"},
       Domain::kNumbers,
       {},
       [](OpCall& c) { return Update(c, 0, c[0] + c[1]); }},
      {"assign_sub",
       {"w", "x"},
       Domain::kNumbers,
       {},
       [](OpCall& c) { return Update(c, 0, c[0] - c[1]); }},
      {"apply_sgd",
       {"w", "g", {"v?", kState}},
       Domain::kFloats,
       {"lr", "momentum", "nesterov"},
       ApplySgd},
      {"apply_adam",
       {"w", "g", {"m", kState}, {"v", kState}, {"step", Operand::Role::kIndex}},
       Domain::kFloats,
       {"lr", "beta1", "beta2", "epsilon", "weight_decay", "convention"},
       ApplyAdam},
  };
}

}  // namespace fanfold::kernels
