#include "tests/kernels/support/property.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <bit>
#include <cmath>
#include <map>
#include <random>
#include <sstream>

namespace fanfold::kernels::test {
namespace {

Number WildFloat(DType dtype, uint64_t bits, uint64_t choice) {
  const Number sign = bits % 2 == 0 ? 1 : -1;
  if (choice % 4 == 0) {
    return sign * std::array<Number, 8>{
                      0, 1, 2, 6, kInf, kNan, Highest(dtype), Ulp(dtype, 0)}[choice / 4 % 8];
  }
  if (choice % 4 == 1) return sign * std::ldexp(static_cast<double>(bits), choice / 4 % 12 - 68);
  if (dtype == kF64) return std::bit_cast<double>(bits);
  return dtype == kF32 ? std::bit_cast<float>(static_cast<uint32_t>(bits)) : FromBits(dtype, bits);
}

Number RandomElement(DType dtype, Style style, std::mt19937_64& random) {
  const uint64_t bits = random();
  if (dtype == kBool) return bits % 2;
  if (IsFloat(dtype)) {
    if (style == Style::kWild) return WildFloat(dtype, bits, random());
    if (style == Style::kCoarse) return (static_cast<int>(bits % 33) - 16) / 8.0;
    return (bits % 2 == 0 ? 1 : -1) * (0.25 + 2.25 * 0x1p-64 * static_cast<double>(bits));
  }
  const uint64_t choice = style == Style::kWild ? random() % 8 : 0;
  if (choice >= 4) return Wrap(dtype, bits);
  if (choice >= 2) return choice == 2 ? Lowest(dtype) : Highest(dtype);
  return static_cast<int>(bits % 9) - (dtype == kU8 ? 0 : 4);
}

Shape PickLargeShape(int64_t budget) {
  Shape shape(Pick(1, 6));
  for (int64_t axis : PickPermutation(static_cast<int>(shape.size()))) {
    const bool last = std::ranges::count(shape, 0) == 1;
    const int64_t most = last ? budget : std::min(budget, int64_t{2} << Pick(0, 10));
    shape[axis] = !last && OneIn(4) ? std::bit_floor<uint64_t>(most) : Pick((most + 1) / 2, most);
    budget /= shape[axis];
  }
  return shape;
}

}  // namespace

void CheckProperty(int cases, const std::function<void()>& property) {
  setenv("RC_PARAMS", "seed=1", /*replace=*/0);
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const std::string name = std::string(test.test_suite_name()) + "." + test.name();
  rc::detail::TestParams params = rc::detail::configuration().testParams;
  static std::map<std::string, int> calls;
  params.seed += std::hash<std::string>()(name) + calls[name]++;
  params.maxSuccess = std::max(1, cases * params.maxSuccess / 100);
  const rc::detail::TestResult result =
      rc::detail::checkTestable([&] { property(); }, rc::detail::TestMetadata{name, name}, params);
  if (result.is<rc::detail::SuccessResult>()) return;
  // RapidCheck's own report would list every pick.
  rc::detail::FailureResult failure;
  ADD_FAILURE() << (result.match(failure) ? failure.description : "the property did not run");
}

void Verify(const std::string& problem, const Request& request) {
  if (problem.empty()) return;
  std::ostringstream message;
  message << problem << "\nin" << request;
  throw std::runtime_error(message.str());
}

int64_t Pick(int64_t low, int64_t high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1));
}

Shape PickShape(int64_t budget) {
  if (budget > kSmallBudget) return PickLargeShape(budget);
  Shape shape(Pick(0, OneIn(2) ? 8 : 3));
  const bool may_be_empty = OneIn(6);
  for (int64_t& size : shape) {
    size = std::min(budget, OneIn(6) ? Pick(1, 70) : Pick(may_be_empty ? 0 : 1, 4));
    budget /= std::max<int64_t>(size, 1);
  }
  return shape;
}

Shape PickBroadcastable(const Shape& shape) {
  if (!OneIn(4) && OneIn(2)) return shape;
  Shape narrow(shape.begin() + (OneIn(3) ? Pick(0, std::ssize(shape)) : 0), shape.end());
  for (int64_t& size : narrow) size = OneIn(2) ? 1 : size;
  return narrow;
}

Shape PickPermutation(int rank) {
  Shape permutation;
  for (int axis = 0; axis < rank; ++axis)
    permutation.insert(permutation.end() - Pick(0, axis), axis);
  return permutation;
}

Array PickArray(DType dtype, const Shape& shape, Style style) {
  return Noise(
      dtype, shape, style,
      *rc::gen::noShrink(rc::gen::resize(rc::kNominalSize, rc::gen::arbitrary<uint32_t>())));
}

Array Noise(DType dtype, const Shape& shape, Style style, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Number> values(ElementCount(shape));
  for (Number& value : values) value = RandomElement(dtype, style, random);
  return Shaped(dtype, shape, std::move(values));
}

}  // namespace fanfold::kernels::test
