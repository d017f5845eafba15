// swapcontext makes a system call at every switch, so it only starts each fiber, and longjmp does
// the rest. The fortified longjmp would refuse to change stacks.
#undef _FORTIFY_SOURCE

#include "tests/kernels/cuda/host_grid.h"

#include <ucontext.h>

#include <array>
#include <csetjmp>
#include <memory>
#include <mutex>
#include <random>

#include "base/status.h"
#include "kernels/cuda/codegen/lower.h"

namespace fanfold::kernels::test {
namespace {

constexpr unsigned kWarpSize = 32;
constexpr unsigned kWarps = cuda::kBlockThreads / kWarpSize;
constexpr size_t kStackBytes = 128 << 10;

struct Fiber {
  enum class State : uint8_t { kEnded, kAtBarrier, kAtShuffle };

  std::jmp_buf resume;
  std::unique_ptr<std::byte[]> stack;
  State state = State::kEnded;
  const void* site = nullptr;  // Of a barrier.
  unsigned mask = 0, distance = 0;
  uint64_t sent = 0, received = 0;
};

// Each warp runs as far as it can before the next starts, which is as far apart as a card's may
// get.
class Grid {
 public:
  static Grid& Get() {
    static Grid& grid = *new Grid;
    return grid;
  }

  absl::Status Run(HostEntry entry, uint32_t blocks, const void* parameter) {
    const std::lock_guard lock(mutex_);
    entry_ = entry;
    parameter_ = parameter;
    current_.grid.x = blocks;
    const bool backward = random_() % 2 == 0;
    for (uint32_t i = 0; i < blocks; ++i) {
      current_.block.x = backward ? blocks - 1 - i : i;
      if (const char* problem = RunBlock())
        return absl::InternalError(base::Cat("in block ", current_.block.x, ", ", problem));
    }
    return absl::OkStatus();
  }

 private:
  const char* RunBlock() {
    for (unsigned thread = 0; thread < fibers_.size(); ++thread) {
      // A block that went wrong leaves its fibers inside a kernel.
      if (!fibers_[thread].stack || fibers_[thread].state != Fiber::State::kEnded) Start(thread);
    }
    do {
      const unsigned order = random_();
      for (unsigned warp = 0; warp < kWarps; ++warp) {
        if (!RunWarp((warp ^ order) % kWarps * kWarpSize, order / kWarps))
          return "not all threads of a warp made the same shuffle";
      }
      for (const Fiber& fiber : fibers_) {
        if (fiber.state != fibers_[0].state || fiber.site != fibers_[0].site)
          return "not all threads reached the same barrier";
      }
    } while (fibers_[0].state == Fiber::State::kAtBarrier);
    return nullptr;
  }

  // Up to a barrier or the end.
  bool RunWarp(unsigned first, unsigned order) {
    Fiber* const warp = &fibers_[first];
    while (true) {
      unsigned shuffling = 0;
      for (unsigned i = 0; i < kWarpSize; ++i) {
        const unsigned lane = (i ^ order) % kWarpSize;
        Resume(first + lane);
        shuffling += warp[lane].state == Fiber::State::kAtShuffle ? 1 : 0;
      }
      if (shuffling != kWarpSize) return shuffling == 0;
      for (unsigned lane = 0; lane < kWarpSize; ++lane) {
        const unsigned distance = warp[lane].distance;
        if (warp[lane].mask != ~0U || distance != warp[0].distance || distance >= kWarpSize)
          return false;
        warp[lane].received = warp[lane ^ distance].sent;
      }
    }
  }

  void Start(unsigned thread) {
    Fiber& fiber = fibers_[thread];
    if (!fiber.stack) fiber.stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
    ucontext_t context;
    getcontext(&context);
    // Staggered, so that the stacks do not all share a few cache sets.
    context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes - 192 * thread};
    makecontext(&context, Main, 0);
    current_.thread.x = thread;
    if (_setjmp(scheduler_) == 0) setcontext(&context);
  }

  void Resume(unsigned thread) {
    current_.thread.x = thread;
    if (_setjmp(scheduler_) == 0) _longjmp(fibers_[thread].resume, 1);
  }

  static Fiber& Running() { return Get().fibers_[Get().current_.thread.x]; }

  static void Pause(Fiber::State state, const void* site = nullptr) {
    Running().state = state;
    Running().site = site;
    if (_setjmp(Running().resume) == 0) _longjmp(Get().scheduler_, 1);
  }

  static void Main() {
    while (true) {
      Pause(Fiber::State::kEnded);
      Get().entry_(&Get().current_, Get().parameter_);
    }
  }

  static void Barrier() { Pause(Fiber::State::kAtBarrier, __builtin_return_address(0)); }

  static uint64_t Shuffle(unsigned mask, uint64_t value, unsigned distance) {
    Fiber& fiber = Running();
    fiber.mask = mask;
    fiber.sent = value;
    fiber.distance = distance;
    Pause(Fiber::State::kAtShuffle);
    return fiber.received;
  }

  std::mutex mutex_;
  std::mt19937 random_;
  std::array<Fiber, cuda::kBlockThreads> fibers_;
  std::jmp_buf scheduler_;
  HostThread current_ = {.barrier = Barrier, .shuffle = Shuffle};
  HostEntry entry_ = nullptr;
  const void* parameter_ = nullptr;
};

}  // namespace

absl::Status RunGrid(HostEntry entry, uint32_t blocks, const void* parameter) {
  return Grid::Get().Run(entry, blocks, parameter);
}

}  // namespace fanfold::kernels::test
