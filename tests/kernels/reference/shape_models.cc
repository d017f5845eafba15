// The Shape row of the op table.

#include <algorithm>

#include "tests/kernels/reference/model.h"

namespace fanfold::kernels::test {
namespace {

Array SizesAs(DType dtype, const Shape& sizes) { return List(dtype, {sizes.begin(), sizes.end()}); }

// `source` gives, for an axis of the result and an index along it, the step through x.
Array Rearranged(const Array& x, const Shape& shape,
                 const std::function<int64_t(int axis, int64_t index)>& source) {
  std::vector<int64_t> offsets = {0};
  for (int axis = 0; axis < shape.size(); ++axis) {
    std::vector<int64_t> longer;
    for (int64_t offset : offsets) {
      for (int64_t i = 0; i < shape[axis]; ++i) longer.push_back(offset + source(axis, i));
    }
    offsets = std::move(longer);
  }
  Array result{x.dtype, shape};
  for (int64_t offset : offsets) result.values.push_back(x.values[offset]);
  return result;
}

int64_t StepAlong(const Array& x, int64_t axis) {
  return ElementCount(std::span(x.shape).subspan(axis + 1));
}

OpCase DrawShapePair(const Draw& draw, bool gradient) {
  const Shape shape = PickShape(kSmallBudget);
  const Shape a = PickBroadcastable(shape);
  const Shape b = PickBroadcastable(shape);
  const Shape both = ReferenceBroadcastShape(a, b);
  const auto unit_axes = [&](Shape own) {
    own.insert(own.begin(), both.size() - own.size(), 1);
    Shape axes;
    for (int axis = 0; axis < own.size(); ++axis) {
      if (own[axis] == 1 && a != b) axes.push_back(axis);
    }
    return SizesAs(kI64, axes);
  };
  Arrays results = gradient ? Arrays{unit_axes(a), unit_axes(b)} : Arrays{SizesAs(kI64, both)};
  return {
      {SizesAs(draw.dtype, a), SizesAs(draw.dtype, b)}, {}, [=](const Arrays&) { return results; }};
}

OpCase DrawBroadcastTo(const Draw& draw) {
  const Shape shape = draw.AnyShape();
  return {{draw.Data(PickBroadcastable(shape))}, {{"shape", shape}}, [=](const Arrays& x) {
            return Arrays{ReferenceBroadcast(x[0], shape)};
          }};
}

OpCase Reshaping(const Array& x, Attribute attribute, const Shape& shape) {
  return {{x}, {std::move(attribute)}, [=](const Arrays& operands) {
            return Arrays{{operands[0].dtype, shape, operands[0].values}};
          }};
}

OpCase DrawReshape(const Draw& draw) {
  const Array x = draw.Data(draw.AnyShape());
  Shape shape;
  for (int64_t axis : PickPermutation(x.rank())) {
    if (shape.empty() || OneIn(2)) shape.push_back(1);
    shape.back() *= x.shape[axis];
  }
  Shape given = shape;
  if (x.rank() > 0 && x.size() > 0 && OneIn(2)) given[Pick(0, std::ssize(given) - 1)] = -1;
  return Reshaping(x, {"shape", given}, shape);
}

OpCase DrawExpandDims(const Draw& draw) {
  const Array x = draw.Data(draw.AnyShape());
  const int64_t axis = Pick(0, x.rank());
  Shape shape = x.shape;
  shape.insert(shape.begin() + axis, 1);
  return Reshaping(x, {"axis", OneIn(2) ? axis - x.rank() - 1 : axis}, shape);
}

OpCase DrawTranspose(const Draw& draw) {
  OpCase use{{draw.Data(draw.AnyShape())}};
  const int rank = use.operands[0].rank();
  Shape permutation = PickPermutation(rank);
  if (OneIn(4)) {
    std::ranges::sort(permutation, std::greater());
  } else {
    Shape given = permutation;
    for (int64_t& axis : given) axis -= OneIn(4) ? rank : 0;
    use.attributes.push_back({"perm", given});
  }
  use.reference = [=](const Arrays& x) { return Arrays{ReferenceTranspose(x[0], permutation)}; };
  return use;
}

OpCase DrawTile(const Draw& draw) {
  Shape shape = draw.AnyShape();
  Shape multiples;
  for (int64_t& size : shape) {
    multiples.push_back(size == 0 ? Pick(0, 2) : Pick(1, std::min<int64_t>(size, 4)));
    size = multiples.back() == 0 ? 2 : size / multiples.back();
  }
  return {{draw.Data(shape)}, {{"multiples", multiples}}, [=](const Arrays& x) {
            Shape tiled = shape;
            for (size_t axis = 0; axis < shape.size(); ++axis) tiled[axis] *= multiples[axis];
            return Arrays{Rearranged(x[0], tiled, [&](int axis, int64_t i) {
              return i % shape[axis] * StepAlong(x[0], axis);
            })};
          }};
}

OpCase DrawFill(const Draw& draw) {
  const Shape shape = draw.AnyShape();
  const DType dtype = draw.style != Style::kSmooth && OneIn(2) ? PickFrom(kAllDTypes) : draw.dtype;
  OpCase use{{draw.Data({})}, {{"shape", shape}}, [=](const Arrays& x) {
               return Arrays{ReferenceBroadcast(ReferenceCast(x[0], dtype), shape)};
             }};
  if (dtype != draw.dtype) use.attributes.push_back(DTypeAttribute(dtype));
  return use;
}

OpCase DrawShapeOf(const Draw& draw) {
  return {{draw.Data(draw.AnyShape())}, {}, [](const Arrays& x) {
            return Arrays{SizesAs(kI64, x[0].shape)};
          }};
}

}  // namespace

Array ReferenceTranspose(const Array& x, const Shape& permutation) {
  Shape shape;
  for (int64_t axis : permutation) shape.push_back(x.shape[axis]);
  return Rearranged(x, shape,
                    [&](int axis, int64_t i) { return i * StepAlong(x, permutation[axis]); });
}

std::vector<OpModel> ShapeModels() {
  using enum Takes;
  return {
      {"broadcast_args", kIntegers, [](const Draw& draw) { return DrawShapePair(draw, false); }},
      {"broadcast_gradient_args", kIntegers,
       [](const Draw& draw) { return DrawShapePair(draw, true); }},
      {"broadcast_to", kAll, DrawBroadcastTo},
      {"reshape", kAll, DrawReshape},
      {"expand_dims", kAll, DrawExpandDims},
      {"transpose", kAll, DrawTranspose},
      {"tile", kAll, DrawTile},
      {"fill", kAll, DrawFill},
      {"shape", kAll, DrawShapeOf, false},
  };
}

}  // namespace fanfold::kernels::test
