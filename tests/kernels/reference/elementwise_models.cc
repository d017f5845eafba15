// The Binary, Masks and Unary rows of the op table.

#include <algorithm>
#include <cmath>
#include <map>

#include "tests/kernels/reference/model.h"
#include "tests/kernels/support/device.h"

namespace fanfold::kernels::test {
namespace {

using Formula = Number (*)(DType dtype, const Number* x);

Number Larger(Number a, Number b) { return std::isnan(a) || std::isnan(b) ? kNan : std::max(a, b); }
Number Smaller(Number a, Number b) { return -Larger(-a, -b); }
Number Minus(DType dtype, Number a, Number b) { return Plus(dtype, a, Times(dtype, b, -1)); }

Number Quotient(DType dtype, const Number* x) {
  if (IsFloat(dtype)) return x[0] / x[1];
  return Wrap(dtype, __int128{static_cast<int64_t>(x[0])} / static_cast<int64_t>(x[1]));
}

Number PythonModulo(DType /*dtype*/, const Number* x) {
  const Number remainder = std::fmod(x[0], x[1]);
  return remainder != 0 && (remainder < 0) != (x[1] < 0) ? remainder + x[1] : remainder;
}

Number PythonFloorDivide(DType dtype, const Number* x) {
  if (x[1] == 0) return x[0] / x[1];
  const Number remainder = std::fmod(x[0], x[1]);
  const int lower = remainder != 0 && (remainder < 0) != (x[1] < 0) ? 1 : 0;
  return (IsFloat(dtype) ? std::round((x[0] - remainder) / x[1]) : Quotient(dtype, x)) - lower;
}

Number RepeatedProduct(DType dtype, const Number* x) {
  if (IsFloat(dtype)) return std::pow(x[0], x[1]);
  Number product = 1;
  for (int i = 0; i < x[1]; ++i) product = Times(dtype, product, x[0]);
  return product;
}

Number Activate(std::string_view activation, Number x) {
  if (activation == "relu") return Larger(x, 0);
  if (activation == "relu6") return Smaller(Larger(x, 0), 6);
  if (activation == "relu_n1_to_1") return Smaller(Larger(x, -1), 1);
  return activation == "tanh" ? std::tanh(x) : x;
}

// Keeps integer operands valid, and smooth ones where the op has a derivative.
void RestrictToDomain(const std::string& op, const Draw& draw, Arrays& operands) {
  if (IsInteger(draw.dtype) && (op == "div" || op == "floor_div" || op == "floor_mod"))
    std::ranges::replace(operands[1].values, 0, 3);
  if (IsInteger(draw.dtype) && op == "pow") {
    for (Number& exponent : operands[1].values) exponent = std::fmod(std::fabs(exponent), 70);
  }
  if (draw.style == Style::kSmooth &&
      (op == "pow" || op.starts_with("log") || op.ends_with("sqrt"))) {
    for (Number& x : operands[0].values) x = std::fabs(x);
  }
}

// In ulps of float32 or float64. CUDA documents wider bounds for pow and exp, from the rounded
// result.
Tolerance ToleranceOf(const std::string& op, DType dtype) {
  static const std::map<std::string, Number> kUlps = {{"pow", TestsCuda() ? 4.5 : 1},
                                                      {"floor_div", 2},
                                                      {"squared_difference", 3},
                                                      {"rsqrt", 2},
                                                      {"exp", TestsCuda() ? 2.5 : 2},
                                                      {"log", 4},
                                                      {"tanh", 5},
                                                      {"log1p", 4},
                                                      {"expm1", 4},
                                                      {"sin", 4},
                                                      {"cos", 4},
                                                      {"erf", 4},
                                                      {"softplus", 6},
                                                      {"sigmoid", 4}};
  if (!kUlps.contains(op)) return {};
  // Where a sigmoid is subnormal, exp(-x) overflows and it gives 0.
  const Number smallest = op == "sigmoid" ? Ulp(dtype, 0) / Ulp(dtype, 1) : 0;
  return {ElementBytes(dtype) == 2 ? 0.51 : kUlps.at(op), 2 * smallest / Ulp(dtype, 1)};
}

OpModel Pointwise(const std::string& op, int arity, Takes takes, Formula formula) {
  const bool compares =
      op.starts_with("less") || op.starts_with("greater") || op.ends_with("equal");
  const auto draw_case = [=](const Draw& draw) {
    const Shape shape = draw.AnyShape();
    OpCase use{.tolerance = ToleranceOf(op, draw.dtype)};
    for (int i = 0; i < arity; ++i)
      use.operands.push_back(draw.Data(arity == 1 ? shape : PickBroadcastable(shape)));
    if (op == "where") use.operands[0] = PickArray(kBool, use.operands[0].shape, draw.style);
    RestrictToDomain(op, draw, use.operands);
    std::string activation = "none";
    if ((op == "add" || op == "sub" || op == "mul" || op == "div") && OneIn(2)) {
      activation = PickFrom(
          {"none", "relu", "relu6", "relu_n1_to_1", IsFloat(draw.dtype) ? "tanh" : "relu"});
      use.attributes.push_back({"activation", activation});
      use.tolerance = ToleranceOf(activation, draw.dtype);
    }
    use.reference = [=, dtype = draw.dtype](const Arrays& operands) {
      return Arrays{ReferenceMap(operands, compares ? kBool : dtype, [&](const Number* x) {
        return Activate(activation, formula(dtype, x));
      })};
    };
    return use;
  };
  return {op, takes, draw_case, !compares && op != "floor_div" && op != "stop_gradient"};
}

OpCase DrawSilu(const Draw& draw) {
  const auto silu = [](const Number* x) { return *x / (1 + std::exp(-*x)); };
  return {{draw.Addends(draw.AnyShape())},
          {},
          [=](const Arrays& x) { return Arrays{ReferenceMap(x, x[0].dtype, silu)}; },
          {5}};
}

OpCase DrawGelu(const Draw& draw) {
  const bool approximate = OneIn(2);
  const auto gelu = [=](const Number* x) {
    const Number inner = std::sqrt(2 / std::acos(-1.0L)) * (*x + 0.044715L * *x * *x * *x);
    return *x / 2 * (1 + (approximate ? std::tanh(inner) : std::erf(*x / std::sqrt(2.0L))));
  };
  return {{draw.Addends(draw.AnyShape())},
          {{"approximate", std::string(approximate ? "tanh" : "none")}},
          [=](const Arrays& x) { return Arrays{ReferenceMap(x, x[0].dtype, gelu)}; },
          {4, 1}};
}

OpCase DrawCast(const Draw& draw) {
  const DType to = draw.style == Style::kSmooth ? PickFrom(kFloatDTypes) : PickFrom(kAllDTypes);
  return {{draw.Data(draw.AnyShape())},
          {DTypeAttribute(to)},
          [=](const Arrays& x) { return Arrays{ReferenceCast(x[0], to)}; },
          {0.5}};
}

}  // namespace

Array ReferenceCast(const Array& x, DType dtype) {
  return ReferenceMap({x}, dtype, [&](const Number* element) -> Number {
    if (dtype == kBool) return *element != 0 ? 1 : 0;
    if (IsFloat(dtype)) return *element;
    if (!IsFloat(x.dtype)) return Wrap(dtype, static_cast<int64_t>(*element));
    if (std::isnan(*element)) return 0;
    return std::clamp(std::trunc(*element), Lowest(dtype), Highest(dtype));
  });
}

std::vector<OpModel> ElementwiseModels() {
  using enum Takes;
  using X = const Number*;
  return {
      Pointwise("add", 2, kNumbers, [](DType t, X x) { return Plus(t, x[0], x[1]); }),
      Pointwise("sub", 2, kNumbers, [](DType t, X x) { return Minus(t, x[0], x[1]); }),
      Pointwise("mul", 2, kNumbers, [](DType t, X x) { return Times(t, x[0], x[1]); }),
      Pointwise("div", 2, kNumbers, Quotient),
      Pointwise("div_no_nan", 2, kNumbers,
                [](DType t, X x) { return x[1] == 0 ? 0 : Quotient(t, x); }),
      Pointwise("pow", 2, kNumbers, RepeatedProduct),
      Pointwise("maximum", 2, kNumbers, [](DType, X x) { return Larger(x[0], x[1]); }),
      Pointwise("minimum", 2, kNumbers, [](DType, X x) { return Smaller(x[0], x[1]); }),
      Pointwise("squared_difference", 2, kNumbers,
                [](DType t, X x) { return Times(t, Minus(t, x[0], x[1]), Minus(t, x[0], x[1])); }),
      Pointwise("floor_div", 2, kNumbers, PythonFloorDivide),
      Pointwise("floor_mod", 2, kNumbers, PythonModulo),
      Pointwise("less", 2, kAll, [](DType, X x) -> Number { return x[0] < x[1]; }),
      Pointwise("less_equal", 2, kAll, [](DType, X x) -> Number { return x[0] <= x[1]; }),
      Pointwise("greater", 2, kAll, [](DType, X x) -> Number { return x[0] > x[1]; }),
      Pointwise("greater_equal", 2, kAll, [](DType, X x) -> Number { return x[0] >= x[1]; }),
      Pointwise("equal", 2, kAll, [](DType, X x) -> Number { return x[0] == x[1]; }),
      Pointwise("not_equal", 2, kAll, [](DType, X x) -> Number { return x[0] != x[1]; }),
      Pointwise("logical_and", 2, kBools, [](DType, X x) { return x[0] * x[1]; }),
      Pointwise("logical_or", 2, kBools, [](DType, X x) -> Number { return x[0] + x[1] > 0; }),
      Pointwise("logical_not", 1, kBools, [](DType, X x) { return 1 - *x; }),
      Pointwise("where", 3, kAll, [](DType, X x) { return x[0] != 0 ? x[1] : x[2]; }),
      Pointwise("clip", 3, kNumbers, [](DType, X x) { return Larger(Smaller(x[0], x[2]), x[1]); }),
      Pointwise("neg", 1, kNumbers, [](DType t, X x) { return Times(t, *x, -1); }),
      Pointwise("abs", 1, kNumbers, [](DType t, X x) { return Times(t, *x, *x < 0 ? -1 : 1); }),
      Pointwise("square", 1, kNumbers, [](DType t, X x) { return Times(t, *x, *x); }),
      Pointwise("sqrt", 1, kFloats, [](DType, X x) { return std::sqrt(*x); }),
      Pointwise("rsqrt", 1, kFloats, [](DType, X x) { return 1 / std::sqrt(*x); }),
      Pointwise("exp", 1, kFloats, [](DType, X x) { return std::exp(*x); }),
      Pointwise("log", 1, kFloats, [](DType, X x) { return std::log(*x); }),
      Pointwise("tanh", 1, kFloats, [](DType, X x) { return std::tanh(*x); }),
      Pointwise("sigmoid", 1, kFloats, [](DType, X x) { return 1 / (1 + std::exp(-*x)); }),
      Pointwise("log1p", 1, kFloats, [](DType, X x) { return std::log1p(*x); }),
      Pointwise("expm1", 1, kFloats, [](DType, X x) { return std::expm1(*x); }),
      Pointwise("sin", 1, kFloats, [](DType, X x) { return std::sin(*x); }),
      Pointwise("cos", 1, kFloats, [](DType, X x) { return std::cos(*x); }),
      Pointwise("erf", 1, kFloats, [](DType, X x) { return std::erf(*x); }),
      Pointwise("floor", 1, kNumbers, [](DType, X x) { return std::floor(*x); }),
      Pointwise("sign", 1, kNumbers, [](DType, X x) { return *x > 0 ? 1 : (*x < 0 ? -1 : *x); }),
      Pointwise("softplus", 1, kFloats,
                [](DType, X x) { return *x > 99 ? *x : std::log1p(std::exp(*x)); }),
      {"silu", kFloats, DrawSilu},
      {"gelu", kFloats, DrawGelu},
      Pointwise("relu", 1, kNumbers, [](DType, X x) { return Activate("relu", *x); }),
      Pointwise("relu6", 1, kNumbers, [](DType, X x) { return Activate("relu6", *x); }),
      Pointwise("relu_n1_to_1", 1, kNumbers,
                [](DType, X x) { return Activate("relu_n1_to_1", *x); }),
      Pointwise("stop_gradient", 1, kAll, [](DType, X x) { return *x; }),
      {"cast", kAll, DrawCast},
  };
}

}  // namespace fanfold::kernels::test
