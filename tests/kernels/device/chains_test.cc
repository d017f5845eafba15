// The CPU's chains: float arithmetic that runs in registers, a few vectors at a time.

#include <gtest/gtest.h>

#include "kernels/compiler/compile.h"
#include "kernels/cpu/chain_forms.h"
#include "kernels/cpu/tile_program.h"
#include "tests/kernels/reference/model.h"
#include "tests/kernels/support/device.h"

namespace fanfold::kernels::test {
namespace {

template <cpu::Form... kForms>
bool Lists(cpu::Sequence<kForms...> /*sequence*/, const cpu::Chain& chain) {
  return cpu::Matches({kForms...}, chain.links);
}

cpu::TileProgram LastKernelOf(const Request& r) {
  const Plan plan = OrThrow(Compile(r.program, r.inputs));
  return cpu::LowerToTiles(std::get<FusedKernel>(plan.kernels.back().work));
}

// Whether the request's last kernel is one chain, with a loop of its own.
bool HasOwnLoop(const Request& r) {
  const cpu::TileProgram program = LastKernelOf(r);
  const auto listed = [&](auto... sequences) {
    return (Lists(sequences, program.computes[0].chain) || ...);
  };
  return program.computes.size() == 1 &&
         std::apply(listed, std::tuple_cat(cpu::forms::AnyFloat(), cpu::forms::Float32Only()));
}

// A changed formula would otherwise lose its loop, and some speed, unnoticed.
TEST(Chains, CommonOpsAndTheirGradientsHaveLoopsOfTheirOwn) {
  for (const DType dtype : {kF32, kF64, kF16, kBF16}) {
    const Shape shape = {8, 2'048};
    for (const Shape& other : {Shape{2'048}, Shape{8, 1}}) {
      for (const std::string op : {"mul", "div", "squared_difference"}) {
        SCOPED_TRACE(op + " in " + std::string(DTypeName(dtype)) + " with " + FormatShape(other));
        Request r;
        const Names operands = {r.Declared(shape, dtype), r.Declared(other, dtype)};
        const Name y = r.Op(op, operands);
        EXPECT_TRUE(HasOwnLoop(Request(r).Output({y})));
        EXPECT_TRUE(HasOwnLoop(r.Output(r.Grad(y, operands, r.Declared(shape, dtype)))));
      }
    }
  }
}

TEST(Chains, AdamHasALoopOfItsOwn) {
  Request r;
  const auto state = [&] { return r.Declared({4'096}, kF32, Input::Kind::kResident); };
  r.Op("apply_adam", {state(), r.Declared({4'096}), state(), state(),
                      r.Declared({}, kI64, Input::Kind::kResident)});
  EXPECT_TRUE(HasOwnLoop(r));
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
