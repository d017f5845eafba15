// What a fuzz target is made of. The fuzzer and the test that replays its inputs share them.

#ifndef FANFOLD_TESTS_FUZZ_TARGET_H_
#define FANFOLD_TESTS_FUZZ_TARGET_H_

#include <cstdlib>
#include <iostream>
#include <iterator>
#include <random>
#include <string>
#include <string_view>
#include <vector>

namespace fanfold::fuzz {

// The random choices of one mutation.
class Dice {
 public:
  using Scrambler = void (*)(std::string& bytes);

  Dice(unsigned seed, Scrambler scramble) : scramble_(scramble), engine_(seed) {}

  int Below(size_t count) { return static_cast<int>(engine_() % count); }
  bool OneIn(int count) { return Below(count) == 0; }

  template <typename Range>
  auto From(const Range& range) {
    return *std::next(std::begin(range), Below(std::size(range)));
  }
  template <typename T>
  T From(std::initializer_list<T> list) {
    return list.begin()[Below(list.size())];
  }

  // Returns an integer that is usually small, and otherwise next to a power of two.
  int64_t Integer() {
    if (!OneIn(4)) return Below(8) - (OneIn(6) ? 4 : 0);
    const uint64_t edge = (uint64_t{1} << Below(OneIn(2) ? 64 : 21)) + Below(3) - 1;
    return static_cast<int64_t>(OneIn(6) ? -edge : edge);
  }

  // Changes bytes with no regard to their format.
  void Scramble(std::string& bytes) const { scramble_(bytes); }

 private:
  Scrambler scramble_;
  std::minstd_rand engine_;
};

struct Target {
  std::string_view name;

  // Returns whether the input was served without an error, and aborts if a promise was broken.
  bool (*run)(std::string_view input);

  // Inputs that are served without an error.
  std::vector<std::string> (*seeds)();

  // `other` is empty, or another input to take parts from.
  void (*mutate)(std::string& input, std::string_view other, Dice& dice);
};

extern const Target kCheckpointTarget, kCompilerTarget, kCompressionTarget, kFileTarget,
    kLaneTarget, kNpyTarget, kRequestTarget, kStreamTarget;

inline constexpr const Target* kTargets[] = {
    &kCheckpointTarget, &kCompilerTarget, &kCompressionTarget, &kFileTarget,
    &kLaneTarget,       &kNpyTarget,      &kRequestTarget,     &kStreamTarget};

template <typename... Details>
void Require(bool kept, std::string_view promise, const Details&... details) {
  if (kept) return;
  ((std::cerr << "Broken promise: " << promise << '\n') << ... << details) << std::endl;
  std::abort();
}

}  // namespace fanfold::fuzz

#endif  // FANFOLD_TESTS_FUZZ_TARGET_H_
