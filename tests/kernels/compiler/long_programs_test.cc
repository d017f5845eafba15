// Programs near the limit of nodes. They run on a small stack, so that recursion would crash them,
// and are large enough that quadratic time would pass the test's timeout.

#include <gmock/gmock.h>
#include <pthread.h>

#include <functional>

#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {
namespace {

constexpr int kLong = 60'000;

absl::StatusOr<Outcome> RunOnSmallStack(const Request& request) {
  absl::StatusOr<Outcome> outcome;
  std::function<void()> body = [&] { outcome = TryRun(request); };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 256 << 10);
  pthread_t thread{};
  const auto call = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  if (pthread_create(&thread, &attributes, call, &body) == 0) pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
  return outcome;
}

TEST(LongPrograms, AChainInReverseOrderAndItsGradient) {
  Request r;
  const Name x = r.Given(List(kF32, {1, 2})), step = r.Given(Scalar(kF32, 1));
  Name y = x;
  for (int i = 0; i < kLong; ++i) y = r.Op("add", {y, step});
  r.Output({y}).Output(r.Grad(y, {x, step}));
  std::ranges::reverse(r.program.nodes);
  EXPECT_EQ(
      OrThrow(RunOnSmallStack(r)),
      (Outcome{{List(kF32, {kLong + 1, kLong + 2}), Full(kF32, {2}, 1), Scalar(kF32, 2 * kLong)}}));
}

TEST(LongPrograms, AChainThatUsesEachValueTwice) {
  Request r;
  const Name x = r.Given(List(kF64, {1, 2}));
  Name y = x;
  for (int i = 0; i < kLong / 3; ++i) y = r.Op("maximum", {y, y});
  EXPECT_EQ(OrThrow(RunOnSmallStack(r.Output({y}).Output(r.Grad(y, {x})))),
            (Outcome{{List(kF64, {1, 2}), Full(kF64, {2}, 1)}}));
}

TEST(LongPrograms, AChainOfViews) {
  for (DType dtype : {kF32, kF16}) {
    const Array x = Shaped(dtype, {2, 3}, {1, 2, 3, 4, 5, 6});
    Request r;
    Name y = r.Given(x);
    for (int i = 0; i < kLong / 6; ++i) {
      y = r.Op("transpose",
               {r.Op("reshape", {y}, {{"shape", i % 2 ? Shape{3, 1, 2} : Shape{2, 3}}})});
    }
    r.Output({r.Op("reshape", {y}, {{"shape", x.shape}})});
    for (const Node& node : r.program.nodes) r.Output({node.outputs[0]});
    EXPECT_EQ(OrThrow(RunOnSmallStack(r))[0], x);
  }
}

TEST(LongPrograms, AChainOfReductions) {
  Request r;
  const Name x = r.Given(List(kF32, {1, 0}));
  Name y = x;
  for (int i = 0; i < kLong / 2; ++i) y = r.Op("sum", {r.Op("mul", {y, x})});
  EXPECT_EQ(OrThrow(RunOnSmallStack(r.Output({y})))[0], Scalar(kF32, 1));
}

TEST(LongPrograms, AWideAddNAndAllItsGradients) {
  for (DType dtype : {kF32, kI32}) {
    Request r;
    Names xs;
    for (int i = 0; i < kLong; ++i) xs.push_back(r.Given(List(dtype, {1, i % 2 * 1.0L})));
    const Name sum = r.Op("add_n", xs);
    r.Output({sum}).Output(r.Grad(sum, xs));
    const Outcome outcome = OrThrow(RunOnSmallStack(r));
    EXPECT_EQ(outcome[0], List(dtype, {kLong, kLong / 2.0}));
    EXPECT_EQ(outcome.outputs[kLong],
              IsFloat(dtype) ? std::optional(Full(dtype, {2}, 1)) : std::nullopt);
  }
}

TEST(LongPrograms, ACycleIsFound) {
  Request r;
  Name y = "n" + std::to_string(kLong - 1);
  for (int i = 0; i < kLong; ++i) y = r.Op("neg", {y});
  EXPECT_THAT(RunOnSmallStack(r).status().ToString(), testing::HasSubstr("is part of a cycle"));
}

TEST(LongPrograms, OneNodeTooManyIsRefused) {
  Request r;
  const Name x = r.Given(Scalar(kF32, 1));
  for (int i = 0; i < kMaxNodes; ++i) r.Op("neg", {x});
  EXPECT_EQ(StatusOf(r), "OK");
  r.Op("neg", {x});
  EXPECT_EQ(
      StatusOf(r),
      "RESOURCE_EXHAUSTED: node \"n65536\" (neg): the program has 65537 nodes, over the limit "
      "of 65536");
}

TEST(LongPrograms, GradientsThatGrowExponentiallyAreRefused) {
  Request r;
  const Name x = r.Given(Scalar(kF32, 1));
  Name y = r.Op("tanh", {x});
  for (int order = 0; order < 60; ++order) y = r.Grad(y, {x})[0];
  EXPECT_THAT(
      RunOnSmallStack(r.Output({y})).status().ToString(),
      testing::MatchesRegex("RESOURCE_EXHAUSTED: node .* \\(grad\\): .* past the limit .*"));
}

}  // namespace
}  // namespace fanfold::kernels::test
