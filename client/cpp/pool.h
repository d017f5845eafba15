// Reuse of blocks. A fresh page costs several times the copy that fills it.

#ifndef FANFOLD_CLIENT_CPP_POOL_H_
#define FANFOLD_CLIENT_CPP_POOL_H_

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "client/cpp/block.h"
#include "client/cpp/clock.h"

namespace fanfold::internal {

// Blocks are lent as shared pointers, which may outlive the pool. Thread-safe.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  // The limits cover the pooled blocks, lent and idle together.
  Pool(Block::Kind kind, size_t max_bytes, size_t max_blocks)
      : kind_(kind), max_bytes_(max_bytes), max_blocks_(max_blocks) {}

  // A block of at least `size` bytes, with any contents. Null if that would pass the limits.
  std::shared_ptr<Block> Take(size_t size);

  // A new block that is not pooled, and that the limits do not cover.
  std::shared_ptr<Block> Dedicate(size_t size);

  // The lent block that holds all of `bytes`, or null.
  std::shared_ptr<Block> Find(std::span<const std::byte> bytes);

  // Frees the blocks that have been idle since before `time`.
  void Trim(Clock::time_point time);

 private:
  struct Idle {
    std::unique_ptr<Block> block;
    Clock::time_point since;
  };

  std::shared_ptr<Block> Lend(std::unique_ptr<Block> block, bool pooled);
  void Return(std::unique_ptr<Block>& block, bool pooled);
  void Uncount(size_t size);

  const Block::Kind kind_;
  const size_t max_bytes_;
  const size_t max_blocks_;

  // Blocks are never destroyed under it: that waits for the server.
  std::mutex mutex_;
  std::list<Idle> idle_;  // The most recently used comes first.
  std::map<const std::byte*, std::weak_ptr<Block>> lent_;
  size_t bytes_ = 0;
  size_t blocks_ = 0;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_POOL_H_
