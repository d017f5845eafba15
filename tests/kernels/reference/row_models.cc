// The Rows and Random rows of the op table.

#include <algorithm>
#include <cmath>

#include "tests/kernels/reference/model.h"

namespace fanfold::kernels::test {
namespace {

Shape RowsOf(Shape shape) {
  shape.back() = 1;
  return shape;
}

Array SumOfPowers(const Array& x, const Shape& kept) {
  return ReferenceReduce(
      "sum", ReferenceMap({x}, kF64, [](const Number* e) { return std::exp(*e); }), kept);
}

OpCase DrawSoftmax(const Draw& draw) {
  OpCase use{.operands = {draw.Addends(ShapeOfRank(draw, 1))}, .tolerance = {6}};
  Shape kept = use.operands[0].shape;
  kept[PickAxis(use)] = 1;
  use.reference = [=](const Arrays& x) {
    return Arrays{ReferenceMap({x[0], SumOfPowers(x[0], kept)}, x[0].dtype,
                               [](const Number* e) { return std::exp(e[0]) / e[1]; })};
  };
  return use;
}

OpCase DrawNorm(const Draw& draw, bool centred) {
  const Shape shape = ShapeOfRank(draw, 1);
  const double epsilon = PickFrom({0.25, 0.5});
  OpCase use{.operands = {draw.Addends(shape), draw.Addends({shape.back()})},
             .attributes = {{"epsilon", epsilon}},
             .tolerance = {6, 8}};
  if (centred) use.operands.push_back(draw.Addends({shape.back()}));
  use.reference = [=](const Arrays& x) {
    const Array mean = centred ? ReferenceReduce("mean", x[0], RowsOf(shape)) : Scalar(kF64, 0);
    const Array squares = ReferenceMap(
        {x[0], mean}, kF64, [](const Number* e) { return (e[0] - e[1]) * (e[0] - e[1]); });
    const Array variance = ReferenceReduce("mean", squares, RowsOf(shape));
    return Arrays{ReferenceMap(
        {x[0], mean, variance, x[1], centred ? x[2] : Scalar(kF64, 0)}, x[0].dtype,
        [&](const Number* e) { return (e[0] - e[1]) / std::sqrt(e[2] + epsilon) * e[3] + e[4]; })};
  };
  return use;
}

OpCase DrawCrossEntropy(const Draw& draw) {
  Shape shape = ShapeOfRank(draw, 1);
  const int64_t classes = shape.back() = std::max<int64_t>(shape.back(), 1);
  const Array labels =
      PickIndices({shape.begin(), shape.end() - 1}, {classes}, PickFrom(kIntegerDTypes));
  const auto reference = [=](const Arrays& x) {
    Array losses{x[0].dtype, labels.shape, SumOfPowers(x[0], RowsOf(shape)).values};
    for (int64_t i = 0; i < losses.size(); ++i) {
      losses.values[i] = std::log(losses.values[i]) -
                         x[0].values[i * classes + static_cast<int64_t>(labels.values[i])];
    }
    return Arrays{losses};
  };
  return {{draw.Addends(shape), labels}, {}, reference, {8, 1}};
}

// SplitMix64, run step by step from a scrambled seed, and cut to `bits`.
Array Uniforms(DType dtype, const Shape& shape, Number seed, int bits) {
  const auto scramble = [](uint64_t z) {
    for (auto [shift, factor] : {std::pair{30, 0xBF58476D1CE4E5B9}, {27, 0x94D049BB133111EB}})
      z = (z ^ (z >> shift)) * factor;
    return z ^ (z >> 31);
  };
  uint64_t state = scramble(static_cast<int64_t>(seed));
  Array result = Full(dtype, shape, 0);
  for (Number& value : result.values) {
    state += 0x9E3779B97F4A7C15;
    value = std::ldexp(static_cast<Number>(scramble(state) >> (64 - bits)), -bits);
  }
  return result;
}

OpCase DrawUniform(const Draw& draw) {
  const Shape shape = draw.AnyShape();
  const DType dtype = PickFrom(kFloatDTypes);
  const int bits = 1 - std::ilogb(Ulp(dtype, 1));
  return {{draw.Data({})}, {{"shape", shape}, DTypeAttribute(dtype)}, [=](const Arrays& x) {
            return Arrays{Uniforms(dtype, shape, x[0].values[0], bits)};
          }};
}

OpCase DrawDropout(const Draw& draw) {
  const double rate = PickFrom({0.0, 0.1, 0.5, 1.0});
  const auto reference = [=](const Arrays& x) {
    return Arrays{
        ReferenceMap({x[0], Uniforms(kF64, x[0].shape, x[1].values[0], 53)}, x[0].dtype,
                     [&](const Number* e) { return e[1] < rate ? 0 : e[0] / (1 - rate); })};
  };
  return {{draw.Addends(draw.AnyShape()), PickArray(kI64, {}, Style::kWild)},
          {{"rate", rate}},
          reference,
          {2}};
}

}  // namespace

std::vector<OpModel> RowModels() {
  using enum Takes;
  return {{"softmax", kFloats, DrawSoftmax},
          {"layer_norm", kFloats, [](const Draw& draw) { return DrawNorm(draw, true); }},
          {"rms_norm", kFloats, [](const Draw& draw) { return DrawNorm(draw, false); }},
          {"cross_entropy", kFloats, DrawCrossEntropy},
          {"random_uniform", kIntegers, DrawUniform},
          {"dropout", kFloats, DrawDropout}};
}

}  // namespace fanfold::kernels::test
