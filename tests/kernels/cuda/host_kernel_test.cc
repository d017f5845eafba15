// The stand-in must notice the mistakes that it is there to find.

#include "tests/kernels/cuda/host_kernel.h"

#include <gmock/gmock.h>

#include <numeric>

#include "kernels/cuda/codegen/lower.h"
#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {
namespace {

using Cells = std::array<int64_t, cuda::kBlockThreads>;

// Runs a block in which thread t may use out[t] and shared[t].
absl::Status RunBody(const std::string& body, void* out) {
  const std::string source = R"(#include "kernels/cuda/codegen/device/common.h"
    namespace fanfold::kernels::cuda {
    using Parameter = int64_t*;
    extern "C" __global__ void fanfold_kernel(Parameter out) {
      __shared__ int64_t shared[kBlockThreads];
      const int64_t t = threadIdx.x;)" +
                             body + "}}";
  return OrThrow(HostKernel::Load(source))->Run(1, &out);
}

TEST(StandIn, GivesAWrongAnswerWhereABarrierIsMissing) {
  Cells reversed;
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  Cells out{};
  EXPECT_TRUE(RunBody("shared[t] = t; __syncthreads(); out[t] = shared[255 - t];", &out).ok());
  EXPECT_EQ(out, reversed);
  EXPECT_TRUE(RunBody("shared[t] = t; out[t] = shared[255 - t];", &out).ok());
  EXPECT_NE(out, reversed);
}

TEST(StandIn, RefusesABarrierOrAShuffleThatSomeThreadsSkip) {
  Cells out{};
  EXPECT_THAT(RunBody("if (t < 64) __syncthreads(); else __syncthreads();", &out).ToString(),
              testing::HasSubstr("the same barrier"));
  EXPECT_THAT(RunBody("if (t != 40) __shfl_xor_sync(~0U, t, 1);", &out).ToString(),
              testing::HasSubstr("the same shuffle"));
  EXPECT_TRUE(RunBody("out[t] = __shfl_xor_sync(~0U, t, 5);", &out).ok());
  for (int t = 0; t < out.size(); ++t) EXPECT_EQ(out[t], t ^ 5);
}

TEST(StandInDeathTest, TrapsAMisalignedAccess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  alignas(8) std::array<std::byte, 16> bytes{};
  EXPECT_TRUE(RunBody("out[0] = 1;", &bytes[8]).ok());
  EXPECT_DEATH(RunBody("out[0] = 1;", &bytes[4]).IgnoreError(), "");
}

}  // namespace
}  // namespace fanfold::kernels::test
