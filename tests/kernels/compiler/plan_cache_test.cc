#include "kernels/compiler/plan_cache.h"

#include <gtest/gtest.h>

#include <thread>

#include "kernels/core/invocation.h"
#include "tests/kernels/support/device.h"
#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {
namespace {

class Cache : public testing::Test {
 protected:
  static Request Negation(int64_t size) { return OneOp("neg", {Full(kF32, {size}, 1)}); }

  std::shared_ptr<const Executable> Add(const Request& r) {
    return OrThrow(cache_.Add(r.program, r.inputs));
  }
  std::shared_ptr<const Executable> Find(const Request& r) {
    return cache_.Find(ProgramKey(r.program), r.inputs);
  }

  // Runs a small request on the plan that the cache has for it.
  Array RunCached(const Request& r) {
    if (Find(r) == nullptr) throw std::runtime_error("the plan is not cached");
    Invocation invocation(Find(r));
    const absl::Status status = invocation.Bind(r.program, r.inputs, pool_);
    if (!status.ok()) throw std::runtime_error(status.ToString());
    device_->RunInline({invocation.executable(), {&invocation.launch()}, [] {}});
    return Decode(invocation.tensor(invocation.plan().outputs[0]));
  }

  BufferPool pool_{16 << 20};
  const std::unique_ptr<Device> device_ = MakeTestDevice();
  PlanCache cache_{*device_, pool_, 64 << 10};
};

TEST_F(Cache, AProgramCompiledTwiceHasOneExecutable) {
  const auto first = Add(Negation(3));
  EXPECT_EQ(Add(Negation(3)), first);
}

TEST_F(Cache, HitsOnlyForTheSameProgramDTypesAndShapes) {
  const Array x = Full(kF32, {2, 2}, 1);
  const Request request = OneOp("sum", {x}, {{"axes", Shape{0}}});
  EXPECT_EQ(Find(request), nullptr);
  const auto executable = Add(request);
  EXPECT_EQ(Find(OneOp("sum", {Full(kF32, {2, 2}, 7)}, {{"axes", Shape{0}}})), executable);

  Request plain = request;
  plain.inputs[0].kind = Input::Kind::kPlain;
  for (const Request& other :
       {OneOp("max", {x}, {{"axes", Shape{0}}}), OneOp("sum", {x}, {{"axes", Shape{1}}}),
        OneOp("sum", {x}), OneOp("sum", {Full(kF64, {2, 2}, 1)}, {{"axes", Shape{0}}}),
        OneOp("sum", {Full(kF32, {4, 1}, 1)}, {{"axes", Shape{0}}}), plain,
        Request(request).Output({"i0"})}) {
    EXPECT_EQ(Find(other), nullptr) << other;
  }
}

TEST_F(Cache, SettingsAndPlainNumbersAreReadAtEachRun) {
  const auto step = [](Attribute::Value lr, Number scale) {
    Request r;
    const Name w = r.Resident(Scalar(kF32, 10));
    const Name g = r.Op("mul", {w, r.Plain(Scalar(kF64, scale))});
    return r.Output({r.Op("apply_sgd", {w, g}, {{"lr", std::move(lr)}})});
  };
  Add(step(0.5, 1));
  EXPECT_EQ(RunCached(step(0.5, 1)), Scalar(kF32, 5));
  EXPECT_EQ(RunCached(step(0.25, 4)), Scalar(kF32, 0));
  EXPECT_EQ(RunCached(step(int64_t{2}, 1)), Scalar(kF32, -10));
  EXPECT_THROW(RunCached(step(-1.0, 1)), std::runtime_error);
}

TEST_F(Cache, TheValuesOfShapeOperandsArePartOfTheKey) {
  const auto reshape = [](Number rows) {
    return OneOp("reshape", {Full(kF32, {6}, 1), List(kI32, {rows, -1})});
  };
  Add(reshape(2));
  EXPECT_EQ(Find(reshape(3)), nullptr);
  Add(reshape(3));
  EXPECT_EQ(RunCached(reshape(2)).shape, (Shape{2, 3}));
  EXPECT_EQ(RunCached(reshape(3)).shape, (Shape{3, 2}));
}

TEST_F(Cache, AFillOfZeroHasAPlanOfItsOwn) {
  const auto sum = [](Number value) {
    Request r;
    const Name fill = r.Op("fill", {r.Plain(Scalar(kF64, value))}, {{"shape", Shape{}}});
    return r.Output({r.Op("add_n", {fill, r.Given(Scalar(kF32, 1))})});
  };
  Add(sum(0));
  EXPECT_EQ(Find(sum(2)), nullptr);
  Add(sum(2));
  EXPECT_EQ(RunCached(sum(0)), Scalar(kF32, 1));
  EXPECT_EQ(RunCached(sum(5)), Scalar(kF32, 6));
}

TEST_F(Cache, DropsTheLeastRecentlyUsed) {
  Add(Negation(1));
  const std::weak_ptr<const Executable> idle = Add(Negation(2));
  for (int64_t size = 3; size < 100; ++size) {
    Add(Negation(size));
    ASSERT_NE(Find(Negation(1)), nullptr);
  }
  EXPECT_EQ(Find(Negation(2)), nullptr);
  EXPECT_TRUE(idle.expired());
  EXPECT_NE(Find(Negation(98)), nullptr);
}

TEST_F(Cache, KeepsAProgramLargerThanItsCapacityButNoFailure) {
  Request large = Negation(1);
  for (int i = 0; i < 2000; ++i) large.Op("neg", {"i0"});
  const auto executable = Add(large);
  EXPECT_EQ(Find(large), executable);

  const Request bad = OneOp("exp", {Scalar(kI32, 1)});
  EXPECT_FALSE(cache_.Add(bad.program, bad.inputs).ok());
  EXPECT_EQ(Find(bad), nullptr);
}

TEST_F(Cache, WhatPassesTheCapacityCountsAgainstTheBudget) {
  Request large = Negation(1);
  Name value = "i0";
  for (int i = 0; i < 2000; ++i) value = large.Op("neg", {value});
  large.Output({value});
  const int64_t bytes = Add(large)->bytes;
  ASSERT_GT(bytes, 64 << 10);
  EXPECT_EQ(pool_.used_bytes(), bytes);
  Add(Negation(1));
  EXPECT_EQ(pool_.used_bytes(), 0);

  const auto everything = pool_.Reserve(pool_.limit_bytes());
  EXPECT_TRUE(absl::IsResourceExhausted(cache_.Add(large.program, large.inputs).status()));
  EXPECT_EQ(Find(large), nullptr);
  EXPECT_NE(Add(Negation(2)), nullptr);
}

TEST_F(Cache, WhatItDropsWhileARequestHoldsItCountsAgainstTheBudget) {
  std::vector<std::shared_ptr<const Executable>> held;
  int64_t bytes = 0;
  for (int64_t size = 1; size < 300; ++size) bytes += held.emplace_back(Add(Negation(size)))->bytes;
  EXPECT_GE(pool_.used_bytes(), bytes - (64 << 10));
  EXPECT_GT(pool_.used_bytes(), 0);
  held.clear();
  EXPECT_EQ(pool_.used_bytes(), 0);
}

TEST_F(Cache, ServesManyThreadsWhileItEvicts) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int stride : {1, 3, 7, 11}) {
    threads.emplace_back([this, stride] {
      for (int i = 0; i < 400; ++i) {
        const int64_t size = 1 + i * stride % 40;
        auto executable = Find(Negation(size));
        if (executable == nullptr) executable = Add(Negation(size));
        EXPECT_EQ(executable->plan.outputs[0].shape, Shape{size});
      }
    });
  }
}

}  // namespace
}  // namespace fanfold::kernels::test
