// The numerical promises for floats, on every instruction set.

#include <gtest/gtest.h>

#include <cmath>

#include "tests/kernels/reference/model.h"
#include "tests/kernels/support/device.h"

namespace fanfold::kernels::test {
namespace {

void ExpectOnEveryTarget(const Request& request, const Array& expected) {
  OnEveryTarget([&] {
    const Array actual = Execute(request)[0];
    EXPECT_TRUE(actual == expected) << Mismatch(actual, expected, {0}) << request << "\n" << actual;
  });
}

void ExpectWithin(const Request& request, const Array& expected, Tolerance tolerance) {
  OnEveryTarget([&] {
    EXPECT_EQ(Mismatch(Execute(request)[0], expected, tolerance), "")
        << request.program.nodes[0].op;
  });
}

Array EveryValue(DType dtype) {
  Array all{dtype, {1 << 16}};
  for (int bits = 0; bits < 1 << 16; ++bits) all.values.push_back(FromBits(dtype, bits));
  return all;
}

// Each midpoint between neighbours of `narrow`, and the values of `wide` on either side of it.
Array AroundEveryMidpoint(DType narrow, DType wide) {
  std::vector<Number> values = {kInf, -kInf, kNan, Highest(wide), Ulp(wide, 0), -0.0};
  for (Number value : EveryValue(narrow).values) {
    if (!std::isfinite(value)) continue;
    const Number middle = value + std::copysign(Ulp(narrow, value) / 2, value);
    for (int side : {-1, 0, 1}) values.push_back(middle + side * Ulp(wide, middle));
  }
  return List(wide, std::move(values));
}

TEST(SixteenBits, EveryValueWidensExactlyAndComesBack) {
  for (DType dtype : {kF16, kBF16}) {
    const Array all = EveryValue(dtype);
    for (DType to : kAllDTypes) {
      ExpectOnEveryTarget(OneOp("cast", {all}, {DTypeAttribute(to)}),
                          Shaped(to, all.shape, ReferenceCast(all, to).values));
    }
    ExpectOnEveryTarget(OneOp("mul", {all, Scalar(dtype, 1)}), all);
  }
}

TEST(SixteenBits, EveryMidpointRoundsOnceToEven) {
  for (DType narrow : {kF16, kBF16}) {
    for (DType wide : {kF32, kF64}) {
      const Array x = AroundEveryMidpoint(narrow, wide);
      ExpectOnEveryTarget(OneOp("cast", {x}, {DTypeAttribute(narrow)}), List(narrow, x.values));
    }
  }
}

TEST(SixteenBits, LargeIntegersRoundOnce) {
  for (DType from : {kI32, kI64}) {
    std::vector<Number> values;
    for (Number power = 512; power < Highest(from); power *= 2) {
      for (int side : {-1, 0, 1}) {
        for (Number middle : {power * 257 / 256, power * 259 / 256})
          values.insert(values.end(), {middle + side, -middle - side});
      }
    }
    ExpectOnEveryTarget(OneOp("cast", {List(from, values)}, {DTypeAttribute(kBF16)}),
                        List(kBF16, values));
  }
}

// (x + tiny) - x, with `between` applied to the sum.
Request LoseTiny(DType dtype, const std::function<Name(Request&, const Name&)>& between) {
  Request r;
  const Name x = r.Resident(Full(dtype, {1, 1}, 1));
  const Name sum = r.Op("add", {x, r.Given(Scalar(dtype, 0x1p-13))});
  return r.Output({r.Op("sub", {between(r, sum), x})});
}

TEST(SixteenBits, IntermediatesRoundOnlyAtACastAMatmulOperandOrAnUpdate) {
  for (DType dtype : {kF16, kBF16}) {
    const auto expect = [&](Number left,
                            const std::function<Name(Request&, const Name&)>& between) {
      for (bool optimize : {true, false})
        EXPECT_EQ(Execute(LoseTiny(dtype, between), {optimize})[0], Full(dtype, {1, 1}, left));
    };
    expect(0x1p-13, [](Request&, const Name& sum) { return sum; });
    expect(0x1p-13, [](Request& r, const Name& sum) { return r.Op("max", {sum}); });
    expect(0, [&](Request& r, const Name& sum) {
      return r.Op("cast", {sum}, {DTypeAttribute(dtype)});
    });
    expect(0, [](Request& r, const Name& sum) { return r.Op("matmul", {sum, "i0"}); });
    expect(0, [](Request& r, const Name& sum) { return r.Op("assign", {"i0", sum}); });
  }
}

// 1, half an ulp, and a speck that any second rounding would lose.
TEST(Sums, RoundOnce) {
  for (DType dtype : {kF32, kF16, kBF16}) {
    const Number half_ulp = Ulp(dtype, 64) / 2;
    const Array x = List(dtype, {64, half_ulp, dtype == kF32 ? 0x1p-40 : 0x1p-24, 0});
    const Number up = 64 + 2 * half_ulp;
    ExpectOnEveryTarget(OneOp("sum", {x}), Scalar(dtype, up));
    ExpectOnEveryTarget(OneOp("mean", {x}), Scalar(dtype, up / 4));
    ExpectOnEveryTarget(OneOp("sum_to", {x}, {{"shape", Shape{1}}}), List(dtype, {up}));
    ExpectOnEveryTarget(OneOp("segment_sum", {x, Full(kI32, {4}, 0)}, {{"num_segments", 1.0}}),
                        List(dtype, {up}));
    for (size_t count : {4, 40}) {
      Arrays addends(count, Scalar(dtype, 0));
      for (int i = 0; i < 3; ++i) addends[i * count / 3] = Scalar(dtype, x.values[i]);
      ExpectOnEveryTarget(OneOp("add_n", addends), Scalar(dtype, up));
    }
    Request r;
    const Name bias = r.Given(Scalar(dtype, 0));
    const Name y = r.Op("add", {r.Given(Full(dtype, {4}, 0)), bias});
    ExpectOnEveryTarget(r.Output(r.Grad(y, {bias}, r.Given(x))), Scalar(dtype, up));
  }
}

TEST(Sums, OfFloat32AccumulateInFloat64AlongAnyAxis) {
  ExpectOnEveryTarget(OneOp("sum", {List(kF32, {1e8, 1, -1e8, 1})}), Scalar(kF32, 2));
  for (const Shape& shape : {Shape{3, 5, 4001}, {4001, 7, 3}, {130, 4, 131}}) {
    Array x = Noise(kF32, shape, Style::kCoarse, 1);
    for (int64_t i = 0; i < x.size(); i += 7) x.values[i] *= 0x1p30;
    for (int axis = 0; axis < 3; ++axis) {
      Shape kept = shape;
      kept[axis] = 1;
      ExpectWithin(OneOp("sum_to", {x}, {{"shape", kept}}), ReferenceReduce("sum", x, kept), {0.5});
    }
  }
}

// Added one after another, these would be thousands of ulps out.
TEST(Sums, OfFloat64ArePairwise) {
  const std::vector<std::pair<Shape, Shape>> cases = {{{500'000}, {1}},
                                                      {{200'000, 3}, {1, 3}},
                                                      {{3, 200'000}, {3, 1}},
                                                      {{8'000, 70}, {1, 70}},
                                                      {{3'000, 300}, {1, 300}},
                                                      {{400, 2, 700}, {1, 2, 1}},
                                                      {{70'000, 3, 2}, {1, 3, 1}},
                                                      {{300, 2, 300, 2}, {1, 2, 1, 2}}};
  for (const auto& [shape, kept] : cases) {
    const Array x = Full(kF64, shape, 0.1);
    const Number count = ElementCount(shape) / static_cast<Number>(ElementCount(kept));
    SCOPED_TRACE(FormatShape(shape));
    ExpectWithin(OneOp("sum_to", {x}, {{"shape", kept}}), Full(kF64, kept, x.values[0] * count),
                 {48});
  }
}

TEST(Sums, AMeanDividesBeforeItNarrows) {
  for (DType dtype : {kF32, kF16, kBF16})
    ExpectOnEveryTarget(OneOp("mean", {Full(dtype, {99}, Highest(dtype))}),
                        Scalar(dtype, Highest(dtype)));
}

TEST(Sums, MatmulAccumulatesInAtLeastFloat32) {
  for (DType dtype : {kF16, kBF16}) {
    ExpectOnEveryTarget(OneOp("matmul", {Full(dtype, {1, 8192}, 1), Full(dtype, {8192, 2}, 1)}),
                        Full(dtype, {1, 2}, 8192));
  }
  const Array fine = Full(kF32, {9, 1}, 1 + 0x1p-23);
  ExpectOnEveryTarget(OneOp("matmul", {fine, Full(kF32, {1, 1}, 1)}), fine);
}

TEST(Sums, RepeatedIndicesAddInInputOrder) {
  const Array table = List(kF64, {0x1p53, 0});
  const Array indices = Shaped(kI64, {7, 1}, {0, 1, 0, 1, 0, 1, 1});
  const Array updates = List(kF64, {1, 1, 1, 1, -0x1p53, 0x1p53, -0x1p53});
  ExpectOnEveryTarget(OneOp("scatter_nd_add", {table, indices, updates}), List(kF64, {0, 2}));
}

TEST(SpecialValues, FollowIeee754) {
  for (DType dtype : kFloatDTypes) {
    const auto expect = [&](const char* op, const std::vector<std::vector<Number>>& operands,
                            const std::vector<Number>& result) {
      Arrays arrays;
      for (const std::vector<Number>& values : operands) arrays.push_back(List(dtype, values));
      ExpectOnEveryTarget(OneOp(op, arrays), List(dtype, result));
    };
    const std::vector<Number> x = {kNan, kInf, -kInf, 0.0, -0.0};
    expect("neg", {x}, {kNan, -kInf, kInf, -0.0, 0.0});
    expect("abs", {x}, {kNan, kInf, kInf, 0, 0});
    expect("sqrt", {x}, {kNan, kInf, kNan, 0.0, -0.0});
    expect("rsqrt", {x}, {kNan, 0, kNan, kInf, -kInf});
    expect("exp", {x}, {kNan, kInf, 0, 1, 1});
    expect("log", {x}, {kNan, kInf, kNan, -kInf, -kInf});
    expect("tanh", {x}, {kNan, 1, -1, 0.0, -0.0});
    expect("sigmoid", {x}, {kNan, 1, 0, 0.5, 0.5});
    expect("relu", {x}, {kNan, kInf, 0, 0, 0});
    expect("relu6", {x}, {kNan, 6, 0, 0, 0});
    expect("sub", {x, x}, {kNan, kNan, kNan, 0, 0});
    expect("mul", {x, {-0.0}}, {kNan, kNan, kNan, -0.0, 0.0});
    expect("div", {{1}, x}, {kNan, 0.0, -0.0, kInf, -kInf});
    expect("div_no_nan", {x, {-0.0}}, {0, 0, 0, 0, 0});
    expect("pow", {x, {0}}, {1, 1, 1, 1, 1});
    expect("floor_div", {{-1}, x}, {kNan, -1, 0, -kInf, kInf});
    expect("floor_mod", {{-1}, x}, {kNan, kInf, -1, kNan, kNan});
    expect("floor_mod", {{4, -4}, {-2, 2}}, {-0.0, 0.0});
    for (const char* op : {"maximum", "minimum"})
      expect(op, {{kNan, 1, kNan}, {1, kNan, kInf}}, {kNan, kNan, kNan});
    expect("log_softmax", {{30000, -kInf, 0}}, {0, -kInf, -30000});
  }
  ExpectOnEveryTarget(OneOp("floor_div", {Scalar(kF64, 1), Scalar(kF64, 0.1)}), Scalar(kF64, 9));
}

// Just below a multiple, the quotient rounds up to an integer that is one too large.
TEST(SpecialValues, RemaindersAreExactBesideEveryMultiple) {
  for (DType dtype : {kF32, kF64}) {
    const Array divisors = Noise(dtype, {3 * 64 * 16}, Style::kSmooth, 1);
    Array dividends = divisors, remainders = divisors;
    for (int i = 0; i < divisors.size(); ++i) {
      const Number b = divisors.values[i];
      const Number multiple = Round(dtype, b * (std::floor(std::ldexp(1.37L, i / 48)) + i % 5));
      dividends.values[i] = Round(dtype, multiple + (i % 3 - 1) * Ulp(dtype, multiple));
      remainders.values[i] = std::fmod(dividends.values[i], b);
    }
    ExpectOnEveryTarget(OneOp("floor_mod", {dividends, divisors}), remainders);
  }
}

// Row i has its NaN in column i, so that every lane, interleaved tile and tail holds one.
TEST(SpecialValues, ANanAnywhereReachesAReduction) {
  for (DType dtype : kFloatDTypes) {
    for (int64_t size : {3, 37, 300}) {
      Array x = Noise(dtype, {size, size}, Style::kCoarse, size);
      for (int64_t i = 0; i < size; ++i) x.values[i * size + i] = kNan;
      for (const char* op : {"max", "min", "sum"}) {
        for (int64_t axis : {0, 1})
          ExpectOnEveryTarget(OneOp(op, {x}, {{"axes", axis}}), Full(dtype, {size}, kNan));
      }
    }
    ExpectOnEveryTarget(OneOp("argmax", {List(dtype, {1, kInf, kNan, kNan})}), Scalar(kI64, 2));
  }
}

TEST(SpecialValues, EmptyReductionsGiveTheirIdentities) {
  for (DType dtype : kFloatDTypes) {
    const Array empty = Full(dtype, {0, 2}, 0);
    for (auto [op, result] :
         {std::pair{"sum", 0.0L}, {"mean", kNan}, {"max", -kInf}, {"min", kInf}}) {
      EXPECT_EQ(Eval(op, {empty}, {{"axes", Shape{0}}}), Full(dtype, {2}, result)) << op;
      EXPECT_EQ(Eval(op, {List(dtype, {1, 2})}, {{"axes", Shape{}}}), List(dtype, {1, 2})) << op;
    }
  }
}

// Points all over the dtype's range, and densely where the function overflows, turns subnormal or
// changes its method.
Array Sweep(DType dtype, const std::vector<std::pair<Number, Number>>& ranges) {
  if (ElementBytes(dtype) == 2) return EveryValue(dtype);
  std::vector<Number> values = Noise(dtype, {40'000}, Style::kWild, 1).values;
  for (Number tiny = Ulp(dtype, 0); tiny < Highest(dtype); tiny *= 2)
    values.insert(values.end(), {tiny, -tiny, 1.7L * tiny, 1 + tiny, 1 - tiny});
  for (const auto& [low, high] : ranges) {
    for (int i = 0; i <= 5'000; ++i) values.push_back(low + (high - low) * i / 5'000);
  }
  for (Number edge : {std::log(Highest(dtype)), std::log(Ulp(dtype, 0) / 2)}) {
    for (int i = -20; i <= 20; ++i) values.push_back(edge + i * Ulp(dtype, edge));
  }
  return List(dtype, std::move(values));
}

void ExpectLikeLibm(const char* op, Number (*function)(Number), Number ulps) {
  for (DType dtype : kFloatDTypes) {
    const Number top = std::log(Highest(dtype));
    const Number bottom = std::log(Ulp(dtype, 0));
    const Array x = Sweep(
        dtype, {{-2, 2}, {-20, 20}, {bottom - 9, top + 9}, {bottom - 2, -top}, {top - 1, top + 1}});
    ExpectWithin(OneOp(op, {x}),
                 ReferenceMap({x}, dtype, [&](const Number* e) { return function(*e); }),
                 {ElementBytes(dtype) == 2 ? 0.501 : ulps});
  }
}

TEST(Libm, Exp) { ExpectLikeLibm("exp", expl, TestsCuda() ? 2.5 : 1.5); }
TEST(Libm, Log) { ExpectLikeLibm("log", logl, 4); }
TEST(Libm, Tanh) { ExpectLikeLibm("tanh", tanhl, 4); }
TEST(Libm, Log1p) { ExpectLikeLibm("log1p", log1pl, 4); }
TEST(Libm, Expm1) { ExpectLikeLibm("expm1", expm1l, 4); }
TEST(Libm, Erf) { ExpectLikeLibm("erf", erfl, 4); }
TEST(Libm, Sin) { ExpectLikeLibm("sin", sinl, 4); }
TEST(Libm, Cos) { ExpectLikeLibm("cos", cosl, 4); }
TEST(Libm, Floor) { ExpectLikeLibm("floor", floorl, 0); }

TEST(Libm, Softplus) {
  ExpectLikeLibm(
      "softplus", [](Number x) { return x > 99 ? x : std::log1p(std::exp(x)); }, 6);
}

TEST(Libm, SmallWholePowersAndTheirGradientsAreExact) {
  for (DType dtype : {kF32, kF64}) {
    Request r;
    const Name x = r.Given(Full(dtype, {5}, 3));
    const Name y = r.Op("pow", {x, r.Given(List(dtype, {0, 1, 2, 3, 4}))});
    r.Output({y}).Output(r.Grad(r.Op("sum", {y}), {x}));
    const Outcome outcome = Execute(r);
    EXPECT_EQ(outcome.outputs[0], List(dtype, {1, 3, 9, 27, 81}));
    EXPECT_EQ(outcome.outputs[1], List(dtype, {0, 1, 6, 27, 108}));
  }
}

TEST(Libm, WholeAndHalfPowersAreWithinAnUlp) {
  for (DType dtype : {kF32, kF64}) {
    Array x = Sweep(dtype, {{-3, 3}});
    x.values.insert(x.values.end(), {0.0, -0.0, kInf, -kInf, kNan});
    x.shape = {x.size()};
    for (int halves = -9; halves <= 9; ++halves) {
      SCOPED_TRACE(halves);
      const Number y = halves / 2.0L;
      ExpectWithin(OneOp("pow", {x, Scalar(dtype, y)}),
                   ReferenceMap({x}, dtype, [&](const Number* e) { return std::pow(*e, y); }),
                   {TestsCuda() ? 4.5 : 1});
    }
  }
}

TEST(Libm, Sqrt) { ExpectLikeLibm("sqrt", sqrtl, 0.501); }

}  // namespace
}  // namespace fanfold::kernels::test
