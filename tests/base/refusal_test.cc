#include "base/refusal.h"

#include <gtest/gtest.h>

namespace fanfold::base {
namespace {

TEST(RefusalTest, TheReasonSurvivesAnnotation) {
  const absl::Status status = Annotate(Annotate(OutOfMemory("needs ", 8, " bytes"), "a"), "b");
  EXPECT_TRUE(absl::IsResourceExhausted(status));
  EXPECT_EQ(status.message(), "b: a: needs 8 bytes");
  EXPECT_EQ(RefusalOf(status), Refusal::kMemory);
}

TEST(RefusalTest, TheTextDoesNotDecideTheReason) {
  const absl::Status status = absl::ResourceExhaustedError("input \"--memory-limit\": too large");
  EXPECT_EQ(RefusalOf(status), Refusal::kSize);
  EXPECT_EQ(RefusalOf(WithRefusal(status, Refusal::kQueue)), Refusal::kQueue);
}

}  // namespace
}  // namespace fanfold::base
