// Every build replays the fuzz targets' seeds, and the inputs in kept/, each of which once failed.

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "tests/fuzz/target.h"

namespace fanfold::fuzz {
namespace {

TEST(Replay, SeedsAreServed) {
  for (const Target* target : kTargets) {
    const std::vector<std::string> seeds = target->seeds();
    EXPECT_FALSE(seeds.empty()) << target->name;
    for (const std::string& seed : seeds)
      EXPECT_TRUE(target->run(seed)) << target->name << ":\n" << seed;
  }
}

// A file's extension names its target, which aborts on a broken promise.
TEST(Replay, KeptInputsBreakNoPromise) {
  for (const auto& entry : std::filesystem::directory_iterator(FANFOLD_KEPT_DIR)) {
    const std::string name = entry.path().extension().string().substr(1);
    const auto* target = std::ranges::find(kTargets, name, &Target::name);
    ASSERT_NE(target, std::end(kTargets)) << entry;
    std::cerr << entry.path().filename() << '\n';
    std::ifstream file(entry.path(), std::ios::binary);
    (*target)->run(std::string(std::istreambuf_iterator<char>(file), {}));
  }
}

// This input is generated, since it is too large to keep as a file.
TEST(Replay, ADeeplyNestedCheckpointHeaderIsRefused) {
  const std::string header = R"({"__metadata__": {"fanfold_format": "1", "x": )" +
                             std::string(100'000, '[') + std::string(100'000, ']') + "}}";
  const uint64_t length = header.size();
  EXPECT_FALSE(kCheckpointTarget.run(
      std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header));
}

}  // namespace
}  // namespace fanfold::fuzz
