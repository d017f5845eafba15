// fanfold-fuzz --TARGET [libFuzzer's arguments]. libFuzzer passes over what starts with two dashes.
// The target's seeds are written to the first corpus folder.

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "tests/fuzz/target.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace fanfold::fuzz {
namespace {

const Target* chosen = nullptr;

std::string_view View(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

void Scramble(std::string& bytes) {
  const size_t size = bytes.size();
  bytes.resize(size + 32);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
}

size_t Mutate(std::string_view input, std::string_view other, uint8_t* out, size_t room,
              unsigned seed) {
  std::string mutant(input);
  Dice dice(seed, Scramble);
  chosen->mutate(mutant, other, dice);
  if (mutant.size() > room) mutant = input;
  return mutant.copy(reinterpret_cast<char*>(out), room);
}

void WriteSeeds(const std::filesystem::path& folder) {
  int number = 0;
  for (const std::string& seed : chosen->seeds())
    std::ofstream(folder / ("seed-" + std::to_string(number++)), std::ios::binary) << seed;
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::vector<std::string_view> arguments(*argv + 1, *argv + *argc);
  for (const Target* target : kTargets) {
    if (std::ranges::count(arguments, "--" + std::string(target->name)) > 0) chosen = target;
  }
  if (chosen == nullptr) {
    std::cerr << "Name a target:";
    for (const Target* target : kTargets) std::cerr << " --" << target->name;
    std::cerr << '\n';
    std::exit(2);
  }
  const auto path =
      std::ranges::find_if(arguments, [](std::string_view word) { return !word.starts_with('-'); });
  if (path != arguments.end() && std::filesystem::is_directory(*path)) WriteSeeds(*path);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen->run(View(data, size));
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  return Mutate(View(data, size), {}, data, room, seed);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* data, size_t size, const uint8_t* other,
                                            size_t other_size, uint8_t* out, size_t room,
                                            unsigned seed) {
  return Mutate(View(data, size), View(other, other_size), out, room, seed);
}

}  // namespace fanfold::fuzz
