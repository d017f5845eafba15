#include <cmath>

#include "tests/client/cpp/helpers.h"

namespace fanfold::test {
namespace {

FANFOLD_OVER_EACH_TRANSPORT(Programs);

TEST_P(Programs, OperatorsTakeValuesNumbersAndTensors) {
  Program p;
  const Value x = p.Input("x");
  p.Output("y", -(1 - x * Floats({2}, {2, 3})) / 4 + x);
  p.Output("x", x);
  const Result result = client_.Run(p, {{"x", Floats({2}, {1, 2})}});
  EXPECT_THAT(result.names, ElementsAre("y", "x"));
  EXPECT_THAT(Values(result["y"]), ElementsAre(1.25, 3.25));
  EXPECT_THAT(Values(result["x"]), ElementsAre(1, 2));
  EXPECT_FAILS(result["z"], kInvalidArgument, "[y, x]");
}

TEST_P(Programs, ValuesCompareWithNumbersOnEitherSide) {
  Program p;
  const Value x = p.Input("x");
  int count = 0;
  for (const Value& mask : {x < 2, x <= 2, 2 < x, x >= 2, x == 2, 2 != x})
    p.Output(std::to_string(count++), mask);
  std::vector<std::vector<double>> masks;
  for (const Tensor& mask : client_.Run(p, {{"x", Tensor({3}, {1.F, 2.F, 3.F})}}).outputs)
    masks.push_back(Values(mask));
  const std::vector<std::vector<double>> expected = {{1, 0, 0}, {1, 1, 0}, {0, 0, 1},
                                                     {0, 1, 1}, {0, 1, 0}, {1, 0, 1}};
  EXPECT_EQ(masks, expected);
}

TEST_P(Programs, ANodesErrorEndsWithItsSourceLine) {
  Program p;
  const Value x = p.Input("x");
  const int line = __LINE__;
  p.Output("sum", x + Tensor({2}, {1.F, 2.F}));
  p.Output("picked", p.Op("gather", {x, p.Input("i")}));
  const auto at = [](int number) { return "program_test.cc:" + std::to_string(number) + ")"; };
  EXPECT_FAILS(client_.Run(p, {{"x", Ramp(3)}, {"i", 0}}), kInvalidArgument, at(line + 1));
  EXPECT_THAT(Values(client_.Run(p, {{"x", Ramp(2)}, {"i", 1}})["picked"]), ElementsAre(1));
  EXPECT_FAILS(client_.Run(p, {{"x", Ramp(2)}, {"i", 7}}), kInvalidArgument, at(line + 2));
}

TEST_P(Programs, SplitAndUnstackGiveAResultForEachPiece) {
  const Result pieces = client_.Run("split", {Ramp(5)}, {{"sizes", {2, -1}}});
  EXPECT_THAT(Values(pieces[1]), ElementsAre(2, 3, 4));
  Program p;
  p.Output("last", p.MultiOp("unstack", {Ramp(3)}, {{"num", 3}}).back());
  EXPECT_THAT(Values(client_.Run(p)), ElementsAre(2));
  EXPECT_FAILS(p.MultiOp("unstack", {Ramp(3)}), kInvalidArgument, "needs the attribute num");
}

TEST_P(Programs, AKeptProgramFollowsItsAttributesAndItsEdits) {
  const Resident w = client_.PutZeros("w", DType::kFloat32, {2, 1});
  Program p;
  const Value step = p.Op("apply_sgd", {w, Tensor({2, 1}, {-1.F, -2.F})}, {{"lr", 1}});
  const Value sum = p.Op("sum", {step}, {{"axes", {0}}});
  p.Output("sum", sum);
  float total = 0;
  for (const float rate : {1.F, 1.F, 2.F, 2.F, 4.F, 1.F}) {
    if (total > 1) p.SetAttribute(step, {"lr", rate});
    total += rate;
    EXPECT_THAT(Values(client_.Run(p)), ElementsAre(3 * total));
  }
  for (const int64_t axis : {1, 0, 1}) {
    p.SetAttribute(sum, {"axes", {axis}});
    EXPECT_EQ(client_.Run(p)[0].size(), axis + 1);
  }
  p.Output("step", step);
  EXPECT_EQ(client_.Run(p).outputs.size(), 2);
  EXPECT_THAT(Values(client_.Get(w)), ElementsAre(total + 4, 2 * (total + 4)));
  EXPECT_FALSE(client_.PutZerosIfAbsent(w, DType::kInt32, {9}).second);
  client_.Delete(w);
  EXPECT_FAILS(client_.Run(p), kNotFound, "no resident tensor");
}

TEST_P(Programs, GradientsMatchTheirFormulas) {
  Program p;
  const Value b = p.Input("b");
  const Value y = p.Op("tanh", {p.Input("x") + b});
  const Value db = p.Grad(y, {b}, 3).front();
  p.Output("db", db);
  p.Output("ddb", p.Grad(db, {b}).front());
  const Result result = client_.Run(p, {{"x", Tensor({2}, std::vector<double>{0.5, -1})},
                                        {"b", Tensor({}, std::vector<double>{0.25})}});
  double first = 0;
  double second = 0;
  for (const double t : {std::tanh(0.75), std::tanh(-0.75)}) {
    first += 3 * (1 - t * t);
    second += -6 * t * (1 - t * t);
  }
  EXPECT_NEAR(Values(result["db"])[0], first, 1e-12);
  EXPECT_NEAR(Values(result["ddb"])[0], second, 1e-12);
}

TEST_P(Programs, ExplainShowsOneKernelForABroadcastsBackward) {
  Program p;
  const Value x = p.Input("x");
  const Value b = p.Input("b");
  const Value sum = x + p.Op("broadcast_to", {b}, {{"shape", {4096, 64}}});
  const Value y = p.Op("tanh", {sum});
  const Value unused = p.Op("exp", {x});
  const std::vector<Value> gradients = p.Grad(y, {x, b}, p.Input("g"));
  p.Output("dx", gradients[0]);
  p.Output("db", gradients[1]);
  const Tensor large = Tensor::Empty(DType::kFloat32, {4096, 64});
  const Explanation plan = client_.Explain(p, {{"x", large}, {"g", large}, {"b", Ramp(64)}});
  ASSERT_EQ(plan.kernels.size(), 1);
  EXPECT_THAT(plan.kernels[0].nodes, testing::Contains(sum.name()));
  EXPECT_THAT(plan.dead, ElementsAre(unused.name()));
  EXPECT_GE(plan.peak_bytes, 3 * large.bytes().size());
  EXPECT_THAT(plan.dot, testing::HasSubstr("digraph"));
}

TEST_P(Programs, OneValueMayBeSeveralOutputs) {
  Program p;
  const Value y = p.Input("x") + 1;
  for (const char* name : {"a", "b", "c"}) p.Output(name, y);
  const std::vector<Tensor> out = {Ramp(kLarge), Ramp(kLarge), Tensor()};
  const Result result = client_.Run(p, {{"x", Ramp(kLarge)}}, {.out = out});
  for (const Tensor& each : {out[0], out[1], result["c"]}) EXPECT_TRUE(IsRamp(each, kLarge, 1));
}

TEST_P(Programs, MultiOpGivesEachResult) {
  Program p;
  const std::vector<Value> axes = p.MultiOp("broadcast_gradient_args", {p.Input("s"), {3, 1}});
  p.Output("second", axes[1]);
  EXPECT_THAT(Values(client_.Run(p, {{"s", {2, 1, 5}}})), ElementsAre(0, 2));
}

TEST_P(Programs, MistakesAreNamed) {
  Program p;
  Program other;
  const Value x = p.Input("x");
  const Value sum = x + Ramp(3);
  p.Output("y", sum);
  EXPECT_FAILS(p.Input("x"), kInvalidArgument, "already");
  EXPECT_FAILS(p.Output("y", x), kInvalidArgument, "already");
  EXPECT_FAILS(x + other.Input("z"), kInvalidArgument, "another program");
  EXPECT_FAILS(p.Op("broadcast_gradient_args", {x, x}), kInvalidArgument, "MultiOp");
  EXPECT_FAILS(p.SetAttribute(x, {"lr", 1}), kInvalidArgument, "is an input");
  EXPECT_FAILS(client_.Run(p), kInvalidArgument, "\"x\" is missing");
  EXPECT_FAILS(client_.Run(p, {{"x", 1}, {"X", 1}}), kInvalidArgument, "no input \"X\"");
  EXPECT_FAILS(client_.Run(p, {{"x", Ramp(2)}}), kInvalidArgument, sum.name());
}

}  // namespace
}  // namespace fanfold::test
