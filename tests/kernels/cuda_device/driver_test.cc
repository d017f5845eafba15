// How the CUDA device uses the driver, as the fake of it sees.

#include "base/status.h"
#include "tests/kernels/cuda_device/fake_driver.h"

namespace fanfold::kernels::test {
namespace {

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

TEST_F(FakeDriver, ASixteenBitProductIsOneCallAndNoKernel) {
  for (const DType dtype : {kF16, kBF16}) {
    Set(&FakeControls::calls, {});
    const Array x = Full(dtype, {3, 3}, 2);
    EXPECT_EQ(RunAlone(OneOp("matmul", {x, x})).output(), Full(dtype, {3, 3}, 12));
    auto calls = Get(&FakeControls::calls);
    EXPECT_EQ(calls[base::Cat("gemm of ", DTypeName(dtype), " to ", DTypeName(dtype))], 1);
    EXPECT_EQ(calls["cuLaunchKernel"], 0);
  }
}

// bfloat16 cannot hold 257, so a product that was rounded first would leave 0.
TEST_F(FakeDriver, ASixteenBitProductThatIsUsedAgainRunsOnceAndStaysInFloat32) {
  Request r;
  const Name product =
      r.Op("matmul", {r.Given(Shaped(kBF16, {1, 2}, {256, 1})), r.Given(Full(kBF16, {2, 1}, 1))});
  Set(&FakeControls::calls, {});
  Job& job = RunAlone(r.Output({product, r.Op("sub", {product, r.Given(Scalar(kBF16, 256))})}));
  EXPECT_EQ(job.output(0), Full(kBF16, {1, 1}, 256));
  EXPECT_EQ(job.output(1), Full(kBF16, {1, 1}, 1));
  auto calls = Get(&FakeControls::calls);
  EXPECT_EQ(calls["gemm of bfloat16 to float32"], 1);
  EXPECT_EQ(calls["gemm"], 1);
}

TEST_F(FakeDriver, AKernelIsCompiledAgainOnlyIfItSpills) {
  Set(&FakeControls::spilling, "kMul");
  for (const auto& [op, compilations] : {std::pair("add", 1), std::pair("mul", 2)}) {
    Set(&FakeControls::calls, {});
    Add(OneOp(op, {Ramp(3, 0), Ramp(3, 0)}));
    EXPECT_EQ(Get(&FakeControls::calls)["nvrtcCompileProgram"], compilations) << op;
  }
}

TEST_F(FakeDriver, APlansKernelsCompileAtTheSameTime) {
  Open({.compile_threads = 3});
  Request r;
  for (const DType dtype : {kF32, kF64, kI32})
    r.Output({r.Op("neg", {r.Given(Full(dtype, {ElementBytes(dtype) + IsFloat(dtype)}, 1))})});
  Set(&FakeControls::compilations_to_gather, 3);
  EXPECT_EQ(RunAlone(r).output(2), Full(kI32, {4}, -1));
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
  Set(&FakeControls::faulting, "Map(p)");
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
    ASSERT_EQ(device.ok(), !reached) << failed;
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
