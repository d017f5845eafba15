// Reuse of regions. A fresh page costs several times the copy that fills it.

#ifndef FANFOLD_CLIENT_CPP_MEMORY_POOL_H_
#define FANFOLD_CLIENT_CPP_MEMORY_POOL_H_

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "client/cpp/clock.h"
#include "client/cpp/memory/region.h"

namespace fanfold::internal {

// Regions are lent as shared pointers, which may outlive the pool. Thread-safe.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  // The limits cover the pooled regions, lent and idle together.
  Pool(Region::Kind kind, size_t max_bytes, size_t max_regions)
      : kind_(kind), max_bytes_(max_bytes), max_regions_(max_regions) {}

  // A region of at least `size` bytes, with any contents. Null if that would pass the limits.
  std::shared_ptr<Region> Take(size_t size);

  // A new region that is not pooled, and that the limits do not cover.
  std::shared_ptr<Region> TakeUnpooled(size_t size);

  // The lent region that holds all of `bytes`, or null.
  std::shared_ptr<Region> Find(std::span<const std::byte> bytes);

  // Frees the regions that have been idle since before `time`.
  void Trim(Clock::time_point time);

 private:
  struct Idle {
    std::unique_ptr<Region> region;
    Clock::time_point since;
  };

  std::shared_ptr<Region> Lend(std::unique_ptr<Region> region, bool pooled);
  void Return(std::unique_ptr<Region>& region, bool pooled);
  void Uncount(size_t size);

  const Region::Kind kind_;
  const size_t max_bytes_;
  const size_t max_regions_;

  // No region is destroyed while this is held, since a region's destructor waits for the server.
  std::mutex mutex_;
  std::list<Idle> idle_;  // The most recently used comes first.
  std::map<const std::byte*, std::weak_ptr<Region>> lent_;
  size_t bytes_ = 0;
  size_t regions_ = 0;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_MEMORY_POOL_H_
