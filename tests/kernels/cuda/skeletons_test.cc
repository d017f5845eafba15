// Each path of each skeleton, run on the host. The conformance suite runs them too, but its tensors
// are too small for 64-bit indices or for a grid that must loop.

#include <gmock/gmock.h>

#include <cmath>

#include "tests/kernels/cuda/host_device.h"
#include "tests/kernels/reference/model.h"
#include "tests/kernels/support/row_programs.h"

namespace fanfold::kernels::test {
namespace {

RunOptions OnHost(RunOptions options = {}) {
  options.device = std::make_shared<HostDevice>(cuda::LowerOptions{.min_packed_elements = 0});
  return options;
}

RunOptions OnHostAsIfHuge() {
  return {.before_guard_page = true,
          .device = std::make_shared<HostDevice>(cuda::LowerOptions{
              .max_blocks = 3, .max_narrow_index = 0, .min_packed_elements = 0})};
}

void ExpectOnHost(const Request& request, const Arrays& expected,
                  const RunOptions& options = OnHost({.before_guard_page = true})) {
  const Outcome outcome = Execute(request, options);
  for (size_t i = 0; i < expected.size(); ++i)
    EXPECT_EQ(Mismatch(outcome[i], expected[i]), "") << "output " << i;
}

void ExpectAtBothSizes(const Request& request, const Arrays& expected) {
  ExpectOnHost(request, expected);
  ExpectOnHost(request, expected, OnHostAsIfHuge());
}

// Adds a reduction of x, the first input, and gives its reference.
Array AddReduced(Request& r, const std::string& op, const Array& x, const Shape& axes) {
  r.Output({r.Op(op, {"i0"}, {{"axes", axes}, {"keepdims", true}})});
  Shape kept = x.shape;
  for (int64_t axis : axes) kept[axis] = 1;
  return ReferenceReduce(op, x, kept);
}

TEST(Skeletons, MapEveryTailInEveryWidth) {
  for (DType dtype : {kI8, kBF16, kF32, kF64}) {
    for (int64_t size : {1, 2, 3, 15, 16, 17, 4'096, 4'111}) {
      const Array x = Noise(dtype, {size}, Style::kCoarse, size);
      for (int misalignment : {0, 1})
        ExpectOnHost(OneOp("abs", {x}),
                     {ReferenceMap({x}, dtype, [](const Number* a) { return std::fabs(a[0]); })},
                     OnHost({.misalignment = misalignment, .in_place = true}));
    }
  }
}

TEST(Skeletons, MapBroadcastsAndTransposes) {
  for (const Shape& shape : {Shape{7, 9, 64}, {7, 9, 131}, {300, 5, 3}, {5, 70, 6}}) {
    SCOPED_TRACE(FormatShape(shape));
    const Array x = Noise(kF32, shape, Style::kCoarse, 1);
    const Array scale = Noise(kF32, {shape[1], 1}, Style::kCoarse, 2);
    ExpectAtBothSizes(
        OneOp("mul", {x, scale}),
        {ReferenceMap({x, scale}, kF32, [](const Number* a) { return a[0] * a[1]; })});
    ExpectAtBothSizes(OneOp("transpose", {x}, {{"perm", Shape{2, 1, 0}}}),
                      {ReferenceTranspose(x, {2, 1, 0})});
  }
}

TEST(Skeletons, ReduceInEveryLayout) {
  const std::vector<std::tuple<const char*, Shape, Shape>> cases = {
      {"everything, in chunks", {70'001}, {0}},
      {"rows of a block", {3, 9'000}, {1}},
      {"rows of some warps", {37, 1'100}, {1}},
      {"rows of part of a warp", {301, 68}, {1}},
      {"odd rows", {9, 1'031}, {1}},
      {"short rows", {2'001, 4}, {1}},
      {"short odd rows", {2'001, 3}, {1}},
      {"columns, in chunks", {600, 132}, {0}},
      {"odd columns", {70, 259}, {0}},
      {"short columns", {2, 3'000}, {0}},
      {"narrow columns", {20'001, 3}, {0}},
      {"columns of one pack", {9'001, 4}, {0}},
      {"a middle axis", {7, 90, 40}, {1}},
      {"a narrow middle axis", {67, 35, 3}, {1}},
      {"outer axes", {9, 5, 52}, {0, 2}},
      {"alternating axes", {3, 4, 5, 6, 7, 8}, {1, 3, 5}}};
  for (const auto& [name, shape, axes] : cases) {
    SCOPED_TRACE(name);
    const Array x = Noise(kF32, shape, Style::kCoarse, 1);
    Request r;
    r.Given(x);
    Arrays expected;
    for (const char* op : {"sum", "mean", "max", "min"})
      expected.push_back(AddReduced(r, op, x, axes));
    ExpectAtBothSizes(r, expected);
  }
}

TEST(Skeletons, RowsOfEveryWidthAgreeWithTheCpu) {
  for (const int64_t width : {3, 33, 700, 9'001}) {
    CheckProperty(2, [&] {
      const Request r = RandomRowProgram(kF64, {Pick(1, 3), width < 100 ? 37 : 2, width});
      const Outcome expected = Execute(r, {.optimize = false});
      Verify(RowMismatch(Execute(r, OnHost({.before_guard_page = true})), expected), r);
      if (width == 33) Verify(RowMismatch(Execute(r, OnHostAsIfHuge()), expected), r);
    });
  }
}

TEST(Skeletons, ScansSlicesRowsAndRandomNumbersMatchTheirModels) {
  for (const OpModel& model : AllModels()) {
    const Names chosen = {"cumsum",  "slice", "concat",     "gather",
                          "dropout", "gelu",  "layer_norm", "cross_entropy"};
    if (std::ranges::count(chosen, model.name) == 0) continue;
    CheckProperty(2, [&] {
      const OpCase use = model.draw({kF32, Style::kCoarse, 3'000});
      Request r;
      const Outcome outcome =
          Execute(r.Output(AddCase(r, model.name, use)), OnHost({.before_guard_page = true}));
      Verify(Mismatch(outcome[0], use.reference(use.operands)[0], use.tolerance), r);
    });
  }
}

TEST(Skeletons, CrossingReductionsBesideAStoreInPlace) {
  const std::vector<std::pair<DType, Shape>> cases = {
      {kF32, {5, 70, 128}}, {kF64, {3, 40, 259}}, {kBF16, {2, 9, 1'160}}, {kI32, {30, 20, 7}}};
  for (const auto& [dtype, shape] : cases) {
    SCOPED_TRACE(FormatShape(shape));
    const Array x = Noise(dtype, shape, Style::kCoarse, 1);
    Request r = OneOp("square", {x});
    const Arrays expected = {ReferenceMap({x}, dtype, [](const Number* a) { return a[0] * a[0]; }),
                             AddReduced(r, "sum", x, {0, 1}), AddReduced(r, "max", x, {2}),
                             AddReduced(r, IsFloat(dtype) ? "mean" : "sum", x, {0, 2}),
                             AddReduced(r, "min", x, {1})};
    ExpectOnHost(r, expected, OnHost({.misalignment = 0, .in_place = true}));
    if (dtype == kF64) ExpectOnHost(r, expected, OnHostAsIfHuge());
  }
}

// float64 shows the order of a sum.
TEST(Skeletons, GiveTheSameBitsAtAnyAlignmentAndOnAnyGrid) {
  Request r;
  const Array x = Noise(kF64, {300, 258}, Style::kSmooth, 1);
  r.Given(x);
  for (const Shape& axes : {Shape{0}, {1}, {0, 1}}) AddReduced(r, "sum", x, axes);
  const Outcome aligned = Execute(r, OnHost({.misalignment = 0}));
  EXPECT_TRUE(Execute(r, OnHost({.misalignment = 1})) == aligned);
  EXPECT_TRUE(Execute(r, OnHostAsIfHuge()) == aligned);
}

TEST(Skeletons, RaiseNoFaultInLanesPastTheEnd) {
  ExpectOnHost(OneOp("div", {List(kI32, {8, 9, 10, 11, 12}), Full(kI32, {5}, 2)}),
               {List(kI32, {4, 4, 5, 5, 6})});
}

// TryRun throws if a run that failed has changed an input.
TEST(Skeletons, ReportTheFirstFaultAndThenWriteNothing) {
  Array divisors = Full(kI32, {3'000}, 1);
  Array exponents = divisors;
  divisors.values[2'999] = 0;
  exponents.values[0] = -1;
  Request r;
  const Name weights = r.Resident(Full(kI32, {3'000}, 5));
  const Name quotients = r.Op("div", {r.Given(Full(kI32, {3'000}, 7)), r.Given(divisors)});
  const Name total = r.Op("sum", {r.Op("pow", {quotients, r.Given(exponents)})});
  r.Op("assign_add", {weights, total});
  for (int run = 0; run < 8; ++run) {
    EXPECT_THAT(StatusOf(r, OnHost({.in_place = true})),
                testing::AllOf(testing::StartsWith("INVALID_ARGUMENT"),
                               testing::HasSubstr("integer division by zero")));
  }
}

Array RowNumbers(int64_t count, int64_t rows) {
  Array indices = Full(kI64, {count, 1}, 0);
  for (int64_t i = 0; i < count; ++i) indices.values[i] = (i * i + i / 7) % rows;
  return indices;
}

TEST(Skeletons, GatherRowsOfAnyWidth) {
  const Array indices = RowNumbers(300, 11);
  for (int64_t width : {3, 12, 48}) {
    const Array table = Noise(kU8, {11, width}, Style::kWild, 1);
    Array expected{kU8, {300, width}};
    for (Number row : indices.values) {
      const auto first = table.values.begin() + static_cast<int64_t>(row) * width;
      expected.values.insert(expected.values.end(), first, first + width);
    }
    ExpectAtBothSizes(OneOp("gather_nd", {table, indices}), {expected});
    ExpectOnHost(OneOp("gather_nd", {table, indices}), {expected}, OnHost({.misalignment = 1}));
  }
}

TEST(Skeletons, ScatterAddsInInputOrder) {
  for (const auto& [count, rows] : {std::pair{1, 1}, {256, 3}, {257, 400}, {2'600, 7}}) {
    const Array indices = RowNumbers(count, rows);
    const Array table = Noise(kF64, {rows, 3}, Style::kSmooth, 1);
    const Array updates = Noise(kF64, {count, 3}, Style::kSmooth, 2);
    Array expected = table;
    for (int64_t i = 0; i < updates.size(); ++i) {
      Number& sum = expected.values[static_cast<int64_t>(indices.values[i / 3]) * 3 + i % 3];
      sum = static_cast<double>(sum) + static_cast<double>(updates.values[i]);
    }
    ExpectAtBothSizes(OneOp("scatter_nd_add", {table, indices, updates}), {expected});
  }
}

TEST(Skeletons, MatmulWrapsIntegersAcrossTilesAndBatches) {
  const Array a = Noise(kI64, {2, 1, 35, 17}, Style::kWild, 1);
  const Array b = Noise(kI64, {3, 35, 33}, Style::kWild, 2);
  ExpectAtBothSizes(OneOp("matmul", {a, b}, {{"transpose_a", true}}),
                    {ReferenceMatmul(ReferenceTranspose(a, {0, 1, 3, 2}), b)});
}

}  // namespace
}  // namespace fanfold::kernels::test
