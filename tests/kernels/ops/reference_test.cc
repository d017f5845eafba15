// Every op, and every gradient, against its model on random shapes.

#include <gmock/gmock.h>

#include <cmath>
#include <sstream>

#include "kernels/ops/op.h"
#include "tests/kernels/reference/model.h"
#include "tests/kernels/support/device.h"

namespace fanfold::kernels::test {

void PrintTo(const OpModel& model, std::ostream* out) { *out << model.name; }

namespace {

std::vector<DType> AcceptedDTypes(const OpModel& model) {
  std::vector<DType> dtypes;
  std::ranges::copy_if(kAllDTypes, std::back_inserter(dtypes),
                       [&](DType dtype) { return model.Accepts(dtype); });
  return dtypes;
}

void CheckAgainstReference(const OpModel& model, DType dtype, int64_t budget) {
  const OpCase use = model.draw({dtype, PickFrom({Style::kCoarse, Style::kWild}), budget});
  const Arrays expected = use.reference(use.operands);
  Request request;
  request.Output(AddCase(request, model.name, use));
  OnEveryTarget([&] {
    const absl::StatusOr<Outcome> outcome =
        TryRun(request, {.optimize = !OneIn(8),
                         .misalignment = static_cast<int>(Pick(0, 3)),
                         .before_guard_page = OneIn(budget > kSmallBudget ? 2 : 6),
                         .in_place = OneIn(2)});
    Verify(outcome.ok() ? "" : outcome.status().ToString(), request);
    Verify(outcome->updates.size() == use.resident.size() ? "" : "wrong updates", request);
    for (size_t i = 0; i < outcome->outputs.size(); ++i)
      Verify(Mismatch((*outcome)[i], expected[i], use.tolerance), request);
    for (size_t i = 0; i < use.resident.size(); ++i) {
      const Array& updated = outcome->updates.at(request.inputs[use.resident[i]].name);
      const Tolerance tolerance =
          use.update_tolerances.empty() ? use.tolerance : use.update_tolerances[i];
      Verify(Mismatch(updated, expected[i], tolerance), request);
    }
  });
}

class EachOp : public testing::TestWithParam<OpModel> {};

TEST_P(EachOp, MatchesItsReferenceOnSmallShapes) {
  for (DType dtype : AcceptedDTypes(GetParam()))
    CheckProperty(15, [&] { CheckAgainstReference(GetParam(), dtype, kSmallBudget); });
}

TEST_P(EachOp, MatchesItsReferenceOnLargeShapes) {
  CheckProperty(
      4, [] { CheckAgainstReference(GetParam(), PickFrom(AcceptedDTypes(GetParam())), 50'000); });
}

TEST_P(EachOp, RefusesOtherDTypesByName) {
  for (DType dtype : kAllDTypes) {
    if (GetParam().Accepts(dtype)) continue;
    CheckProperty(1, [&] {
      const DType accepted = AcceptedDTypes(GetParam())[0];
      OpCase use = GetParam().draw({accepted, Style::kCoarse, 8});
      for (Array& operand : use.operands) {
        if (operand.dtype == accepted) operand = Full(dtype, operand.shape, 1);
      }
      Request request;
      EXPECT_THAT(
          StatusOf(request.Output(AddCase(request, GetParam().name, use))),
          AllOf(testing::StartsWith("INVALID_ARGUMENT"), testing::HasSubstr(GetParam().name),
                testing::HasSubstr(std::string(DTypeName(dtype)))));
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Table, EachOp, testing::ValuesIn(AllModels()),
                         testing::PrintToStringParamName());

Number Dot(const Array& a, const Array& b) {
  Number sum = 0;
  for (int64_t i = 0; i < a.size(); ++i) sum += a.values[i] * b.values[i];
  return sum;
}

// Not rounded to the dtype.
Arrays Nudged(Arrays operands, size_t i, const Array& direction, Number step) {
  for (int64_t k = 0; k < direction.size(); ++k)
    operands[i].values[k] += step * direction.values[k];
  return operands;
}

void VerifyNear(Number actual, Number expected, Number slack, size_t operand,
                const Request& request) {
  if (std::fabs(actual - expected) <= slack) return;
  std::ostringstream problem;
  problem << "the slope for operand " << operand << " is " << actual << ", not " << expected;
  Verify(problem.str(), request);
}

Names InputNames(const Request& request) {
  Names names;
  for (const Input& input : request.inputs) names.push_back(input.name);
  return names;
}

// The slope of upstream . y along a random direction, by the gradient and by differences.
void CheckGradient(const OpModel& model, int64_t budget) {
  const OpCase use = model.draw({kF64, Style::kSmooth, budget});
  const Array y = use.reference(use.operands)[0];
  const Array upstream = PickArray(y.dtype, y.shape, Style::kCoarse);
  Request request;
  const Name result = AddCase(request, model.name, use)[0];
  const Names xs = InputNames(request);
  const Outcome gradients =
      Execute(request.Output(request.Grad(result, xs, request.Given(upstream))));
  for (size_t i = 0; i < xs.size(); ++i) {
    const bool exists = model.differentiable && IsFloat(use.operands[i].dtype);
    Verify(gradients.outputs[i].has_value() == exists ? "" : "a gradient is or is not absent",
           request);
    if (!exists) continue;
    Verify(gradients[i].shape == use.operands[i].shape && gradients[i].dtype == kF64
               ? ""
               : "a gradient has the wrong shape or dtype",
           request);
    if (gradients[i].size() == 0) continue;
    constexpr Number kStep = 0x1p-36;
    const Array direction = PickArray(kF64, use.operands[i].shape, Style::kSmooth);
    const auto height = [&](Number step) {
      Array change = use.reference(Nudged(use.operands, i, direction, step))[0];
      for (int64_t k = 0; k < y.size(); ++k) change.values[k] -= y.values[k];
      return Dot(upstream, change);
    };
    const Number slope = (height(kStep) - height(-kStep)) / (2 * kStep);
    const Number slack = 1e-5 * (1 + std::fabs(slope)) + 1e-7 * (direction.size() + y.size());
    VerifyNear(Dot(gradients[i], direction), slope, slack, i, request);
  }
}

// The gradients of sum(op(x...)^2), dotted with `weights`; then that number's gradients.
Request SecondDerivatives(const std::string& op, const OpCase& use, const Arrays& weights) {
  Request request;
  const Name y = request.Op("square", {AddCase(request, op, use)[0]});
  const Names xs = InputNames(request);
  const Names first = request.Grad(y, xs);
  Names terms;
  for (size_t i = 0; i < xs.size(); ++i) {
    if (use.operands[i].dtype != kF64) continue;
    terms.push_back(request.Op("sum", {request.Op("mul", {first[i], request.Given(weights[i])})}));
  }
  const Name total = request.Op("add_n", terms);
  return request.Output(request.Grad(total, xs)).Output({total});
}

void CheckSecondDerivatives(const OpModel& model) {
  const OpCase use = model.draw({kF64, Style::kSmooth, 40});
  if (use.reference(use.operands)[0].dtype != kF64) return;
  Arrays weights;
  for (const Array& x : use.operands) weights.push_back(PickArray(kF64, x.shape, Style::kSmooth));
  const Request request = SecondDerivatives(model.name, use, weights);
  const Outcome second = Execute(request);
  for (size_t i = 0; i < std::min<size_t>(use.operands.size(), 4); ++i) {
    if (use.operands[i].dtype != kF64 || use.operands[i].size() == 0) continue;
    constexpr Number kStep = 0x1p-26;
    const Array direction = PickArray(kF64, use.operands[i].shape, Style::kSmooth);
    const auto height = [&](Number step) {
      OpCase moved = use;
      moved.operands = Nudged(use.operands, i, direction, step);
      return Execute(SecondDerivatives(model.name, moved, weights))[use.operands.size()].values[0];
    };
    const Number slope = (height(kStep) - height(-kStep)) / (2 * kStep);
    const Number slack = 1e-4 * (1 + std::fabs(slope)) + 1e-6 * std::fabs(height(0));
    // The gradient of a step function is a constant, which has no gradient.
    VerifyNear(second.outputs[i] ? Dot(second[i], direction) : 0, slope, slack, i, request);
  }
}

// Coarse numbers are the same in every float dtype, ties and corners included.
void CheckNarrowGradients(const OpModel& model) {
  const DType dtype = PickFrom({kF32, kF16, kBF16});
  const OpCase use = model.draw({dtype, Style::kCoarse, 100});
  const Array y = use.reference(use.operands)[0];
  if (model.name == "cast" || y.dtype != dtype || use.results > 1) return;
  const Array upstream = PickArray(dtype, y.shape, Style::kCoarse);
  Arrays wide = use.operands;
  for (Array& operand : wide) operand.dtype = operand.dtype == dtype ? kF64 : operand.dtype;
  const Outcome narrow = EvalGrad(model.name, use.operands, upstream, use.attributes);
  const Outcome exact =
      EvalGrad(model.name, wide, {kF64, y.shape, upstream.values}, use.attributes);
  for (size_t i = 0; i < wide.size(); ++i) {
    if (wide[i].dtype != kF64) continue;
    Array expected = exact[i];
    expected.dtype = dtype;
    Verify(Mismatch(narrow[i], expected, dtype == kF32 ? Tolerance{16, 256} : Tolerance{1, 1}),
           OneOp(model.name, use.operands, use.attributes));
  }
}

std::vector<OpModel> FloatModels() {
  std::vector<OpModel> models = AllModels();
  std::erase_if(models, [](const OpModel& model) { return !model.Accepts(kF64); });
  return models;
}

class EachGradient : public testing::TestWithParam<OpModel> {};

TEST_P(EachGradient, MatchesFiniteDifferencesOrIsAbsent) {
  CheckProperty(25, [] { CheckGradient(GetParam(), 200); });
  if (!GetParam().differentiable) return;
  CheckProperty(1, [] { CheckGradient(GetParam(), 20'000); });
  CheckProperty(12, [] { CheckSecondDerivatives(GetParam()); });
  CheckProperty(12, [] { CheckNarrowGradients(GetParam()); });
}

INSTANTIATE_TEST_SUITE_P(Table, EachGradient, testing::ValuesIn(FloatModels()),
                         testing::PrintToStringParamName());

TEST(OpTable, EveryOpHasAModel) {
  Names ops;
  for (const Op& op : AllOps()) ops.emplace_back(op.name);
  Names models;
  for (const OpModel& model : AllModels()) models.push_back(model.name);
  EXPECT_THAT(models, testing::UnorderedElementsAreArray(ops));
}

}  // namespace
}  // namespace fanfold::kernels::test
