// Ops that ask about shapes, or move elements without computing on them.

#include <algorithm>
#include <numeric>

#include "kernels/ops/op_call.h"

namespace fanfold::kernels {
namespace {

Shape ShapeOperand(const OpCall& c, int i) {
  const std::optional<Shape> shape = c.graph().ConstantIntegers(c[i].term());
  if (!shape || c[i].rank() != 1) {
    c.Fail(c.op()->operands[i].name, " must be a list of at most ", base::kMaxRank,
           " sizes that is known at compile time");
  } else if (shape->size() > base::kMaxRank ||
             std::ranges::any_of(*shape, [](int64_t size) { return size < 0; })) {
    // No tensor of this shape is made, so its element count may be anything.
    c.CheckShape(*shape);
  }
  return shape.value_or(Shape());
}

Shape BroadcastOperands(const OpCall& c) {
  const absl::StatusOr<Shape> shape = BroadcastShapes(ShapeOperand(c, 0), ShapeOperand(c, 1));
  if (!shape.ok()) c.FailWith(shape.status());
  return shape.value_or(Shape());
}

Value BroadcastGradientArgs(OpCall& c) {
  const size_t rank = BroadcastOperands(c).size();
  if (c.failed()) return c[0];
  const bool identical = ShapeOperand(c, 0) == ShapeOperand(c, 1);
  const auto unit_axes = [&](int i) {
    const Shape padded = PadToRank(ShapeOperand(c, i), rank);
    Shape axes;
    for (size_t axis = 0; axis < rank && !identical; ++axis) {
      if (padded[axis] == 1) axes.push_back(axis);
    }
    return c.List(axes);
  };
  c.more_results = {unit_axes(1)};
  return unit_axes(0);
}

Value BroadcastToFormula(OpCall& c) {
  const auto shape = c.Require<Shape>("shape");
  if (!c.CheckShape(shape)) return c[0];
  if (!BroadcastsTo(c[0].shape(), shape)) {
    return c.Fail("shape ", FormatShape(c[0].shape()), " does not broadcast to ",
                  FormatShape(shape));
  }
  return c.Wrap(c.graph().Broadcast(c[0].term(), shape));
}

Value SumToFormula(OpCall& c) {
  const auto shape = c.Require<Shape>("shape");
  if (!c.CheckShape(shape)) return c[0];
  if (!BroadcastsTo(shape, c[0].shape())) {
    return c.Fail("cannot sum shape ", FormatShape(c[0].shape()), " to ", FormatShape(shape),
                  ", which does not broadcast to it");
  }
  const TermId sum = c.graph().Reduce(Primitive::kSum, c[0].term(), PadToRank(shape, c[0].rank()));
  return c.Wrap(c.graph().Reshape(sum, shape));
}

// One size may be -1, for whatever makes the element count fit.
Value ReshapeFormula(OpCall& c) {
  const auto given = c.Require<Shape>("shape");
  const int64_t count = ElementCount(c[0].shape());
  Shape shape = given;
  auto* const inferred = std::ranges::find(shape, -1);
  if (inferred != shape.end()) *inferred = 1;
  if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; })) {
    return c.Fail("shape ", FormatShape(given), " has a negative size, other than one -1");
  }
  if (!c.CheckShape(shape)) return c[0];
  const int64_t known = ElementCount(shape);
  if (inferred != shape.end() && known > 0) *inferred = count / known;
  if (ElementCount(shape) != count || (inferred != shape.end() && known == 0)) {
    return c.Fail("cannot reshape ", FormatShape(c[0].shape()), " to ", FormatShape(given));
  }
  return c.Wrap(c.graph().Reshape(c[0].term(), shape));
}

Value ExpandDimsFormula(OpCall& c) {
  Shape shape = c[0].shape();
  shape.insert(shape.begin() + c.Axis(c.Require<int64_t>("axis"), c[0].rank() + 1), 1);
  return Reshape(c[0], shape);
}

// Reverses the axes by default.
Shape Permutation(const OpCall& c) {
  Shape reversed(c[0].rank());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const Shape given = c.Get("perm", reversed);
  Shape permutation;
  for (int64_t axis : given) permutation.push_back(c.Axis(axis, c[0].rank()));
  if (!std::ranges::is_permutation(permutation, reversed)) {
    c.Fail("perm ", FormatShape(given), " does not name each axis of shape ",
           FormatShape(c[0].shape()), " once");
  }
  return c.failed() ? reversed : permutation;
}

Value TransposeBack(const OpCall& c, Value g, Value /*y*/, int /*i*/) {
  const Shape permutation = Permutation(c);
  Shape inverse(permutation.size());
  for (size_t axis = 0; axis < permutation.size(); ++axis) inverse[permutation[axis]] = axis;
  return Apply("transpose", {g}, {{"perm", inverse}});
}

// Tiles by broadcasting along a new axis in front of each old one.
Value Tile(OpCall& c) {
  const auto multiples = c.Require<Shape>("multiples");
  if (multiples.size() != c[0].shape().size() ||
      std::ranges::any_of(multiples, [](int64_t m) { return m < 0; })) {
    return c.Fail("multiples ", FormatShape(multiples),
                  " must hold a count, not negative, for each axis of shape ",
                  FormatShape(c[0].shape()));
  }
  Shape source;
  Shape repeated;
  Shape result;
  for (size_t axis = 0; axis < multiples.size(); ++axis) {
    const int64_t size = c[0].shape()[axis];
    if (!c.CheckShape({multiples[axis], size})) return c[0];
    result.push_back(multiples[axis] * size);
    // Leaving out axes of size 1 keeps the rank within the limit.
    for (auto [from, to] : {std::pair{int64_t{1}, multiples[axis]}, {size, size}}) {
      if (to == 1) continue;
      source.push_back(from);
      repeated.push_back(to);
    }
  }
  if (!c.CheckShape(result)) return c[0];
  return Reshape(BroadcastTo(Reshape(c[0], source), repeated), result);
}

Value Fill(OpCall& c) {
  if (c[0].rank() != 0)
    return c.Fail("value must be a scalar, not of shape ", FormatShape(c[0].shape()));
  const DType dtype = c.GetDType(c[0].dtype());
  return BroadcastTo(dtype == c[0].dtype() ? c[0] : Cast(c[0], dtype), c.Require<Shape>("shape"));
}

}  // namespace

std::vector<Op> ShapeOps() {
  const std::vector<Operand> shapes = {{"s0", Operand::Role::kShape},
                                       {"s1", Operand::Role::kShape}};
  return {
      {"broadcast_args",
       shapes,
       Domain::kAny,
       {},
       [](OpCall& c) { return c.List(BroadcastOperands(c)); }},
      {"broadcast_gradient_args", shapes, Domain::kAny, {}, BroadcastGradientArgs, nullptr, 2},
      {"broadcast_to", {"x"}, Domain::kAny, {"shape"}, BroadcastToFormula, PassGradient},
      {"sum_to",
       {"x"},
       Domain::kNumbers,
       {"shape"},
       SumToFormula,
       [](const OpCall& c, Value g, Value, int) { return BroadcastTo(g, c[0].shape()); }},
      {"reshape",
       {"x"},
       Domain::kAny,
       {"shape"},
       ReshapeFormula,
       [](const OpCall& c, Value g, Value, int) { return Reshape(g, c[0].shape()); }},
      {"expand_dims", {"x"}, Domain::kAny, {"axis"}, ExpandDimsFormula},
      {"transpose",
       {"x"},
       Domain::kAny,
       {"perm"},
       [](OpCall& c) { return c.Wrap(c.graph().Transpose(c[0].term(), Permutation(c))); },
       TransposeBack},
      {"tile", {"x"}, Domain::kAny, {"multiples"}, Tile},
      {"fill", {{"value", Operand::Role::kFill}}, Domain::kAny, {"shape", "dtype"}, Fill},
      {"shape", {"x"}, Domain::kAny, {}, [](OpCall& c) { return c.List(c[0].shape()); }},
  };
}

}  // namespace fanfold::kernels
