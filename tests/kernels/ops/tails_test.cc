// Gradients and log_softmax keep their relative accuracy where a result has rounded to its limit.
// The references are closed forms in extended precision, written so that nothing cancels.

#include <gmock/gmock.h>

#include <cmath>

#include "tests/kernels/support/device.h"
#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {
namespace {

Number SechSquared(Number x) { return 1 / (std::cosh(x) * std::cosh(x)); }

// A result below the normal numbers may lose its last bits.
Tolerance TailTolerance(DType dtype, Number ulps) {
  return {ulps, 16 * Ulp(dtype, 0) / Ulp(dtype, 1)};
}

Array Magnitudes(DType dtype, bool both_signs) {
  std::vector<Number> values;
  for (Number x :
       {1e-12, 1e-7, 1e-3, 0.3, 1.0, 2.5, 6.0, 9.0, 13.0, 17.0, 20.0, 30.0, 40.0, 80.0}) {
    values.push_back(x);
    if (both_signs) values.push_back(-x);
  }
  return List(dtype, values);
}

struct Slopes {
  const char* op;
  bool both_signs;
  Number (*first)(Number);
  Number (*second)(Number);
};

TEST(Tails, TheFirstTwoDerivativesOfEverySmoothUnaryOp) {
  const Slopes table[] = {
      {"sigmoid", true, [](Number x) { return SechSquared(x / 2) / 4; },
       [](Number x) { return -std::tanh(x / 2) * SechSquared(x / 2) / 4; }},
      {"tanh", true, SechSquared, [](Number x) { return -2 * std::tanh(x) * SechSquared(x); }},
      {"exp", true, expl, expl},
      {"square", true, [](Number x) { return 2 * x; }, [](Number) { return 2.0L; }},
      {"log", false, [](Number x) { return 1 / x; }, [](Number x) { return -1 / (x * x); }},
      {"sqrt", false, [](Number x) { return 0.5L / std::sqrt(x); },
       [](Number x) { return -0.25L * std::pow(x, -1.5L); }},
      {"rsqrt", false, [](Number x) { return -0.5L * std::pow(x, -1.5L); },
       [](Number x) { return 0.75L * std::pow(x, -2.5L); }}};
  for (const Slopes& slopes : table) {
    for (DType dtype : {kF32, kF64}) {
      const Array x = Magnitudes(dtype, slopes.both_signs);
      Request r;
      const Name input = r.Given(x);
      const Name first = r.Grad(r.Op(slopes.op, {input}), {input})[0];
      r.Output({first, r.Grad(first, {input})[0]});
      Arrays expected = {x, x};
      for (Number& value : expected[0].values) value = slopes.first(value);
      for (Number& value : expected[1].values) value = slopes.second(value);
      OnEveryTarget([&] {
        const Outcome outcome = Execute(r);
        EXPECT_EQ(Mismatch(outcome[0], expected[0], TailTolerance(dtype, 8)), "") << slopes.op;
        EXPECT_EQ(Mismatch(outcome[1], expected[1], TailTolerance(dtype, 16)), "") << slopes.op;
      });
    }
  }
}

TEST(Tails, TheSlopesOfSigmoidAndTanhAtTheEnds) {
  const Array one = Scalar(kF32, 1);
  EXPECT_NEAR(EvalGrad("sigmoid", {Scalar(kF32, 20)}, one)[0].values[0], 2.0611536e-9, 1e-15);
  const Outcome activated =
      EvalGrad("add", {Scalar(kF32, 9), one}, one, {{"activation", std::string("tanh")}});
  EXPECT_NEAR(activated[0].values[0], SechSquared(10), 1e-14);
  const Array ends = List(kF32, {0, kInf, -kInf, Highest(kF32), kNan});
  EXPECT_EQ(EvalGrad("sigmoid", {ends}, one)[0], List(kF32, {0.25, 0, 0, 0, kNan}));
  EXPECT_EQ(EvalGrad("tanh", {ends}, one)[0], List(kF32, {1, 0, 0, 0, kNan}));
}

// These use their result too, which loses nothing that the gradient needs.
TEST(Tails, TheGradientsOfDivAndPow) {
  const Array x = Magnitudes(kF32, false), y = Full(kF32, x.shape, 2.5);
  const auto expect = [&](const Array& actual, Number (*slope)(Number)) {
    Array expected = x;
    for (Number& value : expected.values) value = slope(value);
    EXPECT_EQ(Mismatch(actual, expected, TailTolerance(kF32, 10)), "");
  };
  for (const char* op : {"div", "div_no_nan"})
    expect(EvalGrad(op, {y, x}, Scalar(kF32, 1))[1], [](Number b) { return -2.5L / (b * b); });
  const Outcome power = EvalGrad("pow", {x, y}, Scalar(kF32, 1));
  expect(power[0], [](Number a) { return 2.5L * std::pow(a, 1.5L); });
  expect(power[1], [](Number a) { return std::pow(a, 2.5L) * std::log(a); });
}

TEST(Tails, LogSoftmaxAndItsGradientWhereOneElementDominates) {
  EXPECT_NEAR(Eval("log_softmax", {List(kF32, {20, 0})}).values[0], -2.0611536e-9, 1e-15);
  for (DType dtype : {kF32, kF64}) {
    for (Number gap : {0.0, 0.5, 3.0, 10.0, 20.0, 50.0, 80.0}) {
      SCOPED_TRACE(gap);
      const Array x = List(dtype, {1 - gap, 1, -gap});
      const Number low = std::exp(-gap), lower = std::exp(-gap - 1), rest = low + lower;
      const Number log_sum = std::log1p(rest);
      EXPECT_EQ(Mismatch(Eval("log_softmax", {x}),
                         {dtype, {3}, {-gap - log_sum, -log_sum, -gap - 1 - log_sum}}, {8}),
                "");
      // A softmax is the exponential of a rounded logarithm, so its error grows with the gap.
      const Array slopes = {
          dtype, {3}, {-low / (1 + rest), rest / (1 + rest), -lower / (1 + rest)}};
      EXPECT_EQ(
          Mismatch(EvalGrad("log_softmax", {x}, List(dtype, {0, 1, 0}))[0], slopes, {16 + 2 * gap}),
          "");
    }
  }
}

TEST(Tails, LogSoftmaxKeepsASmallUpstreamBesideTheDominantOne) {
  const Number small = 0x1p-30, tail = 1 / (1 + std::exp(50.0L));
  const Array slopes = {kF32, {2}, {tail - small, small - tail}};
  EXPECT_EQ(Mismatch(EvalGrad("log_softmax", {List(kF32, {50, 0})}, List(kF32, {1, small}))[0],
                     slopes, {2}),
            "");
}

}  // namespace
}  // namespace fanfold::kernels::test
