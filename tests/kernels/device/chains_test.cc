// The CPU's chains: float arithmetic that runs in registers, a few vectors at a time.

#include <gtest/gtest.h>

#include <future>

#include "kernels/compiler/compile.h"
#include "kernels/cpu/chain/x86/assembler.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/tiling/lower.h"
#include "kernels/ops/op.h"
#include "tests/kernels/reference/model.h"
#include "tests/kernels/support/device.h"
#include "tests/kernels/support/executable_memory.h"
#include "tests/kernels/support/property.h"

namespace fanfold::kernels::test {
namespace {

cpu::TileProgram LastKernelOf(const Request& r) {
  const Plan plan = OrThrow(Compile(r.program, r.inputs));
  return cpu::LowerToTiles(std::get<FusedKernel>(plan.kernels.back().work)).back();
}

// Arithmetic on any bit patterns, with more live values, tensors and sums than there are registers.
Request RandomChain() {
  const DType dtype = PickFrom(kFloatDTypes);
  const Shape shape = OneIn(3) ? Shape{Pick(300, 3'000), PickFrom({2, 3, 4, 6})}
                               : Shape{Pick(1, 4), Pick(512, 2'200)};
  const Style style = OneIn(2) ? Style::kWild : Style::kSmooth;
  Request r;
  const auto given = [&](DType type) {
    return r.Given(PickArray(type, OneIn(4) ? PickBroadcastable(shape) : shape, style));
  };
  Names values = {r.Given(PickArray(dtype, shape, style))};
  const auto other = [&] { return OneIn(3) ? given(dtype) : PickFrom(values); };
  for (int64_t nodes = Pick(1, 24); nodes > 0; --nodes) {
    Names operands = {OneIn(3) ? PickFrom(values) : values.back()};
    const std::string op =
        PickFrom({"neg", "abs", "sqrt", "square", "add", "sub", "mul", "div", "maximum", "minimum",
                  "where", "add_n", "cast", "exp", "tanh", "pow"});
    if (op == "where") {
      const std::string test =
          PickFrom({"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"});
      const Name mask = OneIn(4) ? given(kBool) : r.Op(test, {operands[0], other()});
      if (OneIn(4)) r.Output({mask});
      operands.push_back(OneIn(2) ? other() : r.Plain(Scalar(kI64, 0)));
      values.push_back(r.Op(op, {mask, operands[0], operands[1]}));
      if (OneIn(2)) values.push_back(r.Op(op, {mask, operands[1], operands[0]}));
    } else if (op == "cast") {
      const Name cast = r.Op(op, operands, {DTypeAttribute(PickFrom(kFloatDTypes))});
      values.push_back(r.Op(op, {cast}, {DTypeAttribute(dtype)}));
    } else if (op == "pow") {
      values.push_back(
          r.Op(op, {operands[0], r.Plain(Scalar(kF64, PickFrom({1.0, 2.0, 3.0, 3.0, 0.5})))}));
    } else if (op == "add_n") {
      values.push_back(r.Op(op, {operands[0], PickFrom(values), PickFrom(values)}));
    } else {
      if (FindOp(op)->operands.size() == 2) operands.insert(operands.begin() + Pick(0, 1), other());
      values.push_back(r.Op(op, operands));
    }
    if (OneIn(5)) r.Output({values.back()});
    if (OneIn(3)) r.Output({r.Op("sum", {values.back()}, {{"axes", Shape{Pick(0, 1)}}})});
  }
  return r.Output({values.back()});
}

int CountAssembled(const Request& r) {
  return std::ranges::count_if(LastKernelOf(r).computes,
                               [](const auto& compute) { return compute.chain.code != nullptr; });
}

TEST(Chains, WithoutExecutableMemoryTheInterpreterGivesTheSameBits) {
  if (!cpu::CanAssemble()) GTEST_SKIP() << "every chain is interpreted here";
  int assembled = 0;
  CheckProperty(300, [&] {
    const Request r = RandomChain();
    OnEveryTarget([&] {
      if (!cpu::CanAssemble()) return;
      assembled += CountAssembled(r);
      const auto interpret = [&] {
        ForbidExecutableMemory();
        EXPECT_EQ(CountAssembled(r), 0);
        return Execute(r, {.device = MakeInlineCpuDevice()});
      };
      const Outcome interpreted = std::async(std::launch::async, interpret).get();
      const bool in_place = OneIn(2);
      const Outcome outcome = Execute(
          r,
          {.before_guard_page = !in_place, .in_place = in_place, .device = MakeInlineCpuDevice()});
      Verify(outcome == interpreted ? "" : "the interpreter gives other bits", r);
    });
  });
  EXPECT_GT(assembled, 100);
}

// Only outputs that start on a cache line are streamed, so the run off it is the reference. Odd
// rows start at every position in a line, which cuts passes short at both ends, and the sums are
// inexact.
TEST(Chains, StreamingChangesNoBit) {
  Request r = OneOp(
      "mul", {Noise(kF64, {3'001, 1}, Style::kSmooth, 1), Noise(kF64, {1'021}, Style::kSmooth, 2)});
  const Name narrow = r.Op("cast", {"n0"}, {DTypeAttribute(kF32)});
  r.Output({narrow, r.Op("cast", {narrow}, {DTypeAttribute(kBF16)}),
            r.Op("cast", {narrow}, {DTypeAttribute(kF16)}),
            r.Op("cast", {narrow}, {DTypeAttribute(kI8)}),
            r.Op("sum", {"n0"}, {{"axes", Shape{1}}}), r.Op("sum", {"n0"}, {{"axes", Shape{0}}})});
  ASSERT_NE(LastKernelOf(r).stream, nullptr);
  OnEveryTarget([&] {
    EXPECT_TRUE(Execute(r, {.misalignment = 0}) == Execute(r, {.threads = 1, .misalignment = 3}));
  });
}

}  // namespace
}  // namespace fanfold::kernels::test
