#include "kernels/core/numbers.h"

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "kernels/core/scalar.h"

namespace fanfold::kernels {
namespace {

std::string Spell(double number) { return absl::StrFormat("%.15g", number); }
std::string Spell(int64_t number) { return base::Cat(number); }

template <typename From>
absl::Status StoreChecked(std::span<const From> numbers, DType dtype, std::byte* out) {
  using Wide = std::conditional_t<std::is_same_v<From, double>, double, int64_t>;
  return VisitDType(dtype, [&]<typename To>(To) {
    for (size_t i = 0; i < numbers.size(); ++i) {
      const Wide number = numbers[i];
      const To stored = Convert<To>(number);
      if constexpr (std::is_integral_v<To>) {
        // 2^63 saturates to an int64 that converts back to 2^63.
        const bool past_int64 = std::is_same_v<From, double> && number >= 0x1p63;
        if (Convert<Wide>(stored) != number || past_int64 ||
            (dtype == DType::kBool && stored > 1)) {
          return base::Invalid(DTypeName(dtype), " cannot hold the number ", Spell(number));
        }
      }
      reinterpret_cast<To*>(out)[i] = stored;
    }
    return absl::OkStatus();
  });
}

}  // namespace

absl::Status StoreNumbers(std::span<const double> numbers, DType dtype, std::byte* out) {
  return StoreChecked(numbers, dtype, out);
}
absl::Status StoreNumbers(std::span<const int64_t> numbers, DType dtype, std::byte* out) {
  return StoreChecked(numbers, dtype, out);
}
absl::Status StoreNumbers(std::span<const bool> numbers, DType dtype, std::byte* out) {
  return StoreChecked(numbers, dtype, out);
}

template <typename T>
std::vector<T> LoadNumbers(const Tensor& tensor) {
  std::vector<T> numbers;
  numbers.reserve(tensor.size());
  VisitDType(tensor.dtype, [&]<typename From>(From) {
    for (From element : tensor.elements<From>()) numbers.push_back(Convert<T>(element));
  });
  return numbers;
}

template std::vector<double> LoadNumbers(const Tensor&);
template std::vector<int64_t> LoadNumbers(const Tensor&);

}  // namespace fanfold::kernels
