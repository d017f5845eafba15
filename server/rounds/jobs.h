// The jobs of one server, by name.

#ifndef FANFOLD_SERVER_ROUNDS_JOBS_H_
#define FANFOLD_SERVER_ROUNDS_JOBS_H_

#include <map>

#include "server/rounds/core/job.h"
#include "server/rounds/elastic/job_history.h"

namespace fanfold::server {

// Refuses names and numbers that are out of range.
absl::Status CheckJoinParams(const JoinParams& params);

// Thread-safe. Every member must have been lost or dismissed before it is destroyed.
class Jobs {
 public:
  struct Parts {
    kernels::BufferPool& pool;
    Store& store;
    const ResidentMemory& resident_memory;
    Checkpointer* checkpointer;  // Null without a state directory.
    Metrics& metrics;
    std::string spill_directory = {};
  };

  struct Membership {
    std::shared_ptr<Job> job;
    Job::MemberId id;
  };

  Jobs(const Parts& parts, std::unique_ptr<Executor> executor, std::unique_ptr<Timer> timer);
  ~Jobs();

  // Starts the job if it is not running. `params` must have passed CheckJoinParams.
  absl::StatusOr<Membership> Join(const JoinParams& params,
                                  const std::shared_ptr<WorkerChannel>& channel);

  // The running jobs, sorted by namespace and name.
  std::vector<JobReport> Report() const;

  // The jobs of one namespace, sorted by name, with their steps and their workers' counts.
  // ListJobsRequest in rounds.proto gives the meanings.
  std::vector<JobReport> Describe(const std::string& name_space, bool idle, bool history) const;

  // Runs work that may wait for the store. The runtime's thread pool must not do that, since a
  // request that holds a name can need one of its threads to finish.
  void PostBlocking(std::function<void()> work) { executor_->PostBlocking(std::move(work)); }

  // With `remove_weights` it waits for the store.
  absl::Status Abort(const Key& job, bool remove_weights);

  // After this no job or round opens, and each job ends with its last open round.
  void Drain();

  // Ends the jobs that are still running, and returns whether there were any.
  bool EndDrain();

 private:
  std::vector<std::shared_ptr<Job>> All() const;

  // The history for an elastic job that is starting, which goes on from that of its weights.
  std::shared_ptr<JobHistory> HistoryFor(const Key& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Lets each job act on its deadlines, and forgets the jobs that are over.
  void Tick();

  const std::unique_ptr<Timer> timer_;
  const std::unique_ptr<Executor> executor_;
  JobContext context_;
  mutable absl::Mutex mutex_;

  // Of the jobs that have one name, only the last admits workers.
  std::multimap<Key, std::shared_ptr<Job>> jobs_ ABSL_GUARDED_BY(mutex_);
  std::map<Key, std::shared_ptr<JobHistory>> histories_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_JOBS_H_
