// Usage: fanfold-bandwidth THREADS
//
// Prints how many bytes a second the threads read from a buffer far larger than the caches. Each
// reads four distant streams at once, which keeps more misses in flight than one stream does. Like
// the kernels, it has huge pages and prefetches.

#include <sys/mman.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <span>
#include <thread>
#include <vector>

namespace {

constexpr size_t kWords = (size_t{1} << 30) / sizeof(uint64_t);
constexpr size_t kLineWords = 8, kLookaheadWords = 256;
constexpr int kPasses = 21;

uint64_t Sum(std::span<const uint64_t> words) {
  const size_t quarter = words.size() / 4;
  uint64_t sum = 0;
  for (size_t i = 0; i < quarter; i += kLineWords) {
    for (size_t start = i; start < words.size(); start += quarter) {
      __builtin_prefetch(words.data() + start + kLookaheadWords);
      for (const uint64_t word : words.subspan(start, kLineWords)) sum += word;
    }
  }
  return sum;
}

// Never unmapped.
std::span<const uint64_t> Ones(size_t count) {
  const size_t bytes = (count + kLookaheadWords) * sizeof(uint64_t);
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) std::abort();
  madvise(pages, bytes, MADV_HUGEPAGE);
  const std::span words(static_cast<uint64_t*>(pages), count);
  std::ranges::fill(words, 1);
  return words;
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    std::cerr << "usage: fanfold-bandwidth THREADS\n";
    return 2;
  }
  // Streams that lie a power of two apart would contend for the same cache sets.
  const size_t share = (kWords / threads / 4 / kLineWords - 129) * kLineWords * 4;

  std::vector<std::chrono::steady_clock::time_point> marks;
  marks.reserve(kPasses + 1);
  std::barrier pass_ends(threads,
                         [&]() noexcept { marks.push_back(std::chrono::steady_clock::now()); });
  std::vector<std::jthread> readers(threads);
  for (std::jthread& reader : readers) {
    reader = std::jthread([&] {
      const std::span<const uint64_t> words = Ones(share);
      pass_ends.arrive_and_wait();
      for (int pass = 0; pass < kPasses; ++pass) {
        if (Sum(words) != share) std::abort();
        pass_ends.arrive_and_wait();
      }
    });
  }
  readers.clear();

  std::vector<double> seconds(kPasses);
  for (int pass = 0; pass < kPasses; ++pass) {
    seconds[pass] = std::chrono::duration<double>(marks[pass + 1] - marks[pass]).count();
  }
  std::ranges::sort(seconds);
  std::cout << static_cast<double>(share * threads * sizeof(uint64_t)) / seconds[kPasses / 2]
            << '\n';
}
