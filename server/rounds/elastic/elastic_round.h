// One elastic round: the contributions that have arrived whole, and their result.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_ROUND_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_ROUND_H_

#include <map>
#include <optional>

#include "server/rounds/elastic/weights.h"

namespace fanfold::server {

using RoundId = std::pair<RoundKind, uint64_t>;  // The kind and the key.

// A worker, under the rank that it holds now. One whose id is 0 is known only by that rank.
struct Contributor {
  int rank = 0;
  uint64_t worker_id = 0;
};

// Refuses the kinds that only strict jobs serve, and tensors that do not suit their kind.
absl::Status CheckElasticContribution(const Contribution& contribution);

// A round holds at most one contribution of each worker, and at most one under each rank. Not
// thread-safe.
class ElasticRound {
 public:
  // The most memory that a round of that many contributions holds.
  static int64_t PeakBytes(const Contribution& first, const Weights::ResultPlan& plan,
                           int contributors);

  // Takes the result's memory, if there is room for the peak.
  static absl::StatusOr<ElasticRound> Open(int rank, const Contribution& first,
                                           const Weights::ResultPlan& plan, int contributors,
                                           JobContext& context);

  absl::Status CheckAgrees(int rank, const Contribution& contribution) const {
    return CheckAgree(rank, contribution, first_rank_, first_);
  }

  // Does nothing if the worker, or another under its rank, has contributed already.
  void Add(Contributor from, Contribution&& whole);

  // Whether the worker has contributed, under any rank. It can tell after Close too.
  bool counts(Contributor worker) const { return RankOf(worker).has_value(); }

  // Moves a worker's contribution to the rank that it holds now, if the round is open and has none
  // under that rank. Returns the rank that this frees.
  std::optional<int> MoveToCurrentRank(Contributor worker);

  // The contributions that the round holds. After Close it holds none.
  bool has(int rank) const { return whole_.contains(rank); }
  int count() const { return static_cast<int>(whole_.size()); }
  int64_t held_bytes() const { return result_.byte_count() + first_.byte_count() * count(); }

  // Returns a function that reduces the contributions, and takes the step if this is one. It may
  // wait for the store. The contributions and the result's memory move into it, so after Close the
  // round serves only CheckAgrees, counts and OutputFor.
  std::function<absl::StatusOr<RoundOutput>()> Close(JobContext& context, const Weights& weights);

  // One call's form of the closed round's output. In a compressed round it names the worker's
  // contribution that counted, and has a step's differences if the worker holds their weights.
  std::shared_ptr<const RoundOutput> OutputFor(Contributor worker, uint64_t held_version,
                                               std::shared_ptr<const RoundOutput> output) const;

  Clock::time_point opened;
  std::optional<Clock::time_point> quorum_time;  // When min_workers contributions had arrived.
  // Why the round last refused a contribution, for the error of a worker that times out.
  std::string last_refusal;
  bool closed = false;
  std::vector<int> contributors;  // Set by Close.

 private:
  // The rank under which the worker's contribution lies.
  std::optional<int> RankOf(Contributor worker) const;

  int first_rank_ = 0;
  Contribution first_;  // The first contribution's outline.
  Contribution result_;
  std::map<int, Contribution> whole_;  // By rank.
  std::map<uint64_t, int> ranks_;      // The rank of each contribution, by its nonzero worker id.
  std::map<int, uint64_t> tags_;       // The tag of each contribution, by rank. Set by Close.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_ROUND_H_
