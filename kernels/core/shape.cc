#include "kernels/core/shape.h"

#include "base/status.h"

namespace fanfold::kernels {

Shape DenseStrides(const Shape& shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return strides;
}

Shape PadToRank(const Shape& shape, size_t rank) {
  Shape padded(rank - shape.size(), 1);
  padded.insert(padded.end(), shape.begin(), shape.end());
  return padded;
}

Shape Squeeze(const Shape& shape) {
  Shape squeezed;
  for (int64_t size : shape) {
    if (size != 1) squeezed.push_back(size);
  }
  return squeezed;
}

absl::StatusOr<Shape> BroadcastShapes(const Shape& a, const Shape& b) {
  const size_t rank = std::max(a.size(), b.size());
  Shape result = PadToRank(a, rank);
  const Shape other = PadToRank(b, rank);
  for (size_t axis = 0; axis < rank; ++axis) {
    if (result[axis] == 1) {
      result[axis] = other[axis];
    } else if (other[axis] != 1 && other[axis] != result[axis]) {
      return base::Invalid("shapes ", FormatShape(a), " and ", FormatShape(b), " do not broadcast");
    }
  }
  return result;
}

bool BroadcastsTo(const Shape& from, const Shape& to) {
  return from.size() <= to.size() &&
         std::equal(from.rbegin(), from.rend(), to.rbegin(),
                    [](int64_t a, int64_t b) { return a == 1 || a == b; });
}

int64_t OffsetOf(int64_t index, std::span<const int64_t> extents,
                 std::span<const int64_t> strides) {
  int64_t offset = 0;
  for (size_t axis = extents.size(); axis-- > 0; index /= extents[axis]) {
    offset += index % extents[axis] * strides[axis];
  }
  return offset;
}

}  // namespace fanfold::kernels
