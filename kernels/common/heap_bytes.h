// Upper estimates of the heap that objects own, beyond their own sizeof.

#ifndef FANFOLD_KERNELS_COMMON_HEAP_BYTES_H_
#define FANFOLD_KERNELS_COMMON_HEAP_BYTES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/core/plan.h"

namespace fanfold::kernels {

// The bytes of one allocation, with the allocator's header and padding.
constexpr int64_t BlockBytes(size_t size) {
  return size == 0 ? 0 : static_cast<int64_t>(size) + 24;
}

// The bytes that one more element adds to a container. A vector that doubles holds its old and new
// blocks at once. So does a hash table, which is also partly empty.
template <typename T>
inline constexpr int64_t kVectorEntryBytes = 3 * sizeof(T);
template <typename T>
inline constexpr int64_t kHashEntryBytes = 4 * (sizeof(T) + 1);
template <typename T>
inline constexpr int64_t kDequeEntryBytes = sizeof(T) + sizeof(T) / 8;
template <typename T>
inline constexpr int64_t kTreeEntryBytes = BlockBytes(32 + sizeof(T));

// The bytes of a container's own block, without what its elements own.
template <typename T>
int64_t HeapBytes(const std::vector<T>& items) {
  return BlockBytes(items.capacity() * sizeof(T));
}
template <typename T, size_t kInlined>
int64_t HeapBytes(const absl::InlinedVector<T, kInlined>& items) {
  return items.capacity() > kInlined ? BlockBytes(items.capacity() * sizeof(T)) : 0;
}
inline int64_t HeapBytes(const std::string& text) {
  return text.capacity() > std::string().capacity() ? BlockBytes(text.capacity() + 1) : 0;
}

// These count everything that the object owns.
inline int64_t HeapBytes(const Access& access) { return HeapBytes(access.strides); }
inline int64_t HeapBytes(const Result& result) { return HeapBytes(result.shape); }
inline int64_t HeapBytes(const Slot& slot) {
  return HeapBytes(slot.shape) + HeapBytes(slot.may_overwrite);
}
inline int64_t HeapBytes(const IndexCheck& check) {
  return HeapBytes(check.shape) + HeapBytes(check.sizes);
}
int64_t HeapBytes(const Argument& argument);
int64_t HeapBytes(const MatmulKernel& kernel);
int64_t HeapBytes(const Kernel& kernel);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMMON_HEAP_BYTES_H_
