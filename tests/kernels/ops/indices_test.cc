// A bad index is reported with its value and its position.

#include <gmock/gmock.h>

#include "base/status.h"
#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {
namespace {

auto Reports(int64_t value, const Shape& position, int64_t size) {
  return testing::EndsWith(base::Cat("an index is out of range: ", value, " at position ",
                                     FormatShape(position), ", for an axis of size ", size));
}

TEST(BadIndex, EveryOpGivesItsValueAndPosition) {
  const Array table = Full(kF32, {3, 2}, 1);
  for (int64_t bad : {int64_t{-1}, int64_t{3}, int64_t{0x123456789ABCDEF}, INT64_MIN}) {
    const Array ids = List(kI64, {0, static_cast<Number>(bad), 7});
    const Array rows = {kI64, {3, 1}, ids.values};
    EXPECT_THAT(StatusOf(OneOp("gather_nd", {table, rows})), Reports(bad, {1, 0}, 3));
    EXPECT_THAT(StatusOf(OneOp("scatter_nd_add", {table, rows, table})), Reports(bad, {1, 0}, 3));
    EXPECT_THAT(StatusOf(OneOp("segment_sum", {table, ids}, {{"num_segments", 3.0}})),
                Reports(bad, {1}, 3));
    EXPECT_THAT(StatusOf(OneOp("one_hot", {ids}, {{"depth", 3.0}})), Reports(bad, {1}, 3));
  }
  EXPECT_THAT(StatusOf(OneOp("one_hot", {Scalar(kU8, 200)}, {{"depth", 3.0}})),
              Reports(200, {}, 3));
}

TEST(BadIndex, EachCoordinateHasItsOwnBound) {
  const Array indices = Shaped(kI8, {2, 1, 2, 2}, {4, 1, 4, 0, 3, 1, 4, 2});
  EXPECT_THAT(StatusOf(OneOp("gather_nd", {Full(kF32, {5, 2, 3}, 1), indices})),
              Reports(2, {1, 0, 1, 1}, 2));
}

TEST(BadIndex, ThePositionIsInTheOperandThatTheOpWasGiven) {
  const auto status_after = [](const std::string& op, const Attributes& attributes) {
    Request r;
    const Name labels = r.Op(op, {r.Given(Shaped(kI32, {2, 3}, {0, 1, 9, 1, 0, 1}))}, attributes);
    return StatusOf(r.Output(
        {r.Op("sum", {r.Op("transpose", {r.Op("one_hot", {labels}, {{"depth", 4.0}})})})}));
  };
  EXPECT_THAT(status_after("transpose", {}), Reports(9, {2, 0}, 4));
  EXPECT_THAT(status_after("reshape", {{"shape", Shape{1, 6}}}), Reports(9, {0, 2}, 4));
  EXPECT_THAT(status_after("broadcast_to", {{"shape", Shape{5, 2, 3}}}), Reports(9, {0, 0, 2}, 4));
  EXPECT_THAT(status_after("square", {}), Reports(81, {0, 2}, 4));
}

TEST(BadIndex, AGradientReportsItsOpsIndices) {
  Request r;
  const Name x = r.Given(Full(kF32, {3, 2}, 1));
  const Name y = r.Op("segment_sum", {x, r.Given(List(kI32, {0, 1, 5}))}, {{"num_segments", 2.0}});
  EXPECT_THAT(StatusOf(r.Output(r.Grad(y, {x}))),
              AllOf(testing::HasSubstr("(segment_sum)"), Reports(5, {2}, 2)));
}

TEST(BadIndex, TheFirstIsReportedWhateverTheThreads) {
  // All from one position on are bad, so a thread that starts further on fails sooner.
  constexpr int64_t kCount = 90'000, kFirstBad = 29'999;
  Array indices = Full(kI32, {kCount, 1}, 1);
  for (int64_t i = kFirstBad; i < kCount; ++i) indices.values[i] = 2 * kCount - i;
  const Request r = OneOp("gather_nd", {List(kF32, {1, 2}), indices});
  for (const RunOptions& options :
       {RunOptions{.threads = 1}, {.threads = 3}, {.threads = 7}, {.threads = 2, .batch = 3}}) {
    EXPECT_THAT(StatusOf(r, options), Reports(2 * kCount - kFirstBad, {kFirstBad, 0}, 2));
  }
}

}  // namespace
}  // namespace fanfold::kernels::test
