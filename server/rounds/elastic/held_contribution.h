// A contribution as it arrived, in memory or in a spill file.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_HELD_CONTRIBUTION_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_HELD_CONTRIBUTION_H_

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "server/rounds/core/contribution.h"
#include "server/rounds/core/job_context.h"
#include "server/store/spill_file.h"

namespace fanfold::server {

// Counts the bytes of one job's contributions that are in memory. Thread-safe.
using ContributionMemory = std::atomic<int64_t>;

// A copy shares the bytes.
struct HeldContribution {
  // Some bytes of one tensor. Those of a spill file are read into memory from the pool.
  absl::StatusOr<kernels::Buffer> Read(size_t item, int64_t offset, int64_t length,
                                       kernels::BufferPool& pool) const;

  // Gives every tensor its data, as weights need.
  absl::Status ReadIntoMemory(kernels::BufferPool& pool);

  // A tensor has no data if it is in the file, where it starts at its entry of `offsets`.
  Contribution contribution;
  std::shared_ptr<const SpillFile> file;
  std::vector<int64_t> offsets;

  std::shared_ptr<void> memory_share;  // Of the job's ContributionMemory.
  std::optional<long double> norm;     // Of a step's deltas, unless their weight is 0.
  Clock::time_point arrival;           // When it was whole.
};

// What a contribution must leave to its round.
struct HoldLimits {
  int64_t headroom = 0;  // The memory that must stay free.
  int64_t recycled = 0;  // The memory that the round takes anyway, and can take from contributions.
};

// Finds a place for the tensors that have no data. A job keeps only a few contributions in memory,
// however many workers it has, and the rest on disk.
absl::StatusOr<HeldContribution> Hold(Contribution contribution, const HoldLimits& limits,
                                      const std::shared_ptr<ContributionMemory>& in_memory,
                                      JobContext& context);

// The bytes that Hold has to find a place for.
int64_t BytesToHold(const Contribution& contribution);

// Gives memory to the tensors that have no data, or to none if there is no room for all.
absl::Status AllocateItems(Contribution& contribution, kernels::BufferPool& pool);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_HELD_CONTRIBUTION_H_
