#include "client/cpp/memory/pool.h"

#include <algorithm>
#include <bit>

namespace fanfold::internal {
namespace {

// There are eight size classes to each doubling, so that similar requests share regions and waste
// at most 12.5%.
size_t SizeClass(size_t size) {
  const size_t step = std::max<size_t>(std::bit_floor(size) / 8, 4096);
  return (size + step - 1) / step * step;
}

}  // namespace

std::shared_ptr<Region> Pool::Take(size_t size) {
  size = SizeClass(size);
  if (size > max_bytes_) return nullptr;
  std::list<Idle> evicted;
  std::unique_lock lock(mutex_);
  const auto found =
      std::ranges::find(idle_, size, [](const Idle& idle) { return idle.region->bytes().size(); });
  if (found != idle_.end()) {
    std::unique_ptr<Region> region = std::move(found->region);
    idle_.erase(found);
    lock.unlock();
    return Lend(std::move(region), true);
  }
  while (bytes_ + size > max_bytes_ || regions_ == max_regions_) {
    if (idle_.empty()) return nullptr;
    Uncount(idle_.back().region->bytes().size());
    evicted.splice(evicted.end(), idle_, std::prev(idle_.end()));
  }
  auto region = std::make_unique<Region>(kind_, size);
  bytes_ += size;
  ++regions_;
  lock.unlock();
  region->UseHugePages();
  return Lend(std::move(region), true);
}

std::shared_ptr<Region> Pool::TakeUnpooled(size_t size) {
  return Lend(std::make_unique<Region>(kind_, size), false);
}

std::shared_ptr<Region> Pool::Find(std::span<const std::byte> bytes) {
  std::shared_ptr<Region> region;
  if (const std::lock_guard lock(mutex_); !lent_.empty()) {
    const auto after = lent_.upper_bound(bytes.data());
    if (after != lent_.begin()) region = std::prev(after)->second.lock();
  }
  if (region && bytes.data() + bytes.size() > region->bytes().data() + region->bytes().size()) {
    return nullptr;
  }
  return region;
}

void Pool::Trim(Clock::time_point time) {
  std::list<Idle> evicted;
  const std::lock_guard lock(mutex_);
  while (!idle_.empty() && idle_.back().since < time) {
    Uncount(idle_.back().region->bytes().size());
    evicted.splice(evicted.end(), idle_, std::prev(idle_.end()));
  }
}

std::shared_ptr<Region> Pool::Lend(std::unique_ptr<Region> region, bool pooled) {
  std::shared_ptr<Region> loan(region.release(), [pool = weak_from_this(), pooled](Region* lent) {
    std::unique_ptr<Region> returned(lent);
    if (const auto alive = pool.lock()) alive->Return(returned, pooled);
  });
  const std::lock_guard lock(mutex_);
  lent_[loan->bytes().data()] = loan;
  return loan;
}

void Pool::Return(std::unique_ptr<Region>& region, bool pooled) {
  const std::lock_guard lock(mutex_);
  lent_.erase(region->bytes().data());
  if (!pooled) return;
  if (region->retired()) return Uncount(region->bytes().size());
  idle_.push_front({std::move(region), Clock::now()});
}

void Pool::Uncount(size_t size) {
  bytes_ -= size;
  --regions_;
}

}  // namespace fanfold::internal
