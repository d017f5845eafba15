// The workers of an elastic job: which rank each gets, and whether its last rounds counted it.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_MEMBERS_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_MEMBERS_H_

#include <optional>
#include <string>
#include <vector>

#include "server/rounds/core/job.h"
#include "server/rounds/elastic/elastic_round.h"
#include "server/rounds/elastic/job_history.h"

namespace fanfold::server {

// The base class of ElasticCalls. Every method needs the lock.
class ElasticMembers : public Job {
 protected:
  ElasticMembers(JobContext& context, const JoinParams& first, std::shared_ptr<JobHistory> history)
      : Job(context, first), history_(std::move(history)), records_(config_.world_size) {}

  // Ends the rank's calls and its stream. Its contributions that arrived whole still count.
  virtual void Drop(int rank, const absl::Status& why) = 0;
  virtual bool InOpenRound(int rank) const = 0;

  // The worker that holds the rank, or held it last.
  Contributor Holder(int rank) const { return {rank, members_[rank].worker_id}; }
  int Connected() const;

  // `text` completes "rank 2 ". The log has it too, since a client may not show warnings.
  void Warn(int rank, std::string_view text);

  // Called for each result that a worker gets. A worker that is often left out is warned, once.
  void RecordWhetherCounted(int rank, const RoundId& round, bool counted);

  // Warns a worker, once, whose step rounds its deltas too coarsely for its optimizer.
  void CheckCompressionSuits(int rank, const Contribution& contribution);

  // Adds a refused contribution to the job's history, and to the metrics.
  void CountRefusal(int rank);

  // A round does not wait for a worker whose tensors it has refused, until the worker sends again.
  void RecordRefusal(int rank, const RoundId& round, const absl::Status& why);
  void RecordRetry(int rank, const RoundId& round);
  bool IsAwaited(int rank, const RoundId& round) const;

  // Names a worker that the round has refused, and why. Empty if there is none.
  std::string DescribeRefusal(const RoundId& round) const;

  // Adds a round that has succeeded to the job's history.
  void RecordRound(const RoundId& id, const ElasticRound& round);

  const std::shared_ptr<JobHistory> history_;

 private:
  struct Record {
    std::optional<RoundId> last_result, refused;
    std::string refusal;
    int misses = 0;  // Consecutive rounds that did not count the worker.
    bool warned_of_misses = false, warned_of_compression = false;
  };

  absl::StatusOr<int> ChooseRank(const JoinParams& params) final;
  void OnLost(int rank, const std::string& how) final;
  std::optional<int> LastRankOf(uint64_t worker_id) const;
  absl::StatusOr<int> FreeRank() const;

  std::vector<Record> records_;  // By rank.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_MEMBERS_H_
