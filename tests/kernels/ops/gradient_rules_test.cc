// Ties, corners, and how gradients travel through a program.

#include <gtest/gtest.h>

#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {
namespace {

class GradientRule : public testing::TestWithParam<DType> {
 protected:
  static Array Row(std::vector<Number> values) { return List(GetParam(), std::move(values)); }
  static Array One(Number value) { return Scalar(GetParam(), value); }
};

TEST_P(GradientRule, ATieGoesToTheFirstOperand) {
  const Arrays operands = {Row({1, 2, 3}), Row({2, 2, 2})};
  const Outcome maximum = EvalGrad("maximum", operands, One(5));
  EXPECT_EQ(maximum[0], Row({0, 5, 5}));
  EXPECT_EQ(maximum[1], Row({5, 0, 0}));
  const Outcome minimum = EvalGrad("minimum", operands, One(5));
  EXPECT_EQ(minimum[0], Row({5, 5, 0}));
  EXPECT_EQ(minimum[1], Row({0, 0, 5}));
}

TEST_P(GradientRule, ClipGivesABoundsGradientToX) {
  const Outcome d = EvalGrad("clip", {Row({0, 1, 2, 3, 4}), One(1), One(3)}, Row({1, 2, 4, 8, 16}));
  EXPECT_EQ(d[0], Row({0, 2, 4, 8, 0}));
  EXPECT_EQ(d[1], One(1));
  EXPECT_EQ(d[2], One(16));
}

TEST_P(GradientRule, CrossedClipBoundsGiveEverythingToLo) {
  const Arrays operands = {Row({0, 2, 4}), One(3), One(1)};
  EXPECT_EQ(Eval("clip", operands), Row({3, 3, 3}));
  EXPECT_EQ(EvalGrad("clip", operands, One(1)), (Outcome{{Row({0, 0, 0}), One(3), One(0)}}));
}

TEST_P(GradientRule, ACornerHasNoSlope) {
  const Array x = Row({-2, -1, 0, 0.5, 1, 6, 7});
  EXPECT_EQ(EvalGrad("relu", {x}, One(1))[0], Row({0, 0, 0, 1, 1, 1, 1}));
  EXPECT_EQ(EvalGrad("relu6", {x}, One(1))[0], Row({0, 0, 0, 1, 1, 0, 0}));
  EXPECT_EQ(EvalGrad("relu_n1_to_1", {x}, One(1))[0], Row({0, 0, 1, 1, 0, 0, 0}));
  EXPECT_EQ(EvalGrad("abs", {x}, One(1))[0], Row({-1, -1, 0, 1, 1, 1, 1}));
  EXPECT_EQ(EvalGrad("add", {x, One(1)}, One(1), {{"activation", std::string("relu6")}}),
            (Outcome{{Row({0, 0, 1, 1, 1, 0, 0}), One(3)}}));
}

TEST_P(GradientRule, AReductionSplitsAmongTies) {
  const Array x = Shaped(GetParam(), {2, 4}, {3, 1, 3, 1, 7, 7, 7, 7});
  EXPECT_EQ(EvalGrad("max", {x}, Row({1, 2}), {{"axes", Shape{1}}})[0],
            Shaped(GetParam(), {2, 4}, {0.5, 0, 0.5, 0, 0.5, 0.5, 0.5, 0.5}));
  EXPECT_EQ(EvalGrad("min", {x}, One(1))[0],
            Shaped(GetParam(), {2, 4}, {0, 0.5, 0, 0.5, 0, 0, 0, 0}));
}

TEST_P(GradientRule, AReductionOfANanHasNanGradients) {
  const Array x = Shaped(GetParam(), {2, 2}, {1, kNan, 1, 2});
  EXPECT_EQ(EvalGrad("max", {x}, One(1), {{"axes", Shape{1}}})[0],
            Shaped(GetParam(), {2, 2}, {kNan, kNan, 0, 1}));
}

TEST_P(GradientRule, PowIsFiniteWhereItsFormulaIsNot) {
  EXPECT_EQ(EvalGrad("pow", {Row({0, 1, -2}), One(0)}, One(1))[0], Row({0, 0, 0}));
  const Outcome d = EvalGrad("pow", {Row({0, -2, 0}), Row({2, 3, 1})}, One(1));
  EXPECT_EQ(d[0], Row({0, 12, 1}));
  EXPECT_EQ(d[1], Row({0, 0, 0}));
}

TEST_P(GradientRule, DivNoNanHasNoSlopeAtAZeroDivisor) {
  const Outcome d = EvalGrad("div_no_nan", {Row({1, kInf, 6}), Row({0, 0, 2})}, One(1));
  EXPECT_EQ(Mismatch(d[0], Row({0, 0, 0.5})), "");
  EXPECT_EQ(Mismatch(d[1], Row({0, 0, -1.5})), "");
}

TEST_P(GradientRule, AMaskSelectsAndNeverMultiplies) {
  const Array wild = Row({kInf, kNan});
  const Array zeros = Row({0, 0});
  for (const char* op : {"relu", "relu6", "relu_n1_to_1"})
    EXPECT_EQ(EvalGrad(op, {Row({-1, -1})}, wild)[0], zeros) << op;
  EXPECT_EQ(EvalGrad("abs", {zeros}, wild)[0], zeros);
  EXPECT_EQ(EvalGrad("maximum", {zeros, One(1)}, wild)[0], zeros);
  EXPECT_EQ(EvalGrad("minimum", {One(-1), zeros}, wild)[1], zeros);
  EXPECT_EQ(EvalGrad("clip", {zeros, One(1), One(2)}, wild)[0], zeros);
  EXPECT_EQ(EvalGrad("where", {Scalar(kBool, 1), zeros, zeros}, wild),
            (Outcome{{std::nullopt, wild, zeros}}));
  EXPECT_EQ(EvalGrad("max", {Row({1, 2})}, One(kInf))[0], Row({0, kInf}));
  EXPECT_EQ(EvalGrad("pow", {Row({2, 2}), One(0)}, wild)[0], zeros);
}

TEST_P(GradientRule, FanOutAddsUp) {
  Request r;
  const Name x = r.Given(Row({1, 2, 3}));
  const Name square = r.Op("mul", {x, x});
  const Name y = r.Op("add_n", {square, r.Op("mul", {square, x}), x, x});
  EXPECT_EQ(Execute(r.Output(r.Grad(y, {x, square, y}))),
            (Outcome{{Row({7, 18, 35}), Row({2, 3, 4}), Row({1, 1, 1})}}));
}

TEST_P(GradientRule, GoesToAnyOrder) {
  Request r;
  const Name x = r.Given(Row({1, 2}));
  Name y = r.Op("pow", {x, r.Plain(Scalar(kI64, 4))});
  for (int order = 0; order < 5; ++order) r.Output({y = r.Grad(y, {x})[0]});
  EXPECT_EQ(Execute(r),
            (Outcome{{Row({4, 32}), Row({12, 48}), Row({24, 48}), Row({24, 24}), Row({0, 0})}}));
}

INSTANTIATE_TEST_SUITE_P(Floats, GradientRule, testing::ValuesIn(kFloatDTypes),
                         [](const auto& test) { return std::string(DTypeName(test.param)); });

TEST(Gradient, EqualValuesKeepTheirOwnGradients) {
  Request r;
  const Name x = r.Given(List(kF32, {3}));
  const Name a = r.Op("neg", {x});
  const Name b = r.Op("neg", {x});
  const Name same = r.Op("reshape", {a}, {{"shape", Shape{1}}});
  const Name y = r.Op("add_n", {a, b, b, same, same, same});
  EXPECT_EQ(Execute(r.Output(r.Grad(y, {a, b, same, x}))),
            (Outcome{{List(kF32, {4}), List(kF32, {2}), List(kF32, {3}), List(kF32, {-6})}}));
}

TEST(Gradient, StopsAtStopGradientIntegersAndUpdates) {
  Request r;
  const Name x = r.Resident(List(kF32, {1.5, 2.5}));
  const Name rounded =
      r.Op("cast", {r.Op("cast", {x}, {DTypeAttribute(kI32)})}, {DTypeAttribute(kF32)});
  const Name y = r.Op("add_n", {r.Op("stop_gradient", {x}), rounded, r.Op("assign_add", {x, x})});
  EXPECT_EQ(Execute(r.Output(r.Grad(r.Op("mul", {x, y}), {x})))[0], List(kF32, {5.5, 9.5}));
}

TEST(Gradient, AnAbsentOneIsZerosToANodeThatUsesIt) {
  Request r;
  const Name x = r.Given(List(kF32, {1, 2}));
  const Name unused = r.Given(List(kF32, {5, 6, 7}));
  const Name absent = r.Grad(r.Op("exp", {x}), {unused})[0];
  EXPECT_EQ(Execute(r.Output({absent, r.Op("add", {absent, unused})})),
            (Outcome{{std::nullopt, List(kF32, {5, 6, 7})}}));
}

TEST(Gradient, FlowsToItsUpstreamAndToPlainNumbers) {
  Request r;
  const Name x = r.Given(List(kF64, {1, 2}));
  const Name upstream = r.Given(List(kF64, {10, 20}));
  const Name scale = r.Plain(Scalar(kI64, 3));
  const Names first = r.Grad(r.Op("mul", {x, scale}), {x, scale}, upstream);
  EXPECT_EQ(Execute(r.Output(first).Output(r.Grad(first[0], {upstream}))),
            (Outcome{{List(kF64, {30, 60}), Scalar(kF64, 50), List(kF64, {3, 3})}}));
}

}  // namespace
}  // namespace fanfold::kernels::test
