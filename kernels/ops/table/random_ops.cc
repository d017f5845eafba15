// Ops that draw random numbers. Each element depends only on the seed and on its own position, so a
// seed gives the same values on any device and with any number of threads.

#include <cmath>

#include "kernels/core/scalar.h"
#include "kernels/ops/op_call.h"

namespace fanfold::kernels {
namespace {

constexpr int kRandomBits = 53;

// Returns float64 numbers from [0, 1), which are multiples of 2^-bits.
Value Uniform(const OpCall& c, Value seed, const Shape& shape, int bits) {
  if (ElementCount(seed.shape()) != 1)
    return c.Fail("seed must be one integer, not of shape ", FormatShape(seed.shape()));
  if (!c.CheckShape(shape)) return seed;
  const Value positions = c.Wrap(c.graph().Iota(shape), DType::kInt64);
  const Value drawn =
      Cast(c.Elementwise(Primitive::kRandom, {Reshape(Cast(seed, DType::kInt64), {}), positions}),
           DType::kFloat64);
  return std::ldexp(1, -bits) * (bits == kRandomBits
                                     ? drawn
                                     : Apply("floor", {std::ldexp(1, bits - kRandomBits) * drawn}));
}

// A dtype gets as many bits as it holds exactly, so that nothing rounds up to 1.
Value RandomUniform(OpCall& c) {
  const DType dtype = c.GetDType(DType::kFloat32);
  if (!IsFloat(dtype)) return c.Fail("dtype must be a float dtype, not ", DTypeName(dtype));
  const int bits = dtype == DType::kFloat64   ? kRandomBits
                   : dtype == DType::kFloat32 ? 24
                   : dtype == DType::kFloat16 ? 11
                                              : 8;
  return Cast(Uniform(c, c[0], c.Require<Shape>("shape"), bits), dtype);
}

Value Dropout(OpCall& c) {
  const Value rate = c.Setting("rate", 0.5, {0, 0, 1, "from 0 to 1"});
  const Value scale = Coefficient(c, Apply("div_no_nan", {rate.Like(1), 1 - rate}));
  return ZeroUnless(rate <= Uniform(c, c[1], c[0].shape(), kRandomBits), c[0] * scale);
}

}  // namespace

std::vector<Op> RandomOps() {
  const Operand seed = {"seed", Operand::Role::kIndex};
  return {
      {"random_uniform", {seed}, Domain::kAny, {"shape", "dtype"}, RandomUniform},
      {"dropout", {"x", seed}, Domain::kFloats, {"rate"}, Dropout},
  };
}

}  // namespace fanfold::kernels
