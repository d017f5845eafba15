// What lowering chooses for tensors too large to run here.

#include <gmock/gmock.h>

#include "tests/kernels/cuda/launches.h"

namespace fanfold::kernels::test {
namespace {

TEST(Lowering, SharesSourcesAmongSizes) {
  const auto sources = [](int64_t rows, int64_t columns) {
    Request r;
    const Name x = r.Declared({rows, columns});
    const Name bias = r.Declared({columns});
    const Name loss = r.Op("mean", {r.Op("square", {r.Op("add", {x, bias})})});
    Names all;
    for (const cuda::KernelLaunch& launch : LaunchesOf(r.Output(r.Grad(loss, {x, bias}))))
      all.push_back(launch.source);
    return all;
  };
  EXPECT_EQ(sources(4'096, 1'024), sources(5'003, 768));
  EXPECT_EQ(sources(3, 5), sources(6, 7));
}

TEST(Lowering, PollsBeforeEachKernelAndCountsItsSource) {
  Request r;
  Name y = r.Declared({64, 64});
  for (int i = 0; i < 100; ++i) y = r.Op("matmul", {y, y});
  const Plan plan = OrThrow(Compile(r.Output({y}).program, r.inputs));
  std::vector<int64_t> estimates;
  const CompilePoll poll = [&](int64_t bytes) {
    estimates.push_back(bytes);
    return estimates.size() < 100 ? absl::OkStatus() : absl::AbortedError("enough");
  };
  CompileMeter meter(poll);
  EXPECT_EQ(cuda::Lower(plan, {}, meter).status(), absl::AbortedError("enough"));
  ASSERT_EQ(estimates.size(), 100);
  EXPECT_GT(estimates.back() - estimates.front(), 99 * LaunchesOf(r)[0].source.size());
}

TEST(Lowering, Uses32BitIndicesOnlyBelow2To31) {
  const auto narrow = [](const Request& request) {
    return LaunchesOf(request).at(0).source.find("using Index = uint32_t") != std::string::npos;
  };
  constexpr int64_t kLimit = int64_t{1} << 31;
  EXPECT_TRUE(narrow(DeclaredOp("neg", {{kLimit - 1}})));
  EXPECT_FALSE(narrow(DeclaredOp("neg", {{kLimit}})));
  EXPECT_FALSE(narrow(DeclaredOp("add", {{1 << 16, 1}, {1 << 16}})));
  EXPECT_FALSE(narrow(DeclaredSum({1 << 16, 1 << 16}, {1, 1 << 16})));
  EXPECT_TRUE(narrow(DeclaredOp("matmul", {{1 << 10, 1 << 16}, {1 << 16, 2}}, {}, kI64)));
  EXPECT_FALSE(narrow(DeclaredOp("matmul", {{1 << 16, 1 << 16}, {1 << 16, 2}}, {}, kI64)));
}

// An H100 holds 1,056 of these blocks at once.
TEST(Lowering, FillsACardWhateverTheAxesWithLittleScratch) {
  const std::vector<std::pair<Shape, Shape>> cases = {
      {{1 << 26}, {1}},
      {{1 << 16, 1024}, {1, 1024}},
      {{1 << 16, 1024}, {1 << 16, 1}},
      {{1 << 24, 3}, {1, 3}},
      {{1 << 24, 4}, {1 << 24, 1}},
      {{3, 1 << 24}, {3, 1}},
      {{2, 1 << 25}, {1, 1 << 25}},
      {{5, 1 << 22, 3}, {5, 1, 3}},
      {{256, 64, 3'136}, {1, 64, 1}},
      {{64, 16, 8, 16, 16, 32}, {64, 1, 8, 1, 16, 1}}};
  for (const auto& [shape, kept] : cases) {
    SCOPED_TRACE(FormatShape(shape));
    const Request r = DeclaredSum(shape, kept);
    EXPECT_GE(LaunchesOf(r)[0].blocks, 1'056);
    EXPECT_LE(LaunchesOf(r).size(), 3);
    EXPECT_LE(Lowered(r).scratch_bytes, 4 * ElementCount(shape) / 50);
  }
}

TEST(Lowering, ReadsTheInputOnceForRowAndColumnSums) {
  Request r = DeclaredSum({4'096, 1'000}, {1, 1'000});
  r.Output({r.Op("max", {"i0"}, {{"axes", Shape{1}}}), r.Op("mean", {"i0"}), r.Op("exp", {"i0"})});
  EXPECT_THAT(LaunchesOf(r),
              testing::Contains(testing::Field(&cuda::KernelLaunch::source,
                                               testing::HasSubstr("const float* in")))
                  .Times(1));
}

TEST(Lowering, LeavesTheProductsThatALibraryTakes) {
  const cuda::LowerOptions floats = {
      .leave_matmul = [](const MatmulKernel& kernel) { return IsFloat(kernel.a.dtype); }};
  for (DType dtype : {kF32, kI64}) {
    const Request r = DeclaredOp("matmul", {{4, 5}, {5, 6}}, {}, dtype);
    const auto steps = Lowered(r, floats).steps;
    ASSERT_EQ(steps.size(), 1);
    EXPECT_EQ(std::holds_alternative<MatmulKernel>(steps[0]), dtype == kF32);
  }
}

}  // namespace
}  // namespace fanfold::kernels::test
