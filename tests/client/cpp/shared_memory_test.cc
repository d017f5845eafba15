#include <fstream>
#include <sstream>

#include "tests/client/cpp/helpers.h"

namespace fanfold::test {
namespace {

bool LiesInSharedMemory(const Tensor& tensor) {
  const auto address = reinterpret_cast<uintptr_t>(tensor.bytes().data());
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::istringstream(line) >> std::hex >> begin >> dash >> end;
    if (begin <= address && address < end) return line.find("/memfd:") != std::string::npos;
  }
  return false;
}

class SharedMemory : public testing::Test {
 protected:
  Tensor SharedRamp(int64_t size) { return FillRamp(client_.SharedEmpty(DType::kFloat32, {size})); }

  ServerProcess server_{{"--memory-limit=64MiB"}};
  Client client_{server_.unix_socket()};
};

TEST_F(SharedMemory, TheServerWorksInPlaceWithNoOtherRegion) {
  const Tensor x = SharedRamp(kLarge);
  const Tensor y = SharedRamp(kLarge);
  client_.Run("mul", {x, 2}, {}, {.out = {y}});
  EXPECT_TRUE(IsRamp(y, kLarge, 0, 2));
  EXPECT_EQ(server_.MappedRegions(), 2);
}

TEST_F(SharedMemory, OutMayOverlapAnInputAtAnOffset) {
  const Tensor all = SharedRamp(kLarge + 1);
  client_.Run("add", {all.Slice(0, kLarge), 7}, {}, {.out = {all.Slice(1, kLarge + 1)}});
  EXPECT_TRUE(IsRamp(all.Slice(1, kLarge + 1), kLarge, 7));
}

TEST_F(SharedMemory, DroppingATensorReleasesItsRegion) {
  Tensor x = SharedRamp(1000);
  EXPECT_EQ(server_.MappedRegions(), 1);
  x = {};
  EXPECT_EQ(server_.MappedRegions(), 0);
}

TEST_F(SharedMemory, OrdinaryTensorsAreStagedThroughTheSameRegionsAndReturnedInPlace) {
  for (int i = 0; i < 10; ++i) {
    const Tensor y = client_.Run("add", {Ramp(kLarge), i});
    EXPECT_TRUE(IsRamp(y, kLarge, i));
    EXPECT_TRUE(LiesInSharedMemory(y));
  }
  EXPECT_EQ(server_.MappedRegions(), 2);
}

TEST_F(SharedMemory, TheSizeOfALargeResultIsLearned) {
  const auto spread = [&] {
    return client_.Run("add", {Ramp(1000, 0, 1000).Reshape({1000, 1}), Ramp(1000)});
  };
  EXPECT_TRUE(IsRamp(spread(), 1'000'000, 0));
  const Tensor second = spread();
  EXPECT_TRUE(IsRamp(second, 1'000'000, 0));
  EXPECT_TRUE(LiesInSharedMemory(second));
}

TEST_F(SharedMemory, KeptResultsDoNotUseUpTheServersMemory) {
  std::vector<Tensor> kept(40);
  for (int i = 0; i < 40; ++i) kept[i] = client_.Run("add", {Ramp(kLarge), i});
  for (int i = 0; i < 40; ++i) EXPECT_TRUE(IsRamp(kept[i], kLarge, i));
}

TEST_F(SharedMemory, ABufferServesARestartedServer) {
  const Tensor x = SharedRamp(kLarge);
  const Tensor y = SharedRamp(kLarge);
  client_.Run("neg", {Ramp(kLarge)});
  server_.Restart();
  client_.Run("add", {x, 1}, {}, {.out = {y}});
  EXPECT_TRUE(IsRamp(y, kLarge, 1));
  EXPECT_TRUE(IsRamp(client_.Run("add", {Ramp(kLarge), 2}), kLarge, 2));
  EXPECT_EQ(server_.MappedRegions(), 4);
}

TEST_F(SharedMemory, ToAnotherClientABufferIsAnOrdinaryTensor) {
  const Tensor x = SharedRamp(kLarge);
  Client(server_.tcp()).Run("add", {x, 1}, {}, {.out = {x}});
  EXPECT_TRUE(IsRamp(x, kLarge, 1));
}

TEST_F(SharedMemory, CanBeTurnedOff) {
  Client client(server_.unix_socket(), {.shared_memory = false});
  EXPECT_TRUE(IsRamp(client.Run("add", {Ramp(kLarge), 1}), kLarge, 1));
  EXPECT_EQ(server_.MappedRegions(), 0);
}

TEST_F(SharedMemory, RefusalsNameTheirCause) {
  EXPECT_FAILS(client_.SharedEmpty(DType::kInt8, {1 << 30}), kResourceExhausted, "--memory-limit");
  EXPECT_FAILS(Client(server_.tcp()).SharedEmpty(DType::kInt8, {1}), kFailedPrecondition, "unix:");
  EXPECT_FAILS(client_.Run("neg", {Ramp(4)}, {}, {.out = {SharedRamp(5)}}), kInvalidArgument,
               "[5]");
}

}  // namespace
}  // namespace fanfold::test
