// Shapes, strides and the rules of broadcasting.

#ifndef FANFOLD_KERNELS_CORE_SHAPE_H_
#define FANFOLD_KERNELS_CORE_SHAPE_H_

#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "base/shape.h"

namespace fanfold::kernels {

// Also holds strides, axes and other short lists of integers.
using Shape = absl::InlinedVector<int64_t, 4>;

using base::FormatShape;

// Requires a shape that has passed base::CheckedElementCount.
inline int64_t ElementCount(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t multiple) { return CeilDiv(a, multiple) * multiple; }

// Returns the row-major strides of `shape`, in elements.
Shape DenseStrides(const Shape& shape);

// `shape` with 1s in front, up to `rank`.
Shape PadToRank(const Shape& shape, size_t rank);

// `shape` without its 1s.
Shape Squeeze(const Shape& shape);

// Broadcasts two shapes by NumPy's rule. An error gives both shapes.
absl::StatusOr<Shape> BroadcastShapes(const Shape& a, const Shape& b);

bool BroadcastsTo(const Shape& from, const Shape& to);

// Returns the offset under `strides` of the element whose row-major index in `extents` is `index`.
int64_t OffsetOf(int64_t index, std::span<const int64_t> extents, std::span<const int64_t> strides);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CORE_SHAPE_H_
