// One strict round on one server: who has arrived, and how far its slices have got.

#ifndef FANFOLD_SERVER_ROUNDS_STRICT_STRICT_ROUND_H_
#define FANFOLD_SERVER_ROUNDS_STRICT_STRICT_ROUND_H_

#include <vector>

#include "server/rounds/collectives/collective.h"
#include "server/rounds/core/job_config.h"

namespace fanfold::server {

// The job takes a batch of slices, routes each, and delivers the batch before it takes the next.
// Route may run on any threads without the job's lock. Every other method needs that lock.
class StrictRound {
 public:
  using Batch = std::vector<SliceRouter>;

  // `first` gives the tensors that the round will have. It must be added as any other is.
  StrictRound(const Collective& collective, const Contribution& first, const JobConfig& config,
              JobContext& context);

  // Opens the contribution's source. Fails if the contribution disagrees with the first one.
  // Requires a rank that has not arrived.
  absl::Status Add(int rank, Contribution contribution, std::function<void()> on_progress);

  bool has(int rank) const { return contributions_[rank].source != nullptr; }
  const Contribution& of(int rank) const { return contributions_[rank]; }
  bool full() const { return arrived_ == world_size(); }

  // The slices that have come from every rank, as far as the sinks have room for their results and
  // up to about `max_bytes` of each rank's input. Requires full().
  Batch TakeBatch(int64_t max_bytes);
  absl::Status Route(SliceRouter& router) const;

  // Commits the batch's results to the sinks, and closes those after the last batch.
  void Deliver(const Batch& batch);
  bool all_taken() const { return cursor_.done(); }

  // Whether the next slice waits for the rank to send or to read. Requires has(rank).
  bool WaitsFor(int rank) const;

  // Whether the rank's bytes of the next slice will never come. Requires has(rank).
  bool IsCutOff(int rank) const;

  RoundKind kind() const { return collective_.kind(); }
  Clock::time_point opened() const { return opened_; }

 private:
  int world_size() const { return static_cast<int>(contributions_.size()); }

  // How much of `next` the rank has sent, in the collective's whole steps unless it is all.
  int64_t ReadyBytes(int rank, const Slice& next) const;
  kernels::Shape ResultShape(int rank, size_t item) const;
  std::shared_ptr<const RoundOutput> MakeOutput(int rank) const;
  void OpenSinks();

  const Collective& collective_;
  JobContext& context_;
  const Clock::time_point opened_;
  std::vector<Contribution> contributions_;  // By rank.
  int arrived_ = 0;
  int first_rank_ = 0;
  int64_t input_bytes_ = 0;  // This server's part of each rank's tensors.
  SliceCursor cursor_;
  bool sinks_open_ = false;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_STRICT_STRICT_ROUND_H_
