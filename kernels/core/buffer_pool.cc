#include "kernels/core/buffer_pool.h"

#include <malloc.h>
#include <sys/mman.h>

#include <bit>
#include <cstdlib>

#include "base/huge_pages.h"
#include "base/refusal.h"
#include "base/status.h"
#include "base/units.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif

namespace fanfold::kernels {
namespace {

constexpr int64_t kMinPooledBytes = 64 << 10;

// What AllocateInsteadOfIdle leaves idle. Without it, a small model's tensors of different sizes
// would free each other's buffers at every step, and each would pay for new pages.
constexpr int64_t kIdleBytesSpared = 32 << 20;

// Rounds up by at most 1/64, to whole pages of any size in use, so that near sizes share buffers.
int64_t SizeClass(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 64);
  return RoundUp(bytes, std::max<int64_t>(step, getpagesize()));
}

// Makes AddressSanitizer report any access to `block` beyond its first `usable` bytes.
void LimitAccess([[maybe_unused]] std::span<std::byte> block, [[maybe_unused]] int64_t usable) {
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  ASAN_UNPOISON_MEMORY_REGION(block.data(), usable);
  ASAN_POISON_MEMORY_REGION(block.data() + usable, block.size() - usable);
#endif
}

}  // namespace

BufferPool::Reservation& BufferPool::Reservation::operator=(Reservation&& other) noexcept {
  std::swap(pool_, other.pool_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

BufferPool::Reservation::~Reservation() {
  if (pool_ == nullptr) return;
  pool_->reserved_ -= bytes_;
  pool_->held_ -= bytes_;
}

BufferPool::~BufferPool() {
  while (UnmapOneIdle()) {
  }
}

absl::StatusOr<Buffer> BufferPool::Allocate(int64_t bytes) {
  if (bytes >= kMinPooledBytes) return AllocatePages(bytes, /*instead_of_idle=*/false);
  // glibc's aligned_alloc bypasses its per-thread cache, so this aligns by hand.
  const int64_t padded = bytes + kAlignment;
  FANFOLD_RETURN_IF_ERROR(Charge(padded));
  auto* block = new std::byte[padded];
  std::byte* aligned = block + -reinterpret_cast<uintptr_t>(block) % kAlignment;
  LimitAccess({block, aligned}, 0);
  LimitAccess({aligned, block + padded}, bytes);
  return Buffer(aligned, [this, block, padded](std::byte*) {
    delete[] block;
    held_ -= padded;
  });
}

absl::StatusOr<Buffer> BufferPool::AllocateInsteadOfIdle(int64_t bytes) {
  return bytes >= base::kHugePageBytes ? AllocatePages(bytes, /*instead_of_idle=*/true)
                                       : Allocate(bytes);
}

absl::StatusOr<Buffer> BufferPool::AllocatePages(int64_t bytes, bool instead_of_idle) {
  int64_t size = SizeClass(bytes);
  std::byte* pages = nullptr;
  {
    absl::MutexLock lock(&mutex_);
    // Among buffers of one size, the last was freed most recently, and is the likeliest to be
    // cached.
    if (auto fit = idle_.lower_bound(size); fit != idle_.end() && fit->first <= size + size / 8) {
      fit = std::prev(idle_.upper_bound(fit->first));
      std::tie(size, pages) = *fit;
      idle_.erase(fit);
      idle_bytes_ -= size;
    }
  }
  if (pages == nullptr) {
    for (const int64_t goal = std::max(idle_bytes_ - size, kIdleBytesSpared);
         instead_of_idle && idle_bytes_ > goal && UnmapOneIdle();) {
    }
    FANFOLD_RETURN_IF_ERROR(Charge(size));
    TrimHeap();
    pages = base::MapForHugePages(size);
    if (pages == nullptr) {
      held_ -= size;
      return base::OutOfMemory("the system refused ", base::FormatBytes(size),
                               "; --memory-limit is more than it can give");
    }
  }
  LimitAccess({pages, pages + size}, bytes);
  return Buffer(pages, [this, size](std::byte* freed) {
    LimitAccess({freed, freed + size}, 0);
    absl::MutexLock lock(&mutex_);
    idle_.emplace(size, freed);
    idle_bytes_ += size;
  });
}

absl::StatusOr<Tensor> BufferPool::AllocateTensor(DType dtype, Shape shape) {
  FANFOLD_ASSIGN_OR_RETURN(const int64_t bytes, base::CheckedByteCount(dtype, shape));
  FANFOLD_ASSIGN_OR_RETURN(Buffer data, Allocate(bytes));
  return Tensor{dtype, std::move(shape), std::move(data)};
}

absl::StatusOr<BufferPool::Reservation> BufferPool::Reserve(int64_t bytes) {
  FANFOLD_RETURN_IF_ERROR(Charge(bytes));
  if (const int64_t reserved = reserved_ += bytes; reserved > most_reserved_)
    most_reserved_ = reserved;
  TrimHeap();
  Reservation reservation;
  reservation.pool_ = this;
  reservation.bytes_ = bytes;
  return reservation;
}

absl::Status BufferPool::CheckRoom(int64_t bytes) const {
  return bytes <= limit_ - used_bytes() ? absl::OkStatus() : Refusal(bytes);
}

absl::Status BufferPool::Charge(int64_t bytes) {
  for (int64_t held = held_;;) {
    if (bytes <= limit_ - held) {
      if (held_.compare_exchange_weak(held, held + bytes)) return absl::OkStatus();
      continue;
    }
    FANFOLD_RETURN_IF_ERROR(CheckRoom(bytes));
    const bool freed = UnmapOneIdle();
    held = held_;
    if (!freed && bytes > limit_ - held) return Refusal(bytes);
  }
}

absl::Status BufferPool::Refusal(int64_t bytes) const {
  return base::OutOfMemory("needs ", base::FormatBytes(bytes), " of memory, with ",
                           base::FormatBytes(used_bytes()), " in use and a limit of ",
                           base::FormatBytes(limit_), "; --memory-limit raises it");
}

// Most reservations stand for memory from malloc, which stays resident when it is freed. So before
// their room in the budget is used again, malloc gives that memory back to the system.
void BufferPool::TrimHeap() {
  constexpr int64_t kMaxUntrimmedBytes = 32 << 20;
  const int64_t reserved = reserved_;
  if (most_reserved_ - reserved < kMaxUntrimmedBytes) return;
  most_reserved_ = reserved;
  malloc_trim(0);
}

bool BufferPool::UnmapOneIdle() {
  absl::MutexLock lock(&mutex_);
  if (idle_.empty()) return false;
  const auto [size, pages] = *idle_.rbegin();
  idle_.erase(std::prev(idle_.end()));
  LimitAccess({pages, pages + size}, size);
  munmap(pages, size);
  held_ -= size;
  idle_bytes_ -= size;
  return true;
}

}  // namespace fanfold::kernels
