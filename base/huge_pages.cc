#include "base/huge_pages.h"

#include <sys/mman.h>

namespace fanfold::base {
namespace {

constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS;

// An aligned address that has room for `bytes`, unless another thread takes it first.
void* FindRoom(size_t bytes) {
  void* room = mmap(nullptr, bytes + kHugePageBytes, PROT_NONE, kPrivate, -1, 0);
  if (room == MAP_FAILED) return nullptr;
  munmap(room, bytes + kHugePageBytes);
  return static_cast<std::byte*>(room) + -reinterpret_cast<uintptr_t>(room) % kHugePageBytes;
}

}  // namespace

std::byte* MapForHugePages(size_t bytes, int fd) {
  const bool huge = bytes >= kHugePageBytes;
  void* start = mmap(huge ? FindRoom(bytes) : nullptr, bytes, PROT_READ | PROT_WRITE,
                     fd < 0 ? kPrivate : MAP_SHARED, fd, 0);
  if (start == MAP_FAILED) return nullptr;
  if (huge) madvise(start, bytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(start);
}

}  // namespace fanfold::base
