#include "tests/kernels/reference/model.h"

#include <algorithm>
#include <cmath>

namespace fanfold::kernels::test {

bool OpModel::Accepts(DType dtype) const {
  if (takes == Takes::kFloats) return IsFloat(dtype);
  if (takes == Takes::kIntegers) return IsInteger(dtype);
  return takes == Takes::kAll || (takes == Takes::kBools) == (dtype == kBool);
}

const std::vector<OpModel>& AllModels() {
  static const std::vector<OpModel> kModels = [] {
    std::vector<OpModel> models;
    for (auto* group : {ElementwiseModels, ShapeModels, LayoutModels, ReductionModels,
                        TrainingModels, RowModels, UpdateModels}) {
      std::ranges::copy(group(), std::back_inserter(models));
    }
    return models;
  }();
  return kModels;
}

Names AddCase(Request& request, const std::string& op, const OpCase& use) {
  Names operands;
  for (int i = 0; i < use.operands.size(); ++i) {
    operands.push_back(std::ranges::count(use.resident, i) > 0 ? request.Resident(use.operands[i])
                                                               : request.Given(use.operands[i]));
  }
  return request.OpWithResults(op == "broadcast_gradient_args" ? 2 : use.results, op, operands,
                               use.attributes);
}

Shape Joined(Shape front, std::span<const int64_t> back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Shape ShapeOfRank(const Draw& draw, size_t least) {
  Shape shape = draw.AnyShape();
  while (shape.size() < least) shape.push_back(Pick(1, 3));
  return shape;
}

Array PickIndices(const Shape& shape, const Shape& limits, DType dtype) {
  Array indices = PickArray(kI32, shape, Style::kWild);
  indices.dtype = dtype;
  for (int64_t i = 0; i < indices.size(); ++i) {
    const auto limit = std::min<Number>(limits[i % limits.size()], Highest(dtype));
    indices.values[i] = std::fmod(std::fabs(indices.values[i]), limit);
  }
  return indices;
}

int PickAxis(OpCase& use, int64_t usual) {
  const int rank = use.operands[0].rank();
  const int64_t axis = Pick(0, rank - 1);
  if (axis != (usual < 0 ? usual + rank : usual) || OneIn(2))
    use.attributes.push_back({"axis", axis - (OneIn(2) ? rank : 0)});
  return static_cast<int>(axis);
}

Number Plus(DType dtype, Number a, Number b) {
  if (IsFloat(dtype)) return a + b;
  return Wrap(dtype, __int128{static_cast<int64_t>(a)} + static_cast<int64_t>(b));
}

Number Times(DType dtype, Number a, Number b) {
  if (IsFloat(dtype)) return a * b;
  return Wrap(dtype, __int128{static_cast<int64_t>(a)} * static_cast<int64_t>(b));
}

Shape ReferenceBroadcastShape(const Shape& a, const Shape& b) {
  Shape shape = a.size() > b.size() ? a : b;
  const Shape& shorter = a.size() > b.size() ? b : a;
  for (size_t i = 1; i <= shorter.size(); ++i) {
    if (*(shape.end() - i) == 1) *(shape.end() - i) = *(shorter.end() - i);
  }
  return shape;
}

Array ReferenceBroadcast(const Array& x, const Shape& shape) {
  if (x.shape == shape) return x;
  Array result{x.dtype, shape};
  result.values.reserve(ElementCount(shape));
  for (int64_t source : BroadcastSources(x.shape, shape)) result.values.push_back(x.values[source]);
  return result;
}

Array ReferenceMap(const Arrays& operands, DType dtype, const ElementFunction& function) {
  Array result{dtype};
  for (const Array& x : operands) result.shape = ReferenceBroadcastShape(result.shape, x.shape);
  std::vector<std::vector<int64_t>> sources;
  for (const Array& x : operands) sources.push_back(BroadcastSources(x.shape, result.shape));
  result.values.resize(ElementCount(result.shape));
  std::vector<Number> elements(operands.size());
  for (int64_t i = 0; i < result.size(); ++i) {
    for (size_t k = 0; k < operands.size(); ++k) elements[k] = operands[k].values[sources[k][i]];
    result.values[i] = function(elements.data());
  }
  return result;
}

}  // namespace fanfold::kernels::test
