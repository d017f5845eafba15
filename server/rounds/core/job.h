// What strict and elastic jobs have in common: their members, their lock, and how they end.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_JOB_H_
#define FANFOLD_SERVER_ROUNDS_CORE_JOB_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/rounds/core/job_config.h"
#include "server/rounds/core/job_context.h"
#include "server/rounds/core/job_report.h"
#include "server/rounds/core/worker_channel.h"

namespace fanfold::server {

// A state machine under one lock. Each public call is an event: it changes the state, and the job
// then does whatever has become possible. Thread-safe, and no call waits for I/O.
//
// A job that is over admits nobody, and holds no tensors once its work in progress has ended.
class Job : public std::enable_shared_from_this<Job> {
 public:
  // One admission of one worker. The job ignores calls from a member that it has dismissed, even if
  // another worker has taken the rank since.
  struct MemberId {
    int rank = 0;
    const WorkerChannel* channel = nullptr;
  };

  // `first` describes the worker that starts the job, which must then be admitted as any other is.
  Job(JobContext& context, const JoinParams& first);
  virtual ~Job() = default;

  // Returns nothing if the job is over, or is closed to that worker.
  std::optional<absl::StatusOr<MemberId>> Admit(const JoinParams& params,
                                                std::shared_ptr<WorkerChannel> channel);

  // `contribution` has passed CheckContribution, or is the error of a message that has not.
  void Contribute(MemberId member, uint64_t tag, absl::StatusOr<Contribution> contribution);

  // A transport has put more of the bytes that the member sent under that tag in place, or could
  // not. An elastic job checks them on the caller's thread, and may write them to disk.
  virtual void ReportUpload(MemberId member, uint64_t tag, const absl::Status& status);

  // A source has new bytes, or a sink has new room.
  void Resume();

  // A callback that calls Resume, for as long as the job exists.
  std::function<void()> ResumeCallback();

  // The member leaves in good order, once its open rounds have ended.
  void Leave(MemberId member);

  // The member has gone without leaving. `how` completes a sentence that starts "rank 2 ".
  void Lose(MemberId member, const std::string& how);

  // Returns false if the job was over already.
  bool Abort(absl::StatusCode code, std::string_view why);

  // Acts on the deadlines that have passed, and asks the timer for the next.
  void Tick();

  // Returns nothing if the job is over, or is closed and has no round.
  std::optional<JobReport> Report() const;
  bool over() const { return over_; }

  const JobConfig& config() const { return config_; }

 protected:
  struct Member {
    std::shared_ptr<WorkerChannel> channel;  // Null unless the worker is connected.
    bool seen = false, leaving = false;
    std::string host;
    int64_t pid = 0;
    uint64_t worker_id = 0;
    bool outlasts_others = false;
  };

  // Holds the job's lock. Its destructor calls Advance, unlocks, and flushes the members' channels.
  class JobLock {
   public:
    explicit JobLock(Job& job) : job_(job) { job_.mutex_.Lock(); }
    JobLock(const JobLock&) = delete;
    ~JobLock();

   private:
    Job& job_;
  };

  // The checks of a contribution that depend on the kind of job, and on none of its state.
  virtual absl::Status CheckSupported(const Contribution& contribution) const = 0;

  // The methods from here on need the lock.

  // It may dismiss the worker that holds the rank.
  virtual absl::StatusOr<int> ChooseRank(const JoinParams& params) = 0;

  // Whether a closed job still admits that rank.
  virtual bool Awaits(int /*rank*/) const { return false; }
  virtual void OnAdmitted(int /*rank*/) {}
  virtual void OnContribution(int rank, uint64_t tag,
                              absl::StatusOr<Contribution> contribution) = 0;
  virtual void OnUploadFailed(int rank, uint64_t tag, const absl::Status& why) = 0;
  virtual void OnLost(int rank, const std::string& how) = 0;
  virtual void OnTick() = 0;

  // Ends every open round, and dismisses every member.
  virtual void Stop(const absl::Status& why) = 0;

  // Does whatever the last event has made possible.
  virtual void Advance() = 0;
  virtual std::vector<JobReport::Round> OpenRounds() const = 0;

  bool IsCurrent(MemberId member) const {
    return members_[member.rank].channel.get() == member.channel;
  }

  // These two require a connected rank. Call FlushLater after using the rank's source or sink,
  // which may have queued messages; Channel calls it itself.
  WorkerChannel& Channel(int rank);
  void FlushLater(int rank);

  // Ends the rank's stream with that status, if the rank is connected.
  void Dismiss(int rank, absl::Status status);
  void DismissAll(const absl::Status& status);

  // Puts "job 'name': " before the message.
  absl::Status Failure(absl::StatusCode code, std::string_view message) const;

  static void Log(const absl::Status& failure);

  // Such as "rank 2 (host 'a', pid 7)".
  std::string NameWorker(int rank) const;

  Metrics& metrics() const { return context_.metrics; }
  Clock::time_point now() const { return context_.timer.now(); }

  JobContext& context_;
  const Key key_;
  const JobConfig config_;
  const uint64_t epoch_;
  std::vector<Member> members_;  // By rank.
  uint64_t completed_rounds_ = 0;
  mutable absl::Mutex mutex_;  // Take it through a JobLock, unless nothing changes under it.
  std::atomic<bool> over_ = false;
  bool closed_ = false;  // The job has given up its name, but its members may go on.

 private:
  absl::Status CheckConfig(const JoinParams& params) const;

  std::vector<std::shared_ptr<WorkerChannel>> unflushed_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_JOB_H_
