#include "kernels/core/buffer_pool.h"

#include <gmock/gmock.h>

#include <random>
#include <thread>

#include "base/refusal.h"
#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {
namespace {

constexpr int64_t kMiB = 1 << 20;

TEST(BufferPool, GivesAlignedBytesAndCountsThemUntilTheLastShareGoes) {
  BufferPool pool(64 * kMiB);
  for (int64_t bytes : {0L, 1L, 1000L, 65'535L, 65'536L, 3 * kMiB + 1}) {
    Buffer buffer = OrThrow(pool.Allocate(bytes));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.get()) % BufferPool::kAlignment, 0);
    std::fill_n(buffer.get(), bytes, std::byte{1});
    Buffer share = std::exchange(buffer, nullptr);
    EXPECT_GE(pool.used_bytes(), bytes);
    EXPECT_LE(pool.used_bytes(), bytes + bytes / 64 + (64 << 10));
    share.reset();
    EXPECT_EQ(pool.used_bytes(), 0);
  }
}

TEST(BufferPool, ReusesALargeBufferOnlyForANearSize) {
  BufferPool pool(64 * kMiB);
  const std::byte* first = OrThrow(pool.Allocate(8 * kMiB)).get();
  EXPECT_EQ(pool.idle_bytes(), 8 * kMiB);
  EXPECT_NE(OrThrow(pool.Allocate(kMiB)).get(), first);
  const Buffer again = OrThrow(pool.Allocate(8 * kMiB - 100'000));
  EXPECT_EQ(again.get(), first);
  EXPECT_NE(OrThrow(pool.Allocate(8 * kMiB)).get(), first);
}

TEST(BufferPool, IdleBuffersGiveWay) {
  BufferPool pool(16 * kMiB);
  OrThrow(pool.Allocate(10 * kMiB));
  EXPECT_TRUE(pool.CheckRoom(16 * kMiB).ok());
  EXPECT_TRUE(pool.Allocate(16 * kMiB).ok());
  EXPECT_TRUE(pool.Reserve(16 * kMiB).ok());
  EXPECT_EQ(pool.idle_bytes(), 0);
}

TEST(BufferPool, NewPagesTakeThePlaceOfIdleOnesOnlyWhenMuchIsIdle) {
  BufferPool pool(256 * kMiB);
  OrThrow(pool.AllocateInsteadOfIdle(4 * kMiB));
  OrThrow(pool.AllocateInsteadOfIdle(8 * kMiB));
  OrThrow(pool.AllocateInsteadOfIdle(64 * kMiB));
  EXPECT_EQ(pool.idle_bytes(), (4 + 8 + 64) * kMiB);
  OrThrow(pool.AllocateInsteadOfIdle(48 * kMiB));
  EXPECT_EQ(pool.idle_bytes(), (4 + 8 + 48) * kMiB);
}

TEST(BufferPool, RefusesPastItsLimitAndSaysHowToRaiseIt) {
  BufferPool pool(16 * kMiB);
  BufferPool::Reservation held = OrThrow(pool.Reserve(12 * kMiB));
  const absl::Status refusal = base::OutOfMemory(
      "needs 8 MiB of memory, with 12 MiB in use and a limit of 16 MiB; --memory-limit raises it");
  EXPECT_EQ(pool.Allocate(8 * kMiB).status(), refusal);
  EXPECT_EQ(pool.Reserve(8 * kMiB).status(), refusal);
  EXPECT_EQ(pool.CheckRoom(8 * kMiB), refusal);
  EXPECT_TRUE(absl::IsResourceExhausted(pool.Allocate(kTooManyBytes).status()));
  EXPECT_TRUE(absl::IsInvalidArgument(pool.AllocateTensor(kF32, {-1, 4}).status()));
  held = BufferPool::Reservation();
  EXPECT_EQ(pool.used_bytes(), 0);
  EXPECT_EQ(OrThrow(pool.AllocateTensor(kF64, {1024, 1024})).byte_count(), 8 * kMiB);
}

TEST(BufferPool, ReportsALimitThatTheSystemCannotMeet) {
  BufferPool pool(kTooManyBytes);
  EXPECT_THAT(pool.Allocate(int64_t{1} << 59).status().ToString(),
              testing::StartsWith("RESOURCE_EXHAUSTED: the system refused 512 PiB"));
  EXPECT_EQ(pool.used_bytes(), 0);
}

// Four buffers of at most 1 MiB always fit, whatever is idle.
TEST(BufferPool, ThreadsNeverShareABufferOrMeetAFalseRefusal) {
  BufferPool pool(5 * kMiB);
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int id = 1; id <= 4; ++id) {
    threads.emplace_back([&pool, id] {
      std::minstd_rand random(id);
      const auto mark = static_cast<std::byte>(id);
      for (int i = 0; i < 2000; ++i) {
        const absl::StatusOr<Buffer> buffer = pool.Allocate(1 + random() % kMiB);
        ASSERT_EQ(buffer.status(), absl::OkStatus());
        **buffer = mark;
        std::this_thread::yield();
        ASSERT_EQ(**buffer, mark);
      }
    });
  }
  threads.clear();
  EXPECT_EQ(pool.used_bytes(), 0);
  EXPECT_LE(pool.idle_bytes(), pool.limit_bytes());
}

}  // namespace
}  // namespace fanfold::kernels::test
