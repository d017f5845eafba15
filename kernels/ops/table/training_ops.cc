// The ops that a classifier needs beyond elementwise ops and reductions.

#include <numeric>

#include "kernels/core/scalar.h"
#include "kernels/ops/op_call.h"

namespace fanfold::kernels {
namespace {

Value SwapLastAxes(Value x) {
  Shape permutation(x.rank());
  std::iota(permutation.begin(), permutation.end(), 0);
  std::swap(permutation[x.rank() - 1], permutation[x.rank() - 2]);
  return Apply("transpose", {x}, {{"perm", permutation}});
}

Shape BatchAxes(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }

Shape WithMatrix(Shape batch, int64_t rows, int64_t columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

// Returns operand i of a product, transposed if its attribute says so.
Value Factor(const OpCall& c, int i) {
  return c.Get(i == 0 ? "transpose_a" : "transpose_b", false) ? SwapLastAxes(c[i]) : c[i];
}

Value Matmul(OpCall& c) {
  const auto mismatch = [&](const auto&... why) {
    return c.Fail("cannot multiply shapes ", FormatShape(c[0].shape()), " and ",
                  FormatShape(c[1].shape()), ": ", why...);
  };
  if (c[0].rank() < 2 || c[1].rank() < 2) return mismatch("each needs at least 2 axes");
  const Value a = Factor(c, 0);
  const Value b = Factor(c, 1);
  if (c.failed()) return a;
  const int64_t m = a.shape()[a.rank() - 2];
  const int64_t k = a.shape().back();
  const int64_t n = b.shape().back();
  if (b.shape()[b.rank() - 2] != k)
    return mismatch("the inner sizes are ", k, " and ", b.shape()[b.rank() - 2]);
  const absl::StatusOr<Shape> batch = BroadcastShapes(BatchAxes(a.shape()), BatchAxes(b.shape()));
  if (!batch.ok()) return mismatch("their batch axes do not broadcast");
  for (auto [rows, columns] : {std::pair{m, n}, {m, k}, {k, n}}) {
    if (!c.CheckShape(WithMatrix(*batch, rows, columns))) return a;
  }

  Graph& graph = c.graph();
  const DType dtype = a.dtype();
  const auto operand = [&](Value x, int64_t rows, int64_t columns) {
    const TermId rounded = graph.Narrow(x.term(), dtype);
    const TermId factor = graph.Cast(rounded, graph.FactorDType(dtype));
    return graph.Broadcast(factor, WithMatrix(*batch, rows, columns));
  };
  return c.Wrap(graph.Cast(graph.Matmul(operand(a, m, k), operand(b, k, n)), ComputeDType(dtype)));
}

// Returns the product x^T y, summed to `shape`. If all batch axes are summed, they are merged into
// the inner axis, so that no product is stored for each batch entry.
Value SummedProduct(Value x, Value y, const Shape& shape) {
  if (ElementCount(BatchAxes(shape)) == 1 && BatchAxes(x.shape()) == BatchAxes(y.shape())) {
    const int64_t rows = ElementCount(std::span(x.shape()).first(x.rank() - 1));
    x = Reshape(x, {rows, x.shape().back()});
    y = Reshape(y, {rows, y.shape().back()});
    return Reshape(Apply("matmul", {x, y}, {{"transpose_a", true}}), shape);
  }
  return Apply("matmul", {x, y}, {{"transpose_a", true}});
}

// Each case gives the gradient in its operand's own layout, with no transpose left to store.
Value MatmulDerivative(const OpCall& c, Value g, Value /*y*/, int i) {
  const Value other = Factor(c, 1 - i);
  if (c.failed()) return g;
  const bool transposed = c.Get(i == 0 ? "transpose_a" : "transpose_b", false);
  const Value left = i == 0 ? SwapLastAxes(g) : other;
  const Value right = i == 0 ? SwapLastAxes(other) : g;
  if (c.failed()) return g;
  return transposed ? SummedProduct(right, left, c[i].shape())
                    : SummedProduct(left, right, c[i].shape());
}

// The lowest index that holds the maximum. A NaN counts as the maximum.
Value Argmax(OpCall& c) {
  const Value x = c[0];
  const int axis = c.Axis(c.Get<int64_t>("axis", -1), x.rank());
  if (c.failed()) return x;
  const int64_t size = x.shape()[axis];
  if (size == 0) return c.Fail("axis ", axis, " of shape ", FormatShape(x.shape()), " is empty");
  Shape along(x.rank() - axis, 1);
  along[0] = size;
  const Value index = c.Wrap(c.graph().Iota(along), DType::kInt64);
  const Value best = Equal(x, ReduceOver("max", x, {axis})) | Apply("not_equal", {x, x});
  return Apply("min", {Where(best, index, index.Like(size))}, {{"axes", Shape{axis}}});
}

Shape SoftmaxAxis(const OpCall& c) { return {c.Axis(c.Get<int64_t>("axis", -1), c[0].rank())}; }

Value LessMaximum(const OpCall& c) { return c[0] - ReduceOver("max", c[0], SoftmaxAxis(c)); }

// Returns the sum of exp(shifted), minus the 1 that one maximum contributes. Next to that 1, the
// other terms could round away.
Value SumBesideMaximum(Value shifted, const Shape& axis) {
  const Value is_maximum = IsZero(shifted);
  return ReduceOver("sum", ZeroWhere(is_maximum, Apply("exp", {shifted})), axis) +
         (ReduceOver("sum", ZeroUnless(is_maximum, shifted.Like(1)), axis) + -1.0);
}

// log(1 + x) for x >= 0. The second term gives back what rounding the sum has lost.
Value LogOnePlus(Value x) {
  const Value sum = x + 1;
  return Apply("log", {sum}) + (x - (sum + -1.0)) / sum;
}

Value LogSoftmax(OpCall& c) {
  const Value shifted = LessMaximum(c);
  return shifted - LogOnePlus(SumBesideMaximum(shifted, SoftmaxAxis(c)));
}

// The gradient is g - p sum(g), where p is the softmax. That would cancel where p is near 1, so
// there it is computed as (1 - p) sum(g), minus the other elements' g. At most one p in a row is
// above exp(-0.5).
Value LogSoftmaxDerivative(const OpCall& c, Value g, Value y, int /*i*/) {
  const Shape axis = SoftmaxAxis(c);
  const Value total = ReduceOver("sum", g, axis);
  const Value simple = g - Apply("exp", {y}) * total;
  const Value dominant = -0.5 < y;
  const Value rest = SumBesideMaximum(LessMaximum(c), axis);
  const Value at_dominant =
      rest / (rest + 1) * total - ReduceOver("sum", ZeroWhere(dominant, g), axis);
  return DifferentiatedAs(Where(dominant, at_dominant, simple), simple);
}

Value OneHot(OpCall& c) {
  const int64_t depth = c.RequireSize("depth");
  if (!c.CheckShape({depth})) return c[0];
  if (depth == 0 && ElementCount(c[0].shape()) > 0)
    return c.Fail("an index is out of range: depth is 0");
  const DType dtype = c.GetDType(DType::kFloat32);
  const Value one = c.Wrap(c.graph().Scalar(1, ComputeDType(dtype)), dtype);
  return ZeroUnless(MaskOfIndices(c, c[0], depth), one);
}

}  // namespace

std::vector<Op> TrainingOps() {
  return {
      {"matmul",
       {"a", "b"},
       Domain::kNumbers,
       {"transpose_a", "transpose_b"},
       Matmul,
       MatmulDerivative},
      {"argmax", {"x"}, Domain::kAny, {"axis"}, Argmax},
      {"log_softmax", {"x"}, Domain::kFloats, {"axis"}, LogSoftmax, LogSoftmaxDerivative},
      {"one_hot", {{"indices", Operand::Role::kIndex}}, Domain::kAny, {"depth", "dtype"}, OneHot},
  };
}

}  // namespace fanfold::kernels
