// Random programs that reduce rows, use the results along those rows, and take tensors apart.

#ifndef FANFOLD_TESTS_KERNELS_SUPPORT_ROW_PROGRAMS_H_
#define FANFOLD_TESTS_KERNELS_SUPPORT_ROW_PROGRAMS_H_

#include "tests/kernels/support/property.h"

namespace fanfold::kernels::test {

// Every op in it is smooth and keeps its values small, so that two orders of summing agree closely.
inline Request RandomRowProgram(DType dtype, const Shape& shape) {
  Request r;
  const auto given = [&](const Shape& own) {
    return r.Given(PickArray(dtype, own, Style::kSmooth));
  };
  const Names leaves = {given(shape), given({shape.back()}), given(PickBroadcastable(shape))};
  Names values = {leaves[0]};
  for (int64_t steps = Pick(1, 5); steps > 0; --steps) {
    const Name x = OneIn(3) ? PickFrom(values) : values.back();
    const int64_t axis = OneIn(5) ? Pick(0, std::ssize(shape) - 1) : std::ssize(shape) - 1;
    Name other = PickFrom(leaves);
    if (OneIn(5)) {
      Names halves = r.OpWithResults(2, "split", {x},
                                     {{"sizes", Shape{Pick(0, shape[axis]), -1}}, {"axis", axis}});
      other = r.Op("concat", {r.Op("tanh", {halves[1]}), halves[0]}, {{"axis", axis}});
    } else if (!OneIn(4)) {
      const Name reduced = r.Op(PickFrom({"mean", "mean", "max", "min"}), {r.Op("mul", {x, other})},
                                {{"axes", axis}, {"keepdims", true}});
      other = OneIn(2) ? reduced : r.Op("tanh", {reduced});
      if (OneIn(4)) r.Output({other});
    }
    values.push_back(r.Op("tanh", {r.Op(PickFrom({"add", "sub", "mul"}), {x, other})}));
    if (OneIn(4))
      r.Output({r.Op("mean", {values.back()}, {{"axes", Pick(0, std::ssize(shape) - 1)}})});
  }
  if (OneIn(2)) r.Output(r.Grad(values.back(), leaves, given(shape)));
  return r.Output({values.back()});
}

// The first difference between two runs of such a program; empty if there is none.
inline std::string RowMismatch(const Outcome& actual, const Outcome& expected) {
  for (size_t i = 0; i < expected.outputs.size(); ++i) {
    if (!expected.outputs[i]) continue;
    const std::string problem = Mismatch(actual[i], expected[i], {1 << 14, 1});
    if (!problem.empty()) return "output " + std::to_string(i) + ": " + problem;
  }
  return "";
}

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_SUPPORT_ROW_PROGRAMS_H_
