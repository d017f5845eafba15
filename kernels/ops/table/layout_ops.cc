// Ops that take tensors apart, put them together, or count.

#include <algorithm>
#include <limits>
#include <numeric>

#include "kernels/core/scalar.h"
#include "kernels/ops/op_call.h"

namespace fanfold::kernels {
namespace {

// What a slice takes along one axis. With a negative step, `first` is the lowest position taken.
struct Selection {
  int64_t first = 0, step = 1, count = 0;
  bool reversed = false;
};

// A bound at least this far from 0 is a way to write "to the end".
constexpr int64_t kOpenBound = std::numeric_limits<int32_t>::max();

// The number of elements in Python's range(start, stop, step).
uint64_t RangeLength(int64_t start, int64_t stop, int64_t step) {
  if (step > 0 ? start >= stop : start <= stop) return 0;
  const auto distance = static_cast<uint64_t>(stop) - static_cast<uint64_t>(start);
  return step > 0 ? (distance - 1) / step + 1 : (-distance - 1) / -static_cast<uint64_t>(step) + 1;
}

Selection Select(const OpCall& c, int64_t axis, int64_t start, int64_t stop, int64_t step) {
  const int64_t size = c[0].shape()[axis], before = step < 0 ? -1 : 0;
  // The clients write x[i] as a slice of one element.
  if (!c.Get("clamp", false) && step == 1 && stop > start && stop - 1 == start &&
      (start >= size || start < -size)) {
    c.Fail("index ", start, " is out of range for axis ", axis, " of shape ",
           FormatShape(c[0].shape()));
  }
  const auto position = [&](const char* what, int64_t bound) {
    const bool open = bound >= kOpenBound || bound <= -kOpenBound;
    if (!open && !c.Get("clamp", false) && (bound > size || bound < before - size)) {
      c.Fail(what, " ", bound, " is out of range for axis ", axis, " of shape ",
             FormatShape(c[0].shape()));
    }
    return std::clamp(bound < 0 ? bound + size : bound, before, size + before);
  };
  start = position("start", start);
  const auto count = static_cast<int64_t>(RangeLength(start, position("stop", stop), step));
  if (count <= 1) return {count == 0 ? 0 : start, 1, count};
  return {step > 0 ? start : start + (count - 1) * step, std::abs(step), count, step < 0};
}

// Returns a selection for each axis of the operand.
std::vector<Selection> DescribeSlice(const OpCall& c) {
  std::vector<Selection> selections;
  for (int64_t size : c[0].shape()) selections.push_back({0, 1, size});
  const auto starts = c.Require<Shape>("starts"), stops = c.Require<Shape>("stops");
  Shape first_axes(starts.size());
  std::iota(first_axes.begin(), first_axes.end(), 0);
  const Shape axes = c.Get("axes", first_axes), steps = c.Get("steps", Shape(starts.size(), 1));
  if (stops.size() != starts.size() || steps.size() != starts.size() ||
      axes.size() != starts.size()) {
    c.Fail("starts ", FormatShape(starts), ", stops ", FormatShape(stops), ", steps ",
           FormatShape(steps), " and axes ", FormatShape(axes),
           " must be equally long, to slice shape ", FormatShape(c[0].shape()));
  } else if (std::ranges::count(steps, 0) > 0) {
    c.Fail("steps ", FormatShape(steps), " must not hold 0, to slice shape ",
           FormatShape(c[0].shape()));
  }
  const Shape counted = c.Axes(axes, c[0].rank());
  for (size_t i = 0; i < counted.size() && !c.failed(); ++i)
    selections[counted[i]] = Select(c, counted[i], starts[i], stops[i], steps[i]);
  return selections;
}

// Reverses the axes that have negative steps. Strides are never negative, so this is a copy.
Value Reverse(const OpCall& c, Value x, const std::vector<Selection>& selections) {
  for (int64_t axis = 0; axis < selections.size(); ++axis) {
    if (!selections[axis].reversed) continue;
    const int64_t count = selections[axis].count;
    const Value indices = c.List({count - 1}) - c.Wrap(c.graph().Iota({count}), DType::kInt64);
    x = Apply("gather", {x, indices}, {{"axis", axis}});
  }
  return x;
}

Value SliceFormula(OpCall& c) {
  const std::vector<Selection> selections = DescribeSlice(c);
  if (c.failed()) return c[0];
  Shape starts, steps, shape;
  for (const Selection& selection : selections) {
    starts.push_back(selection.first);
    steps.push_back(selection.step);
    shape.push_back(selection.count);
  }
  return Reverse(c, c.Wrap(c.graph().Slice(c[0].term(), starts, steps, shape)), selections);
}

Shape WithSize(Shape shape, int64_t axis, int64_t size) {
  shape[axis] = size;
  return shape;
}

// Puts `gap` zeros between neighbours along an axis.
Value Interleave(const OpCall& c, Value x, int64_t axis, int64_t gap) {
  const Shape& shape = x.shape();
  const int64_t rows = ElementCount(std::span(shape).first(axis + 1));
  const int64_t width = ElementCount(std::span(shape).subspan(axis + 1));
  const Value padded = Apply("concat", {Reshape(x, {rows, width}), Zeros(x, {rows, gap * width})},
                             {{"axis", int64_t{1}}});
  if (c.failed()) return x;
  const int64_t size = shape[axis] * (gap + 1);
  return SliceAlong(Reshape(padded, WithSize(shape, axis, size)), axis, 0, size - gap);
}

Value SliceDerivative(const OpCall& c, Value g, Value /*y*/, int /*i*/) {
  const std::vector<Selection> selections = DescribeSlice(c);
  g = Reverse(c, g, selections);
  for (int64_t axis = std::ssize(selections) - 1; axis >= 0 && !c.failed(); --axis) {
    const auto [first, step, count, reversed] = selections[axis];
    if (count == c[0].shape()[axis]) continue;
    if (step > 1) g = Interleave(c, g, axis, step - 1);
    if (c.failed()) break;
    const int64_t after = c[0].shape()[axis] - first - g.shape()[axis];
    g = Apply(
        "concat",
        {Zeros(g, WithSize(g.shape(), axis, first)), g, Zeros(g, WithSize(g.shape(), axis, after))},
        {{"axis", axis}});
  }
  return g;
}

int AxisAttribute(const OpCall& c, int rank) { return c.Axis(c.Get<int64_t>("axis", 0), rank); }

Value ConcatFormula(OpCall& c) {
  const int axis = AxisAttribute(c, c[0].rank());
  if (c.failed()) return c[0];
  Shape shape = WithSize(c[0].shape(), axis, 0);
  TermIds pieces;
  for (Value piece : c.operands()) {
    if (piece.rank() != c[0].rank() || WithSize(piece.shape(), axis, shape[axis]) != shape) {
      return c.Fail("operand ", pieces.size(), " has shape ", FormatShape(piece.shape()),
                    " and the first has ", FormatShape(c[0].shape()),
                    ", but they may differ only along axis ", axis);
    }
    c.graph().meter().Work().IgnoreError();
    c.offsets.push_back(shape[axis]);
    shape[axis] += piece.shape()[axis];
    if (!c.CheckShape(shape)) return c[0];
    pieces.push_back(piece.term());
  }
  return c.Wrap(c.graph().Concat(pieces, axis));
}

Value ConcatDerivative(const OpCall& c, Value g, Value /*y*/, int i) {
  const int axis = AxisAttribute(c, c[0].rank());
  return SliceAlong(g, axis, c.offsets[i], c.offsets[i] + c[i].shape()[axis]);
}

Value Stack(OpCall& c) {
  const int axis = AxisAttribute(c, c[0].rank() + 1);
  Values pieces;
  for (Value piece : c.operands()) {
    if (piece.shape() != c[0].shape()) {
      return c.Fail("operand ", pieces.size(), " has shape ", FormatShape(piece.shape()),
                    ", but the first has ", FormatShape(c[0].shape()));
    }
    pieces.push_back(ExpandDims(piece, axis));
  }
  return Apply("concat", std::move(pieces), {{"axis", int64_t{axis}}});
}

// Gives `piece(i)` for each result that the node names.
template <typename Piece>
Value EachResult(OpCall& c, Piece piece) {
  const Value first = piece(0);
  for (int i = 1; i < c.named_results && !c.failed(); ++i) c.more_results.push_back(piece(i));
  return first;
}

Value Unstack(OpCall& c) {
  const int axis = AxisAttribute(c, c[0].rank());
  const auto num = c.Get<int64_t>("num", c.named_results);
  if (c.failed()) return c[0];
  if (num != c[0].shape()[axis]) {
    return c.Fail("num is ", num, ", but axis ", axis, " of shape ", FormatShape(c[0].shape()),
                  " has size ", c[0].shape()[axis]);
  }
  if (num != c.named_results) return c.Fail("has ", num, " result(s), but names ", c.named_results);
  Shape shape = c[0].shape();
  shape.erase(shape.begin() + axis);
  return EachResult(c, [&](int i) { return Reshape(SliceAlong(c[0], axis, i, i + 1), shape); });
}

// One size may be -1, for whatever is left.
Value Split(OpCall& c) {
  const int axis = AxisAttribute(c, c[0].rank());
  const auto given = c.Require<Shape>("sizes");
  if (c.failed()) return c[0];
  Shape sizes = given;
  auto* const inferred = std::ranges::find(sizes, -1);
  if (inferred != sizes.end()) *inferred = 0;
  int64_t left = c[0].shape()[axis];
  for (int64_t size : sizes) left = size < 0 || size > left ? -1 : left - size;
  if (inferred != sizes.end() && left > 0) *inferred = std::exchange(left, 0);
  if (left != 0) {
    return c.Fail("sizes ", FormatShape(given), " must add up to ", c[0].shape()[axis],
                  ", the size of axis ", axis, " of shape ", FormatShape(c[0].shape()));
  }
  if (sizes.size() != c.named_results)
    return c.Fail("has ", sizes.size(), " result(s), but names ", c.named_results);
  int64_t end = 0;
  return EachResult(c, [&](int i) {
    end += sizes[i];
    return SliceAlong(c[0], axis, end - sizes[i], end);
  });
}

Value SqueezeFormula(OpCall& c) {
  const auto* given = c.Find<Shape>("axes");
  const Shape& shape = c[0].shape();
  if (given == nullptr) return Reshape(c[0], Squeeze(shape));
  const Shape axes = c.Axes(*given, c[0].rank());
  Shape kept;
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) {
      kept.push_back(shape[axis]);
    } else if (shape[axis] != 1) {
      return c.Fail("axis ", axis, " of shape ", FormatShape(shape), " has size ", shape[axis],
                    ", not 1");
    }
  }
  return Reshape(c[0], kept);
}

// The operands are those of Python's range.
Value Range(OpCall& c) {
  Shape bounds;
  for (Value operand : c.operands()) {
    const std::optional<Shape> integers = c.graph().ConstantIntegers(operand.term());
    if (!integers || integers->size() != 1 || c.operands().size() > 3) {
      return c.Fail("takes (stop), (start, stop) or (start, stop, step), each one integer that is ",
                    "known at compile time");
    }
    bounds.push_back(integers->front());
  }
  if (bounds.size() == 1) bounds.insert(bounds.begin(), 0);
  const int64_t start = bounds[0], step = bounds.size() == 3 ? bounds[2] : 1;
  if (step == 0) return c.Fail("the step must not be 0");
  const auto count = static_cast<int64_t>(
      std::min<uint64_t>(RangeLength(start, bounds[1], step), std::numeric_limits<int64_t>::max()));
  if (!c.CheckShape({count})) return c[0];
  // A short range is a constant, so that it can serve as a shape or as axes.
  Shape small(count <= kMaxFoldedElements ? count : 0);
  std::iota(small.begin(), small.end(), 0);
  const Value positions =
      small.empty() ? c.Wrap(c.graph().Iota({count}), DType::kInt64) : c.List(small);
  return Cast(positions * c.List({step}) + c.List({start}), c.GetDType(DType::kInt64));
}

}  // namespace

std::vector<Op> LayoutOps() {
  return {
      {"slice",
       {"x"},
       Domain::kAny,
       {"starts", "stops", "steps", "axes", "clamp"},
       SliceFormula,
       SliceDerivative},
      {"concat", {"x..."}, Domain::kAny, {"axis"}, ConcatFormula, ConcatDerivative},
      {"stack", {"x..."}, Domain::kAny, {"axis"}, Stack},
      {"split", {"x"}, Domain::kAny, {"sizes", "axis"}, Split, nullptr, 0},
      {"unstack", {"x"}, Domain::kAny, {"axis", "num"}, Unstack, nullptr, 0},
      {"squeeze", {"x"}, Domain::kAny, {"axes"}, SqueezeFormula},
      {"range", {{"bounds...", Operand::Role::kShape}}, Domain::kAny, {"dtype"}, Range},
  };
}

}  // namespace fanfold::kernels
