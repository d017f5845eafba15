// Usage: fanfold-bandwidth THREADS
//
// Prints how many bytes a second the threads read from a buffer far larger than the caches. Each
// reads four distant streams at once, which keeps more misses in flight than one stream does.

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
constexpr int kPasses = 21;

uint64_t Sum(std::span<const uint64_t> words) {
  const size_t quarter = words.size() / 4;
  uint64_t sum = 0;
  for (size_t i = 0; i < quarter; ++i) {
    sum += words[i] + words[quarter + i] + words[2 * quarter + i] + words[3 * quarter + i];
  }
  return sum;
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    std::cerr << "usage: fanfold-bandwidth THREADS\n";
    return 2;
  }
  // Streams that lie a power of two apart would contend for the same cache sets.
  const size_t share = (kWords / threads / 4 - 1032) * 4;

  std::vector<std::chrono::steady_clock::time_point> marks;
  marks.reserve(kPasses + 1);
  std::barrier pass_ends(threads,
                         [&]() noexcept { marks.push_back(std::chrono::steady_clock::now()); });
  std::vector<std::jthread> readers(threads);
  for (std::jthread& reader : readers) {
    reader = std::jthread([&] {
      const std::vector<uint64_t> words(share, 1);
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
