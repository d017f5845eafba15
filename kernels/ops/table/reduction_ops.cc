// Ops that reduce or scan axes, or add several tensors.

#include <cmath>
#include <numeric>

#include "kernels/core/scalar.h"
#include "kernels/ops/op_call.h"

namespace fanfold::kernels {
namespace {

struct Reduction {
  Shape axes;
  Shape kept;    // The operand's shape with 1 on each reduced axis.
  Shape result;  // The same, without those axes unless keepdims.
  int64_t count = 1;
};

Reduction DescribeReduction(const OpCall& c) {
  const Shape& shape = c[0].shape();
  Shape all(shape.size());
  std::iota(all.begin(), all.end(), 0);
  Reduction reduction{c.Get("axes", all), shape};
  std::vector<bool> reduced(shape.size());
  for (int64_t axis : c.Axes(reduction.axes, c[0].rank())) {
    reduced[axis] = true;
    reduction.count *= std::exchange(reduction.kept[axis], 1);
  }
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (!reduced[axis] || c.Get("keepdims", false))
      reduction.result.push_back(reduction.kept[axis]);
  }
  return reduction;
}

template <Primitive P>
Value Reduce(OpCall& c) {
  const Reduction reduction = DescribeReduction(c);
  return c.Wrap(
      c.graph().Reshape(c.graph().Reduce(P, c[0].term(), reduction.kept), reduction.result));
}

// Where the sum could overflow, quotients and remainders by the count are summed apart.
Value IntegerMean(OpCall& c) {
  const Reduction reduction = DescribeReduction(c);
  if (reduction.count == 0)
    return c.Fail("the mean of no integers is undefined; the shape is ", FormatShape(c[0].shape()));
  const auto sum = [&](Value x) {
    return Reshape(ReduceOver("sum", x, reduction.axes), reduction.result);
  };
  const Value x = Cast(c[0], DType::kInt64);
  const Value count = Reshape(c.List({reduction.count}), {});
  const int64_t bits = 8 * ElementBytes(c[0].dtype());
  if (bits < 64 && reduction.count <= int64_t{1} << (63 - bits))
    return Cast(sum(x) / count, c[0].dtype());
  if (reduction.count > 3'000'000'000)
    return c.Fail("an int32 or int64 mean is limited to 3e9 elements each");
  const Value quotients = x / count;
  const Value remainders = sum(x - quotients * count);
  const Value floor = sum(quotients) + Apply("floor_div", {remainders, count});
  const Value inexact = 0 < Apply("floor_mod", {remainders, count});
  return Cast(Where((floor < 0) & inexact, floor + 1, floor), c[0].dtype());
}

Value SpreadEvenly(const OpCall& c, Value g, Value /*y*/, int /*i*/) {
  return BroadcastTo(Reshape(g, DescribeReduction(c).kept), c[0].shape());
}

Value SplitAmongTies(const OpCall& c, Value g, Value y, int /*i*/) {
  const Reduction reduction = DescribeReduction(c);
  const Value tied = Equal(c[0], Reshape(y, reduction.kept));
  const Value ties = ReduceOver("sum", ZeroUnless(tied, g.Like(1)), reduction.axes);
  // Nothing ties with a NaN, which would otherwise leave a diverged run with gradients of 0.
  return Where(tied, Reshape(g, reduction.kept) / ties,
               ZeroUnless(IsZero(ties), g.Like(std::nan(""))));
}

// Multiplies the two halves of the axis until one element is left. The gradient then needs no
// division, and so is right at a zero.
Value ProductAlong(Value x, int64_t axis) {
  if (x.shape()[axis] == 0) return ReduceOver("sum", x, {axis}) + 1;
  Values odd_ends;
  for (int64_t size = x.shape()[axis]; size > 1; size /= 2) {
    if (size % 2 != 0) odd_ends.push_back(SliceAlong(x, axis, size - 1, size));
    x = SliceAlong(x, axis, 0, size / 2) * SliceAlong(x, axis, size / 2, size / 2 * 2);
  }
  for (Value end : odd_ends) x = x * end;
  return x;
}

Value Product(OpCall& c) {
  const Reduction reduction = DescribeReduction(c);
  const DType dtype = c[0].dtype();
  Value product = IsFloat(dtype) ? Cast(c[0], DType::kFloat64) : c[0];
  for (int64_t axis : c.Axes(reduction.axes, c[0].rank())) {
    if (!c.failed()) product = ProductAlong(product, axis);
  }
  product = Reshape(product, reduction.result);
  // Unlike a cast to 16 bits, this leaves the result unrounded for the nodes that use it.
  return DifferentiatedAs(c.Wrap(c.graph().Cast(product.term(), ComputeDType(dtype))),
                          Cast(product, dtype));
}

Value Cumsum(OpCall& c) {
  const int axis = c.Axis(c.Get<int64_t>("axis", 0), c[0].rank());
  if (c.failed()) return c[0];
  const std::span<const int64_t> shape = c[0].shape();
  Graph& graph = c.graph();
  const TermId lines = graph.Reshape(c[0].term(), {ElementCount(shape.first(axis)), shape[axis],
                                                   ElementCount(shape.subspan(axis + 1))});
  const TermId sums = graph.Scan(lines, c.Get("exclusive", false), c.Get("reverse", false));
  return c.Wrap(graph.Reshape(sums, c[0].shape()));
}

Value CumsumDerivative(const OpCall& c, Value g, Value /*y*/, int /*i*/) {
  return Apply("cumsum", {g},
               {{"axis", c.Get<int64_t>("axis", 0)},
                {"exclusive", c.Get("exclusive", false)},
                {"reverse", !c.Get("reverse", false)}});
}

Value AddN(OpCall& c) {
  c.BroadcastShape();
  if (c.failed()) return c[0];
  TermIds addends;
  for (Value operand : c.operands()) addends.push_back(operand.term());
  return c.Wrap(c.graph().AddN(addends));
}

}  // namespace

std::vector<Op> ReductionOps() {
  using enum Primitive;
  const std::vector<std::string_view> axes = {"axes", "keepdims"};
  return {
      {"sum", {"x"}, Domain::kNumbers, axes, Reduce<kSum>, SpreadEvenly},
      {"mean",
       {"x"},
       Domain::kNumbers,
       axes,
       [](OpCall& c) { return IsFloat(c[0].dtype()) ? Reduce<kMean>(c) : IntegerMean(c); },
       [](const OpCall& c, Value g, Value y, int i) {
         return SpreadEvenly(c, g / g.Like(DescribeReduction(c).count), y, i);
       }},
      {"prod", {"x"}, Domain::kNumbers, axes, Product},
      {"max", {"x"}, Domain::kAny, axes, Reduce<kMax>, SplitAmongTies},
      {"min", {"x"}, Domain::kAny, axes, Reduce<kMin>, SplitAmongTies},
      {"all", {"x"}, Domain::kBools, axes, Reduce<kMin>},
      {"any", {"x"}, Domain::kBools, axes, Reduce<kMax>},
      {"add_n", {"x..."}, Domain::kNumbers, {}, AddN, PassGradient},
      {"cumsum",
       {"x"},
       Domain::kNumbers,
       {"axis", "exclusive", "reverse"},
       Cumsum,
       CumsumDerivative},
  };
}

}  // namespace fanfold::kernels
