#include "tests/kernels/reference/model.h"

#include <algorithm>

namespace fanfold::kernels::test {

bool OpModel::Accepts(DType dtype) const {
  if (takes == Takes::kFloats) return IsFloat(dtype);
  if (takes == Takes::kIntegers) return IsInteger(dtype);
  return takes == Takes::kAll || (takes == Takes::kBools) == (dtype == kBool);
}

const std::vector<OpModel>& AllModels() {
  static const std::vector<OpModel> kModels = [] {
    std::vector<OpModel> models;
    for (auto* group :
         {ElementwiseModels, ShapeModels, ReductionModels, TrainingModels, UpdateModels}) {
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
  return request.OpWithResults(op == "broadcast_gradient_args" ? 2 : 1, op, operands,
                               use.attributes);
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
