// What the CUDA device does, on a card or on the fake of one.

#include <gmock/gmock.h>

#include "tests/kernels/cuda_device/fixture.h"

namespace fanfold::kernels::test {
namespace {

TEST_F(Cuda, BatchesAtOnceKeepTheirOwnBytes) {
  std::vector<std::vector<Job*>> batches;
  for (const int64_t size : {1, 33, 5000, 300'000}) {
    for (int i = 0; i < (size > 5000 ? 4 : 12); ++i) {
      if (i % 2 == 0) batches.emplace_back();
      batches.back().push_back(&Add(Sum(Ramp(size, i), Scalar(kI64, int64_t{1} << 32)), i > 0));
    }
  }
  for (const auto& batch : batches) Start(batch);
  for (absl::Notification& end : ends_) end.WaitForNotification();
  for (Job& job : jobs_) {
    const Tensor& given = job.request.inputs[0].tensor;
    ASSERT_EQ(job.status(), absl::OkStatus());
    EXPECT_TRUE(job.output() == Ramp(given.size(), (given.elements<int64_t>()[0] >> 32) + 1));
  }
  const DeviceMemory::Usage usage = memory().usage();
  EXPECT_EQ(usage.used_bytes, 0);
  EXPECT_GT(std::min({usage.upload_seconds, usage.compute_seconds, usage.download_seconds}), 0);
}

TEST_F(Cuda, AnUpdateStaysOnTheCardAndCanBeAnOutputToo) {
  Request r;
  const Name w = r.Resident(List(kF32, {1, 2, 3}));
  const Name sum = r.Op("add", {w, r.Given(List(kF32, {10, 20, 30}))});
  r.OpWithResults(0, "assign", {w, sum});
  Job& job = RunAlone(r.Output({sum}));
  ASSERT_EQ(job.status(), absl::OkStatus());
  const Tensor updated = job.invocation.tensor(job.invocation.plan().updates[0]);
  ASSERT_TRUE(OnDevice(updated.data));
  EXPECT_EQ(Fetch(updated), List(kF32, {11, 22, 33}));
  EXPECT_EQ(job.output(), List(kF32, {11, 22, 33}));
}

TEST_F(Cuda, ARunThatFailsLeavesItsResidentTensor) {
  Request r;
  const Name w = r.Resident(List(kF32, {1, 2}));
  const Name rows =
      r.Op("gather_nd", {r.Given(List(kF32, {5, 6})), r.Given(Shaped(kI64, {2, 1}, {0, 2}))});
  r.OpWithResults(0, "assign", {w, r.Op("add", {w, rows})});
  Job& job = RunAlone(r);
  ASSERT_EQ(job.invocation.tensor(job.invocation.plan().updates[0]).data,
            job.request.inputs[0].tensor.data);
  EXPECT_EQ(job.status().code(), absl::StatusCode::kInvalidArgument);
  EXPECT_EQ(Fetch(job.request.inputs[0].tensor), List(kF32, {1, 2}));
}

TEST_F(Cuda, OnlyARequestThatDoesNotFitIsRefused) {
  Open({.memory_limit = 1 << 20});
  Job& large = RunAlone(Sum(Ramp(70'000, 0), Scalar(kI64, 0)));
  EXPECT_EQ(large.status().code(), absl::StatusCode::kResourceExhausted);
  EXPECT_THAT(std::string(large.status().message()), testing::HasSubstr("--device-memory-limit"));

  // Each fits, and the three together do not.
  std::vector<Job*> batch(3);
  for (int i = 0; i < 3; ++i) batch[i] = &Add(Sum(Ramp(30'000, i), Scalar(kI64, 0)), i > 0);
  RunBatch(batch);
  for (int i = 0; i < 3; ++i)
    EXPECT_TRUE(batch[i]->status().ok() && batch[i]->output() == Ramp(30'000, i));
  EXPECT_EQ(device_->Health(), absl::OkStatus());
}

TEST_F(Cuda, BuffersCountAgainstTheLimitAndMayOutliveTheDevice) {
  Open({.memory_limit = 1 << 20});
  Buffer most = OrThrow(memory().Allocate(3 << 18));
  EXPECT_EQ(memory().usage().used_bytes, 3 << 18);
  EXPECT_EQ(memory().Allocate(2 << 18).status().code(), absl::StatusCode::kResourceExhausted);
  most.reset();
  most = OrThrow(memory().Allocate(4 << 18));
  device_.reset();
}

TEST_F(Cuda, TheWorkspaceTakesNoHostMemory) {
  Request r;
  const Name column = r.Given(Full(kF32, {128, 1}, 1));
  const Name outer = r.Op("matmul", {column, column}, {{"transpose_b", true}});
  Job& job = RunAlone(r.Output({r.Op("sum", {outer})}));
  EXPECT_EQ(job.output(), Scalar(kF32, 128 * 128));
  EXPECT_GE(job.invocation.plan().workspace_bytes, 128 * 128 * 4);
  EXPECT_LT(pool_.used_bytes(), 1024);
}

// Sums of these values are exact, so any order gives the same.
TEST_F(Cuda, ProductsOfEveryBatchPatternAndTransposition) {
  const std::vector<std::pair<Shape, Shape>> batches = {
      {{}, {}}, {{3}, {}}, {{}, {3}}, {{2, 3}, {2, 3}}, {{2, 1}, {3}}, {{2, 3, 2}, {3, 1}}};
  for (const auto& [a_batch, b_batch] : batches) {
    for (int variant = 0; variant < 32; ++variant) {
      const bool flip_a = variant & 1, flip_b = variant & 2;
      const int64_t m = variant & 4 ? 1 : 4, k = variant & 8 ? 1 : 5, n = variant & 16 ? 1 : 6;
      Shape a_shape = a_batch, b_shape = b_batch;
      a_shape.insert(a_shape.end(), {flip_a ? k : m, flip_a ? m : k});
      b_shape.insert(b_shape.end(), {flip_b ? n : k, flip_b ? k : n});
      const DType dtype = kFloatDTypes[variant % 3 + variant / 16];
      const Array a = Noise(dtype, a_shape, Style::kCoarse, 1),
                  b = Noise(dtype, b_shape, Style::kCoarse, 2);
      const Shape batch = OrThrow(BroadcastShapes(a_batch, b_batch));
      const std::vector<int64_t> from_a = BroadcastSources(a_batch, batch),
                                 from_b = BroadcastSources(b_batch, batch);
      std::vector<Number> expected(from_a.size() * m * n);
      for (int64_t at = 0; at < std::ssize(expected) * k; ++at) {
        const int64_t p = at % k, j = at / k % n, i = at / k / n % m, matrix = at / k / n / m;
        expected[at / k] += a.values[from_a[matrix] * m * k + (flip_a ? p * m + i : i * k + p)] *
                            b.values[from_b[matrix] * k * n + (flip_b ? j * k + p : p * n + j)];
      }
      for (Number& sum : expected) sum = Round(dtype, sum);
      const Request request =
          OneOp("matmul", {a, b}, {{"transpose_a", flip_a}, {"transpose_b", flip_b}});
      EXPECT_EQ(RunAlone(request).output().values, expected) << request;
    }
  }
}

TEST_F(Cuda, AProductOfABroadcastOperand) {
  Request r;
  const Name x = r.Given(Shaped(kF32, {2, 2, 2}, {1, 2, 3, 4, 5, 6, 7, 8}));
  const Name w = r.Given(Shaped(kF32, {2, 2}, {1, 2, 3, 4}));
  Job& job = RunAlone(r.Output(r.Grad(r.Op("sum", {r.Op("matmul", {x, w})}), {x, w})));
  EXPECT_EQ(job.output(0), Shaped(kF32, {2, 2, 2}, {3, 7, 3, 7, 3, 7, 3, 7}));
  EXPECT_EQ(job.output(1), Shaped(kF32, {2, 2}, {16, 16, 20, 20}));
}

}  // namespace
}  // namespace fanfold::kernels::test
