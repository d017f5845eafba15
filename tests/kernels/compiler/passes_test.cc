// What the compiler makes of programs, read from their plans.

#include <gmock/gmock.h>

#include "kernels/compiler/explain.h"
#include "kernels/core/invocation.h"
#include "tests/kernels/support/property.h"

namespace fanfold::kernels::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Explanation ExplanationOf(const Request& r) { return Explain(*Prepare(r), r.program, r.inputs); }

// A plan's fused kernels in full, without the names of nodes.
std::string Listing(const Request& r) {
  std::ostringstream out;
  const auto executable = Prepare(r);
  for (const Kernel& kernel : executable->plan.kernels) {
    const auto& fused = std::get<FusedKernel>(kernel.work);
    out << "over " << FormatShape(fused.extents) << ":";
    for (const Access& input : fused.inputs) out << " read" << FormatShape(input.strides);
    for (const Instruction& instruction : fused.code) out << " " << PrimitiveName(instruction.op);
    for (const FusedKernel::Output& output : fused.outputs)
      out << " " << PrimitiveName(output.store_op) << FormatShape(output.access.strides);
    out << "\n";
  }
  return out.str();
}

int CountOf(Primitive op, const Request& r) {
  int count = 0;
  const auto executable = Prepare(r);
  for (const Kernel& kernel : executable->plan.kernels)
    count += std::ranges::count(std::get<FusedKernel>(kernel.work).code, op, &Instruction::op);
  return count;
}

// Beside it, only a kernel over the `hoisted` shape is allowed.
void ExpectOneLeanKernel(const Request& r, const std::optional<Shape>& hoisted = std::nullopt) {
  const auto executable = Prepare(r);
  const Explanation explanation = Explain(*executable, r.program, r.inputs);
  const std::string& text = explanation.text;
  const bool hoists = hoisted && explanation.kernels.size() > 1 &&
                      ElementCount(explanation.kernels[0].shape) == ElementCount(*hoisted);
  EXPECT_EQ(explanation.kernels.size(), hoists ? 2 : 1) << text;
  EXPECT_LE(PeakBytes(*executable), 1.05 * InputAndResultBytes(executable->plan)) << text;
}

TEST(Fusion, AllGradientsOfABroadcastOpAreOneKernelWithNoTemporary) {
  const std::vector<std::pair<Shape, Shape>> shapes = {
      {{8192, 1024}, {1024}},
      {{8192, 1024}, {8192, 1}},
      {{32, 64, 56, 56}, {1, 64, 1, 1}},
      {{501, 1, 32, 1280}, {1, 1, 1, 1280}},
      {{384, 1, 64}, {1, 384, 64}},
      {{1 << 21, 3}, {3}},
      {{8, 12, 256, 256}, {8, 1, 1, 256}},
      {{8, 16, 8, 16, 16, 32}, {8, 1, 8, 1, 16, 1}},
      {{4096, 1}, {1, 2048}},
      {{}, {8192, 1024}}};
  for (const std::string op :
       {"add", "sub", "mul", "div", "div_no_nan", "pow", "maximum", "minimum", "squared_difference",
        "floor_mod", "clip", "where", "add_n"}) {
    for (const auto& [left, right] : shapes) {
      for (DType dtype : kFloatDTypes) {
        SCOPED_TRACE(op + " " + std::string(DTypeName(dtype)));
        const Shape both = *BroadcastShapes(left, right);
        Request r;
        Names xs = {r.Declared(left, dtype), r.Declared(right, dtype)};
        if (op == "clip") xs.push_back(r.Declared(right, dtype));
        if (op == "where") xs.insert(xs.begin(), r.Declared(both, kBool));
        Attributes attributes;
        if (op == "sub") attributes.push_back({"activation", std::string("tanh")});
        const Name y = r.Op(op, xs, attributes);
        r.Output(r.Grad(y, xs, r.Declared(both, dtype)));
        // The logarithm of a small base is taken once, before the pass.
        ExpectOneLeanKernel(r, op == "pow" && left != both ? std::optional(left) : std::nullopt);
      }
    }
  }
}

TEST(Fusion, TheWholeBackwardOfTanhOfABroadcastSumIsOneKernel) {
  Request r;
  const Name x = r.Declared({8192, 1024}), b = r.Declared({1024}), g = r.Declared({8192, 1024});
  const Name y = r.Op("tanh", {r.Op("add", {x, r.Op("broadcast_to", {b, r.Op("shape", {x})})})});
  ExpectOneLeanKernel(r.Output({y}).Output(r.Grad(y, {x, b}, g)));
  EXPECT_EQ(CountOf(Primitive::kTanh, r), 1);
}

TEST(Fusion, AnOptimizerStepIsOnePassInPlace) {
  for (const std::string op : {"apply_sgd", "apply_adam"}) {
    for (DType dtype : kFloatDTypes) {
      const Shape shape = {4096, 4096};
      Request r;
      const auto state = [&] { return r.Declared(shape, dtype, Input::Kind::kResident); };
      Names operands = {state(), r.Declared(shape, dtype), state()};
      Attributes attributes = {{"lr", 0.1}};
      if (op == "apply_adam") {
        operands.insert(operands.end(), {state(), r.Declared({}, kI64, Input::Kind::kResident)});
        attributes.insert(attributes.end(), {{"beta1", 0.8}, {"weight_decay", 0.1}});
      } else {
        attributes.insert(attributes.end(), {{"momentum", 0.9}, {"nesterov", true}});
      }
      r.Op(op, operands, attributes);
      const auto executable = Prepare(r);
      const Explanation explanation = ExplanationOf(r);
      SCOPED_TRACE(explanation.text);
      EXPECT_EQ(std::ranges::count_if(explanation.kernels,
                                      [](const auto& k) { return ElementCount(k.shape) > 1; }),
                1);
      EXPECT_LT(executable->plan.workspace_bytes, 4096);
      for (const Result& update : executable->plan.updates) {
        if (update.shape != shape) continue;
        EXPECT_THAT(executable->plan.slots[update.slot].may_overwrite,
                    testing::Contains(update.updated_input));
      }
    }
  }
}

TEST(Folding, GradientsWrittenAsTensorFlowDoesBecomeSumTosKernel) {
  CheckProperty(100, [] {
    const Shape shape = PickShape(OneIn(2) ? kSmallBudget : 1 << 24);
    const Shape left = PickBroadcastable(shape), right = PickBroadcastable(shape);
    Request direct;
    const Names xs = {direct.Declared(left), direct.Declared(right)};
    const Name g = direct.Declared(*BroadcastShapes(left, right));
    Request by_hand = direct;
    const Names shapes = {by_hand.Op("shape", {xs[0]}), by_hand.Op("shape", {xs[1]})};
    const Names axes = by_hand.OpWithResults(2, "broadcast_gradient_args", shapes);
    for (int i : {0, 1}) {
      const Name sum = by_hand.Op("sum", {by_hand.Op("mul", {g, xs[1 - i]}), axes[i]});
      by_hand.Output({by_hand.Op("reshape", {sum, shapes[i]})});
      direct.Output({direct.Op("sum_to", {direct.Op("mul", {g, xs[1 - i]})},
                               {{"shape", i == 0 ? left : right}})});
    }
    if (Listing(by_hand) != Listing(direct))
      throw std::runtime_error(Listing(by_hand) + "differs from\n" + Listing(direct));
  });
}

TEST(Folding, ShapeArithmeticNeedsNoKernel) {
  Request r;
  const Name x = r.Given(Noise(kF32, {4, 6}, Style::kCoarse, 1));
  const Name shape = r.Op("shape", {x});
  const Name scaled = r.Op("floor_div", {r.Op("mul", {shape, r.Plain(List(kI64, {3, 1}))}),
                                         r.Given(List(kI64, {1, 3}))});
  const Name last = r.Op("gather_nd", {scaled, r.Given(Shaped(kI32, {2, 1}, {1, 0}))});
  const Name table = r.Op("add", {r.Op("expand_dims", {shape}, {{"axis", 1.0}}), last});
  const Name sizes = r.Op("max", {r.Op("transpose", {table})}, {{"axes", Shape{1}}});
  r.Output({r.Op("shape", {r.Op("reshape", {x, last})}), r.Op("sum", {table}, {{"axes", Shape{1}}}),
            r.Op("shape", {r.Op("fill", {r.Plain(Scalar(kF64, 1)), sizes})})});
  EXPECT_THAT(Prepare(r)->plan.kernels, testing::IsEmpty());
  EXPECT_EQ(Execute(r),
            (Outcome{{List(kI64, {2, 12}), List(kI64, {22, 26}), List(kI64, {8, 18})}}));
}

TEST(Folding, BroadcastsFillsAndTransposesGoIntoMatmul) {
  Request r;
  const Name a = r.Op("broadcast_to", {r.Declared({256, 128})}, {{"shape", Shape{64, 256, 128}}});
  const Name b = r.Op("transpose", {r.Declared({512, 64, 128})}, {{"perm", Shape{1, 2, 0}}});
  const Name filled = r.Op("fill", {r.Plain(Scalar(kF64, 2))}, {{"shape", Shape{64, 300, 128}}});
  r.Output({r.Op("matmul", {a, b}), r.Op("matmul", {filled, b})});
  const Explanation explanation = ExplanationOf(r);
  EXPECT_THAT(explanation.folded, ElementsAre(a, b, filled));
  EXPECT_THAT(explanation.kernels,
              testing::Each(testing::Field(&Explanation::Kernel::kind, "matmul")));
  EXPECT_LT(Prepare(r)->plan.workspace_bytes, 1024);
}

TEST(Folding, AMatmulGradientSumsItsBatchWithoutStoringIt) {
  Request r;
  const Name x = r.Declared({64, 32, 512}), w = r.Declared({512, 256});
  r.Output(r.Grad(r.Op("matmul", {x, w}), {x, w}, r.Declared({64, 32, 256})));
  EXPECT_EQ(Prepare(r)->plan.kernels.size(), 2);
  EXPECT_EQ(Prepare(r)->plan.workspace_bytes, 0);
}

TEST(Folding, ZerosAreDroppedFromAddN) {
  for (DType dtype : {kF32, kBF16, kI32}) {
    for (const Shape& shape : {Shape{5, 7}, Shape{500, 700}}) {
      Request without;
      const Name x = without.Declared(shape, dtype), y = without.Declared(shape, dtype);
      Request with = without;
      const Name zeros =
          with.Op("fill", {with.Plain(Scalar(kF64, 0))}, {{"shape", shape}, DTypeAttribute(dtype)});
      const Name absent = with.Grad(x, {y})[0];
      with.Output({with.Op("add_n", {zeros, x, absent, y, zeros})});
      EXPECT_EQ(Listing(with), Listing(without.Output({without.Op("add_n", {x, y})})));
    }
  }
}

TEST(Folding, ReshapesOnBothSidesOfACastBecomeOne) {
  const Array x = Noise(kF16, {2, 6}, Style::kCoarse, 1);
  Request r;
  const Name inner = r.Op("reshape", {r.Given(x)}, {{"shape", Shape{3, 4}}});
  const Name same = r.Op("cast", {inner}, {DTypeAttribute(kF16)});
  r.Output({r.Op("reshape", {same}, {{"shape", Shape{12}}})});
  EXPECT_EQ(Execute(r)[0], List(kF16, x.values));
}

TEST(Folding, EqualSubexpressionsAreComputedOnce) {
  Request r;
  const Name x = r.Declared({64, 64});
  const auto product = [&] { return r.Op("matmul", {r.Op("exp", {x}), x}); };
  r.Output({r.Op("sub", {product(), product()})});
  Names kinds;
  for (const Explanation::Kernel& kernel : ExplanationOf(r).kernels) kinds.push_back(kernel.kind);
  EXPECT_THAT(kinds, ElementsAre("fused", "matmul", "fused"));
}

TEST(Folding, DeadNodesAreCheckedButNotRunAndUpdatesAreNeverDead) {
  Request r;
  const Name w = r.Resident(List(kI32, {1, 0}));
  const Name dead = r.Op("div", {w, w});
  r.Op("assign_add", {w, w});
  r.Output({r.Op("neg", {w})});
  EXPECT_EQ(Execute(r), (Outcome{{List(kI32, {-1, 0})}, {{w, List(kI32, {2, 0})}}}));
  EXPECT_THAT(ExplanationOf(r).dead, ElementsAre(dead));
  r.Op("exp", {dead});
  EXPECT_THAT(StatusOf(r), HasSubstr("(exp): needs a float dtype"));
}

TEST(Explain, NamesKernelsNodesAndMemory) {
  Request r;
  const Name wide = r.Op("broadcast_to", {r.Declared({8})}, {{"shape", Shape{32, 8}}});
  const Name y = r.Op("add", {r.Declared({32, 8}), wide});
  r.Op("neg", {y});
  r.Output({r.Op("sum", {y}, {{"axes", Shape{0}}})});
  const Explanation explanation = ExplanationOf(r);
  EXPECT_EQ(explanation.text,
            "1 kernel, peak memory 1.062 KiB (inputs and results 1.062 KiB)\n"
            "1. fused over [32,8]\n"
            "   nodes: n1, n3\n"
            "   reads i1 float32[32,8], i0 float32[8]; writes sum into n3 float32[8]\n"
            "folded: n0\n"
            "dead: n2\n");
  EXPECT_EQ(explanation.peak_bytes, 4 * (256 + 8 + 8));
  EXPECT_THAT(explanation.dot, testing::MatchesRegex("digraph plan \\{.* -> k0;.*k0 -> .*\\}\n"));
}

TEST(Explain, KeepsANameAsText) {
  const std::string name = "a\"];\nb\\";
  Request r;
  r.Declared({2});
  r.inputs[0].name = name;
  const Explanation explanation = ExplanationOf(r.Output({r.Op("neg", {name})}));
  EXPECT_THAT(explanation.text, HasSubstr(R"(reads a\"];\nb\\ float32[2])"));
  EXPECT_THAT(explanation.dot, HasSubstr(R"([label="a\\\"];\\nb\\\\ float32[2]"];)"));
}

}  // namespace
}  // namespace fanfold::kernels::test
