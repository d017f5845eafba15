// Conversions between plain numbers and the elements of a tensor.

#ifndef FANFOLD_KERNELS_CORE_NUMBERS_H_
#define FANFOLD_KERNELS_CORE_NUMBERS_H_

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/core/tensor.h"

namespace fanfold::kernels {

// Writes the numbers to `out` as `dtype`. Floats round; a number that an integer dtype or bool
// cannot hold exactly is an error.
absl::Status StoreNumbers(std::span<const double> numbers, DType dtype, std::byte* out);
absl::Status StoreNumbers(std::span<const int64_t> numbers, DType dtype, std::byte* out);
absl::Status StoreNumbers(std::span<const bool> numbers, DType dtype, std::byte* out);

// Returns a tensor's elements as T, which is double or int64_t.
template <typename T>
std::vector<T> LoadNumbers(const Tensor& tensor);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CORE_NUMBERS_H_
