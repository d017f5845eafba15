// Work that is far larger than its tensors can be stopped, lets other work by, and is right.

#include <gmock/gmock.h>

#include "absl/synchronization/notification.h"
#include "kernels/core/invocation.h"
#include "kernels/cpu/matmul/matmul_phases.h"
#include "kernels/cpu/scan_phases.h"
#include "kernels/cpu/sparse_phases.h"
#include "kernels/cpu/tiling/fused_phases.h"
#include "tests/kernels/support/device.h"
#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {
namespace {

constexpr int64_t kEndless = int64_t{1} << 44;

Name Repeated(Request& r, const Array& x, const Shape& shape) {
  return r.Op("broadcast_to", {r.Given(x)}, {{"shape", shape}});
}

// 0, 1, ... modulo `period`.
Array Sawtooth(DType dtype, const Shape& shape, int64_t period) {
  Array array = Full(dtype, shape, 0);
  for (int64_t i = 0; i < array.size(); ++i) array.values[i] = i % period;
  return array;
}

// Throws unless some phase of the request has several passes.
Outcome ExecuteInPasses(const Request& r) {
  cpu::Phases phases;
  const auto executable = Prepare(r);
  for (const Kernel& kernel : executable->plan.kernels)
    std::visit([&](const auto& work) { cpu::AppendPhases(work, phases); }, kernel.work);
  if (std::ranges::all_of(phases, [](const auto& phase) { return phase->passes == 1; }))
    throw std::runtime_error("the request is too small to need passes");
  return Execute(r, {.threads = 3});
}

// On a device of one thread, a small run must get by the request, which must then stop.
void ExpectToYieldAndStop(const Request& r) {
  const Request small = OneOp("neg", {Scalar(kF32, 1)});
  BufferPool pool(1 << 28);
  Invocation endless(Prepare(r)), bystander(Prepare(small));
  ASSERT_EQ(endless.Bind(r.program, r.inputs, pool), absl::OkStatus()) << r.program.nodes.back().op;
  ASSERT_EQ(bystander.Bind(small.program, small.inputs, pool), absl::OkStatus());
  std::atomic<bool> stop = false;
  endless.launch().stop = &stop;
  absl::Notification stopped, passed;
  const auto device = MakeTestDevice(1);
  device->Submit({endless.executable(), {&endless.launch()}, [&] { stopped.Notify(); }});
  EXPECT_FALSE(stopped.WaitForNotificationWithTimeout(absl::Milliseconds(20)));
  device->Submit({bystander.executable(), {&bystander.launch()}, [&] { passed.Notify(); }});
  EXPECT_TRUE(passed.WaitForNotificationWithTimeout(absl::Minutes(1)));
  stop = true;
  if (!stopped.WaitForNotificationWithTimeout(absl::Minutes(1))) {
    ADD_FAILURE() << "the run does not stop: " << r.program.nodes.back().op;
    std::abort();  // The device would wait for it.
  }
  EXPECT_EQ(endless.launch().status.code(), absl::StatusCode::kCancelled);
}

TEST(LongWork, EveryReductionStops) {
  for (const auto& [op, dtype] : {std::pair{"sum", kF32},
                                  {"sum", kBF16},
                                  {"sum", kI32},
                                  {"mean", kF32},
                                  {"max", kF64},
                                  {"min", kI8},
                                  {"any", kBool},
                                  {"all", kBool}}) {
    Request r;
    ExpectToYieldAndStop(r.Output({r.Op(op, {Repeated(r, Scalar(dtype, 1), {kEndless})})}));
  }
  for (const auto& [shape, axis] :
       {std::pair{Shape{kEndless, 3}, 0}, {{kEndless >> 8, 5'000}, 0}, {{3, kEndless}, 1}}) {
    Request r;
    Shape source = shape;
    source[axis] = 1;
    const Name x = Repeated(r, Full(kF32, source, 1), shape);
    ExpectToYieldAndStop(r.Output({r.Op("sum", {x}, {{"axes", Shape{axis}}})}));
  }
}

TEST(LongWork, EveryKindOfProductStops) {
  for (DType dtype : {kF32, kF64, kI32}) {
    for (int64_t side : {1, 8, 600}) {
      Request r;
      const Name a = Repeated(r, Full(dtype, {side, 1}, 1), {side, kEndless});
      const Name b = Repeated(r, Full(dtype, {1, side}, 1), {kEndless, side});
      ExpectToYieldAndStop(r.Output({r.Op("matmul", {a, b})}));
    }
  }
  Request r;
  const Array column = Full(kF32, {1 << 20, 1}, 1);
  const Name rows = Repeated(r, {kF32, {1 << 20}, column.values}, {1 << 22, 1 << 20});
  ExpectToYieldAndStop(r.Output({r.Op("matmul", {rows, r.Given(column)})}));
}

TEST(LongWork, TheLaterKernelsOfAStoppedRunAreSkipped) {
  Request r;
  Name y = r.Given(Scalar(kF32, 1));
  for (int i = 0; i < 100; ++i)
    y = r.Op("sum", {r.Op("broadcast_to", {y}, {{"shape", Shape{int64_t{1} << 55}}})});
  ExpectToYieldAndStop(r.Output({y}));
}

// An integer quotient is costly enough that these few points take several passes.
TEST(LongWork, ReductionsInPassesAreRight) {
  constexpr int64_t kRepeats = 12'001, kWidth = 700, kDivisor = 7;
  const Array x = Sawtooth(kI64, {kRepeats, 1}, 1'000), y = Sawtooth(kI64, {kWidth}, 100);
  // By the value of y, the sum and the maximum over x.
  std::vector<Number> sums(100), maxima(100);
  for (int64_t j = 0; j < 100; ++j) {
    for (int64_t i = 0; i < kRepeats; ++i) {
      const int64_t quotient = (i % 1'000 + j) / kDivisor;
      sums[j] += quotient;
      maxima[j] = std::max<Number>(maxima[j], quotient);
    }
  }
  const auto by_column = [&](DType dtype, const std::vector<Number>& values, Number divisor) {
    Array columns = Full(dtype, {kWidth}, 0);
    for (int64_t j = 0; j < kWidth; ++j)
      columns.values[j] = Round(dtype, values[j % 100] / divisor);
    return columns;
  };
  Request r;
  Name q = r.Op("add", {r.Given(x), r.Given(y)});
  for (int64_t divisor : {kDivisor, int64_t{1}})
    q = r.Op("div", {q, r.Given(Scalar(kI64, divisor))});
  const Attributes down = {{"axes", Shape{0}}};
  r.Output({r.Op("sum", {q}, down), r.Op("max", {q}, down),
            r.Op("mean", {r.Op("cast", {q}, {DTypeAttribute(kF32)})}, down)});
  const Outcome expected{
      {by_column(kI64, sums, 1), by_column(kI64, maxima, 1), by_column(kF32, sums, kRepeats)}};
  EXPECT_TRUE(ExecuteInPasses(r) == expected);
}

TEST(LongWork, SumsOfBroadcastsInPassesAreRight) {
  constexpr int64_t kRows = (int64_t{1} << 26) + 12'345;
  const Array row = List(kF32, {1, 0.5, -3});
  Request columns;
  columns.Output({columns.Op("sum", {Repeated(columns, row, {kRows, 3})}, {{"axes", Shape{0}}})});
  EXPECT_EQ(ExecuteInPasses(columns)[0], List(kF32, {kRows, 0.5L * kRows, -3.0L * kRows}));
  Request rows;
  rows.Output({rows.Op("sum", {Repeated(rows, Shaped(kF32, {2, 1}, {1, -3}), {2, 3 * kRows})},
                       {{"axes", Shape{1}}})});
  EXPECT_EQ(ExecuteInPasses(rows)[0], List(kF32, {3.0L * kRows, -9.0L * kRows}));
}

TEST(LongWork, ProductsInPassesAreRight) {
  constexpr int64_t kDepth = 400'003;
  const Array a = Sawtooth(kI64, {2, kDepth}, 11), b = Sawtooth(kI64, {kDepth, 1}, 13);
  std::vector<Number> dots(2);
  for (int64_t i = 0; i < a.size(); ++i) dots[i / kDepth] += a.values[i] * b.values[i % kDepth];
  Request r;
  r.Output({r.Op("matmul", {r.Given(a), Repeated(r, b, {kDepth, 2})})});
  EXPECT_EQ(ExecuteInPasses(r)[0], Shaped(kI64, {2, 2}, {dots[0], dots[0], dots[1], dots[1]}));

  // A matrix times a vector, where the matrix repeats one column.
  constexpr int64_t kRows = 256, kLength = (1 << 20) + 1'001;
  const Array column = Sawtooth(kF32, {kRows, 1}, 3), vector = Sawtooth(kF32, {kLength, 1}, 2);
  Request narrow;
  narrow.Output(
      {narrow.Op("matmul", {Repeated(narrow, column, {kRows, kLength}), narrow.Given(vector)})});
  Array expected = column;
  for (Number& value : expected.values) value *= (kLength - 1) / 2.0L;
  EXPECT_EQ(ExecuteInPasses(narrow)[0], expected);
}

TEST(LongWork, SparseOpsInPassesAndPiecesAreRight) {
  // Two long lists of updates, and a short one between them.
  constexpr int64_t kCount = 2'500'000, kSegments = 100'000;
  Array ids = Full(kI32, {kCount}, 0), expected = Full(kI32, {kSegments}, 0);
  const Array x = Sawtooth(kI32, {kCount}, 7);
  for (int64_t i = 0; i < kCount; ++i) {
    const int64_t id = i % 1'000 == 0 ? kSegments / 2 : i % 2 * (kSegments - 3) + i % 3;
    ids.values[i] = id;
    expected.values[id] += x.values[i];
  }
  EXPECT_TRUE(ExecuteInPasses(OneOp("segment_sum", {x, ids}, {{"num_segments", kSegments}}))[0] ==
              expected);

  constexpr int64_t kWidth = 530'000;
  const Array table = Sawtooth(kF64, {2, kWidth}, 1'009);
  Array swapped = table;
  std::rotate(swapped.values.begin(), swapped.values.begin() + kWidth, swapped.values.end());
  EXPECT_TRUE(Eval("gather_nd", {table, Shaped(kI32, {2, 1}, {1, 0})}) == swapped);
}

}  // namespace
}  // namespace fanfold::kernels::test
