// A request's bits do not depend on threads, alignment or company.

#include <gtest/gtest.h>

#include <deque>

#include "absl/synchronization/blocking_counter.h"
#include "kernels/core/invocation.h"
#include "tests/kernels/reference/model.h"
#include "tests/kernels/support/device.h"

namespace fanfold::kernels::test {
namespace {

void VerifyRepeatable(const Request& request) {
  const Outcome alone = Execute(request, {.threads = 1, .misalignment = 0});
  for (const RunOptions& options : {RunOptions{.threads = 2, .misalignment = 3, .in_place = true},
                                    {.threads = 7, .before_guard_page = true},
                                    {.threads = 2, .batch = 3}}) {
    Verify(Execute(request, options) == alone ? "" : "the bits differ", request);
  }
}

// float64 shows the order of sums, which rounding to float32 mostly hides.
TEST(Repeatable, EverySumOfEveryGradient) {
  CheckProperty(25, [] {
    const DType dtype = PickFrom({kF64, kF64, kF32});
    const Shape shape = PickShape(Pick(20'000, 300'000));
    Request r;
    const Names xs = {r.Given(PickArray(dtype, PickBroadcastable(shape), Style::kSmooth)),
                      r.Given(PickArray(dtype, PickBroadcastable(shape), Style::kSmooth))};
    const Name y = r.Op("mul", {r.Op("div", xs, {{"activation", std::string("tanh")}}),
                                r.Given(PickArray(dtype, shape, Style::kSmooth))});
    VerifyRepeatable(r.Output({r.Op("mean", {y})}).Output(r.Grad(y, xs)));
  });
}

TEST(Repeatable, EveryOpThatAdds) {
  for (const OpModel& model : AllModels()) {
    const Names adding = {"sum",         "sum_to",         "matmul",
                          "log_softmax", "scatter_nd_add", "segment_sum"};
    if (std::ranges::count(adding, model.name) == 0) continue;
    CheckProperty(3, [&] {
      const int64_t budget = model.name == "matmul" ? 2'000'000 : 150'000;
      Request r;
      r.Output(
          AddCase(r, model.name, model.draw({PickFrom({kF64, kF32}), Style::kSmooth, budget})));
      VerifyRepeatable(r);
    });
  }
}

TEST(Repeatable, OnEveryTargetAtAnyThreadCount) {
  Request r;
  const Name x = r.Given(Noise(kF64, {301, 515}, Style::kSmooth, 1));
  r.Output({r.Op("sum", {x}), r.Op("sum", {x}, {{"axes", Shape{0}}}),
            r.Op("matmul", {x, x}, {{"transpose_b", true}})});
  OnEveryTarget([&] { VerifyRepeatable(r); });
}

// Launches of x / y, each on its own inputs.
class Launches : public testing::Test {
 protected:
  static constexpr int64_t kSize = 40'000;

  Launch* Add(Number y) {
    const Request& r = requests_.emplace_back(Division(y));
    Invocation& invocation = invocations_.emplace_back(executable_);
    EXPECT_EQ(invocation.Bind(r.program, r.inputs, pool_), absl::OkStatus());
    return &invocation.launch();
  }

  Array ResultOf(size_t i) const {
    return Decode(invocations_[i].tensor(executable_->plan.outputs[0]));
  }

  static Request Division(Number y) {
    Request r;
    const Name x = r.Given(Full(kI32, {kSize}, 840));
    return r.Output({r.Op("sum", {r.Op("div", {x, r.Given(Scalar(kI32, y))})})});
  }

  BufferPool pool_{1 << 30};
  const std::shared_ptr<const Executable> executable_ = Prepare(Division(1));
  std::deque<Request> requests_;
  std::deque<Invocation> invocations_;
};

TEST_F(Launches, InABatchFailOrAreCancelledAlone) {
  const std::atomic<bool> stop = true;
  const std::vector<Launch*> launches = {Add(2), Add(0), Add(3), Add(4)};
  launches[2]->stop = &stop;
  absl::BlockingCounter done(1);
  const auto device = MakeTestDevice();
  device->Submit({executable_, launches, [&] { done.DecrementCount(); }});
  done.Wait();
  EXPECT_EQ(launches[1]->status.code(), absl::StatusCode::kInvalidArgument);
  EXPECT_EQ(launches[2]->status.code(), absl::StatusCode::kCancelled);
  EXPECT_TRUE(launches[0]->status.ok() && launches[3]->status.ok());
  EXPECT_EQ(ResultOf(0), Scalar(kI32, 420 * kSize));
  EXPECT_EQ(ResultOf(3), Scalar(kI32, 210 * kSize));
}

TEST_F(Launches, InManyBatchesAtOnceAllEndBeforeTheDeviceDoes) {
  constexpr int kBatches = 64;
  for (int i = 0; i < kBatches; ++i) Add(1 + i % 8);
  for (int threads : {1, 7}) {
    std::atomic<int> ended = 0;
    auto device = MakeTestDevice(threads);
    for (int i = 0; i < kBatches; ++i) {
      Batch batch{executable_, {&invocations_[i].launch()}, [&] { ++ended; }};
      i % 3 == 0 ? device->RunInline(std::move(batch)) : device->Submit(std::move(batch));
    }
    device.reset();
    EXPECT_EQ(ended, kBatches);
    for (int i = 0; i < kBatches; ++i)
      EXPECT_EQ(ResultOf(i), Scalar(kI32, 840.0 / (1 + i % 8) * kSize));
  }
}

}  // namespace
}  // namespace fanfold::kernels::test
