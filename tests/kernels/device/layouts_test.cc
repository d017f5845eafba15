// Shapes that take a device through its ways of cutting up work. The data is coarse, so every
// result is exact whatever the order of its sums.

#include <gtest/gtest.h>

#include "tests/kernels/reference/model.h"
#include "tests/kernels/support/device.h"

namespace fanfold::kernels::test {
namespace {

void VerifyOnEveryTarget(const Request& request, const Arrays& expected) {
  bool guarded = true;
  OnEveryTarget([&] {
    const Outcome outcome =
        Execute(request, {.before_guard_page = std::exchange(guarded, !guarded)});
    for (size_t i = 0; i < expected.size(); ++i) Verify(Mismatch(outcome[i], expected[i]), request);
  });
}

Shape AxesOfSizeOne(const Shape& kept) {
  Shape axes;
  for (int axis = 0; axis < kept.size(); ++axis) {
    if (kept[axis] == 1) axes.push_back(axis);
  }
  return axes;
}

Name AddReduction(Request& r, const std::string& op, const Name& x, const Shape& kept) {
  return r.Op(op, {x}, {{"axes", AxesOfSizeOne(kept)}, {"keepdims", true}});
}

Array Product(const Array& a, const Array& b) {
  return ReferenceMap({a, b}, a.dtype, [&](const Number* x) { return Times(a.dtype, x[0], x[1]); });
}

TEST(Layouts, EveryPatternOfAxesReduces) {
  const std::vector<std::pair<DType, Shape>> cases = {{kF32, {2, 3, 2, 2, 3, 2, 2, 3}},
                                                      {kF32, {67, 35, 3}},
                                                      {kF32, {3, 20'001, 2}},
                                                      {kF32, {5, 9, 2'051}},
                                                      {kF32, {9'001, 3, 4}},
                                                      {kBF16, {4, 130, 259}},
                                                      {kF64, {300, 5, 70}},
                                                      {kF64, {7, 3, 2, 1'500}},
                                                      {kI32, {33, 300, 7}},
                                                      {kU8, {3, 5, 7, 11, 13}}};
  for (const auto& [dtype, shape] : cases) {
    const Array x = Noise(dtype, shape, Style::kCoarse, 1);
    for (int pattern = 0; pattern < 1 << shape.size(); ++pattern) {
      Shape kept = shape;
      for (int axis = 0; axis < shape.size(); ++axis)
        kept[axis] = pattern >> axis & 1 ? 1 : shape[axis];
      VerifyOnEveryTarget(OneOp("sum_to", {x}, {{"shape", kept}}),
                          {ReferenceReduce("sum", x, kept)});
    }
  }
}

// Narrow, wide, tall and crossing cases, each past one task's share.
TEST(Layouts, BothGradientsOfAProduct) {
  const std::vector<std::tuple<DType, Shape, Shape>> cases = {
      {kF32, {100'003, 3}, {3}},           {kF32, {70'001, 4}, {70'001, 1}},
      {kF32, {6, 64, 23, 23}, {64, 1, 1}}, {kF32, {7, 40'009}, {40'009}},
      {kF64, {1'031, 257}, {257}},         {kBF16, {257, 1'031}, {257, 1}},
      {kF32, {701, 1}, {1, 503}},          {kF64, {9, 1}, {1, 40'009}},
      {kF32, {40'009, 1}, {1, 9}},         {kF32, {70, 1, 64}, {1, 70, 64}},
      {kF32, {9, 1, 48}, {1, 203, 48}},    {kBF16, {5, 1, 3}, {1, 3'001, 3}},
      {kF64, {5, 1, 16}, {1, 301, 16}},    {kF16, {4, 1, 8, 1, 16, 1}, {1, 9, 1, 7, 1, 8}}};
  for (const auto& [dtype, left, right] : cases) {
    const Array a = Noise(dtype, left, Style::kCoarse, 1);
    const Array b = Noise(dtype, right, Style::kCoarse, 2);
    const Array g = Noise(dtype, ReferenceBroadcastShape(left, right), Style::kCoarse, 3);
    Request r = OneOp("mul", {a, b});
    r.Output(r.Grad("n0", {"i0", "i1"}, r.Given(g)));
    VerifyOnEveryTarget(r, {Product(a, b), ReferenceReduce("sum", Product(g, b), left),
                            ReferenceReduce("sum", Product(g, a), right)});
  }
}

// Each length of run up to a few vectors, as rows and as columns, read and summed.
TEST(Layouts, ShortRunsOfEveryLength) {
  for (const DType dtype : {kF32, kF64, kF16}) {
    for (const int64_t length : {2, 3, 4, 5, 6, 7, 8, 9, 15, 17, 33}) {
      const Shape shape = {3, 131, 2, length};
      const Array x = Noise(dtype, shape, Style::kCoarse, 1);
      for (const Shape& kept : {Shape{3, 131, 2, 1}, Shape{1, 131, 1, length}, Shape{3, 1, 2, 1}}) {
        const Array factor = Noise(dtype, kept, Style::kCoarse, 2);
        Request r = OneOp("mul", {x, factor});
        VerifyOnEveryTarget(r, {Product(x, factor)});
        VerifyOnEveryTarget(OneOp("sum_to", {x}, {{"shape", kept}}),
                            {ReferenceReduce("sum", x, kept)});
      }
    }
  }
}

// Long rows are taken a few vectors at a time, and what is left overlaps what came before.
TEST(Layouts, LongRowsWithEveryRemainder) {
  const std::vector<std::pair<std::string, DType>> cases = {
      {"sum", kF16}, {"sum", kBF16}, {"max", kF32}, {"min", kF32}};
  for (const auto& [op, dtype] : cases) {
    for (int64_t length = 255; length <= 320; ++length) {
      Array x = Noise(dtype, {5, 2, 3, length}, Style::kCoarse, 1);
      for (int64_t row = 0; row < 30; ++row)
        x.values[row * length + row * 7 % length] = (op == "min" ? -1 : 1) * (64 + row);
      x.values.back() = op == "min" ? -128 : 128;
      const Shape kept = length % 2 == 0 ? Shape{5, 2, 3, 1} : Shape{5, 1, 3, 1};
      Request r;
      r.Output({AddReduction(r, op, r.Given(x), kept)});
      VerifyOnEveryTarget(r, {ReferenceReduce(op, x, kept)});
    }
  }
}

// Small terms lie among large ones that cancel, and float32 cannot hold the sum of one of each.
TEST(Layouts, SumsOf16BitFloatsLoseNoSmallTerm) {
  for (const DType dtype : {kF16, kBF16}) {
    for (const Shape& shape : {Shape{64, 1'031}, Shape{1'024, 259}, Shape{4, 40'002}}) {
      for (const Shape& kept : {Shape{1, shape[1]}, Shape{shape[0], 1}, Shape{1, 1}}) {
        constexpr Number kLarge = 0x1p14;
        Array x = Full(dtype, shape, 0);
        for (int64_t i = 0; i < x.size(); ++i) x.values[i] = i % 7 == 0 ? 0x1p-14 : 0;
        for (int64_t row = 0; row < shape[0]; row += 18) {
          for (int64_t column = row % 5; column + 1 < shape[1]; column += 211) {
            Number* corner = &x.values[row * shape[1] + column];
            corner[0] = corner[shape[1] + 1] = kLarge;
            corner[1] = corner[shape[1]] = -kLarge;
          }
        }
        VerifyOnEveryTarget(OneOp("sum_to", {x}, {{"shape", kept}}),
                            {ReferenceReduce("sum", x, kept)});
      }
    }
  }
}

// The gradient of a sum for its larger operand is the upstream itself.
TEST(Layouts, AnOutputThatEqualsAnInputCanShareItsMemory) {
  for (const DType dtype : {kF32, kF64, kBF16}) {
    for (const std::string op : {"add", "sub"}) {
      for (const Shape& small : {Shape{1'031}, Shape{67, 1}, Shape{67, 1'031}}) {
        const Array g = Noise(dtype, {67, 1'031}, Style::kSmooth, 1);
        Request r = OneOp(op, {g, Noise(dtype, small, Style::kSmooth, 2)});
        r.program.outputs.clear();
        r.Output(r.Grad("n0", {"i0", "i1"}, r.Given(g)));
        const Outcome copied = Execute(r);
        EXPECT_EQ(copied[0], g);
        EXPECT_TRUE(Execute(r, {.share_inputs = true}) == copied);
      }
    }
  }
}

// A transposed or broadcast tensor, perhaps times another, stored and reduced in several ways.
void CheckRandomKernel(int64_t budget) {
  const DType dtype = PickFrom({kF32, kF32, kF32, kF64, kF64, kBF16, kF16, kI8, kI32, kI64});
  Request r;
  Array x = PickArray(dtype, PickShape(budget), Style::kCoarse);
  Name value = r.Given(x);
  if (OneIn(3)) {
    const Shape permutation = PickPermutation(x.rank());
    value = r.Op("transpose", {value}, {{"perm", permutation}});
    x = ReferenceTranspose(x, permutation);
  }
  for (int64_t factors = Pick(0, 2); factors > 0; --factors) {
    const Array factor = PickArray(dtype, PickBroadcastable(x.shape), Style::kCoarse);
    value = r.Op("mul", {value, r.Given(factor)});
    x = Product(x, factor);
  }
  Arrays expected;
  if (OneIn(3)) {
    r.Output({value});
    expected.push_back(x);
  }
  for (int64_t reductions = Pick(1, 3); reductions > 0; --reductions) {
    const std::string op = PickFrom({"sum", "sum", "mean", "max", "min"});
    Shape kept = x.shape;
    for (int64_t& size : kept) size = OneIn(2) ? 1 : size;
    r.Output({AddReduction(r, op, value, kept)});
    expected.push_back(ReferenceReduce(op, x, kept));
  }
  VerifyOnEveryTarget(r, expected);
}

TEST(Layouts, RandomKernels) {
  CheckProperty(400, [] { CheckRandomKernel(Pick(kSmallBudget + 1, 6'000)); });
  CheckProperty(50, [] { CheckRandomKernel(Pick(6'000, 300'000)); });
}

TEST(Layouts, WideTransposes) {
  const std::vector<std::tuple<DType, Shape, Shape>> cases = {{kF32, {1'025, 131}, {1, 0}},
                                                              {kU8, {3, 200, 333}, {0, 2, 1}},
                                                              {kF64, {150, 3, 140}, {2, 1, 0}},
                                                              {kBF16, {40'001, 2}, {1, 0}}};
  for (const auto& [dtype, shape, permutation] : cases) {
    const Array x = Noise(dtype, shape, Style::kWild, 1);
    VerifyOnEveryTarget(OneOp("transpose", {x}, {{"perm", permutation}}),
                        {ReferenceTranspose(x, permutation)});
  }
}

// Rows of an odd length start at every position in a cache line. See also Chains.
TEST(Layouts, AnOutputLargeEnoughToBeStreamed) {
  const Array column = Noise(kF64, {6'201, 1}, Style::kCoarse, 1);
  const Array row = Noise(kF64, {1'001}, Style::kCoarse, 2);
  const Request r = OneOp("mul", {column, row});
  Verify(Mismatch(Execute(r, {.misalignment = 0})[0], Product(column, row)), r);
}

TEST(Layouts, MatricesOfSeveralBlocks) {
  const std::vector<std::tuple<DType, Shape, Shape>> cases = {
      {kF32, {530, 9}, {9, 1'031}},       {kF32, {37, 531}, {531, 151}},
      {kF64, {1, 700}, {700, 530}},       {kF64, {3, 201, 270}, {270, 17}},
      {kF32, {600, 300}, {300, 1}},       {kI32, {520, 260}, {260, 3}},
      {kBF16, {40, 1, 5, 7}, {30, 7, 3}}, {kF32, {3, 1, 131}, {3, 131, 2'101}},
      {kF32, {2, 1'203, 35}, {2, 35, 1}}};
  for (const auto& [dtype, left, right] : cases) {
    const Array a = Noise(dtype, left, Style::kCoarse, 1);
    const Array b = Noise(dtype, right, Style::kCoarse, 2);
    const Arrays expected = {ReferenceMatmul(a, b)};
    VerifyOnEveryTarget(OneOp("matmul", {a, b}), expected);
    if (a.rank() > 2) continue;
    VerifyOnEveryTarget(
        OneOp("matmul", {ReferenceTranspose(a, {1, 0}), ReferenceTranspose(b, {1, 0})},
              {{"transpose_a", true}, {"transpose_b", true}}),
        expected);
  }
}

// The product reads them through strides, any of which may be 0 and none of which need be 1.
TEST(Layouts, MatmulOfViews) {
  CheckProperty(150, [] {
    const DType dtype = PickFrom({kF32, kF64, kF16, kI64});
    const int64_t batch = Pick(1, 4), m = Pick(1, 20), k = Pick(1, OneIn(8) ? 300 : 9),
                  n = Pick(1, 20);
    Request r;
    const auto view = [&](const Shape& shape) {
      const Shape permutation = PickPermutation(3);
      Shape source(3);
      for (int axis = 0; axis < 3; ++axis) source[permutation[axis]] = shape[axis];
      const Array x = PickArray(dtype, PickBroadcastable(source), Style::kCoarse);
      r.Op("transpose", {r.Op("broadcast_to", {r.Given(x)}, {{"shape", source}})},
           {{"perm", permutation}});
      return ReferenceTranspose(ReferenceBroadcast(x, source), permutation);
    };
    const Array a = view({batch, m, k});
    const Array b = view({batch, k, n});
    VerifyOnEveryTarget(r.Output({r.Op("matmul", {"n1", "n3"})}), {ReferenceMatmul(a, b)});
  });
}

}  // namespace
}  // namespace fanfold::kernels::test
