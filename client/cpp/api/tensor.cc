#include "fanfold/tensor.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/float16.h"
#include "base/shape.h"
#include "base/units.h"
#include "client/cpp/api/shapes.h"
#include "client/cpp/fail.h"

namespace fanfold {
namespace {

using internal::FailInvalid;
using internal::OrThrow;

// Wrapped memory need not be aligned, so elements are copied out rather than pointed at.
template <typename T, typename Convert = std::identity>
std::vector<double> WidenAll(std::span<const std::byte> bytes, Convert convert = {}) {
  std::vector<double> wide(bytes.size() / sizeof(T));
  for (size_t i = 0; i < wide.size(); ++i) {
    T element;
    std::memcpy(&element, &bytes[i * sizeof(T)], sizeof(T));
    wide[i] = static_cast<double>(std::invoke(convert, element));
  }
  return wide;
}

}  // namespace

Tensor Tensor::Empty(DType dtype, Shape shape) {
  constexpr size_t kAlignment = 64;
  const size_t size = OrThrow(base::CheckedByteCount(dtype, shape));
  // Aligning by hand keeps small tensors on malloc's fast path, which aligned_alloc is not.
  size_t room = size + kAlignment;
  void* data = std::malloc(room);
  if (data == nullptr) {
    internal::Fail(Code::kResourceExhausted, "the client cannot allocate ", base::FormatBytes(size),
                   " for shape ", base::FormatShape(shape));
  }
  std::shared_ptr<const void> owner(data, std::free);
  return Wrap(dtype, std::move(shape), std::align(kAlignment, size, data, room), std::move(owner));
}

Tensor Tensor::Zeros(DType dtype, Shape shape) {
  Tensor tensor = Empty(dtype, std::move(shape));
  std::ranges::fill(tensor.bytes(), std::byte{0});
  return tensor;
}

Tensor Tensor::Wrap(DType dtype, Shape shape, const void* data, std::shared_ptr<const void> owner) {
  Tensor tensor;
  tensor.size_ = OrThrow(base::CheckedElementCount(shape));
  if (data == nullptr && tensor.size_ > 0) {
    FailInvalid("a tensor of shape ", base::FormatShape(shape), " has no elements");
  }
  tensor.dtype_ = dtype;
  tensor.shape_ = internal::ShareShape(std::move(shape));
  tensor.data_ = static_cast<std::byte*>(const_cast<void*>(data));
  tensor.owner_ = std::move(owner);
  return tensor;
}

const Shape& Tensor::shape() const {
  static const Shape& none = *new Shape;
  return shape_ != nullptr ? *shape_ : none;
}

std::vector<double> Tensor::ToDoubles() const {
  switch (dtype_) {
    case DType::kFloat32:
      return WidenAll<float>(bytes());
    case DType::kFloat64:
      return WidenAll<double>(bytes());
    case DType::kFloat16:
      return WidenAll<base::Float16>(bytes(), &base::Float16::ToFloat);
    case DType::kBFloat16:
      return WidenAll<base::BFloat16>(bytes(), &base::BFloat16::ToFloat);
    case DType::kInt8:
      return WidenAll<int8_t>(bytes());
    case DType::kUInt8:
      return WidenAll<uint8_t>(bytes());
    case DType::kInt32:
      return WidenAll<int32_t>(bytes());
    case DType::kInt64:
      return WidenAll<int64_t>(bytes());
    case DType::kBool:
      break;
  }
  return WidenAll<uint8_t>(bytes(), [](uint8_t byte) { return byte != 0; });
}

Tensor Tensor::Reshape(Shape shape) const {
  Tensor view = Wrap(dtype_, std::move(shape), data_, owner_);
  view.RequireSize(size());
  return view;
}

Tensor Tensor::Slice(int64_t begin, int64_t end) const {
  Shape sizes = shape();
  if (sizes.empty() || begin < 0 || begin > end || end > sizes[0]) {
    FailInvalid("shape ", base::FormatShape(sizes), " has no slice from ", begin, " to ", end);
  }
  const size_t offset = begin == 0 ? 0 : bytes().size() / sizes[0] * begin;
  sizes[0] = end - begin;
  return Wrap(dtype_, std::move(sizes), data_ + offset, owner_);
}

Tensor Tensor::Clone() const {
  if (!*this) return {};
  Tensor copy = Empty(dtype_, shape());
  std::copy_n(data_, bytes().size(), copy.data_);
  return copy;
}

void Tensor::RequireSize(size_t count) const {
  if (count != size_) {
    FailInvalid("shape ", base::FormatShape(shape()), " has ", size_, " elements, not ", count);
  }
}

void Tensor::RequireDType(DType dtype) const {
  if (!*this) FailInvalid("there is no tensor to take values from");
  if (dtype != dtype_) {
    FailInvalid("the tensor is ", DTypeName(dtype_), ", not ", DTypeName(dtype));
  }
}

}  // namespace fanfold
