// One elastic round: the contributions that have arrived whole, and their result.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_ROUND_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_ROUND_H_

#include <map>
#include <optional>

#include "server/rounds/weights.h"

namespace fanfold::server {

using RoundId = std::pair<RoundKind, uint64_t>;  // With its key.

// Not thread-safe.
class ElasticRound {
 public:
  // The most memory that a round of that many contributions holds.
  static int64_t PeakBytes(const Contribution& first, int contributors);

  // Takes the result's memory, if there is room for the peak.
  static absl::StatusOr<ElasticRound> Open(int rank, const Contribution& first, int contributors,
                                           kernels::BufferPool& pool);

  absl::Status CheckAgrees(int rank, const Contribution& contribution) const {
    return CheckAgree(rank, contribution, first_rank_, result_);
  }

  // Only a rank's first one counts.
  void Add(int rank, Contribution&& whole) { whole_.try_emplace(rank, std::move(whole)); }
  bool has(int rank) const { return whole_.contains(rank); }
  int count() const { return static_cast<int>(whole_.size()); }

  int64_t held_bytes() const { return result_.byte_count() * (1 + count()); }

  // Takes the contributions and the result's memory away with it, and leaves the round able only
  // to check. The function reduces them, takes the step if this is one, and may wait.
  std::function<absl::StatusOr<Outcome>()> Close(Workshop& workshop, const Weights& weights);

  Clock::time_point opened = Clock::now();
  std::optional<Clock::time_point> quorate;  // When min_workers were in.
  // Of a contribution that disagreed, for whoever times out waiting for it.
  std::string last_refusal;
  bool closed = false;
  std::vector<int> contributors;  // Once closed.

 private:
  int first_rank_ = 0;
  Contribution result_;  // The first contribution's outline.
  std::map<int, Contribution> whole_;
};

// Gives memory to the items that have none.
absl::Status AllocateItems(Contribution& contribution, kernels::BufferPool& pool);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_ROUND_H_
