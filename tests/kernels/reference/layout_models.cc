// The Layout rows of the op table, and the other ops that work line by line along one axis.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/reference/model.h"

namespace fanfold::kernels::test {
namespace {

using Positions = std::vector<int64_t>;

int64_t Inner(const Shape& shape, int axis) {
  return ElementCount(std::span(shape).subspan(axis + 1));
}

Array Take(const Array& x, int axis, const Positions& positions) {
  Array result{x.dtype, x.shape};
  result.shape[axis] = std::ssize(positions);
  const int64_t inner = Inner(x.shape, axis);
  for (int64_t i = 0; i < ElementCount(result.shape); ++i) {
    const int64_t line = i / inner / result.shape[axis];
    const int64_t position = positions[i / inner % result.shape[axis]];
    result.values.push_back(x.values[(line * x.shape[axis] + position) * inner + i % inner]);
  }
  return result;
}

Positions Steps(int64_t start, int64_t stop, int64_t step = 1) {
  Positions positions;
  for (int64_t i = start; step > 0 ? i < stop : i > stop; i += step) positions.push_back(i);
  return positions;
}

Shape Without(Shape shape, int axis) {
  shape.erase(shape.begin() + axis);
  return shape;
}

Array Concatenated(const Arrays& pieces, int axis, const Shape& shape) {
  Array result{pieces[0].dtype, shape};
  const int64_t lines = ElementCount(std::span(shape).first(axis));
  for (int64_t line = 0; line < lines; ++line) {
    for (const Array& piece : pieces) {
      const auto first = piece.values.begin() + piece.size() / lines * line;
      result.values.insert(result.values.end(), first, first + piece.size() / lines);
    }
  }
  return result;
}

// Some sizes that add up to `total`.
Shape PickParts(int64_t total) {
  Shape sizes;
  for (int64_t more = Pick(0, 3); more > 0; --more) total -= sizes.emplace_back(Pick(0, total));
  sizes.push_back(total);
  return sizes;
}

OpCase DrawSlice(const Draw& draw) {
  const Shape shape = ShapeOfRank(draw, 1);
  Shape axes = PickPermutation(static_cast<int>(shape.size())), starts, stops, steps;
  axes.resize(Pick(1, std::ssize(axes)));
  std::vector<Positions> taken;
  for (int64_t axis : axes) {
    const int64_t size = shape[axis], step = size == 0 ? 1 : PickFrom({1, 1, 1, 2, 3, -1, -2});
    const int64_t low = Pick(0, size / 3), high = size - Pick(0, size / 3);
    const auto spell = [&](int64_t bound) {
      return bound < 0 ? -size - 1 : (bound < size && OneIn(2) ? bound - size : bound);
    };
    starts.push_back(spell(step > 0 ? low : high - 1));
    stops.push_back(spell(step > 0 ? high : low - 1));
    steps.push_back(step);
    taken.push_back(step > 0 ? Steps(low, high, step) : Steps(high - 1, low - 1, step));
  }
  return {{draw.Data(shape)},
          {{"starts", starts}, {"stops", stops}, {"steps", steps}, {"axes", axes}},
          [=](Arrays x) {
            for (size_t i = 0; i < axes.size(); ++i) x[0] = Take(x[0], axes[i], taken[i]);
            return x;
          }};
}

OpCase DrawConcat(const Draw& draw) {
  const Shape shape = ShapeOfRank(draw, 1);
  OpCase use{{Array{draw.dtype, shape}}};
  const int axis = PickAxis(use, 0);
  use.operands.clear();
  Shape piece = shape;
  for (int64_t size : PickParts(shape[axis])) {
    piece[axis] = size;
    use.operands.push_back(draw.Data(piece));
  }
  use.reference = [=](const Arrays& x) { return Arrays{Concatenated(x, axis, shape)}; };
  return use;
}

// A shape, and one of its axes, which has from 1 to 4 elements.
std::pair<Shape, int64_t> PickShortAxis(const Draw& draw) {
  Shape shape = ShapeOfRank(draw, 1);
  const int64_t axis = Pick(0, std::ssize(shape) - 1);
  shape[axis] = Pick(1, 4);
  return {shape, axis};
}

OpCase DrawStack(const Draw& draw) {
  const auto picked = PickShortAxis(draw);
  const auto& [shape, axis] = picked;
  OpCase use{{}, {{"axis", axis}}, [=](const Arrays& x) {
               return Arrays{Concatenated(x, picked.second, picked.first)};
             }};
  while (use.operands.size() < shape[axis]) use.operands.push_back(draw.Data(Without(shape, axis)));
  return use;
}

OpCase DrawUnstack(const Draw& draw) {
  const auto picked = PickShortAxis(draw);
  const int64_t axis = picked.second, count = picked.first[axis];
  const auto reference = [=](const Arrays& x) {
    Arrays pieces;
    for (int64_t i = 0; i < count; ++i)
      pieces.push_back({x[0].dtype, Without(x[0].shape, axis), Take(x[0], axis, {i}).values});
    return pieces;
  };
  return {.operands = {draw.Data(picked.first)},
          .attributes = {{"axis", axis}, {"num", count}},
          .reference = reference,
          .results = static_cast<int>(count)};
}

OpCase DrawSplit(const Draw& draw) {
  OpCase use{{draw.Data(ShapeOfRank(draw, 1))}};
  const int axis = PickAxis(use, 0);
  const Shape sizes = PickParts(use.operands[0].shape[axis]);
  Shape given = sizes;
  if (OneIn(2)) given[Pick(0, std::ssize(given) - 1)] = -1;
  use.attributes.push_back({"sizes", given});
  use.results = static_cast<int>(sizes.size());
  use.reference = [=](const Arrays& x) {
    Arrays pieces;
    int64_t end = 0;
    for (int64_t size : sizes) {
      end += size;
      pieces.push_back(Take(x[0], axis, Steps(end - size, end)));
    }
    return pieces;
  };
  return use;
}

OpCase DrawSqueeze(const Draw& draw) {
  const Shape shape = draw.AnyShape();
  const bool all = OneIn(2);
  Shape axes, kept;
  for (int64_t axis = 0; axis < shape.size(); ++axis)
    shape[axis] == 1 && (all || OneIn(2)) ? axes.push_back(axis) : kept.push_back(shape[axis]);
  return {
      {draw.Data(shape)}, all ? Attributes{} : Attributes{{"axes", axes}}, [=](const Arrays& x) {
        return Arrays{{x[0].dtype, kept, x[0].values}};
      }};
}

OpCase DrawRange(const Draw& draw) {
  const bool wide = ElementBytes(draw.dtype) > 1;
  const int64_t start = Pick(wide ? -50 : 0, 50), stop = Pick(0, wide ? draw.budget : 127);
  const int64_t step = Pick(1, 3) * (wide && OneIn(4) ? -1 : 1);
  const Positions numbers = Steps(start, stop, step);
  return {{Scalar(draw.dtype, start), Scalar(draw.dtype, stop), Scalar(draw.dtype, step)},
          {},
          [=](const Arrays& /*x*/) {
            return Arrays{List(kI64, {numbers.begin(), numbers.end()})};
          }};
}

OpCase DrawTake(const Draw& draw) {
  OpCase use{{draw.Data(ShapeOfRank(draw, 1))}};
  const int axis = PickAxis(use, 0);
  const Shape shape = use.operands[0].shape;
  const Shape picks =
      shape[axis] == 0 ? Shape{0} : PickShape(std::min(shape[axis] + 2, kSmallBudget));
  use.operands.push_back(PickIndices(picks, {shape[axis]}, PickFrom(kIntegerDTypes)));
  const Shape result = Joined(Joined({shape.begin(), shape.begin() + axis}, picks),
                              std::span(shape).subspan(axis + 1));
  use.reference = [=](const Arrays& x) {
    return Arrays{
        {x[0].dtype, result, Take(x[0], axis, {x[1].values.begin(), x[1].values.end()}).values}};
  };
  return use;
}

OpCase DrawCumsum(const Draw& draw) {
  OpCase use{{draw.Addends(ShapeOfRank(draw, 1))}};
  const int axis = PickAxis(use, 0);
  const bool exclusive = OneIn(2), reverse = OneIn(2);
  use.attributes.insert(use.attributes.end(), {{"exclusive", exclusive}, {"reverse", reverse}});
  use.reference = [=](Arrays x) {
    const int64_t inner = Inner(x[0].shape, axis), size = x[0].shape[axis];
    for (int64_t line = 0; line * size < x[0].size(); ++line) {
      Number sum = 0;
      for (int64_t i = 0; i < size; ++i) {
        Number& value = x[0].values[(line / inner * size + (reverse ? size - 1 - i : i)) * inner +
                                    line % inner];
        const Number before = std::exchange(sum, Plus(x[0].dtype, sum, value));
        value = exclusive ? before : sum;
      }
    }
    return x;
  };
  return use;
}

// The axis is short, so that no product overflows.
OpCase DrawProduct(const Draw& draw) {
  Shape shape = ShapeOfRank(draw, 1);
  const int64_t axis = Pick(0, std::ssize(shape) - 1);
  shape[axis] = std::min(shape[axis], Pick(0, draw.style == Style::kSmooth ? 7 : 5));
  return {{draw.Addends(shape)}, {{"axes", Shape{axis}}}, [=](const Arrays& x) {
            Array product = Full(x[0].dtype, Without(shape, axis), 1);
            for (int64_t i = 0; i < shape[axis]; ++i) {
              const Array factors = Take(x[0], axis, {i});
              for (int64_t k = 0; k < product.size(); ++k)
                product.values[k] = Times(product.dtype, product.values[k], factors.values[k]);
            }
            return Arrays{product};
          }};
}

}  // namespace

std::vector<OpModel> LayoutModels() {
  using enum Takes;
  return {{"slice", kAll, DrawSlice},       {"concat", kAll, DrawConcat},
          {"stack", kAll, DrawStack},       {"unstack", kAll, DrawUnstack},
          {"split", kAll, DrawSplit},       {"squeeze", kAll, DrawSqueeze},
          {"range", kIntegers, DrawRange},  {"gather", kAll, DrawTake},
          {"cumsum", kNumbers, DrawCumsum}, {"prod", kNumbers, DrawProduct}};
}

}  // namespace fanfold::kernels::test
