#include "kernels/cuda/codegen/cubin_cache.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "base/status.h"
#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {
namespace {

class Cubins : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(directory_); }

  static std::string Source(int number) {
    return base::Cat("extern \"C\" __global__ void k(int* out) { *out = ", number, "; }");
  }

  // How many compilations a new cache over the directory needs, to give `expected`.
  int64_t CompilationsFor(const std::string& expected) const {
    cuda::CubinCache cache({90, directory_});
    EXPECT_EQ(OrThrow(cache.Get(Source(1))), expected);
    return cache.compilations();
  }

  std::vector<std::filesystem::path> Files() const {
    return {std::filesystem::directory_iterator(directory_), {}};
  }

  const std::filesystem::path directory_ = base::Cat(testing::TempDir(), "cubins-", getpid());
};

TEST_F(Cubins, AreCompiledOnceForManyCallers) {
  cuda::CubinCache cache({90});
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers)
    caller = std::jthread([&] { EXPECT_TRUE(cache.Get(Source(1)).ok()); });
  callers.clear();
  EXPECT_EQ(cache.compilations(), 1);
  EXPECT_NE(OrThrow(cache.Get(Source(2))), OrThrow(cache.Get(Source(1))));
}

TEST_F(Cubins, AreReadFromDiskForTheSameArchitectureOnly) {
  const std::string cubin = OrThrow(cuda::CubinCache({90, directory_}).Get(Source(1)));
  EXPECT_NE(OrThrow(cuda::CubinCache({80, directory_}).Get(Source(1))), cubin);
  EXPECT_EQ(CompilationsFor(cubin), 0);
}

TEST_F(Cubins, AreCompiledAgainWhenTheirFileIsDamaged) {
  const std::string cubin = OrThrow(cuda::CubinCache({90, directory_}).Get(Source(1)));
  const std::filesystem::path file = Files().at(0);
  std::fstream(file).seekp(-100, std::ios::end) << "damage";
  EXPECT_EQ(CompilationsFor(cubin), 1);
  std::filesystem::resize_file(file, 500);
  EXPECT_EQ(CompilationsFor(cubin), 1);
  EXPECT_EQ(CompilationsFor(cubin), 0);
}

TEST_F(Cubins, NeedNoUsableDirectory) {
  std::ofstream(directory_) << "a file";
  EXPECT_TRUE(cuda::CubinCache({90, directory_}).Get(Source(1)).ok());
}

TEST_F(Cubins, StayWithinTheirLimitsAndLeaveOtherFilesAlone) {
  std::filesystem::create_directories(directory_);
  std::ofstream(directory_ / "other") << "kept";
  cuda::CubinCache cache({90, directory_, 1, 2});
  for (int number : {1, 2, 3, 1}) EXPECT_TRUE(cache.Get(Source(number)).ok());
  EXPECT_EQ(cache.compilations(), 4);
  EXPECT_EQ(Files().size(), 3);
  EXPECT_TRUE(std::filesystem::exists(directory_ / "other"));
}

TEST_F(Cubins, DoNotRememberAFailure) {
  cuda::CubinCache cache({90});
  EXPECT_FALSE(cache.Get("?").ok());
  EXPECT_FALSE(cache.Get("?").ok());
  EXPECT_EQ(cache.compilations(), 2);
}

}  // namespace
}  // namespace fanfold::kernels::test
