#include "base/shape.h"

#include <gmock/gmock.h>

namespace fanfold::base {
namespace {

using Sizes = std::vector<int64_t>;

TEST(CheckedElementCount, CountsScalarsEmptyShapesAndTheLimits) {
  EXPECT_EQ(CheckedElementCount(Sizes{}).value(), 1);
  EXPECT_EQ(CheckedElementCount(Sizes{3, 0, 5}).value(), 0);
  EXPECT_EQ(CheckedElementCount(Sizes(kMaxRank, 1)).value(), 1);
  EXPECT_EQ(CheckedByteCount(DType::kInt64, Sizes{kMaxElements}).value(), 8 * kMaxElements);
}

TEST(CheckedElementCount, RefusesWhatNoTensorCanBe) {
  const auto message = [](const Sizes& shape) {
    return CheckedElementCount(shape).status().ToString();
  };
  EXPECT_EQ(message({-1, 4}), "INVALID_ARGUMENT: shape [-1,4] has a negative size");
  EXPECT_EQ(message(Sizes(kMaxRank + 1, 1)), "INVALID_ARGUMENT: rank 65 is over the limit of 64");
  for (const Sizes& shape : {Sizes{kMaxElements + 1}, {1LL << 32, 1LL << 32}, {0, INT64_MAX, 2}})
    EXPECT_THAT(message(shape), testing::EndsWith("overflows"));
}

TEST(ParseDType, ReadsEachNameInAnyCase) {
  for (DType dtype : kAllDTypes) EXPECT_EQ(ParseDType(DTypeName(dtype)).value(), dtype);
  EXPECT_EQ(ParseDType("BFloat16").value(), DType::kBFloat16);
  EXPECT_THAT(ParseDType("f32").status().ToString(), testing::HasSubstr("the dtypes are float32,"));
}

}  // namespace
}  // namespace fanfold::base
