// Optimizers on 16-bit weights, with state of their own dtype or of float32.

#include <gmock/gmock.h>

#include <cmath>

#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {
namespace {

// One weight that starts at 1, under Adam's default settings.
struct AdamRun {
  AdamRun(DType weights, DType state) : w(Scalar(weights, 1)), m(Scalar(state, 0)), v(m) {}

  void Step(Number gradient) {
    Request r;
    const Names operands = {r.Resident(w), r.Given(Scalar(w.dtype, gradient)), r.Resident(m),
                            r.Resident(v), r.Resident(step)};
    r.Op("apply_adam", operands);
    const auto updates = Execute(r, {.in_place = true}).updates;
    std::tie(w, m, v, step) = std::tie(updates.at(operands[0]), updates.at(operands[2]),
                                       updates.at(operands[3]), updates.at(operands[4]));

    const Number t = step.values[0];
    exact_m = 0.9L * exact_m + 0.1L * gradient;
    exact_v = 0.999L * exact_v + 0.001L * gradient * gradient;
    exact_w -= 1e-3L * exact_m / (1 - std::pow(0.9L, t)) /
               (std::sqrt(exact_v / (1 - std::pow(0.999L, t))) + 1e-8L);
  }

  Array w, m, v, step = Scalar(kI64, 0);
  Number exact_w = 1, exact_m = 0, exact_v = 0;
};

TEST(OptimizerState, AFloat16WeightFollowsAdamAfterASmallGradient) {
  for (DType state : {kF16, kF32}) {
    AdamRun adam(kF16, state);
    adam.Step(1e-3);
    adam.Step(0);
    EXPECT_EQ(adam.w, Scalar(kF16, adam.exact_w));
    EXPECT_NEAR(adam.w.values[0], 0.998, 1e-3);
    // The weight comes to rest. Changes under half of its spacing are lost on the way.
    for (int step = 0; step < 60; ++step) adam.Step(0);
    EXPECT_NEAR(adam.w.values[0], adam.exact_w, 3e-3);
    EXPECT_GT(adam.v.values[0], 0);
  }
}

TEST(OptimizerState, AVThatIsNotZeroNeverRoundsToZero) {
  for (const auto& [dtype, gradient] : {std::pair{kF16, 0x1p-24L}, {kBF16, 0x1p-65L}}) {
    AdamRun adam(dtype, dtype);
    adam.Step(0);
    EXPECT_EQ(adam.v, Scalar(dtype, 0));
    for (Number next : {gradient, 0.0L, 0.0L}) {
      adam.Step(next);
      EXPECT_EQ(adam.v, Scalar(dtype, Ulp(dtype, 0)));
      EXPECT_NEAR(adam.w.values[0], 1, 4e-3);
    }
  }
}

TEST(OptimizerState, ALargeGradientNeitherFreezesNorThrowsAFloat16Weight) {
  AdamRun adam(kF16, kF16);
  for (int step = 0; step < 20; ++step) adam.Step(60'000);
  EXPECT_EQ(adam.v, Scalar(kF16, Highest(kF16)));
  EXPECT_NEAR(adam.w.values[0], adam.exact_w, 0.02);
  EXPECT_LT(adam.w.values[0], 0.9995);
  adam.Step(kInf);
  EXPECT_EQ(adam.v, Scalar(kF16, kInf));
}

TEST(OptimizerState, Float32StateKeepsWhat16BitsWouldLose) {
  for (DType dtype : {kF16, kBF16}) {
    Request r;
    const Name w = r.Resident(Scalar(dtype, 4)), v = r.Resident(Scalar(kF32, 2 + 0x1p-19));
    r.Op("apply_sgd", {w, r.Given(Scalar(dtype, 1)), v}, {{"lr", 1.0}, {"momentum", 0.5}});
    EXPECT_EQ(Execute(r).updates,
              (std::map<Name, Array>{{w, Scalar(dtype, 2)}, {v, Scalar(kF32, 2 + 0x1p-20)}}));
  }
}

TEST(OptimizerState, OtherMixturesAreRefused) {
  const auto status = [](DType weights, DType gradient, DType state) {
    Request r;
    r.Op("apply_sgd", {r.Resident(Scalar(weights, 1)), r.Given(Scalar(gradient, 1)),
                       r.Resident(Scalar(state, 1))});
    return StatusOf(r);
  };
  EXPECT_THAT(status(kF16, kF16, kF64),
              testing::EndsWith("float16 and float64; optimizer state may also be float32"));
  EXPECT_THAT(status(kF16, kF16, kBF16), testing::HasSubstr("float16 and bfloat16"));
  EXPECT_THAT(status(kF16, kF32, kF32), testing::HasSubstr("float16 and float32"));
  EXPECT_THAT(status(kF32, kF32, kF16), testing::HasSubstr("float32 and float16"));
  EXPECT_THAT(status(kF64, kF64, kF32), testing::HasSubstr("float64 and float32"));
}

}  // namespace
}  // namespace fanfold::kernels::test
