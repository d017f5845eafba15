#include "client/cpp/pool.h"

#include <algorithm>
#include <bit>

namespace fanfold::internal {
namespace {

// Eight sizes to each doubling, so that similar requests share blocks and waste at most 12.5%.
size_t SizeClass(size_t size) {
  const size_t step = std::max<size_t>(std::bit_floor(size) / 8, 4096);
  return (size + step - 1) / step * step;
}

}  // namespace

std::shared_ptr<Block> Pool::Take(size_t size) {
  size = SizeClass(size);
  if (size > max_bytes_) return nullptr;
  std::list<Idle> evicted;
  std::unique_lock lock(mutex_);
  const auto found =
      std::ranges::find(idle_, size, [](const Idle& idle) { return idle.block->bytes().size(); });
  if (found != idle_.end()) {
    std::unique_ptr<Block> block = std::move(found->block);
    idle_.erase(found);
    lock.unlock();
    return Lend(std::move(block), true);
  }
  while (bytes_ + size > max_bytes_ || blocks_ == max_blocks_) {
    if (idle_.empty()) return nullptr;
    Uncount(idle_.back().block->bytes().size());
    evicted.splice(evicted.end(), idle_, std::prev(idle_.end()));
  }
  auto block = std::make_unique<Block>(kind_, size);
  bytes_ += size;
  ++blocks_;
  lock.unlock();
  block->UseHugePages();
  return Lend(std::move(block), true);
}

std::shared_ptr<Block> Pool::Dedicate(size_t size) {
  return Lend(std::make_unique<Block>(kind_, size), false);
}

std::shared_ptr<Block> Pool::Find(std::span<const std::byte> bytes) {
  std::shared_ptr<Block> block;
  if (const std::lock_guard lock(mutex_); !lent_.empty()) {
    const auto after = lent_.upper_bound(bytes.data());
    if (after != lent_.begin()) block = std::prev(after)->second.lock();
  }
  if (block && bytes.data() + bytes.size() > block->bytes().data() + block->bytes().size()) {
    return nullptr;
  }
  return block;
}

void Pool::Trim(Clock::time_point time) {
  std::list<Idle> evicted;
  const std::lock_guard lock(mutex_);
  while (!idle_.empty() && idle_.back().since < time) {
    Uncount(idle_.back().block->bytes().size());
    evicted.splice(evicted.end(), idle_, std::prev(idle_.end()));
  }
}

std::shared_ptr<Block> Pool::Lend(std::unique_ptr<Block> block, bool pooled) {
  std::shared_ptr<Block> loan(block.release(), [pool = weak_from_this(), pooled](Block* lent) {
    std::unique_ptr<Block> returned(lent);
    if (const auto alive = pool.lock()) alive->Return(returned, pooled);
  });
  const std::lock_guard lock(mutex_);
  lent_[loan->bytes().data()] = loan;
  return loan;
}

void Pool::Return(std::unique_ptr<Block>& block, bool pooled) {
  const std::lock_guard lock(mutex_);
  lent_.erase(block->bytes().data());
  if (!pooled) return;
  if (block->retired()) return Uncount(block->bytes().size());
  idle_.push_front({std::move(block), Clock::now()});
}

void Pool::Uncount(size_t size) {
  bytes_ -= size;
  --blocks_;
}

}  // namespace fanfold::internal
