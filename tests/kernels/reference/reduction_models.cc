// The Reductions row of the op table, and sum_to.

#include <algorithm>
#include <cmath>

#include "tests/kernels/reference/model.h"

namespace fanfold::kernels::test {
namespace {

Array ReduceIntegerSums(const Array& x, const Shape& kept, int64_t divisor) {
  std::vector<__int128> sums(ElementCount(kept));
  const std::vector<int64_t> targets = BroadcastSources(kept, x.shape);
  for (int64_t i = 0; i < x.size(); ++i) sums[targets[i]] += static_cast<int64_t>(x.values[i]);
  Array result{x.dtype, kept};
  for (__int128 sum : sums) result.values.push_back(Wrap(x.dtype, sum / divisor));
  return result;
}

// `op` is the name that ReferenceReduce knows.
OpCase DrawReduction(const Draw& draw, const std::string& op) {
  Shape shape = draw.AnyShape();
  if (op == "mean" && !IsFloat(draw.dtype)) std::ranges::replace(shape, 0, 1);
  const bool all = OneIn(6);
  const bool keepdims = OneIn(2);
  Shape axes;
  Shape kept = shape;
  for (int64_t axis : PickPermutation(static_cast<int>(shape.size()))) {
    if (!all && OneIn(2)) continue;
    axes.push_back(OneIn(3) ? axis - std::ssize(shape) : axis);
    kept[axis] = -1;
  }
  Shape result;
  for (int64_t& size : kept) {
    if (size >= 0 || keepdims) result.push_back(std::abs(size));
    size = std::abs(size);
  }
  OpCase use{{op == "sum" || op == "mean" ? draw.Addends(shape) : draw.Data(shape)}};
  if (!all) use.attributes.push_back({"axes", axes});
  if (keepdims) use.attributes.push_back({"keepdims", true});
  use.reference = [=](const Arrays& x) {
    return Arrays{{x[0].dtype, result, ReferenceReduce(op, x[0], kept).values}};
  };
  return use;
}

OpModel Reducing(const std::string& name, Takes takes, const std::string& op) {
  return {name, takes, [=](const Draw& draw) { return DrawReduction(draw, op); }};
}

OpCase DrawSumTo(const Draw& draw) {
  const Shape shape = draw.AnyShape();
  const Shape target = PickBroadcastable(shape);
  return {{draw.Addends(shape)}, {{"shape", target}}, [=](const Arrays& x) {
            return Arrays{ReferenceReduce("sum", x[0], target)};
          }};
}

OpCase DrawAddN(const Draw& draw) {
  const Shape shape = draw.AnyShape();
  OpCase use;
  const int64_t count = Pick(1, draw.budget <= kSmallBudget && OneIn(4) ? 40 : 5);
  for (int64_t i = 0; i < count; ++i)
    use.operands.push_back(draw.Addends(PickBroadcastable(shape)));
  use.reference = [=](const Arrays& operands) {
    return Arrays{ReferenceMap(operands, draw.dtype, [&](const Number* x) {
      Number sum = 0;
      for (int64_t i = 0; i < count; ++i) sum = Plus(draw.dtype, sum, x[i]);
      return sum;
    })};
  };
  return use;
}

}  // namespace

Array ReferenceReduce(const std::string& op, const Array& x, const Shape& kept) {
  const bool adds = op == "sum" || op == "mean";
  const int64_t divisor =
      op == "mean" && ElementCount(kept) > 0 ? x.size() / ElementCount(kept) : 1;
  if (adds && !IsFloat(x.dtype)) return ReduceIntegerSums(x, kept, divisor);
  const bool largest = op == "max";
  const Number low = IsFloat(x.dtype) ? -kInf : Lowest(x.dtype);
  const Number high = IsFloat(x.dtype) ? kInf : Highest(x.dtype);
  Array result = Full(x.dtype, kept, adds ? 0 : (largest ? low : high));
  const std::vector<int64_t> targets = BroadcastSources(kept, x.shape);
  for (int64_t i = 0; i < x.size(); ++i) {
    Number& total = result.values[targets[i]];
    if (adds) {
      total += x.values[i];
    } else if (std::isnan(x.values[i]) || (largest ? x.values[i] > total : x.values[i] < total)) {
      total = x.values[i];
    }
  }
  for (Number& total : result.values) total /= divisor;
  return result;
}

std::vector<OpModel> ReductionModels() {
  using enum Takes;
  return {Reducing("sum", kNumbers, "sum"), Reducing("mean", kNumbers, "mean"),
          Reducing("max", kAll, "max"),     Reducing("min", kAll, "min"),
          Reducing("all", kBools, "min"),   Reducing("any", kBools, "max"),
          {"sum_to", kNumbers, DrawSumTo},  {"add_n", kNumbers, DrawAddN}};
}

}  // namespace fanfold::kernels::test
