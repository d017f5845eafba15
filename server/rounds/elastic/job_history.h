// What an elastic job's workers have done. It outlasts them, for as long as the job has weights.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_JOB_HISTORY_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_JOB_HISTORY_H_

#include <deque>
#include <map>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/rounds/core/job_report.h"
#include "server/rounds/elastic/round_id.h"

namespace fanfold::server {

// Thread-safe. Its size is bounded, whatever the number of rounds.
class JobHistory {
 public:
  using PastRound = JobReport::PastRound;

  void RecordJoin(const JobConfig& config, int rank, const std::string& host, int64_t pid);
  void RecordUpload(int rank, int64_t bytes);
  void RecordRefusal(int rank);
  void RecordWeights();

  // `round` has an entry for each rank that it counted or refused, or that was connected. The other
  // ranks that have ever joined were absent.
  void RecordRound(PastRound round);

  // A worker has called a round that closed without it.
  void RecordLateCall(int rank, const RoundId& id, Clock::duration lateness);

  // Adds the workers' counts, and for an idle job its settings too.
  void AddTo(JobReport& report, bool with_rounds) const;

  bool has_weights() const;
  absl::Time last_join() const;

 private:
  mutable absl::Mutex mutex_;
  JobConfig config_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_join_ ABSL_GUARDED_BY(mutex_);
  bool has_weights_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<int, JobReport::Worker> workers_ ABSL_GUARDED_BY(mutex_);  // By rank.
  std::deque<PastRound> rounds_ ABSL_GUARDED_BY(mutex_);
  size_t entries_ ABSL_GUARDED_BY(mutex_) = 0;  // In `rounds_`.
  uint64_t completed_rounds_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_JOB_HISTORY_H_
