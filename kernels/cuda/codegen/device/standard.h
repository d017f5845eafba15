// NVRTC has no standard library. This header stands in for each standard header that the shared
// scalar code includes, such as common/arithmetic.h, so that kernels run the same code as the CPU.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_STANDARD_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_STANDARD_H_

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using size_t = decltype(sizeof(0));

namespace std {

using ::copysign;
using ::cos;
using ::erf;
using ::exp;
using ::expm1;
using ::fabs;
using ::floor;
using ::fma;
using ::fmod;
using ::log;
using ::log1p;
using ::pow;
using ::sin;
using ::sqrt;
using ::tanh;

template <typename A, typename B>
constexpr bool is_same_v = false;
template <typename A>
constexpr bool is_same_v<A, A> = true;

template <typename T>
constexpr bool is_floating_point_v = is_same_v<T, float> || is_same_v<T, double>;
template <typename T>
constexpr bool is_unsigned_v = is_same_v<T, uint8_t>;
template <typename T>
constexpr bool is_integral_v =
    is_unsigned_v<T> || is_same_v<T, int8_t> || is_same_v<T, int32_t> || is_same_v<T, int64_t>;

template <bool, typename A, typename B>
struct conditional {
  using type = A;
};
template <typename A, typename B>
struct conditional<false, A, B> {
  using type = B;
};
template <bool kFirst, typename A, typename B>
using conditional_t = typename conditional<kFirst, A, B>::type;

// These three see only promoted integers, which are all signed.
template <typename T>
using make_unsigned_t = conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
template <typename T>
constexpr bool cmp_equal(T a, int b) {
  return a == b;
}
template <typename T>
constexpr bool cmp_greater_equal(T a, int b) {
  return a >= b;
}

template <typename T>
struct numeric_limits {
  static_assert(is_integral_v<T>);

  static constexpr T max() { return ~0UL >> (64 - 8 * sizeof(T) + !is_unsigned_v<T>); }
  static constexpr T min() { return is_unsigned_v<T> ? 0 : -max() - 1; }
};

template <typename To, typename From>
constexpr To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

template <typename T, size_t kSize>
struct array {
  constexpr size_t size() const { return kSize; }
  constexpr const T& operator[](size_t i) const { return items[i]; }

  T items[kSize];
};
template <typename T, typename... Rest>
array(T, Rest...) -> array<T, 1 + sizeof...(Rest)>;

struct string_view {
  constexpr string_view(const char* text = "") : text(text) {}

  const char* text;
};

}  // namespace std

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_DEVICE_STANDARD_H_
