// The rules for integers, bools, indices and plain numbers.

#include <gmock/gmock.h>

#include <cmath>

#include "tests/kernels/support/device.h"
#include "tests/kernels/support/property.h"

namespace fanfold::kernels::test {
namespace {

using testing::EndsWith;
using testing::HasSubstr;

TEST(Integers, WrapTruncateAndFloor) {
  OnEveryTarget([] {
    for (DType dtype : {kI8, kI32, kI64}) {
      const Array low = Scalar(dtype, Lowest(dtype));
      const Array high = Scalar(dtype, Highest(dtype));
      const Array minus_one = Scalar(dtype, -1);
      EXPECT_EQ(Eval("sub", {high, minus_one}), low);
      for (const char* op : {"neg", "abs"}) EXPECT_EQ(Eval(op, {low}), low) << op;
      for (const char* op : {"mul", "div", "floor_div"})
        EXPECT_EQ(Eval(op, {low, minus_one}), low) << op;
      EXPECT_EQ(Eval("floor_mod", {low, minus_one}), Scalar(dtype, 0));
      EXPECT_EQ(Eval("pow", {minus_one, high}), minus_one);

      const Arrays pairs = {List(dtype, {7, -7, 7, -7}), List(dtype, {2, 2, -2, -2})};
      EXPECT_EQ(Eval("div", pairs), List(dtype, {3, -3, -3, 3}));
      EXPECT_EQ(Eval("floor_div", pairs), List(dtype, {3, -4, -4, 3}));
      EXPECT_EQ(Eval("floor_mod", pairs), List(dtype, {1, 1, -1, -1}));
    }
  });
}

TEST(Integers, AMeanTruncatesAndDoesNotOverflow) {
  for (DType dtype : {kI8, kI32, kI64}) {
    const Number low = Lowest(dtype), high = Highest(dtype);
    const Array x = Shaped(dtype, {5, 3},
                           {high, high, high - 1, low, low, low + 1, low, low, low,  //
                            -4, 1, 1, high, low, -4});
    EXPECT_EQ(Eval("mean", {x}, {{"axes", Shape{1}}}),
              List(dtype, {high - 1, low + 1, low, 0, -1}));
    EXPECT_THAT(StatusOf(OneOp("mean", {List(dtype, {})})), HasSubstr("mean of no integers"));
  }
}

TEST(Integers, OneBadElementAnywhereFailsTheRequest) {
  CheckProperty(40, [] {
    const DType dtype = PickFrom({kI8, kI32, kI64});
    const std::string op = PickFrom({"div", "floor_div", "floor_mod", "pow"});
    Array y = Full(dtype, {Pick(1, OneIn(4) ? 70'000 : 70)}, 1);
    y.values[OneIn(2) ? y.size() - 1 : Pick(0, y.size() - 1)] = op == "pow" ? -1 : 0;
    const Request request = OneOp(op, {Full(dtype, OneIn(2) ? y.shape : Shape{2, 1}, 5), y});
    EXPECT_EQ(StatusOf(request, {.in_place = true}),
              "INVALID_ARGUMENT: node \"n0\" (" + op + "): " +
                  (op == "pow" ? "an integer cannot be raised to a negative exponent"
                               : "integer division by zero"));
  });
}

TEST(Integers, AnIndexOutOfRangeFailsTheRequest) {
  const Array table = Full(kF32, {3, 2}, 1);
  for (Number bad : {-1.0L, 3.0L, 0x1p32L, Lowest(kI64)}) {
    const Array ids = List(kI64, {0, bad, 1});
    const Array rows = {kI64, {3, 1}, ids.values};
    for (const Request& request :
         {OneOp("gather_nd", {table, rows}), OneOp("scatter_nd_add", {table, rows, table}),
          OneOp("segment_sum", {table, ids}, {{"num_segments", 3.0}}),
          OneOp("one_hot", {ids}, {{"depth", 3.0}})}) {
      EXPECT_THAT(
          StatusOf(request),
          testing::MatchesRegex("INVALID_ARGUMENT: node \"n0\" \\(" + request.program.nodes[0].op +
                                "\\) from \\[3.* to \\[3,.*: an index is out of range: .*"));
    }
  }
  // The flat position is in range, but the second coordinate is not.
  EXPECT_THAT(StatusOf(OneOp("gather_nd", {table, List(kI32, {0, 2})})),
              EndsWith("out of range: 2 at position [1], for an axis of size 2"));
  EXPECT_THAT(StatusOf(OneOp("gather_nd", {Full(kF32, {0, 2}, 0), List(kI32, {0})})),
              HasSubstr("out of range"));
}

TEST(Integers, ACastFromFloatSaturates) {
  OnEveryTarget([] {
    for (DType from : {kF32, kF64, kBF16}) {
      for (DType to : kIntegerDTypes) {
        const Number low = Lowest(to), high = Highest(to);
        const Array x = List(from, {kNan, kInf, -kInf, high + 1, 2 * low - 2, low, 2.75, -0.75});
        EXPECT_EQ(Eval("cast", {x}, {DTypeAttribute(to)}),
                  List(to, {0, high, low, high, low, low, 2, 0}));
      }
    }
    EXPECT_EQ(Eval("cast", {List(kF32, {kNan, -0.0, 0.25, 256})}, {DTypeAttribute(kBool)}),
              List(kBool, {1, 0, 1, 1}));
  });
}

TEST(Bools, AnyByteButZeroIsTrue) {
  const Array odd = {kBool, {3}, {0, 2, 255}};
  const Array clean = List(kBool, {0, 1, 1});
  EXPECT_EQ(Eval("equal", {odd, clean}), List(kBool, {1, 1, 1}));
  EXPECT_EQ(Eval("reshape", {odd}, {{"shape", Shape{3}}}), clean);
  EXPECT_EQ(Eval("cast", {odd}, {DTypeAttribute(kI32)}), List(kI32, {0, 1, 1}));
}

Request WithPlain(const std::string& op, const Array& tensor, const Array& plain) {
  Request r;
  const Name x = r.Given(tensor);
  return r.Output({r.Op(op, {x, r.Plain(plain)})});
}

TEST(PlainNumbers, TakeTheOtherOperandsDType) {
  for (DType dtype : {kF32, kF64, kF16, kBF16, kI8, kU8, kI32, kI64}) {
    for (DType held : {kF64, kI64})
      EXPECT_EQ(Execute(WithPlain("add", Scalar(dtype, 1), List(held, {2, 3})))[0],
                List(dtype, {3, 4}));
  }
  for (DType dtype : kFloatDTypes)
    EXPECT_EQ(Execute(WithPlain("equal", Scalar(dtype, 0.1), Scalar(kF64, 0.1)))[0],
              Scalar(kBool, 1));
  const Array odd = Scalar(kI64, 0x1p62L + 1);
  EXPECT_EQ(Execute(WithPlain("add", Scalar(kI64, 0), odd))[0], odd);
}

TEST(PlainNumbers, MustFitAnIntegerDType) {
  const std::vector<std::tuple<DType, Array, std::string>> cases = {
      {kI8, Scalar(kI64, 128), "int8 cannot hold the number 128"},
      {kU8, List(kI64, {1, -1}), "uint8 cannot hold the number -1"},
      {kI32, Scalar(kF64, 2.5), "int32 cannot hold the number 2.5"},
      {kI32, Scalar(kF64, kNan), "int32 cannot hold the number nan"},
      {kI64, Scalar(kF64, 0x1p63), "int64 cannot hold the number 9.22337203685478e+18"},
      {kBool, Scalar(kI64, 2), "bool cannot hold the number 2"}};
  for (const auto& [dtype, plain, message] : cases) {
    EXPECT_EQ(StatusOf(WithPlain("equal", Scalar(dtype, 1), plain)),
              "INVALID_ARGUMENT: node \"n0\" (equal): " + message);
  }
}

TEST(PlainNumbers, AloneAreInt64Float32OrBool) {
  Request r;
  const Name integers = r.Plain(List(kI64, {1, 2}));
  const Name half = r.Plain(Scalar(kF64, 0.5));
  r.Output({r.Op("neg", {integers}), r.Op("mul", {integers, half}), integers,
            r.Op("sum", {r.Plain(List(kI64, {}))}),
            r.Op("logical_not", {r.Plain(Scalar(kBool, 1))})});
  EXPECT_EQ(Execute(r), (Outcome{{List(kI64, {-1, -2}), List(kF32, {0.5, 1}), List(kI64, {1, 2}),
                                  Scalar(kI64, 0), Scalar(kBool, 0)}}));
}

TEST(PlainNumbers, ReachACastOrAFillAtFullPrecision) {
  Request r;
  const Name tenth = r.Plain(Scalar(kF64, 0.1));
  r.Output({r.Op("cast", {tenth}, {DTypeAttribute(kF64)}),
            r.Op("fill", {tenth}, {{"shape", Shape{2}}, DTypeAttribute(kF64)}),
            r.Op("fill", {tenth}, {{"shape", Shape{2}}}),
            r.Op("fill", {r.Plain(Scalar(kF64, -0.0))}, {{"shape", Shape{2}}})});
  EXPECT_EQ(Execute(r), (Outcome{{Scalar(kF64, 0.1), Full(kF64, {2}, 0.1), Full(kF32, {2}, 0.1),
                                  Full(kF32, {2}, -0.0)}}));
}

TEST(Names, OfOpsDTypesAndActivationsAreReadInAnyCase) {
  const Array x = List(kF32, {-1, 2});
  EXPECT_EQ(Eval("ADD", {x, x}, {{"activation", std::string("ReLU")}}), List(kF32, {0, 4}));
  EXPECT_EQ(Eval("Cast", {x}, {{"dtype", std::string("BFloat16")}}), List(kBF16, {-1, 2}));
}

}  // namespace
}  // namespace fanfold::kernels::test
