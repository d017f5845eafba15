// A run can be stopped until it writes to a resident tensor, and little work is left after that.

#include <gmock/gmock.h>

#include <thread>

#include "kernels/core/invocation.h"
#include "tests/kernels/support/device.h"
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

TEST(UpdateOrder, AStopAtAnyMomentLeavesAllTensorsOldOrAllNew) {
  const Request r = TrainingStep();
  const auto executable = Prepare(r);
  const Plan& plan = executable->plan;
  const std::shared_ptr<Device> device = MakeTestDevice();
  BufferPool pool(1 << 26);

  // Gives the status, and the bytes of what the store would hold afterwards.
  const auto run =
      [&](const std::function<void(std::atomic<bool>&, const std::atomic<bool>&)>& wait) {
        std::vector<Input> inputs = r.inputs;
        Invocation invocation(executable);
        for (const Result& update : plan.updates) {
          Tensor& tensor = inputs[update.updated_input].tensor;
          const Tensor given = tensor;
          tensor = OrThrow(pool.AllocateTensor(given.dtype, given.shape));
          std::ranges::copy(given.bytes(), tensor.data.get());
          if (UpdatesInPlace(plan, update)) invocation.Place(update.slot, tensor.data);
        }
        EXPECT_EQ(invocation.Bind(r.program, inputs, pool), absl::OkStatus());
        std::atomic<bool> stop = false, done = false;
        invocation.launch().stop = &stop;
        device->Submit({executable, {&invocation.launch()}, [&] { done = true; }});
        wait(stop, done);
        while (!done) std::this_thread::yield();
        const bool ok = invocation.launch().status.ok();
        std::string stored;
        for (const Result& update : plan.updates) {
          const Tensor tensor =
              ok ? invocation.tensor(update) : inputs[update.updated_input].tensor;
          stored.append(reinterpret_cast<const char*>(tensor.data.get()), tensor.byte_count());
        }
        return std::pair(ok, stored);
      };

  std::string old_bytes;
  for (const Result& update : plan.updates) {
    const Tensor& tensor = r.inputs[update.updated_input].tensor;
    old_bytes.append(reinterpret_cast<const char*>(tensor.data.get()), tensor.byte_count());
  }
  const std::string new_bytes = run([](auto&, const auto&) {}).second;
  ASSERT_TRUE(new_bytes != old_bytes);

  // The delay homes in on the moment when the updates begin, and then hovers around it.
  std::chrono::nanoseconds delay = std::chrono::microseconds(100);
  int finished = 0, cancelled = 0;
  while (finished < 20 && cancelled < 500) {
    const auto [ok, stored] = run([&](std::atomic<bool>& stop, const std::atomic<bool>& done) {
      const auto due = std::chrono::steady_clock::now() + delay;
      while (!done && std::chrono::steady_clock::now() < due) std::this_thread::yield();
      stop = true;
    });
    ASSERT_TRUE(stored == (ok ? new_bytes : old_bytes)) << (ok ? "finished" : "cancelled");
    ++(ok ? finished : cancelled);
    delay = delay * (ok ? 9 : 12) / 10;
  }
  EXPECT_GT(finished, 0);
  EXPECT_GT(cancelled, 0);
}

}  // namespace
}  // namespace fanfold::kernels::test
