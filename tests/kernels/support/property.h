// Seeded properties over RapidCheck, and the random shapes and arrays that they draw.
//
// RC_PARAMS="seed=7 max_success=1000" runs other cases, and ten times as many.

#ifndef FANFOLD_TESTS_KERNELS_SUPPORT_PROPERTY_H_
#define FANFOLD_TESTS_KERNELS_SUPPORT_PROPERTY_H_

#include <functional>
#include <iterator>
#include <string>

#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {

// Fails the current test, with a shrunk case, if `property` throws.
void CheckProperty(int cases, const std::function<void()>& property);

// Throws, showing the request, unless `problem` is empty.
void Verify(const std::string& problem, const Request& request);

// Everything from here to Noise works only inside a property. Both bounds are included.
int64_t Pick(int64_t low, int64_t high);
inline bool OneIn(int64_t odds) { return Pick(1, odds) == odds; }

template <typename Range>
auto PickFrom(const Range& range) {
  return *std::next(std::begin(range), Pick(0, std::ssize(range) - 1));
}
template <typename T>
T PickFrom(std::initializer_list<T> list) {
  return PickFrom<std::initializer_list<T>>(list);
}

// Up to kSmallBudget: rank 0 to 8, with some sizes of 0 and many of 1. Above it: rank 1 to 6, with
// uneven sizes that multiply to nearly the budget.
inline constexpr int64_t kSmallBudget = 600;
Shape PickShape(int64_t budget);

// `shape` with some sizes turned to 1, and some leading axes left out.
Shape PickBroadcastable(const Shape& shape);

Shape PickPermutation(int rank);

enum class Style : uint8_t {
  kCoarse,  // Floats are small multiples of 1/8, so that ties are common and sums are exact.
  kSmooth,  // Floats lie in +-[0.25, 2.5], with every bit in use.
  kWild,    // Any bit pattern, and many special values.
};

// Integers are small unless the style is kWild.
Array PickArray(DType dtype, const Shape& shape, Style style);
Array Noise(DType dtype, const Shape& shape, Style style, uint64_t seed);

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_SUPPORT_PROPERTY_H_
