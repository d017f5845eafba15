// Which cards and toolkits the server takes, and the check that a card passes before it serves.

#include <gmock/gmock.h>

#include "kernels/cpu/cpu_device.h"
#include "server/device/check.h"
#include "tests/kernels/cuda_device/fake_driver.h"

namespace fanfold::kernels::test {
namespace {

std::string CheckMessage(Device& card) {
  return std::string(server::CheckCard(card, *MakeInlineCpuDevice()).message());
}

std::string OpeningMessage() { return std::string(LoadCudaDevice({}).status().message()); }

TEST_F(Cuda, PassesItsCheckInAMebibyte) {
  Open({.memory_limit = 1 << 20});
  EXPECT_EQ(CheckMessage(*device_), "");
  EXPECT_EQ(memory().usage().used_bytes, 0);
}

TEST_F(FakeDriver, TheCheckFindsAFaultInEachSkeletonAndInCublas) {
  for (const char* wrong :
       {"Map(p)", "Reduce(p)", "CombineRow", "CombineColumn", "CombineInWarp", "Rows(p)", "Scan(p)",
        "Gather(p)", "AddUpdates(p)", "Matmul(p)", "cuBLAS"}) {
    Set(&FakeControls::wrong, wrong);
    EXPECT_THAT(CheckMessage(*device_), testing::HasSubstr("failed its check")) << wrong;
  }
  // Were these two left out, the scatter would take its rows from memory that holds none.
  Set(&FakeControls::wrong, "");
  for (const char* faulting : {"SortRuns(p)", "MergeRuns(p)"}) {
    Set(&FakeControls::faulting, faulting);
    EXPECT_THAT(CheckMessage(*device_), testing::HasSubstr("scatter_nd_add\": the GPU is lost"));
    Close();
    Set(&FakeControls::sticky, false);
    Open({});
  }
}

TEST_F(FakeDriver, AT4WidensBfloat16ForCublas) {
  Set(&FakeControls::architecture, 75);
  Open({});
  Set(&FakeControls::calls, {});
  EXPECT_EQ(CheckMessage(*device_), "");
  EXPECT_GT(Get(&FakeControls::calls)["gemm of float16 to float16"], 0);
}

TEST_F(FakeDriver, ACardNewerThanNvrtcRunsPtx) {
  Set(&FakeControls::architecture, 140);
  Open({});
  EXPECT_THAT(device_->Describe().software, testing::HasSubstr("PTX"));
  EXPECT_EQ(RunAlone(Sum(Ramp(3, 0), Scalar(kI64, 0))).output(), Ramp(3, 0));
}

TEST_F(FakeDriver, AnOlderNvrtcGetsOnlyTheOptionsThatItKnows) {
  for (const int version : {120, 124, 128, 129}) {
    Set(&FakeControls::nvrtc_version, version);
    Open({});
    EXPECT_EQ(RunAlone(Sum(Ramp(3, 0), Scalar(kI64, 0))).status(), absl::OkStatus()) << version;
  }
}

TEST_F(FakeDriver, ACardThatIsTooOldIsRefusedWithWhatIsNeeded) {
  Set(&FakeControls::architecture, 70);
  EXPECT_THAT(OpeningMessage(), testing::HasSubstr("capability 7.0, and Fanfold needs 7.5"));
  Set(&FakeControls::architecture, 75);
  Set(&FakeControls::oldest_target, 80);
  EXPECT_THAT(OpeningMessage(), testing::HasSubstr("sm_75; use an older CUDA toolkit"));
}

}  // namespace
}  // namespace fanfold::kernels::test
