// Dense arrays in the client's memory.

#ifndef FANFOLD_TENSOR_H_
#define FANFOLD_TENSOR_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "fanfold/dtype.h"
#include "fanfold/view.h"

namespace fanfold {

// Sizes, outermost first. Empty for a scalar.
using Shape = std::vector<int64_t>;

// The dtype whose elements are the C++ type T. The 16-bit floats have no such type.
template <typename T>
constexpr DType DTypeOf() {
  if constexpr (std::is_same_v<T, float>)
    return DType::kFloat32;
  else if constexpr (std::is_same_v<T, double>)
    return DType::kFloat64;
  else if constexpr (std::is_same_v<T, int8_t>)
    return DType::kInt8;
  else if constexpr (std::is_same_v<T, uint8_t>)
    return DType::kUInt8;
  else if constexpr (std::is_same_v<T, int32_t>)
    return DType::kInt32;
  else if constexpr (std::is_same_v<T, int64_t>)
    return DType::kInt64;
  else {
    static_assert(std::is_same_v<T, bool>, "no dtype has elements of this type");
    return DType::kBool;
  }
}

// A contiguous row-major array. Like a shared_ptr, a copy refers to the same elements, and const
// does not protect them. A bad shape throws Error.
class Tensor {
 public:
  // No tensor, which stands for a gradient that does not exist and for an `out` that is not given.
  Tensor() = default;

  // Takes over `values`, which must have one entry for each element.
  template <typename T>
  Tensor(const Shape& shape, std::vector<T> values) {
    static_assert(!std::is_same_v<T, bool>, "vector<bool> is packed: fill Empty(kBool, shape)");
    auto owner = std::make_shared<std::vector<T>>(std::move(values));
    *this = Wrap(DTypeOf<T>(), shape, owner->data(), owner);
    RequireSize(owner->size());
  }

  // As in Tensor({2, 2}, {1.f, 2.f, 3.f, 4.f}). The type of the values gives the dtype.
  template <typename T>
  Tensor(const Shape& shape, std::initializer_list<T> values) {
    *this = Empty(DTypeOf<T>(), {std::ssize(values)}).Reshape(shape);
    std::ranges::copy(values, reinterpret_cast<T*>(data_));
  }

  // New elements, aligned to 64 bytes. Those of Empty are uninitialized.
  static Tensor Empty(DType dtype, Shape shape);
  static Tensor Zeros(DType dtype, Shape shape);

  // Refers to memory of the caller's, which must be writable if the tensor serves as `out`.
  //
  // `owner` keeps it alive. Without one, the memory need last only until the calls that use it are
  // done, and a tensor that goes in chunks is copied once more on its way out.
  static Tensor Wrap(DType dtype, Shape shape, const void* data,
                     std::shared_ptr<const void> owner = nullptr);

  explicit operator bool() const { return size_ >= 0; }

  DType dtype() const { return dtype_; }

  // The shape lasts as long as the tensor, and in any case until tensors of 16,384 other shapes
  // have been made after it. So a loop over a temporary's shape is safe.
#if __has_cpp_attribute(gnu::no_dangling)
  [[gnu::no_dangling]]
#endif
  const Shape&
  shape() const;

  const std::shared_ptr<const void>& owner() const { return owner_; }

  // The number of elements.
  int64_t size() const { return size_ < 0 ? 0 : size_; }

  // This view and the next keep the elements alive, as a copy of the tensor would.
  View<std::byte> bytes() const {
    return {std::span(data_, size() * ElementBytes(dtype_)), owner_};
  }

  // Throws Error unless T is the type of the elements.
  template <typename T>
  View<T> values() const {
    RequireDType(DTypeOf<std::remove_const_t<T>>());
    return {std::span(reinterpret_cast<T*>(data_), size_), owner_};
  }

  // A copy of the elements of any dtype. An int64 past 2^53 is rounded.
  std::vector<double> ToDoubles() const;

  // The same elements in another shape.
  Tensor Reshape(Shape shape) const;

  // The same elements, from `begin` up to `end` along the first axis.
  Tensor Slice(int64_t begin, int64_t end) const;

  // A tensor with elements of its own.
  Tensor Clone() const;

  // A temporary Result gives a temporary tensor. This lets `Use(&client.Run(...)[0])` compile.
  const Tensor* operator&() const&& { return this; }

 private:
  void RequireSize(size_t count) const;
  void RequireDType(DType dtype) const;

  DType dtype_ = DType::kFloat32;
  std::shared_ptr<const Shape> shape_;  // Null if there is no tensor.
  int64_t size_ = -1;
  std::byte* data_ = nullptr;
  std::shared_ptr<const void> owner_;
};

// Writes the dtype and shape, and then nested lists with a row on each line. Past 1,000 elements,
// it shows only the ends of each axis.
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace fanfold

#endif  // FANFOLD_TENSOR_H_
