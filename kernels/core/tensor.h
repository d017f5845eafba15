// A dense, row-major array.

#ifndef FANFOLD_KERNELS_CORE_TENSOR_H_
#define FANFOLD_KERNELS_CORE_TENSOR_H_

#include <cstddef>
#include <memory>
#include <span>

#include "fanfold/dtype.h"
#include "kernels/core/shape.h"

namespace fanfold::kernels {

// A pointer to bytes that shares ownership of their source: the pool, a client's region, or a
// device. Only a resident tensor's buffer can be OnDevice, where the host cannot read it.
using Buffer = std::shared_ptr<std::byte>;

struct Tensor {
  int64_t size() const { return ElementCount(shape); }
  int64_t byte_count() const { return size() * ElementBytes(dtype); }
  std::span<std::byte> bytes() const { return {data.get(), static_cast<size_t>(byte_count())}; }

  template <typename T>
  std::span<T> elements() const {
    return {reinterpret_cast<T*>(data.get()), static_cast<size_t>(size())};
  }

  DType dtype = DType::kFloat32;
  Shape shape;
  Buffer data;  // Aligned at least to the element's size.
};

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CORE_TENSOR_H_
