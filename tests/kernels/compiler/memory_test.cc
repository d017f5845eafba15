// Workspace reuse, and which inputs a result may be written over.

#include <gmock/gmock.h>

#include "kernels/compiler/compile.h"
#include "kernels/core/invocation.h"
#include "kernels/cpu/cpu_device.h"
#include "tests/kernels/support/property.h"

namespace fanfold::kernels::test {
namespace {

// The inputs that the request's last result may take.
std::vector<int> Overwritable(const Request& r) {
  const auto executable = Prepare(r);
  const Plan& plan = executable->plan;
  const Result& result = plan.updates.empty() ? plan.outputs.back() : plan.updates.back();
  EXPECT_EQ(Execute(r, {.in_place = true}), Execute(r)) << r;
  const auto& inputs = plan.slots[result.slot].may_overwrite;
  return {inputs.begin(), inputs.end()};
}

class InPlace : public testing::Test {
 protected:
  Request r_;
  const Name a_ = r_.Resident(Noise(kF32, {64, 64}, Style::kCoarse, 1));
  const Name b_ = r_.Resident(Noise(kF32, {64, 64}, Style::kCoarse, 2));
};

TEST_F(InPlace, AnElementwiseResultMayTakeEitherFullOperand) {
  r_.Output({r_.Op("clip", {a_, r_.Given(Full(kF32, {64}, -1)), b_})});
  EXPECT_THAT(Overwritable(r_), testing::UnorderedElementsAre(0, 1));
}

TEST_F(InPlace, NotAnInputThatIsAlsoReadTransposed) {
  r_.Output({r_.Op("add_n", {a_, r_.Op("transpose", {a_}), b_})});
  EXPECT_THAT(Overwritable(r_), testing::ElementsAre(1));
}

TEST_F(InPlace, NotAnInputThatALaterKernelReads) {
  r_.Output({r_.Op("matmul", {r_.Op("assign_add", {a_, b_}), a_})});
  EXPECT_THAT(Overwritable(r_), testing::Not(testing::Contains(0)));
}

TEST_F(InPlace, NotAnInputThatIsAlsoReducedOrReturned) {
  r_.Output({r_.Op("sum", {a_}), a_});
  r_.Op("assign_add", {a_, b_});
  EXPECT_THAT(Overwritable(r_), testing::Not(testing::Contains(0)));
}

TEST_F(InPlace, ASwapReadsBothOldValues) {
  r_.Op("assign", {a_, b_});
  r_.Op("assign", {b_, a_});
  EXPECT_EQ(Execute(r_, {.in_place = true}).updates,
            (std::map<Name, Array>{{a_, Decode(r_.inputs[1].tensor)},
                                   {b_, Decode(r_.inputs[0].tensor)}}));
}

TEST_F(InPlace, NothingWhileALaterKernelCanFail) {
  const Name mask =
      r_.Op("cast", {r_.Op("max", {r_.Op("assign_sub", {a_, a_})})}, {DTypeAttribute(kI32)});
  r_.Output({r_.Op("div", {mask, mask})});
  EXPECT_THAT(StatusOf(r_, {.in_place = true}), testing::EndsWith("integer division by zero"));
}

TEST_F(InPlace, CrossingReductionsReadAnInputBeforeItIsReplaced) {
  Request r;
  const Name w = r.Resident(Noise(kF32, {30, 40'000}, Style::kCoarse, 1));
  const Name square = r.Op("square", {w});
  r.Output(
      {r.Op("sum", {square}, {{"axes", Shape{0}}}), r.Op("sum", {square}, {{"axes", Shape{1}}})});
  r.Op("assign", {w, r.Op("neg", {square})});
  EXPECT_THAT(Overwritable(r), testing::ElementsAre(0));
}

// The outputs equal the gathers' bounds, strides and row numbers, and a client can write to
// outputs.
TEST(Workspace, HoldsWhateverSteersAGather) {
  Request r;
  const Name table = r.Declared({3, 1});
  r.Output({r.Op("gather_nd", {table, r.Declared({5, 2}, kI32)}), r.Op("shape", {table}),
            r.Op("shape", {r.Declared({1, 1})})});
  for (int64_t count : {5, 500}) {
    r.Output({r.Op("gather_nd", {table, r.Declared({count, 0}, kI32)}),
              r.Op("fill", {r.Plain(Scalar(kI64, 0))}, {{"shape", Shape{count, 1}}}),
              r.Op("fill", {r.Plain(Scalar(kI64, 0))}, {{"shape", Shape{count}}})});
  }
  const auto executable = Prepare(r);
  for (const Kernel& kernel : executable->plan.kernels) {
    VisitSlots(kernel, [&](int slot, bool written) {
      EXPECT_TRUE(written || executable->plan.slots[slot].kind != Slot::Kind::kResult);
    });
  }
}

TEST(Workspace, IsReusedAlongAChain) {
  Request r;
  const Name w = r.Declared({256, 256});
  Name x = r.Declared({256, 256});
  for (int layer = 0; layer < 50; ++layer) x = r.Op("tanh", {r.Op("matmul", {x, w})});
  const auto executable = Prepare(r.Output({x}));
  EXPECT_EQ(executable->plan.kernels.size(), 100);
  EXPECT_EQ(executable->plan.workspace_bytes, 2 * 256 * 256 * 4);
}

TEST(Workspace, HoldsNoFullSizeTemporaryForAReducedBroadcast) {
  Request r;
  const Name distance =
      r.Op("squared_difference", {r.Declared({4096, 1, 64}), r.Declared({4096, 64})});
  r.Output({r.Op("min", {r.Op("sum", {distance}, {{"axes", Shape{2}}})}, {{"axes", Shape{1}}})});
  EXPECT_EQ(Prepare(r)->plan.workspace_bytes, 4096 * 4096 * 4);
}

// The CPU repeats a comparison inside each select that uses it, which is later than the plan has
// it.
TEST(InPlaceSelect, AComparisonSeesAnInputThatIsThenReplaced) {
  Request r;
  const Name a = r.Resident(Noise(kF32, {64, 64}, Style::kCoarse, 1));
  const Name b = r.Resident(Noise(kF32, {64, 64}, Style::kCoarse, 2));
  const Name negated = r.Op("assign", {a, r.Op("neg", {b})});
  r.Output({r.Op("where", {r.Op("less", {a, b}), negated, b})});
  EXPECT_EQ(Execute(r, {.in_place = true}), Execute(r));
}

TEST(InPlaceSelect, OneMaskServesTwoSelects) {
  Request r;
  const Name x = r.Resident(Noise(kF32, {64, 64}, Style::kCoarse, 1));
  const Name y = r.Resident(Noise(kF32, {64, 64}, Style::kCoarse, 2));
  const Name g = r.Resident(Noise(kF32, {64, 64}, Style::kCoarse, 3));
  const Name mask = r.Op("less", {x, y});
  r.Output(
      {r.Op("where", {mask, g, r.Op("neg", {g})}), r.Op("where", {mask, r.Op("neg", {g}), g})});
  EXPECT_EQ(Execute(r, {.in_place = true}), Execute(r));
}

TEST(Memory, AnOutputIsAnInputsMemoryOnlyIfNothingIsPlacedOrUpdated) {
  const auto shares = [](bool placed, bool updated) {
    Request r;
    const Name x = r.Given(Full(kF32, {3, 5}, 1));
    if (updated) r.Op("assign", {r.Resident(Full(kF32, {3, 5}, 0)), x});
    r.Output({x, r.Op("sum", {x})});
    BufferPool pool(1 << 20);
    Invocation invocation(
        OrThrow(MakeInlineCpuDevice()->Prepare(OrThrow(Compile(r.program, r.inputs)))));
    const Plan& plan = invocation.plan();
    invocation.ShareInputs();
    if (placed) invocation.Place(plan.outputs[1].slot, OrThrow(pool.Allocate(4)));
    EXPECT_TRUE(invocation.Bind(r.program, r.inputs, pool).ok());
    return invocation.tensor(plan.outputs[0]).data == r.inputs[0].tensor.data;
  };
  EXPECT_TRUE(shares(false, false));
  EXPECT_FALSE(shares(true, false));
  EXPECT_FALSE(shares(false, true));
}

}  // namespace
}  // namespace fanfold::kernels::test
