// How the CUDA device uses the driver, as the fake of it sees.

#include <dlfcn.h>

#include "tests/kernels/cuda_device/fake/controls.h"
#include "tests/kernels/cuda_device/fixture.h"

namespace fanfold::kernels::test {
namespace {

class FakeDriver : public Cuda {
 protected:
  void SetUp() override {
    void* symbol = dlsym(dlopen("libcuda.so.1", RTLD_NOW), kFakeControlsSymbol);
    ASSERT_NE(symbol, nullptr) << "ctest runs this with the fake in LD_LIBRARY_PATH";
    fake_ = *static_cast<FakeControls**>(symbol);
    Open({.on_lost = [this] { ++losses_; }});
  }

  void TearDown() override {
    Close();
    if (fake_ == nullptr) return;
    Set(&FakeControls::timing, Timing::kMixed);
    Set(&FakeControls::sticky, false);
  }

  void Close() {
    device_.reset();
    jobs_.clear();
  }

  template <typename T>
  T Get(T FakeControls::*field) {
    absl::MutexLock lock(&fake_->mutex);
    return fake_->*field;
  }

  // Returns what it was.
  template <typename T>
  T Set(T FakeControls::*field, std::type_identity_t<T> value) {
    absl::MutexLock lock(&fake_->mutex);
    return std::exchange(fake_->*field, std::move(value));
  }

  static Request Step() {
    Request r;
    const Name w = r.Resident(Full(kF32, {64, 64}, 1));
    const Name y = r.Op("matmul", {r.Given(Full(kF32, {1, 64}, 2)), w});
    r.OpWithResults(0, "assign", {w, r.Op("add", {w, y})});
    return r.Output({y});
  }

  FakeControls* fake_ = nullptr;
  std::atomic<int> losses_ = 0;
};

TEST_F(FakeDriver, CopiesLongerThanTheStagingArriveWheneverStreamsRun) {
  const Array ramp = Ramp(900'001, 1);
  for (const Timing timing : {Timing::kLate, Timing::kEarly, Timing::kMixed}) {
    Set(&FakeControls::timing, timing);
    EXPECT_TRUE(RunAlone(Sum(ramp, Scalar(kI64, 0))).output() == ramp);
    Tensor tensor = Encode(ramp);
    MoveToCard(tensor);
    EXPECT_TRUE(Fetch(tensor) == ramp);
  }
}

TEST_F(FakeDriver, ABatchOfSmallRequestsIsOneAllocationAndOneCopyEachWay) {
  std::vector<Job*> batch(30);
  for (int i = 0; i < 30; ++i)
    batch[i] = &Add(OneOp("div", {Full(kI32, {8, 8}, 7 * i), Scalar(kI32, i)}), i > 0);
  Set(&FakeControls::calls, {});
  RunBatch(batch);
  auto calls = Get(&FakeControls::calls);
  for (const char* once :
       {"cuMemAllocFromPoolAsync", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuStreamSynchronize"})
    EXPECT_EQ(calls[once], 1) << once;
  EXPECT_EQ(batch[0]->status().code(), absl::StatusCode::kInvalidArgument);
  for (int i = 1; i < 30; ++i) EXPECT_EQ(batch[i]->output(), Full(kI32, {8, 8}, 7));
}

TEST_F(FakeDriver, AResidentTensorDoesNotCrossTheBus) {
  Set(&FakeControls::timing, Timing::kLate);
  Job& job = Add(Step());
  Set(&FakeControls::uploaded_bytes, 0);
  Set(&FakeControls::downloaded_bytes, 0);
  Set(&FakeControls::calls, {});
  RunBatch({&job});
  EXPECT_EQ(Get(&FakeControls::uploaded_bytes), 64 * 4);
  EXPECT_EQ(Get(&FakeControls::downloaded_bytes), 64 * 4);
  EXPECT_EQ(Get(&FakeControls::calls)["gemm"], 1);
  EXPECT_EQ(Fetch(job.request.inputs[0].tensor), Full(kF32, {64, 64}, 129));
}

TEST_F(FakeDriver, LongBatchesOverlapAndDoNotHoldUpAShortOne) {
  Set(&FakeControls::held_from_bytes, 1 << 20);
  const Request large = Sum(Ramp(800'000, 0), Scalar(kI64, 0));
  const std::atomic<bool> stop = true;
  for (int i = 0; i < 7; ++i) {
    Job& job = Add(large, i > 0);
    Start({&job});
  }
  {
    absl::MutexLock lock(&fake_->mutex);
    const auto all_busy = [this] { return fake_->held == 6; };
    fake_->mutex.Await(absl::Condition(&all_busy));
  }
  EXPECT_EQ(RunAlone(Sum(Ramp(3, 0), Scalar(kI64, 0))).output(), Ramp(3, 0));
  // Six are stopped during their uploads, and the seventh in the queue.
  for (int i = 0; i < 7; ++i) jobs_[i].invocation.launch().stop = &stop;
  Set(&FakeControls::calls, {});
  Set(&FakeControls::held_from_bytes, INT64_MAX);
  for (absl::Notification& end : ends_) end.WaitForNotification();
  for (int i = 0; i < 7; ++i) EXPECT_EQ(jobs_[i].status().code(), absl::StatusCode::kCancelled);
  EXPECT_EQ(Get(&FakeControls::calls)["cuLaunchKernel"], 0);
}

TEST_F(FakeDriver, ACardThatOthersHaveFilledRefusesOneRequest) {
  const Request request = Sum(Ramp(100, 0), Scalar(kI64, 0));
  const int64_t capacity = Set(&FakeControls::capacity_bytes, 0);
  Set(&FakeControls::capacity_bytes, capacity - memory().usage().limit_bytes / 9 * 10);
  EXPECT_EQ(RunAlone(request).status().code(), absl::StatusCode::kResourceExhausted);
  EXPECT_EQ(memory().usage().used_bytes, 0);
  Set(&FakeControls::capacity_bytes, capacity);
  EXPECT_EQ(RunAlone(request).output(), Ramp(100, 0));
  EXPECT_EQ(losses_, 0);
}

TEST_F(FakeDriver, AStickyErrorLosesTheDeviceOnce) {
  const Request request = Sum(Ramp(3, 0), Scalar(kI64, 0));
  Set(&FakeControls::launches_until_fault, 1);
  for (int i = 0; i < 2; ++i)
    EXPECT_EQ(RunAlone(request).status().code(), absl::StatusCode::kUnavailable);
  EXPECT_EQ(memory().Allocate(1).status().code(), absl::StatusCode::kUnavailable);
  EXPECT_FALSE(device_->Health().ok());
  EXPECT_EQ(losses_, 1);
}

TEST_F(FakeDriver, AFailureOfAnyCallWhileOpeningIsReportedAndLeaksNothing) {
  Close();
  for (int call = 1;; ++call) {
    const int handles = Get(&FakeControls::live_handles);
    Set(&FakeControls::calls_until_failure, call);
    absl::StatusOr<std::unique_ptr<Device>> device = LoadCudaDevice({});
    const bool reached = Set(&FakeControls::calls_until_failure, 0) == 0;
    const std::string failed = reached ? Get(&FakeControls::failed) : "";
    // A module's load is tried again.
    ASSERT_EQ(device.ok(), !reached || failed.starts_with("cuModule")) << failed;
    if (device.ok()) device->reset();
    // Nothing is given back to a lost card.
    if (failed != "cuCtxSetCurrent") {
      ASSERT_EQ(Get(&FakeControls::live_handles), handles) << failed;
    }
    if (reached) continue;
    EXPECT_GT(call, 100);
    return;
  }
}

TEST_F(FakeDriver, AFailureOfAnyCallInARunIsReportedAndLeavesNoHalfUpdate) {
  Set(&FakeControls::timing, Timing::kLate);
  for (int call = 1;; ++call) {
    Close();
    Open({});
    Job& job = Add(Step());
    Set(&FakeControls::calls_until_failure, call);
    RunBatch({&job});
    if (Set(&FakeControls::calls_until_failure, 0) > 0) {
      EXPECT_GT(call, 10);
      EXPECT_EQ(job.output(), Full(kF32, {1, 64}, 128));
      return;
    }
    if (!device_->Health().ok()) continue;
    SCOPED_TRACE(Get(&FakeControls::failed));
    EXPECT_EQ(job.status().code(), absl::StatusCode::kInternal);
    EXPECT_EQ(Fetch(job.request.inputs[0].tensor), Full(kF32, {64, 64}, 1));
    EXPECT_EQ(memory().usage().used_bytes, 64 * 64 * 4);
  }
}

}  // namespace
}  // namespace fanfold::kernels::test
