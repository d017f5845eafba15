#include "base/copy.h"

#include <algorithm>
#include <cstdint>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace fanfold::base {

void CopyPiece(std::span<const std::byte> source, std::byte* destination,
               [[maybe_unused]] size_t total) {
#ifdef __SSE2__
  constexpr size_t kSmallestStreamed = size_t{8} << 20;
  constexpr size_t kLine = 64;
  // The processor's own prefetching stops at the end of each page.
  constexpr size_t kLookAhead = 4096;
  if (total >= kSmallestStreamed && source.size() > kLookAhead) {
    size_t done = -reinterpret_cast<uintptr_t>(destination) % kLine;
    std::copy_n(source.data(), done, destination);
    for (; done + kLine <= source.size(); done += kLine) {
      __builtin_prefetch(&source[std::min(done + kLookAhead, source.size() - 1)], 0, 2);
      const auto* from = reinterpret_cast<const __m128i*>(&source[done]);
      auto* to = reinterpret_cast<__m128i*>(destination + done);
      _mm_stream_si128(to, _mm_loadu_si128(from));
      _mm_stream_si128(to + 1, _mm_loadu_si128(from + 1));
      _mm_stream_si128(to + 2, _mm_loadu_si128(from + 2));
      _mm_stream_si128(to + 3, _mm_loadu_si128(from + 3));
    }
    _mm_sfence();
    source = source.subspan(done);
    destination += done;
  }
#endif
  // GCC 12 compiles std::ranges::copy to a loop over bytes here.
  std::copy_n(source.data(), source.size(), destination);
}

}  // namespace fanfold::base
