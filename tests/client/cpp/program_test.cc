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
