// Copying tensors that are too large to stay in the caches.

#ifndef FANFOLD_BASE_COPY_H_
#define FANFOLD_BASE_COPY_H_

#include <cstddef>
#include <span>

namespace fanfold::base {

// As memcpy, for one piece of a transfer of `total` bytes. Where that is large it writes past the
// caches, which saves reading the destination and takes a third less time. glibc does the same only
// from a size that it derives from the host's whole cache, and which can be hundreds of MiB.
void CopyPiece(std::span<const std::byte> source, std::byte* destination, size_t total);

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_COPY_H_
