// What is not copied: slices, the pieces of a concat, and the table of a sparse update.

#include <gmock/gmock.h>

#include "kernels/core/invocation.h"
#include "tests/kernels/reference/model.h"
#include "tests/kernels/support/device.h"

namespace fanfold::kernels::test {
namespace {

using testing::HasSubstr;

TEST(Views, ASliceIsReadWhereItLies) {
  Request r;
  const Name x = r.Declared({100, 300});
  const Name part = r.Op(
      "slice", {x}, {{"starts", Shape{5, 100}}, {"stops", Shape{95, 300}}, {"steps", Shape{2, 1}}});
  const Plan plan =
      Prepare(r.Output({r.Op("exp", {part}), r.Op("matmul", {part, r.Declared({200, 9})})}))->plan;
  EXPECT_EQ(plan.kernels.size(), 2);
  EXPECT_EQ(plan.workspace_bytes, 0);
}

TEST(Views, ThePiecesOfAConcatAreComputedInItsMemory) {
  Request r;
  const Array x = Noise(kF32, {40, 30}, Style::kCoarse, 1),
              w = Noise(kF32, {30, 30}, Style::kCoarse, 2);
  const Name given = r.Given(x);
  r.Output({r.Op("concat", {r.Op("neg", {given}), r.Op("matmul", {given, r.Given(w)})})});
  EXPECT_EQ(Prepare(r)->plan.kernels.size(), 2);
  EXPECT_EQ(Prepare(r)->plan.workspace_bytes, 0);
  const Array expected = Eval("concat", {Eval("neg", {x}), ReferenceMatmul(x, w)});
  OnEveryTarget(
      [&] { EXPECT_EQ(Mismatch(Execute(r, {.before_guard_page = true})[0], expected), ""); });
}

TEST(Views, ElementwisePiecesAreComputedInPlaceAlongAnyAxis) {
  Request r;
  const Array x = Noise(kF32, {40, 30}, Style::kCoarse, 1);
  const Name given = r.Given(x);
  const Attributes last_axis = {{"axis", int64_t{1}}};
  r.Output({r.Op("concat", {r.Op("neg", {given}), r.Op("square", {given})}, last_axis)});
  EXPECT_EQ(Prepare(r)->plan.workspace_bytes, 0);
  const Array expected = Eval("concat", {Eval("neg", {x}), Eval("square", {x})}, last_axis);
  OnEveryTarget(
      [&] { EXPECT_EQ(Mismatch(Execute(r, {.before_guard_page = true})[0], expected), ""); });
}

// Adds `rows` at `ids` of a resident table, by a scatter or by a step of SGD.
Request SparseUpdate(const Array& table, const Array& ids, const Array& rows, bool by_sgd) {
  Request r;
  const Name t = r.Resident(table), indices = r.Given(ids), added = r.Given(rows);
  if (by_sgd) {
    const Name gradient = r.Grad(r.Op("gather", {t, indices}), {t}, r.Op("neg", {added}))[0];
    r.Op("apply_sgd", {t, gradient}, {{"lr", 1.0}});
  } else {
    const Name places = r.Op("expand_dims", {indices}, {{"axis", int64_t{1}}});
    r.Op("assign", {t, r.Op("scatter_nd_add", {t, places, added})});
  }
  return r;
}

TEST(SparseUpdates, ChangeTheirRowsAndNeedNoSecondTable) {
  const Array table = Noise(kF32, {5000, 8}, Style::kCoarse, 1),
              rows = Noise(kF32, {4, 8}, Style::kCoarse, 2);
  const Array ids = List(kI64, {4999, 7, 0, 7});
  Array expected = table;
  for (int64_t i = 0; i < rows.size(); ++i)
    expected.values[static_cast<int64_t>(ids.values[i / 8]) * 8 + i % 8] += rows.values[i];
  for (const bool by_sgd : {false, true}) {
    const Request r = SparseUpdate(table, ids, rows, by_sgd);
    EXPECT_LT(PeakBytes(*Prepare(r)), table.size() * 4 * 11 / 10);
    for (const bool in_place : {false, true})
      EXPECT_EQ(Mismatch(Execute(r, {.in_place = in_place}).updates.at("i0"), expected), "");
  }
}

// TryRun throws if a run that fails has changed an input.
TEST(SparseUpdates, ABadIndexLeavesTheTableAsItWas) {
  for (const bool by_sgd : {false, true}) {
    const Request r =
        SparseUpdate(Full(kF32, {50, 8}, 1), List(kI64, {3, 4, 50}), Full(kF32, {3, 8}, 1), by_sgd);
    EXPECT_THAT(StatusOf(r, {.in_place = true}), HasSubstr("out of range: 50 at position [2"));
  }
}

TEST(SparseUpdates, OtherNodesStillReadTheOldTable) {
  const Array table = Full(kF32, {50, 8}, 1);
  Request r = SparseUpdate(table, List(kI64, {3}), Full(kF32, {1, 8}, 1), false);
  const Outcome outcome =
      Execute(r.Output({r.Op("sum", {"i0"}), r.Op("sum", {"n2"})}), {.in_place = true});
  EXPECT_EQ(outcome[0], Scalar(kF32, 400));
  EXPECT_EQ(outcome[1], Scalar(kF32, 408));
}

TEST(SharedStep, AdamUpdatesCountItOnce) {
  Request r;
  const Name step = r.Resident(Scalar(kI64, 0));
  for (int i = 0; i < 2; ++i) {
    const Array zeros = Full(kF64, {3}, 0);
    r.Output({r.Op("apply_adam",
                   {r.Resident(zeros), r.Given(Full(kF64, {3}, i + 1)), r.Resident(zeros),
                    r.Resident(zeros), step},
                   {{"lr", 1.0}, {"epsilon", 0.0}})});
  }
  const Outcome outcome = Execute(r, {.in_place = true});
  EXPECT_EQ(outcome.updates.at(step), Scalar(kI64, 1));
  for (int i = 0; i < 2; ++i) EXPECT_EQ(Mismatch(outcome[i], Full(kF64, {3}, -1), {64}), "");
}

}  // namespace
}  // namespace fanfold::kernels::test
