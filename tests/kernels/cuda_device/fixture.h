// A CUDA device of the test's own, and runs on it whose tensors may lie on the card.

#ifndef FANFOLD_TESTS_KERNELS_CUDA_DEVICE_FIXTURE_H_
#define FANFOLD_TESTS_KERNELS_CUDA_DEVICE_FIXTURE_H_

#include <gtest/gtest.h>

#include <deque>

#include "absl/synchronization/notification.h"
#include "kernels/compiler/compile.h"
#include "kernels/core/invocation.h"
#include "kernels/cuda/cuda_device.h"
#include "tests/kernels/support/property.h"

namespace fanfold::kernels::test {

class Cuda : public testing::Test {
 protected:
  struct Job {
    const absl::Status& status() { return invocation.launch().status; }
    Array output(size_t i = 0) const {
      return Decode(invocation.tensor(invocation.plan().outputs[i]));
    }

    Request request;
    Invocation invocation;
  };

  void SetUp() override { Open({}); }
  void Open(const CudaOptions& options) { device_ = OrThrow(LoadCudaDevice(options)); }
  DeviceMemory& memory() { return *device_->memory(); }

  static Request Sum(const Array& a, const Array& b) { return OneOp("add", {a, b}); }

  // Integers that no other seed or place shares, so a misplaced copy shows.
  static Array Ramp(int64_t size, int64_t seed) {
    Array array = Full(kI64, {size}, 0);
    for (int64_t i = 0; i < size; ++i) array.values[i] = (seed << 32) + i;
    return array;
  }

  void MoveToCard(Tensor& tensor) {
    const Buffer card = OrThrow(memory().Allocate(tensor.byte_count()));
    ASSERT_EQ(memory().Upload(tensor.bytes(), card.get()), absl::OkStatus());
    tensor.data = card;
  }

  Array Fetch(const Tensor& tensor) {
    const Tensor host = OrThrow(pool_.AllocateTensor(tensor.dtype, tensor.shape));
    EXPECT_EQ(memory().Download(tensor.data.get(), host.bytes()), absl::OkStatus());
    return Decode(host);
  }

  // A bound run. It shares the last job's executable if `same_plan`. Resident inputs go to the
  // card, and are updated in place where the plan allows it.
  Job& Add(Request request, bool same_plan = false) {
    const auto executable = same_plan
                                ? jobs_.back().invocation.executable()
                                : OrThrow(CompileFor(*device_, request.program, request.inputs));
    Job& job = jobs_.emplace_back(Job{std::move(request), Invocation(executable)});
    std::vector<Input>& inputs = job.request.inputs;
    for (Input& input : inputs) {
      if (input.kind == Input::Kind::kResident) MoveToCard(input.tensor);
    }
    for (const Result& update : executable->plan.updates) {
      const Slot& slot = executable->plan.slots[update.slot];
      job.invocation.Place(update.slot,
                           std::ranges::count(slot.may_overwrite, update.updated_input) > 0
                               ? inputs[update.updated_input].tensor.data
                               : OrThrow(memory().Allocate(slot.bytes())));
    }
    EXPECT_EQ(job.invocation.Bind(job.request.program, inputs, pool_), absl::OkStatus());
    return job;
  }

  absl::Notification& Start(const std::vector<Job*>& jobs) {
    absl::Notification& done = ends_.emplace_back();
    Batch batch{jobs[0]->invocation.executable(), {}, [&done] { done.Notify(); }};
    for (Job* job : jobs) batch.launches.push_back(&job->invocation.launch());
    device_->Submit(std::move(batch));
    return done;
  }

  void RunBatch(const std::vector<Job*>& jobs) { Start(jobs).WaitForNotification(); }

  Job& RunAlone(Request request) {
    Job& job = Add(std::move(request));
    RunBatch({&job});
    return job;
  }

  BufferPool pool_{1 << 30};
  std::deque<Job> jobs_;
  std::deque<absl::Notification> ends_;
  std::unique_ptr<Device> device_;
};

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_CUDA_DEVICE_FIXTURE_H_
