// Ops that change resident tensors. Each gives the new value of its first operand, with no
// gradient.

#include <cmath>
#include <limits>

#include "kernels/core/scalar.h"
#include "kernels/ops/call.h"
#include "kernels/ops/trace.h"

namespace fanfold::kernels {
namespace {

Value Update(const Call& c, int operand, Value value) {
  const std::string_view name = c.op()->operands[operand].name;
  return c.trace().AddUpdate(c[operand], name.substr(0, name.find('?')), value);
}

Argument::Setting NotNegative() {
  return {0, 0, std::numeric_limits<double>::max(), "finite and not negative"};
}
Argument::Setting Fraction() {
  return {0, 0, std::nextafter(1.0, 0.0), "at least 0 and less than 1"};
}

// Settings combine in float64, and round once to the precision that the weights compute in.
Value Coefficient(const Call& c, Value setting) {
  return c.Wrap(c.graph().Cast(setting.term(), ComputeDType(c[0].dtype())));
}

bool CheckStateShapes(const Call& c, int count) {
  for (int i = 1; i < count && !c.failed(); ++i) {
    if (c[i].shape() == c[0].shape()) continue;
    c.Fail(c.op()->operands[i].name.substr(0, 1), " has shape ", FormatShape(c[i].shape()),
           " but w has shape ", FormatShape(c[0].shape()));
  }
  return !c.failed();
}

Value ApplySgd(Call& c) {
  const bool has_velocity = c.operands().size() == 3;
  const bool nesterov = c.Get("nesterov", false);
  if (!CheckStateShapes(c, c.operands().size())) return c[0];
  if (nesterov && !has_velocity) return c.Fail("nesterov needs the operand v");
  const Argument::Setting allowed =
      has_velocity ? NotNegative() : Argument::Setting{0, 0, 0, "0 without the operand v"};
  const Value momentum = Coefficient(c, c.Setting("momentum", 0, allowed));
  Value direction = c[1];
  if (has_velocity) {
    const Value velocity = momentum * c[2] + c[1];
    Update(c, 2, velocity);
    direction = nesterov ? c[1] + momentum * velocity : velocity;
  }
  return Update(c, 0, c[0] - Coefficient(c, c.Setting("lr", 1e-3, NotNegative())) * direction);
}

Value ApplyAdam(Call& c) {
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

  const Value step = Cast(Reshape(Update(c, 4, c[4] + 1), {}), DType::kFloat64);
  const Value correction1 = 1 - Apply("pow", {beta1, step});
  const Value root_correction2 = Apply("sqrt", {1 - Apply("pow", {beta2, step})});
  const Value g = c[1];
  const Value m = c[2] + k(1 - beta1) * (g - c[2]);
  const Value v = k(beta2) * c[3] + k(1 - beta2) * g * g;
  Update(c, 2, m);
  Update(c, 3, v);
  // PyTorch adds epsilon to the corrected root of v, and TensorFlow to the uncorrected one.
  const Value offset = convention == "pytorch" ? epsilon * root_correction2 : epsilon;
  const Value change =
      k(lr * root_correction2 / correction1) * m / (Apply("sqrt", {v}) + k(offset));
  return Update(c, 0, k(1 - lr * decay) * c[0] - change);
}

}  // namespace

std::vector<Op> UpdateOps() {
  return {
      {"assign", {"w", "x"}, Domain::kAny, {}, [](Call& c) { return Update(c, 0, c[1]); }},
      {"assign_add",
       {"w", "x"},
       Domain::kNumbers,
       {},
       [](Call& c) { return Update(c, 0, c[0] + c[1]); }},
      {"assign_sub",
       {"w", "x"},
       Domain::kNumbers,
       {},
       [](Call& c) { return Update(c, 0, c[0] - c[1]); }},
      {"apply_sgd", {"w", "g", "v?"}, Domain::kFloats, {"lr", "momentum", "nesterov"}, ApplySgd},
      {"apply_adam",
       {"w", "g", "m", "v", {"step", Operand::Role::kIndex}},
       Domain::kFloats,
       {"lr", "beta1", "beta2", "epsilon", "weight_decay", "convention"},
       ApplyAdam},
  };
}

}  // namespace fanfold::kernels
