// The jobs of one server, by name.

#ifndef FANFOLD_SERVER_ROUNDS_JOBS_H_
#define FANFOLD_SERVER_ROUNDS_JOBS_H_

#include <map>
#include <thread>

#include "server/rounds/core/job.h"

namespace fanfold::server {

// Thread-safe. Every link must have been lost or ended before it is destroyed.
class Jobs {
 public:
  struct Membership {
    std::shared_ptr<Job> job;
    Job::MemberId id;
  };

  explicit Jobs(const JobContext::Parts& parts);
  ~Jobs();

  // Starts the job if it is not on.
  absl::StatusOr<Membership> Join(const JoinParams& params,
                                  const std::shared_ptr<WorkerChannel>& channel);

  // By namespace and name.
  std::vector<JobReport> Report() const;

  // Runs work that may wait for the store. The server's chores may not, since a request that holds
  // a name can need one of them to finish.
  void Post(std::function<void()> work) { context_.crew.Post(std::move(work)); }

  // Removing the weights waits for the store.
  absl::Status Abort(const Key& job, bool remove_weights);

  // From now on no job or round opens, and each job ends with its last open round.
  void Drain();

  // Ends the jobs that are still on, and returns whether there were any.
  bool EndDrain();

  // What the timer and the crew do, for a caller that asked for no threads.
  void Tick(Clock::time_point now);
  bool RunOne() { return context_.crew.RunOne(); }

 private:
  std::vector<std::shared_ptr<Job>> All() const;

  JobContext context_;
  mutable absl::Mutex mutex_;
  std::map<Key, std::shared_ptr<Job>> jobs_ ABSL_GUARDED_BY(mutex_);
  std::jthread timer_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_JOBS_H_
