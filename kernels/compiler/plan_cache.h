// Keeps the executables of recent programs, so that a program that is sent again is not compiled
// again.

#ifndef FANFOLD_KERNELS_COMPILER_PLAN_CACHE_H_
#define FANFOLD_KERNELS_COMPILER_PLAN_CACHE_H_

#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/compiler/plan_key.h"
#include "kernels/core/buffer_pool.h"
#include "kernels/core/device.h"
#include "kernels/core/program.h"

namespace fanfold::kernels {

// Thread-safe. The key is the program, its inputs' dtypes and shapes, and the values that the Plan
// says it assumed. When the estimated size passes the capacity, the least recently used entries are
// dropped. The newest one stays whatever its size.
//
// An executable that the capacity does not cover counts against `pool` for as long as it lives.
// That applies to one that is larger than the capacity, and to any that was dropped while a request
// still held it.
class PlanCache {
 public:
  PlanCache(const Device& device, BufferPool& pool, int64_t capacity_bytes = 48 << 20)
      : device_(device), pool_(pool), capacity_(capacity_bytes) {}

  // Returns null on a miss.
  std::shared_ptr<const Executable> Find(const ProgramKey& program, std::span<const Input> inputs);

  // Compiles the program, which can take seconds, and caches the result. Threads that add the same
  // program at once get the same executable, so that their requests can share a batch. Fails with
  // RESOURCE_EXHAUSTED if the pool has no room for it.
  absl::StatusOr<std::shared_ptr<const Executable>> Add(const Program& program,
                                                        std::span<const Input> inputs,
                                                        const CompilePoll& poll = {});

 private:
  // The pointers that Find and Add return share ownership of this.
  struct Cached {
    std::shared_ptr<const Executable> executable;
    int keys = 0;  // The number of entries that point to it.
    std::optional<BufferPool::Reservation> memory;
  };

  struct Entry {
    int64_t bytes() const { return cached->executable->bytes + program.size() + inputs.size(); }
    PlanKey key() const { return {program, program_hash, inputs}; }

    std::string program;
    size_t program_hash;
    std::string inputs;
    std::shared_ptr<Cached> cached;
  };
  using Entries = std::list<Entry>;

  std::shared_ptr<Cached> Touch(const PlanKey& key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Cached> Insert(const PlanKey& key, const std::shared_ptr<Cached>& cached)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Erase(Entries::iterator entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status FitCapacity(size_t kept) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CountAgainstPool(Cached& cached) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Device& device_;
  BufferPool& pool_;
  const int64_t capacity_;
  absl::Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);  // Most recent first.
  absl::flat_hash_map<PlanKey, Entries::iterator> by_key_ ABSL_GUARDED_BY(mutex_);
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_PLAN_CACHE_H_
