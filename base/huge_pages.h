// Mappings that Linux can back with huge pages, for which they must be aligned to one.

#ifndef FANFOLD_BASE_HUGE_PAGES_H_
#define FANFOLD_BASE_HUGE_PAGES_H_

#include <cstddef>
#include <cstdint>

namespace fanfold::base {

inline constexpr int64_t kHugePageBytes = 2 << 20;

// Maps a file's first `bytes` for reading and writing, or private memory if `fd` is -1. Returns
// null, with errno set, if the system refuses. The caller frees the mapping with munmap.
std::byte* MapForHugePages(size_t bytes, int fd = -1);

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_HUGE_PAGES_H_
