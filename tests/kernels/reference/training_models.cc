// The Training and Sparse rows of the op table.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/reference/model.h"

namespace fanfold::kernels::test {
namespace {

Array SwapLastTwo(const Array& x) {
  Shape permutation(x.rank());
  std::iota(permutation.begin(), permutation.end(), 0);
  std::swap(permutation[x.rank() - 2], permutation[x.rank() - 1]);
  return ReferenceTranspose(x, permutation);
}

OpCase DrawMatmul(const Draw& draw) {
  const Shape all = ShapeOfRank(draw, 3);
  const Shape batch(all.begin(), all.end() - 3);
  const int64_t m = all.end()[-3], n = all.end()[-2], k = all.back();
  const bool flip_a = OneIn(2), flip_b = OneIn(2);
  return {{draw.Addends(Joined(PickBroadcastable(batch), flip_a ? Shape{k, m} : Shape{m, k})),
           draw.Addends(Joined(PickBroadcastable(batch), flip_b ? Shape{n, k} : Shape{k, n}))},
          {{"transpose_a", flip_a}, {"transpose_b", flip_b}},
          [=](const Arrays& x) {
            return Arrays{ReferenceMatmul(flip_a ? SwapLastTwo(x[0]) : x[0],
                                          flip_b ? SwapLastTwo(x[1]) : x[1])};
          }};
}

OpCase DrawArgmax(const Draw& draw) {
  Shape shape = ShapeOfRank(draw, 1);
  OpCase use{{Array{draw.dtype, shape}}};
  const int axis = PickAxis(use);
  const int64_t size = shape[axis] = std::max<int64_t>(shape[axis], 1);
  use.operands[0] = draw.Data(shape);
  const int64_t step = ElementCount(std::span(shape).subspan(axis + 1));
  shape.erase(shape.begin() + axis);
  use.reference = [=](const Arrays& x) {
    Array result = Full(kI64, shape, 0);
    for (int64_t i = 0; i < result.size(); ++i) {
      const Number* line = &x[0].values[i / step * step * size + i % step];
      int64_t best = 0;
      for (int64_t j = 1; j < size && !std::isnan(line[best * step]); ++j) {
        if (std::isnan(line[j * step]) || line[j * step] > line[best * step]) best = j;
      }
      result.values[i] = best;
    }
    return Arrays{result};
  };
  return use;
}

OpCase DrawLogSoftmax(const Draw& draw) {
  OpCase use{.operands = {draw.Addends(ShapeOfRank(draw, 1))}, .tolerance = {6, 1}};
  Shape kept = use.operands[0].shape;
  kept[PickAxis(use)] = 1;
  use.reference = [=](const Arrays& x) {
    const Array powers = ReferenceMap(x, kF64, [](const Number* e) { return std::exp(*e); });
    return Arrays{ReferenceMap({x[0], ReferenceReduce("sum", powers, kept)}, x[0].dtype,
                               [](const Number* e) { return e[0] - std::log(e[1]); })};
  };
  return use;
}

OpCase DrawOneHot(const Draw& draw) {
  Shape shape = ShapeOfRank(draw, 1);
  const int64_t depth = shape.back() = std::max<int64_t>(shape.back(), 1);
  const DType dtype = PickFrom(kAllDTypes);
  OpCase use{{PickIndices({shape.begin(), shape.end() - 1}, {depth}, draw.dtype)},
             {{"depth", depth}},
             [=](const Arrays& x) {
               Array result = Full(dtype, shape, 0);
               for (int64_t i = 0; i < x[0].size(); ++i)
                 result.values[i * depth + static_cast<int64_t>(x[0].values[i])] = 1;
               return Arrays{result};
             }};
  if (dtype != kF32) use.attributes.push_back(DTypeAttribute(dtype));
  return use;
}

// Index tuples into x, and for each element that they select, its place in x.
struct Selection {
  Array indices;
  Shape shape;
  std::vector<int64_t> places;
};

Selection PickSelection(const Draw& draw, const Shape& x) {
  const int64_t depth = Pick(0, std::ssize(x));
  const Shape limits(x.begin(), x.begin() + depth);
  const std::span<const int64_t> row = std::span(x).subspan(depth);
  const int64_t width = ElementCount(row);
  const Shape outer =
      ElementCount(limits) == 0
          ? Shape{0}
          : PickShape(std::max<int64_t>(3, draw.budget / std::max<int64_t>(width, 1)));
  Selection selection{PickIndices(Joined(outer, Shape{depth}), limits, PickFrom(kIntegerDTypes)),
                      Joined(outer, row)};
  for (int64_t i = 0; i < ElementCount(outer); ++i) {
    int64_t first = 0;
    for (int64_t k = 0; k < depth; ++k)
      first = first * limits[k] + static_cast<int64_t>(selection.indices.values[i * depth + k]);
    for (int64_t j = 0; j < width; ++j) selection.places.push_back(first * width + j);
  }
  return selection;
}

Array AddAt(Array table, const std::vector<int64_t>& places, const Array& updates) {
  for (size_t i = 0; i < places.size(); ++i)
    table.values[places[i]] = Plus(table.dtype, table.values[places[i]], updates.values[i]);
  return table;
}

OpCase DrawGather(const Draw& draw) {
  const Shape shape = draw.AnyShape();
  const Selection selection = PickSelection(draw, shape);
  return {{draw.Data(shape), selection.indices}, {}, [=](const Arrays& x) {
            Array result{x[0].dtype, selection.shape};
            for (int64_t place : selection.places) result.values.push_back(x[0].values[place]);
            return Arrays{result};
          }};
}

OpCase DrawScatter(const Draw& draw) {
  const Shape shape = draw.AnyShape();
  const Selection selection = PickSelection(draw, shape);
  return {
      {draw.Addends(shape), selection.indices, draw.Addends(PickBroadcastable(selection.shape))},
      {},
      [=](const Arrays& x) {
        return Arrays{AddAt(x[0], selection.places, ReferenceBroadcast(x[2], selection.shape))};
      }};
}

OpCase DrawSegmentSum(const Draw& draw) {
  const Shape shape = draw.AnyShape();
  const Shape front(shape.begin(), shape.begin() + Pick(0, std::ssize(shape)));
  const Shape row(shape.begin() + front.size(), shape.end());
  const int64_t segments = Pick(1, ElementCount(front) + 2);
  const Array ids = PickIndices(front, {segments}, PickFrom(kIntegerDTypes));
  std::vector<int64_t> places;
  for (Number id : ids.values) {
    for (int64_t j = 0; j < ElementCount(row); ++j)
      places.push_back(static_cast<int64_t>(id) * ElementCount(row) + j);
  }
  return {{draw.Addends(shape), ids}, {{"num_segments", segments}}, [=](const Arrays& x) {
            return Arrays{AddAt(Full(x[0].dtype, Joined({segments}, row), 0), places, x[0])};
          }};
}

}  // namespace

Array ReferenceMatmul(const Array& a, const Array& b) {
  const Shape batch_a(a.shape.begin(), a.shape.end() - 2);
  const Shape batch_b(b.shape.begin(), b.shape.end() - 2);
  const Shape batch = ReferenceBroadcastShape(batch_a, batch_b);
  const std::vector<int64_t> from_a = BroadcastSources(batch_a, batch);
  const std::vector<int64_t> from_b = BroadcastSources(batch_b, batch);
  const int64_t m = a.shape.end()[-2], k = a.shape.back(), n = b.shape.back();
  Array c = Full(a.dtype, Joined(batch, Shape{m, n}), 0);
  for (int64_t at = 0; at < c.size(); ++at) {
    const int64_t row = (from_a[at / n / m] * m + at / n % m) * k;
    const int64_t column = from_b[at / n / m] * k * n + at % n;
    Number sum = 0;
    for (int64_t p = 0; p < k; ++p)
      sum = Plus(c.dtype, sum, Times(c.dtype, a.values[row + p], b.values[column + p * n]));
    c.values[at] = sum;
  }
  return c;
}

std::vector<OpModel> TrainingModels() {
  using enum Takes;
  return {{"matmul", kNumbers, DrawMatmul},         {"argmax", kAll, DrawArgmax, false},
          {"log_softmax", kFloats, DrawLogSoftmax}, {"one_hot", kIntegers, DrawOneHot},
          {"gather_nd", kAll, DrawGather},          {"scatter_nd_add", kNumbers, DrawScatter},
          {"segment_sum", kNumbers, DrawSegmentSum}};
}

}  // namespace fanfold::kernels::test
