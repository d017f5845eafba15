// Faults that other frameworks have shipped.

#include <gmock/gmock.h>

#include <algorithm>
#include <cstring>

#include "kernels/core/invocation.h"
#include "tests/kernels/support/device.h"
#include "tests/kernels/support/property.h"

namespace fanfold::kernels::test {
namespace {

// An input too large to hold as an Array.
template <typename T>
Name GivenFull(Request& request, DType dtype, const Shape& shape, T value) {
  Name name = request.Declared(shape, dtype);
  const auto elements = std::make_shared<std::vector<T>>(ElementCount(shape), value);
  request.inputs.back().tensor.data =
      Buffer(elements, reinterpret_cast<std::byte*>(elements->data()));
  return name;
}

TEST(KnownFaults, ARunningFloat32SumStalls) {
  Request r;
  r.Output({r.Op("sum", {GivenFull(r, kF32, {16777218, 2}, 1.0F)}, {{"axes", Shape{0}}})});
  EXPECT_EQ(Execute(r)[0], Full(kF32, {2}, 16777218));
}

TEST(KnownFaults, SixteenBitAccumulators) {
  OnEveryTarget([] {
    EXPECT_EQ(Eval("sum_to", {Full(kBF16, {1, 2, 40, 40}, 1)}, {{"shape", Shape{1, 2, 1, 1}}}),
              Full(kBF16, {1, 2, 1, 1}, 1600));
    EXPECT_EQ(Eval("mean", {Full(kF16, {100000}, 1)}), Scalar(kF16, 1));
  });
}

TEST(KnownFaults, OrderDecidesASixteenBitAddN) {
  for (int position : {0, 7}) {
    Arrays addends(8, Scalar(kF16, 0x1p-11));
    addends[position] = Scalar(kF16, 1);
    EXPECT_EQ(Eval("add_n", addends), Scalar(kF16, 1.00390625));
  }
}

TEST(KnownFaults, ARankLimit) {
  const Arrays x = {Full(kF32, {2, 1, 2, 1, 2, 1}, 1), Full(kF32, {1, 2, 1, 2, 1, 2}, 1)};
  EXPECT_EQ(Eval("mul", x), Full(kF32, Shape(6, 2), 1));
  EXPECT_EQ(EvalGrad("mul", x, Scalar(kF32, 1)),
            (Outcome{{Full(kF32, x[0].shape, 8), Full(kF32, x[1].shape, 8)}}));

  // Rank 64, with 16 axes that alternate between the operands.
  Shape a(64, 1), b(64, 1);
  for (int axis = 0; axis < 64; axis += 8) a[axis] = b[axis + 7] = 2;
  EXPECT_EQ(EvalGrad("mul", {Full(kF64, a, 1), Full(kF64, b, 3)}, Scalar(kF64, 1)),
            (Outcome{{Full(kF64, a, 768), Full(kF64, b, 256)}}));
}

TEST(KnownFaults, EmptyTensors) {
  EXPECT_EQ(Eval("sum", {List(kF32, {})}, {{"keepdims", true}}), List(kF32, {0}));
  EXPECT_EQ(Eval("sum", {Full(kF32, {0, 0}, 0)}, {{"axes", Shape{0}}}), List(kF32, {}));
  EXPECT_THAT(StatusOf(OneOp("broadcast_to", {Full(kF32, {3}, 1)}, {{"shape", Shape{0}}})),
              testing::EndsWith("shape [3] does not broadcast to [0]"));
}

TEST(KnownFaults, NanFromADerivativesFormulaOrAMask) {
  EXPECT_EQ(EvalGrad("pow", {List(kF32, {0, 1}), Scalar(kF32, 0)}, Scalar(kF32, 1))[0],
            List(kF32, {0, 0}));
  EXPECT_EQ(EvalGrad("relu", {Scalar(kF32, -1)}, Scalar(kF32, kInf))[0], Scalar(kF32, 0));
}

TEST(KnownFaults, SizesThatOverflowOrAreNegative) {
  const Array one = Full(kF32, {1, 1, 1}, 1);
  EXPECT_THAT(StatusOf(OneOp("broadcast_to", {one}, {{"shape", Shape(3, 100'000'000)}})),
              testing::MatchesRegex("INVALID_ARGUMENT: .* overflows"));
  EXPECT_THAT(StatusOf(OneOp("broadcast_to", {one}, {{"shape", Shape{1, -1, 4}}})),
              testing::MatchesRegex("INVALID_ARGUMENT: .* has a negative size"));
}

TEST(KnownFaults, ASmallRequestWithAHugeResult) {
  Request r;
  r.Output({r.Op("add", {r.Declared({1'000'000, 1}), r.Declared({1, 1'000'000})})});
  BufferPool pool(int64_t{1} << 30);
  Invocation invocation(Prepare(r));
  EXPECT_THAT(invocation.Bind(r.program, r.inputs, pool).ToString(),
              testing::MatchesRegex("RESOURCE_EXHAUSTED: .*3.638 TiB.*--memory-limit.*"));
  EXPECT_EQ(pool.used_bytes() + pool.idle_bytes(), 0);
}

TEST(KnownFaults, AtomicsInABiasGradient) {
  for (DType dtype : {kF32, kF64}) {
    const Request r =
        OneOp("sum_to", {Noise(dtype, {1024, 50}, Style::kSmooth, 1)}, {{"shape", Shape{50}}});
    EXPECT_EQ(Execute(r, {.threads = 7}), Execute(r, {.threads = 7}));
  }
}

constexpr int64_t kMaskedRows = 1000, kMaskedColumns = 2147484;

TEST(KnownFaults, ThePlansOffsetsPass32Bits) {
  Request r;
  const Name x = r.Declared({kMaskedRows, kMaskedColumns}, kBool);
  r.Output({r.Op("logical_and", {x, r.Declared({kMaskedRows, 1}, kBool)})});
  const auto executable = Prepare(r);
  const auto& kernel = std::get<FusedKernel>(executable->plan.kernels.back().work);
  constexpr int64_t kCount = kMaskedRows * kMaskedColumns;
  ASSERT_EQ(ElementCount(kernel.extents), kCount);
  std::vector<int64_t> last;
  for (const Access& access :
       {kernel.inputs.at(0), kernel.inputs.at(1), kernel.outputs.at(0).access})
    last.push_back(OffsetOf(kCount - 1, kernel.extents, access.strides));
  EXPECT_THAT(last, testing::ElementsAre(kCount - 1, kMaskedRows - 1, kCount - 1));
  EXPECT_EQ(InputAndResultBytes(executable->plan), 2 * kCount + kMaskedRows);
}

// Needs 4 GiB, so scripts/check-large runs it.
TEST(Large, DISABLED_EveryRowOfAMaskedTensorPast32BitsIsRight) {
  Request r;
  const Name x = GivenFull(r, kBool, {kMaskedRows, kMaskedColumns}, uint8_t{1});
  const std::span<uint8_t> elements = r.inputs[0].tensor.elements<uint8_t>();
  Array mask = Full(kBool, {kMaskedRows, 1}, 0);
  for (int64_t row = 0; row < kMaskedRows; ++row) {
    mask.values[row] = row % 3 == 0 ? 1 : 0;
    elements[(row + 1) * kMaskedColumns - 1 - row] = 0;
  }
  const Name masked = r.Op("logical_and", {x, r.Given(mask)});
  const Name counts =
      r.Op("sum", {r.Op("cast", {masked}, {DTypeAttribute(kI32)})}, {{"axes", Shape{1}}});
  r.Output({masked, counts});

  BufferPool pool(int64_t{3} << 30);
  Invocation invocation(Prepare(r));
  ASSERT_EQ(invocation.Bind(r.program, r.inputs, pool), absl::OkStatus());
  const Tensor result = invocation.tensor(invocation.plan().outputs[0]);
  std::ranges::fill(result.bytes(), std::byte{7});
  MakeTestDevice()->RunInline({invocation.executable(), {&invocation.launch()}, [] {}});
  ASSERT_EQ(invocation.launch().status, absl::OkStatus());

  const Array sums = Decode(invocation.tensor(invocation.plan().outputs[1]));
  const std::vector<uint8_t> zeros(kMaskedColumns);
  for (int64_t row = 0; row < kMaskedRows; ++row) {
    const uint8_t* expected = row % 3 == 0 ? &elements[row * kMaskedColumns] : zeros.data();
    ASSERT_EQ(std::memcmp(&result.bytes()[row * kMaskedColumns], expected, kMaskedColumns), 0)
        << row;
    ASSERT_EQ(sums.values[row], row % 3 == 0 ? kMaskedColumns - 1 : 0) << row;
  }
}

}  // namespace
}  // namespace fanfold::kernels::test
