// The name of the instruction set that runs. Naming runs none of its instructions, so these tests
// pretend to have AVX-512 on any x86-64 machine.

#include <gmock/gmock.h>
#include <hwy/targets.h>

#include "kernels/cpu/cpu_device.h"
#include "tests/kernels/support/device.h"

namespace fanfold::kernels::test {
namespace {

#if HWY_ARCH_X86_64
// Highway gives better targets lower bits, so these are AVX-512 and all its later variants.
constexpr int64_t kAvx512 = 2 * HWY_AVX3 - 1;

TEST(InstructionSets, TheWidestThatRunsIsNamed) {
  const int64_t narrow = hwy::SupportedTargets() & ~(kAvx512 | HWY_AVX2);
  const auto name_with = [&](int64_t wide) {
    hwy::SetSupportedTargetsForTest(narrow | wide);
    std::string name = MakeInlineCpuDevice()->Describe().instruction_set;
    hwy::SetSupportedTargetsForTest(0);
    return name;
  };
  EXPECT_EQ(name_with(kAvx512 | HWY_AVX2), "AVX-512");
  EXPECT_EQ(name_with(HWY_AVX3 | HWY_AVX2), "AVX-512");
  EXPECT_EQ(name_with(HWY_AVX2), "AVX2");
  EXPECT_THAT(name_with(0), testing::Not(testing::HasSubstr("AVX")));
}

TEST(InstructionSets, AMachineWithAvx512TestsBothItAndAvx2) {
  const std::vector<Target> targets = FindTargets(hwy::SupportedTargets() | kAvx512 | HWY_AVX2);
  ASSERT_GE(targets.size(), 3);
  EXPECT_EQ(targets[0].name, "AVX-512");
  EXPECT_NE(targets[0].mask & HWY_AVX3, 0);
  EXPECT_EQ(targets[1].name, "AVX2");
  EXPECT_EQ(targets[1].mask & HWY_AVX3, 0);
}
#endif

}  // namespace
}  // namespace fanfold::kernels::test
