#include <cmath>
#include <sstream>

#include "tests/client/cpp/helpers.h"

namespace fanfold::test {
namespace {

TEST(Tensor, ViewsShareElementsAndClonesDoNot) {
  const Tensor all = Floats({3, 2}, {0, 1, 2, 3, 4, 5});
  const Tensor rows = all.Slice(1, 3);
  const Tensor clone = all.Clone();
  rows.Reshape({4}).values<float>()[0] = 9;
  EXPECT_THAT(rows.shape(), ElementsAre(2, 2));
  EXPECT_THAT(Values(all), ElementsAre(0, 1, 9, 3, 4, 5));
  EXPECT_THAT(Values(clone), ElementsAre(0, 1, 2, 3, 4, 5));
  EXPECT_EQ(all.Slice(3, 3).size(), 0);
}

TEST(Tensor, NewElementsAreAligned) {
  for (int64_t size = 0; size < 20; ++size) {
    const Tensor tensor = Tensor::Zeros(DType::kInt8, {size});
    EXPECT_EQ(reinterpret_cast<uintptr_t>(tensor.bytes().data()) % 64, 0);
    EXPECT_THAT(Values(tensor), testing::Each(0));
  }
}

TEST(Tensor, WidensSixteenBitFloats) {
  const uint16_t bits[] = {0x3C00, 0xC000, 0x7C00};
  EXPECT_THAT(Values(Tensor::Wrap(DType::kFloat16, {3}, bits)), ElementsAre(1, -2, INFINITY));
  EXPECT_THAT(Values(Tensor::Wrap(DType::kBFloat16, {2}, bits)), ElementsAre(0x1p-7, -2));
}

TEST(Tensor, RefusesWhatDoesNotFit) {
  EXPECT_FAILS(Floats({2, 2}, {1, 2, 3}), kInvalidArgument, "[2,2] has 4 elements, not 3");
  EXPECT_FAILS(Tensor::Empty(DType::kBool, {-1, 4}), kInvalidArgument, "negative");
  EXPECT_FAILS(Tensor::Empty(DType::kBool, {1L << 40, 1L << 40}), kInvalidArgument, "overflows");
  EXPECT_FAILS(Ramp(4).values<double>(), kInvalidArgument, "float32, not float64");
  EXPECT_FAILS(Ramp(4).Reshape({5}), kInvalidArgument, "[5]");
  EXPECT_FAILS(Ramp(4).Slice(2, 5), kInvalidArgument, "no slice");
  EXPECT_FAILS(Tensor().values<float>(), kInvalidArgument, "no tensor");
}

TEST(Tensors, AreMadeFromBracedValuesAndPrintThem) {
  const auto text = [](const Tensor& tensor) { return (std::ostringstream() << tensor).str(); };
  EXPECT_EQ(text(Tensor({2, 2}, {1.F, 2.5F, 3.F, 4.F})),
            "float32 [2,2]\n[[1.0, 2.5],\n [3.0, 4.0]]");
  EXPECT_EQ(text(Tensor({2}, {true, false})), "bool [2]\n[true, false]");
  EXPECT_EQ(text(Tensor({}, {7})), "int32 []\n7");
  EXPECT_EQ(text(Tensor()), "no tensor");
  EXPECT_FAILS(Tensor({3}, {1.0, 2.0}), kInvalidArgument, "has 3 elements, not 2");
}

}  // namespace
}  // namespace fanfold::test
