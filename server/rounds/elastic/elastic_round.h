// One elastic round: the contributions that have arrived whole, and their result.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_ROUND_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_ROUND_H_

#include <map>
#include <optional>

#include "server/rounds/core/job_report.h"
#include "server/rounds/elastic/held_contribution.h"
#include "server/rounds/elastic/round_id.h"
#include "server/rounds/weights/fragments.h"

namespace fanfold::server {

// Refuses the kinds that only strict jobs serve, and tensors that do not suit their kind.
absl::Status CheckElasticContribution(const Contribution& contribution);

// A round holds at most one contribution of each worker, and at most one under each rank. Not
// thread-safe.
class ElasticRound {
 public:
  // The memory that must be free for a round to open. Only a step has a footprint.
  static int64_t BytesToOpen(const Contribution& first, const Footprint& footprint) {
    return first.kind == kStep ? footprint.headroom() : first.byte_count();
  }

  // Fails unless that much is free. An all-reduce takes its result's memory.
  static absl::StatusOr<ElasticRound> Open(const Contribution& first, const Footprint& footprint,
                                           JobContext& context);

  HoldLimits hold_limits() const;

  absl::Status CheckAgrees(int rank, const Contribution& contribution) const {
    return CheckAgree(rank, contribution, first_.rank, first_);
  }

  // Does nothing if the worker, or another under its rank, has contributed already.
  void Add(Contributor from, HeldContribution&& whole);

  // Whether the worker has contributed, under any rank. It can tell after Close too.
  bool counts(Contributor worker) const { return RankOf(worker).has_value(); }

  // Moves a worker's contribution to the rank that it holds now, if the round is open and has none
  // under that rank. Returns the rank that this frees.
  std::optional<int> MoveToCurrentRank(Contributor worker);

  // The contributions that the round holds. After Close it holds none.
  bool has(int rank) const { return whole_.contains(rank); }
  int count() const { return static_cast<int>(whole_.size()); }
  int64_t held_bytes() const;  // In memory.

  // Returns a function that reduces the contributions, and takes the step if this is one. It may
  // wait for the store. The contributions and the result's memory move into it, so after Close the
  // round serves only CheckAgrees, counts and OutputFor.
  std::function<absl::StatusOr<RoundOutput>()> Close(JobContext& context, Fragments& fragments);

  // One call's form of the closed round's output. In a compressed round it names the worker's
  // contribution that counted, and has a step's differences if the worker holds their weights.
  std::shared_ptr<const RoundOutput> OutputFor(Contributor worker, uint64_t held_version,
                                               std::shared_ptr<const RoundOutput> output) const;

  Clock::time_point opened;
  std::optional<Clock::time_point> quorum_time;  // When min_workers contributions had arrived.
  // Why the round last refused a contribution, for the error of a worker that times out.
  std::string last_refusal;
  bool closed = false;
  Footprint footprint;

  // Close sets these. `entries` describes the contributors, for the job's history.
  std::vector<int> contributors;
  std::vector<JobReport::PastRound::Entry> entries;
  Clock::time_point first_arrival, closed_at;

 private:
  // The rank under which the worker's contribution lies.
  std::optional<int> RankOf(Contributor worker) const;

  Contribution first_;                     // The first contribution's outline.
  Contribution result_;                    // Of an all-reduce.
  std::map<int, HeldContribution> whole_;  // By rank.
  std::map<uint64_t, int> ranks_;  // The rank of each contribution, by its nonzero worker id.
  std::map<int, uint64_t> tags_;   // The tag of each contribution, by rank. Set by Close.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_ROUND_H_
