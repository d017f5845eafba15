// A run can be stopped until it writes to a resident tensor, and little work is left after that.

#include <gmock/gmock.h>

#include "kernels/compiler/compile.h"
#include "kernels/core/invocation.h"
#include "kernels/cpu/cpu_device.h"
#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {
namespace {

bool UpdatesInPlace(const Plan& plan, const Result& update) {
  return std::ranges::count(plan.slots[update.slot].may_overwrite, update.updated_input) > 0;
}

// The points of the kernels that cannot be stopped, all of which must be fused.
int64_t UnstoppablePoints(const Plan& plan) {
  int64_t points = 0;
  for (size_t k = plan.first_update_kernel; k < plan.kernels.size(); ++k)
    points += ElementCount(std::get<FusedKernel>(plan.kernels[k].work).extents);
  return points;
}

Name EndlessSum(Request& r, const Name& x) {
  return r.Op("sum", {r.Op("broadcast_to", {x}, {{"shape", Shape{int64_t{1} << 40, 100}}})});
}

TEST(UpdateOrder, UnrelatedWorkGoesAheadOfTheUpdate) {
  Request r;
  const Name w = r.Declared({100}, kF32, Input::Kind::kResident);
  r.Op("assign_add", {w, w});
  const auto executable = Prepare(r.Output({EndlessSum(r, w)}));
  EXPECT_TRUE(UpdatesInPlace(executable->plan, executable->plan.updates[0]));
  EXPECT_EQ(UnstoppablePoints(executable->plan), 100);
}

TEST(UpdateOrder, AnUpdateThatLongWorkReadsIsNotInPlace) {
  Request r;
  const Name w = r.Declared({100}, kF32, Input::Kind::kResident);
  const Name other = r.Declared({7}, kF32, Input::Kind::kResident);
  r.Op("assign_add", {other, other});
  const auto executable =
      Prepare(r.Output({EndlessSum(r, r.Op("exp", {r.Op("assign", {w, r.Op("exp", {w})})}))}));
  EXPECT_TRUE(UpdatesInPlace(executable->plan, executable->plan.updates[0]));
  EXPECT_FALSE(UpdatesInPlace(executable->plan, executable->plan.updates[1]));
  EXPECT_EQ(UnstoppablePoints(executable->plan), 7);
}

TEST(UpdateOrder, AnUpdateThatShortWorkReadsStaysInPlace) {
  Request r;
  const Name w = r.Declared({100}, kF32, Input::Kind::kResident);
  const Name updated = r.Op("assign", {w, r.Op("exp", {w})});
  const auto executable = Prepare(r.Output({r.Op("div", {updated, r.Op("max", {updated})})}));
  EXPECT_TRUE(UpdatesInPlace(executable->plan, executable->plan.updates[0]));
  EXPECT_EQ(UnstoppablePoints(executable->plan), 200);
}

// Three layers that Adam trains.
Request TrainingStep() {
  Request r;
  Name y = r.Given(Noise(kF32, {50, 96}, Style::kCoarse, 1));
  const std::vector<Shape> shapes = {{96, 400}, {400, 300}, {300, 10}};
  Names weights;
  for (const Shape& shape : shapes) {
    weights.push_back(r.Resident(Noise(kF32, shape, Style::kSmooth, weights.size())));
    y = r.Op("relu", {r.Op("matmul", {y, weights.back()})});
  }
  const Names gradients = r.Grad(y, weights);
  for (size_t i = 0; i < shapes.size(); ++i) {
    const auto moment = [&] { return r.Resident(Full(kF32, shapes[i], 0.5)); };
    r.Op("apply_adam", {weights[i], gradients[i], moment(), moment(), r.Resident(Scalar(kI64, 3))});
  }
  return r;
}

TEST(UpdateOrder, EveryLayerIsUpdatedInPlaceAfterTheLastProduct) {
  const auto executable = Prepare(TrainingStep());
  for (const Result& update : executable->plan.updates)
    EXPECT_TRUE(update.shape.empty() || UpdatesInPlace(executable->plan, update));
  EXPECT_LE(UnstoppablePoints(executable->plan), 96 * 400 + 400 * 300 + 300 * 10 + 6);
}

// Two updates in place, each a kernel of several tasks, and one other output. Every tensor is bytes
// that go from 0 to 1, so any of them can serve as the stop flag, which the run then raises itself.
class StoppedStep : public testing::Test {
 protected:
  static constexpr int64_t kSize = 200'000;

  void SetUp() override {
    const Name one = r_.Plain(Scalar(kI64, 1));
    for (int64_t size : {kSize, kSize + 1})
      r_.Op("assign_add", {r_.Resident(Full(kU8, {size}, 0)), one});
    r_.Output({r_.Op("add", {r_.Given(Full(kU8, {kSize + 2}, 0)), one})});
    invocation_.emplace(OrThrow(device_->Prepare(OrThrow(Compile(r_.program, r_.inputs)))));
    const Plan& plan = invocation_->plan();
    for (const Result& update : plan.updates) {
      ASSERT_TRUE(UpdatesInPlace(plan, update));
      invocation_->Place(update.slot, r_.inputs[update.updated_input].tensor.data);
    }
    invocation_->Place(plan.outputs[0].slot, r_.inputs[3].tensor.data);
    ASSERT_EQ(invocation_->Bind(r_.program, r_.inputs, pool_), absl::OkStatus());
  }

  absl::Status RunUntilWritten(const std::byte& flag) {
    static_assert(sizeof(std::atomic<bool>) == 1);
    invocation_->launch().stop = reinterpret_cast<const std::atomic<bool>*>(&flag);
    device_->RunInline({invocation_->executable(), {&invocation_->launch()}, [] {}});
    return invocation_->launch().status;
  }

  std::span<std::byte> Bytes(int input) const { return r_.inputs[input].tensor.bytes(); }
  int64_t CountUpdated() const {
    return std::ranges::count(Bytes(1), std::byte{1}) + std::ranges::count(Bytes(2), std::byte{1});
  }

  const std::unique_ptr<Device> device_ = MakeInlineCpuDevice();
  BufferPool pool_{1 << 20};
  Request r_;
  std::optional<Invocation> invocation_;
};

TEST_F(StoppedStep, JustBeforeTheUpdatesLeavesEveryTensorOld) {
  EXPECT_EQ(RunUntilWritten(Bytes(3).back()).code(), absl::StatusCode::kCancelled);
  EXPECT_EQ(CountUpdated(), 0);
}

TEST_F(StoppedStep, AtTheFirstWriteFinishesEveryTensor) {
  EXPECT_EQ(RunUntilWritten(Bytes(1).front()), absl::OkStatus());
  EXPECT_EQ(CountUpdated(), 2 * kSize + 1);
}

}  // namespace
}  // namespace fanfold::kernels::test
