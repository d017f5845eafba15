// Row kernels: a reduction along rows, and whatever uses its result, in one pass.

#include <gmock/gmock.h>

#include "tests/kernels/reference/model.h"
#include "tests/kernels/support/device.h"
#include "tests/kernels/support/row_programs.h"

namespace fanfold::kernels::test {
namespace {

Name AlongRows(Request& r, const std::string& op, const Name& x) {
  return r.Op(op, {x}, {{"axes", Shape{-1}}, {"keepdims", true}});
}

size_t KernelsOf(const Request& r) { return Prepare(r)->plan.kernels.size(); }

TEST(RowKernels, AHandWrittenSoftmaxIsOnePassInEachDirection) {
  Request r;
  const Name x = r.Declared({512, 1000});
  const Name powers = r.Op("exp", {r.Op("sub", {x, AlongRows(r, "max", x)})});
  const Name y = r.Op("div", {powers, AlongRows(r, "sum", powers)});
  EXPECT_EQ(KernelsOf(r.Output({y})), 1);
  EXPECT_EQ(KernelsOf(r.Output(r.Grad(y, {x}, r.Declared({512, 1000})))), 1);
  EXPECT_LT(Prepare(r)->plan.workspace_bytes, 512 * 1000);
}

TEST(RowKernels, ANormAndAllItsGradientsAreOnePass) {
  for (const bool centred : {false, true}) {
    Request r;
    Names operands = {r.Declared({8, 64, 768}), r.Declared({768})};
    if (centred) operands.push_back(r.Declared({768}));
    const Name y = r.Op(centred ? "layer_norm" : "rms_norm", operands);
    EXPECT_EQ(KernelsOf(r.Output({y}).Output(r.Grad(y, operands, r.Declared({8, 64, 768})))), 1);
  }
}

TEST(RowKernels, CrossEntropyStoresNothingAsLargeAsItsLogits) {
  Request r;
  const Name logits = r.Declared({64, 5000});
  const Name loss = r.Op("mean", {r.Op("cross_entropy", {logits, r.Declared({64}, kI64)})});
  EXPECT_LT(Prepare(r.Output({loss}).Output(r.Grad(loss, {logits})))->plan.workspace_bytes,
            64 * 5000);
}

TEST(RowKernels, ALogitOfMinusInfinityIsAClassThatCannotBe) {
  const Array logits = Shaped(kF64, {2, 3}, {0, -kInf, 0, -kInf, 5, -kInf}),
              labels = List(kI32, {2, 1});
  OnEveryTarget([&] {
    EXPECT_EQ(
        Mismatch(Eval("cross_entropy", {logits, labels}), List(kF64, {std::log(2.0L), 0}), {2}),
        "");
    EXPECT_EQ(Mismatch(EvalGrad("cross_entropy", {logits, labels}, List(kF64, {1, 1}))[0],
                       Shaped(kF64, {2, 3}, {0.5, 0, -0.5, 0, 0, 0})),
              "");
    EXPECT_EQ(Eval("cross_entropy", {logits, List(kI32, {1, 0})}), List(kF64, {kInf, kInf}));
    EXPECT_EQ(Eval("softmax", {logits}), Shaped(kF64, {2, 3}, {0.5, 0, 0.5, 0, 1, 0}));
    EXPECT_EQ(Eval("gather", {List(kF64, {-kInf, 3, kNan}), List(kI32, {1})}), List(kF64, {3}));
  });
}

// With no optimization, each reduction is a kernel of its own.
TEST(RowKernels, AgreeWithSeparateKernelsAndRepeatToTheBit) {
  CheckProperty(150, [] {
    Shape shape = OneIn(2) ? Shape{Pick(1, 5), Pick(1, 7)} : Shape{Pick(1, 70)};
    shape.push_back(OneIn(3) ? Pick(1, 9) : Pick(10, 700));
    if (OneIn(8))
      shape =
          OneIn(2) ? Shape{Pick(1, 3), Pick(8'000, 40'000)} : Shape{Pick(2'000, 9'000), Pick(2, 9)};
    const Request r = RandomRowProgram(kF64, shape);
    const Outcome separate = Execute(r, {.optimize = false});
    OnEveryTarget([&] {
      const Outcome fused = Execute(r, {.before_guard_page = true});
      Verify(RowMismatch(fused, separate), r);
      const RunOptions other{.threads = 3, .misalignment = 0, .in_place = true, .batch = 2};
      Verify(fused == Execute(r, other) ? "" : "another run gives other bits", r);
    });
  });
}

}  // namespace
}  // namespace fanfold::kernels::test
