// All-reduces of ordinary memory through the shared-memory pipe.

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <sstream>

#include "tests/client/cpp/ranks.h"

namespace fanfold::test {
namespace {

constexpr size_t kSlotBytes = 1 << 20;

// Elements of a float32 tensor that goes through the pipe, in 5 stripes of which the last is short.
// The odd count makes each round start at another slot than the one before.
constexpr int64_t kPiped = 1'100'003;

// How many of this process's pipes hold the last stripe of a result. A pipe is a shared mapping of
// two slots, and the server leaves a stripe's result in its slot.
int PipesThatCarried(const Tensor& result) {
  const std::span<const std::byte> bytes = result.bytes();
  const auto stripe = bytes.subspan((bytes.size() - 1) / kSlotBytes * kSlotBytes);
  int count = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::istringstream(line) >> std::hex >> begin >> dash >> end;
    if (line.find("/memfd:") == std::string::npos || end - begin != 2 * kSlotBytes) continue;
    for (uintptr_t slot = begin; slot < end; slot += kSlotBytes) {
      if (std::memcmp(reinterpret_cast<void*>(slot), stripe.data(), stripe.size()) == 0) ++count;
    }
  }
  return count;
}

Future SubmitInPlace(Job& job, const Tensor& tensor) {
  return job.SubmitAllReduce(tensor, {.out = {tensor}});
}

// A float32 tensor of kPiped elements. A thread that writes its last page stalls until Release.
class StallingOutput {
 public:
  StallingOutput() : tensor_(Tensor::Wrap(DType::kFloat32, {kPiped}, memory_, nullptr)) {
    released_ = false;
    struct sigaction action = {};
    action.sa_handler = [](int /*signal*/) {
      while (!released_) usleep(1000);
    };
    sigaction(SIGSEGV, &action, &previous_action_);
    const size_t page = getpagesize();
    mprotect(static_cast<std::byte*>(memory_) + (kBytes - 1) / page * page, page, PROT_NONE);
  }

  ~StallingOutput() {
    sigaction(SIGSEGV, &previous_action_, nullptr);
    munmap(memory_, kBytes);
  }

  const Tensor& tensor() const { return tensor_; }

  void Release() {
    mprotect(memory_, kBytes, PROT_READ | PROT_WRITE);
    released_ = true;
  }

 private:
  static constexpr size_t kBytes = kPiped * sizeof(float);
  static inline std::atomic<bool> released_ = false;

  void* const memory_ =
      mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const Tensor tensor_;
  struct sigaction previous_action_ = {};
};

class Pipe : public ::testing::Test {
 protected:
  ServerProcess server_;
};

TEST_F(Pipe, CarriesABlockingAllReduceIntoOutOrInPlace) {
  Ranks ranks(server_.unix_socket(), 2);
  const Tensor sum = SumOfNoise(kPiped, 2);
  ranks.Together([&](Job& job, int rank) {
    const Tensor out = Ramp(kPiped);
    job.AllReduce(Noise(kPiped, rank), {.out = {out}});
    EXPECT_TRUE(SameBits(out, sum));
  });
  EXPECT_EQ(PipesThatCarried(sum), 2);

  ranks.Together([](Job& job, int rank) {
    const Tensor x = Ramp(kPiped, rank);
    job.AllReduce(x, {.out = {x}});
    EXPECT_TRUE(IsRamp(x, kPiped, 1, 2));
  });
  EXPECT_EQ(PipesThatCarried(Ramp(kPiped, 1, 2)), 2);
  EXPECT_EQ(server_.MappedRegions(), 2);
}

TEST_F(Pipe, CarriesARoundWithoutOutOnlyIfItIsTooLargeToStage) {
  const ServerProcess server({"--memory-limit=64MiB"});
  Ranks ranks(server.unix_socket(), 1);
  for (const int64_t size : {kPiped, 4 * kPiped}) {
    const Tensor result = ranks[0].AllReduce(Ramp(size, 3));
    EXPECT_TRUE(IsRamp(result, size, 3));
    EXPECT_EQ(PipesThatCarried(result), size == kPiped ? 0 : 1);
  }
}

TEST_F(Pipe, CarriesNamedTensorsBesideARankThatUsesTcp) {
  Ranks ranks({server_.unix_socket(), server_.tcp()});
  ranks.Together([](Job& job, int rank) {
    const Tensor w = Ramp(kPiped, rank);
    const Tensor empty = Ramp(0);
    const Tensor count({}, std::vector<int64_t>{rank + 1});
    const Result result =
        job.AllReduce({{"w", w}, {"empty", empty}, {"count", count}}, {.out = {w, empty, count}});
    EXPECT_TRUE(IsRamp(result["w"], kPiped, 1, 2));
    EXPECT_EQ(result["empty"].size(), 0);
    EXPECT_THAT(Values(result["count"]), ElementsAre(3));
  });
  EXPECT_EQ(PipesThatCarried(Ramp(kPiped, 1, 2)), 1);
}

TEST_F(Pipe, CarriesRoundsInFlightAmongSmallerOnes) {
  // Each size takes another route: the pipe, the message, and a staging region.
  const std::vector<int64_t> sizes = {kPiped, 4, kPiped, kPiped, kLarge, 4, kPiped};
  Ranks ranks(server_.unix_socket(), 2);
  std::vector<Future> futures;
  for (int rank = 0; rank < 2; ++rank) {
    for (size_t i = 0; i < sizes.size(); ++i) {
      futures.push_back(SubmitInPlace(ranks[rank], Ramp(sizes[i], i + rank)));
    }
  }
  for (size_t i = 0; i < futures.size(); ++i) {
    const size_t round = i % sizes.size();
    EXPECT_TRUE(IsRamp(futures[i].Get(), sizes[round], 2 * round + 1, 2)) << i;
  }
  EXPECT_EQ(PipesThatCarried(futures.back().Get()), 2);
}

// Rank 0 has the results of three rounds, while the copy of the first one's last stripe is stalled.
class PipeWithAStalledCopy : public Pipe {
 protected:
  PipeWithAStalledCopy() {
    futures_ = {ranks_[0].SubmitAllReduce(Ramp(kPiped), {.out = {out_.tensor()}}),
                ranks_[0].SubmitAllReduce(Ramp(4)), ranks_[0].SubmitBarrier()};
    for (size_t i = 0; i < futures_.size(); ++i) {
      futures_[i].OnDone([this, i](const Future&) { order_.push_back(i); });
    }
    ranks_[1].AllReduce(Ramp(kPiped, 1));
    ranks_[1].AllReduce(Ramp(4, 1));
    ranks_[1].Barrier();
    EXPECT_FALSE(futures_.back().WaitFor(milliseconds(200)));
  }

  void ExpectTheRoundsToSucceedInOrder() {
    out_.Release();
    futures_.back().Get();
    EXPECT_TRUE(IsRamp(out_.tensor(), kPiped, 1, 2));
    EXPECT_TRUE(IsRamp(futures_[1].Get(), 4, 1, 2));
    EXPECT_EQ(futures_[0].error(), nullptr);
    ranks_[0].Leave();
    EXPECT_THAT(order_, ElementsAre(0, 1, 2));
  }

  StallingOutput out_;
  std::vector<size_t> order_;
  Ranks ranks_{server_.unix_socket(), 2};
  std::vector<Future> futures_;
};

TEST_F(PipeWithAStalledCopy, LaterRoundsWaitForIt) { ExpectTheRoundsToSucceedInOrder(); }

TEST_F(PipeWithAStalledCopy, ARankThatLeavesFailsOnlyTheRoundsThatItMissed) {
  const Future missed = SubmitInPlace(ranks_[0], Ramp(kPiped));
  ranks_[1].Leave();
  EXPECT_FALSE(missed.WaitFor(milliseconds(200)));
  ExpectTheRoundsToSucceedInOrder();
  EXPECT_FAILS(missed.Get(), kAborted, "rank 1");
}

TEST_F(PipeWithAStalledCopy, ALostServerSparesTheRoundsThatItHadAnswered) {
  server_.Kill();
  EXPECT_FALSE(futures_.back().WaitFor(milliseconds(200)));
  ExpectTheRoundsToSucceedInOrder();
}

TEST_F(Pipe, IsNotUsedForSharedTensorsOrManySmallOnes) {
  Ranks ranks(server_.unix_socket(), 1);
  const Tensor shared = FillRamp(ranks.clients[0].SharedEmpty(DType::kFloat32, {kPiped}), 5);
  ranks[0].AllReduce(shared, {.out = {shared}});
  EXPECT_EQ(server_.MappedRegions(), 1);

  std::vector<Tensors::Named> small;
  std::vector<Tensor> out;
  for (int i = 100; i < 200; ++i) {
    out.push_back(Ramp(16'000, i));
    small.emplace_back(std::to_string(i), out.back());
  }
  const Tensor last = ranks[0].AllReduce(small, {.out = out})["199"];
  EXPECT_TRUE(IsRamp(last, 16'000, 199));
  EXPECT_EQ(PipesThatCarried(last), 0);
}

TEST_F(Pipe, ARankLostMidwayFailsTheRoundsThatRemainAndLeavesTheirTensorsAlone) {
  constexpr int kRounds = 6;
  Ranks ranks(server_.unix_socket(), 2);
  std::vector<Tensor> tensors;
  std::vector<Future> futures;
  for (int i = 0; i < kRounds; ++i) {
    tensors.push_back(Ramp(kPiped, i));
    futures.push_back(SubmitInPlace(ranks[0], tensors[i]));
  }
  // Rank 1 goes while its rounds are under way, and never starts the last.
  std::vector<Tensor> zeros(kRounds - 1);
  for (Tensor& tensor : zeros) tensor = Ramp(kPiped, 0, 0);
  for (const Tensor& tensor : zeros) SubmitInPlace(ranks[1], tensor);
  futures[0].Get();
  ranks.clients.pop_back();

  for (int i = 0; i < kRounds; ++i) {
    if (futures[i].error() == nullptr) {
      EXPECT_TRUE(IsRamp(tensors[i], kPiped, i)) << i;
    } else {
      EXPECT_FAILS(futures[i].Get(), kAborted, "rank 1");
    }
    FillRamp(tensors[i], -1, 0);
  }
  EXPECT_NE(futures.back().error(), nullptr);
  ranks[0].Leave();
  for (const Tensor& tensor : tensors) EXPECT_TRUE(IsRamp(tensor, kPiped, -1, 0));
}

TEST_F(Pipe, ARoundThatWaitsInThePipeCanBeCancelled) {
  Ranks ranks(server_.unix_socket(), 3);
  const Future own = SubmitInPlace(ranks[0], Ramp(kPiped));
  const Future other = SubmitInPlace(ranks[1], Ramp(kPiped));
  EXPECT_FALSE(own.WaitFor(milliseconds(20)));
  own.Cancel();
  EXPECT_FAILS(own.Get(), kCancelled, "cancelled");
  EXPECT_FAILS(other.Get(), kAborted, "cancelled");
}

TEST_F(Pipe, ALostServerFailsARoundThatWaitsInThePipe) {
  Ranks ranks(server_.unix_socket(), 2);
  const Future waiting = SubmitInPlace(ranks[0], Ramp(kPiped));
  EXPECT_FALSE(waiting.WaitFor(milliseconds(20)));
  server_.Kill();
  EXPECT_FAILS(waiting.Get(), kUnavailable, "lost the connection");
}

TEST_F(Pipe, ARoundUsesTheSocketIfTheServerCannotTakeThePipe) {
  Ranks ranks(server_.unix_socket(), 1);
  const std::string path = server_.unix_socket().substr(std::strlen("unix:"));
  ASSERT_EQ(unlink((path + ".shm").c_str()), 0);
  EXPECT_TRUE(IsRamp(SubmitInPlace(ranks[0], Ramp(kPiped)).Get(), kPiped, 0));
  EXPECT_EQ(server_.MappedRegions(), 0);
}

TEST_F(Pipe, AServerThatIsSlowToTakeThePipeHoldsUpNoOtherCall) {
  Client client(server_.unix_socket(), {.connect_timeout = seconds(30)});
  Job job = client.Join("j", {.rank = 0, .world_size = 2});
  const Future barrier = job.SubmitBarrier();
  server_.Pause();
  auto attaching = std::async(std::launch::async, [&] { return SubmitInPlace(job, Ramp(kPiped)); });
  EXPECT_EQ(attaching.wait_for(milliseconds(200)), std::future_status::timeout);

  const auto start = std::chrono::steady_clock::now();
  barrier.Cancel();
  EXPECT_FAILS(client.Run("neg", {1}, {}, {.timeout = milliseconds(50)}), kDeadlineExceeded, "");
  EXPECT_LT(std::chrono::steady_clock::now() - start, seconds(15));
  server_.Resume();
  EXPECT_FAILS(attaching.get().Get(), kCancelled, "cancelled");
}

}  // namespace
}  // namespace fanfold::test
