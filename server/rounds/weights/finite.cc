#include "server/rounds/weights/finite.h"

#include <cstring>

#include "kernels/core/scalar.h"

namespace fanfold::server {
namespace {

// A float is not finite exactly if all bits of its exponent are set. Adding 1 to such an exponent,
// and to no other, carries into the sign bit.
template <typename Bits>
bool NoExponentIsFull(const kernels::Tensor& tensor, Bits exponent) {
  const auto one = static_cast<Bits>(exponent & -exponent);
  const std::byte* const data = tensor.data.get();
  const int64_t size = tensor.size();
  Bits carries = 0;
  const auto scan = [&](int64_t index) {
    Bits bits;
    std::memcpy(&bits, data + index * sizeof(Bits), sizeof(Bits));
    carries |= static_cast<Bits>((bits & exponent) + one);
  };
  // At -O2, GCC vectorizes only loops of a fixed length.
  constexpr int64_t kBlock = 256;
  int64_t first = 0;
  for (; first + kBlock <= size; first += kBlock) {
    for (int64_t i = 0; i < kBlock; ++i) scan(first + i);
  }
  for (; first < size; ++first) scan(first);
  return carries >> (8 * sizeof(Bits) - 1) == 0;
}

}  // namespace

bool AllFinite(const kernels::Tensor& tensor) {
  switch (tensor.dtype) {
    case DType::kFloat64:
      return NoExponentIsFull<uint64_t>(tensor, 0x7FF0'0000'0000'0000);
    case DType::kFloat32:
      return NoExponentIsFull<uint32_t>(tensor, 0x7F80'0000);
    case DType::kBFloat16:
      return NoExponentIsFull<uint16_t>(tensor, 0x7F80);
    case DType::kFloat16:
      return NoExponentIsFull<uint16_t>(tensor, 0x7C00);
    default:
      return true;
  }
}

double ElementAt(const kernels::Tensor& tensor, int64_t index) {
  return kernels::VisitDType(tensor.dtype, [&]<typename T>(T) {
    return kernels::Convert<double>(reinterpret_cast<const T*>(tensor.data.get())[index]);
  });
}

kernels::Tensor FlatView(const kernels::Tensor& tensor, int64_t first, int64_t count) {
  if (tensor.data == nullptr) return {tensor.dtype, {count}};
  return {
      tensor.dtype, {count}, {tensor.data, tensor.data.get() + first * ElementBytes(tensor.dtype)}};
}

}  // namespace fanfold::server
