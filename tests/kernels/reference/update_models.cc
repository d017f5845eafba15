// The Updates row of the op table. The optimizers are written as their frameworks document them.

#include <cmath>

#include "tests/kernels/reference/model.h"

namespace fanfold::kernels::test {
namespace {

// A few roundings, at the size of the operands.
Tolerance OptimizerTolerance(DType dtype) { return {ElementBytes(dtype) == 2 ? 0.51 : 8, 4}; }

void SetTolerances(OpCase& use) {
  use.tolerance = OptimizerTolerance(use.operands[0].dtype);
  for (int operand : use.resident)
    use.update_tolerances.push_back(OptimizerTolerance(use.operands[operand].dtype));
}

// A setting's value: its default, or one that the attributes then give.
Number PickSetting(OpCase& use, const char* name, double fallback, double other) {
  if (OneIn(2)) return fallback;
  use.attributes.push_back({name, other});
  return other;
}

// Beside 16-bit weights, state may be float32.
Array PickState(const Draw& draw, const Shape& shape) {
  Array state = draw.Addends(shape);
  if (ElementBytes(draw.dtype) == 2 && OneIn(2)) state.dtype = kF32;
  return state;
}

// The new w is `old_weight` times w plus `new_weight` times x.
OpModel Assigning(const std::string& name, Takes takes, int old_weight, int new_weight) {
  const auto draw_case = [=](const Draw& draw) {
    const Shape shape = draw.AnyShape();
    const auto combine = [=](const Number* x) {
      return old_weight == 0 ? x[1] : Plus(draw.dtype, x[0], Times(draw.dtype, x[1], new_weight));
    };
    return OpCase{
        .operands = {draw.Data(shape), draw.Data(PickBroadcastable(shape))},
        .reference = [=](const Arrays& x) { return Arrays{ReferenceMap(x, draw.dtype, combine)}; },
        .resident = {0}};
  };
  return {name, takes, draw_case, false};
}

OpCase DrawSgd(const Draw& draw) {
  const Shape shape = draw.AnyShape();
  OpCase use{.operands = {draw.Addends(shape), draw.Addends(shape)}, .resident = {0}};
  const Number lr = PickSetting(use, "lr", 1e-3, 0.3);
  Number momentum = 0;
  bool nesterov = false;
  if (OneIn(2)) {
    use.operands.push_back(PickState(draw, shape));
    use.resident.push_back(2);
    momentum = PickSetting(use, "momentum", 0, 0.9);
    nesterov = OneIn(2);
    use.attributes.push_back({"nesterov", nesterov});
  }
  SetTolerances(use);
  use.reference = [=](const Arrays& x) {
    Arrays results = {x[0]};
    if (x.size() == 3) results.push_back(x[2]);
    for (int64_t i = 0; i < x[0].size(); ++i) {
      Number g = x[1].values[i];
      if (x.size() == 3) {
        const Number v = results[1].values[i] = momentum * x[2].values[i] + g;
        g = nesterov ? g + momentum * v : v;
      }
      results[0].values[i] -= lr * g;
    }
    return results;
  };
  return use;
}

OpCase DrawAdam(const Draw& draw) {
  const Shape shape = draw.AnyShape();
  const Number step = PickFrom({1, 2, 10, 1000});
  OpCase use{
      .operands = {draw.Addends(shape), draw.Addends(shape), PickState(draw, shape),
                   PickState(draw, shape), Full(kI64, OneIn(2) ? Shape{} : Shape{1}, step - 1)},
      .resident = {0, 2, 3, 4}};
  for (Number& v : use.operands[3].values) v = Round(draw.dtype, std::fabs(v) + 0.5);
  const Number lr = PickSetting(use, "lr", 1e-3, 0.1);
  const Number beta1 = PickSetting(use, "beta1", 0.9, 0.5);
  const Number beta2 = PickSetting(use, "beta2", 0.999, 0.75);
  const Number epsilon = PickSetting(use, "epsilon", 1e-8, 0.25);
  const Number decay = PickSetting(use, "weight_decay", 0, 0.1);
  const bool tensorflow = OneIn(2);
  if (tensorflow) use.attributes.push_back({"convention", std::string("tensorflow")});
  SetTolerances(use);
  use.reference = [=](const Arrays& x) {
    Arrays results = {x[0], x[2], x[3], Full(kI64, x[4].shape, step)};
    const Number correction1 = 1 - std::pow(beta1, step);
    const Number correction2 = 1 - std::pow(beta2, step);
    for (int64_t i = 0; i < x[0].size(); ++i) {
      const Number g = x[1].values[i];
      const Number m = results[1].values[i] = beta1 * x[2].values[i] + (1 - beta1) * g;
      const Number v = results[2].values[i] = beta2 * x[3].values[i] + (1 - beta2) * g * g;
      const Number direction =
          tensorflow ? std::sqrt(correction2) / correction1 * m / (std::sqrt(v) + epsilon)
                     : m / correction1 / (std::sqrt(v / correction2) + epsilon);
      results[0].values[i] -= lr * (decay * x[0].values[i] + direction);
    }
    return results;
  };
  return use;
}

}  // namespace

std::vector<OpModel> UpdateModels() {
  using enum Takes;
  return {Assigning("assign", kAll, 0, 1),
          Assigning("assign_add", kNumbers, 1, 1),
          Assigning("assign_sub", kNumbers, 1, -1),
          {"apply_sgd", kFloats, DrawSgd, false},
          {"apply_adam", kFloats, DrawAdam, false}};
}

}  // namespace fanfold::kernels::test
