// What strict and elastic jobs share: who is a member, and how members are told things.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_JOB_H_
#define FANFOLD_SERVER_ROUNDS_CORE_JOB_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/chunk_receiver.h"
#include "server/rounds/core/job_context.h"

namespace fanfold::server {

inline constexpr int kMaxWorldSize = 1024;

// A strict job lets each worker be this far ahead in sending, and behind in reading, or further.
inline constexpr int64_t kSmallestWindow = 2 << 20;

// A worker's stream, as its job sees it. Thread-safe. All but Flush only queue a message.
class WorkerChannel {
 public:
  virtual ~WorkerChannel() = default;

  virtual void Welcome(int rank, uint64_t epoch) = 0;
  virtual void Grant(int64_t credit_bytes) = 0;
  virtual void Accept(uint64_t tag) = 0;
  virtual void Answer(uint64_t tag, std::shared_ptr<const RoundOutput> output,
                      RoundOutput::Delivery delivery) = 0;
  virtual void Refuse(uint64_t tag, absl::Status why) = 0;
  virtual void Warn(std::string warning) = 0;
  virtual void SendChunk(uint64_t tag, Bytes bytes) = 0;

  // Ends the stream after what is queued.
  virtual void End(absl::Status status) = 0;

  // Called with no job's lock held.
  virtual void Flush() = 0;

  // The bytes of queued results.
  virtual int64_t backlog() const = 0;
};

// JoinRequest.
struct JoinParams {
  struct JobConfig {
    int world_size = 0, min_workers = 0;
    Clock::duration straggler_wait{};
    std::vector<std::string> servers;  // Empty for one.
    int server_index = 0;
  };

  Key job;
  JobConfig config;
  std::optional<int> rank;
  std::string host;
  int64_t pid = 0;
  uint64_t epoch = 0, worker_id = 0;
  bool rejoin = false, any_rank = false;
};

// ListJobsResponse.Job.
struct JobReport {
  struct Worker {
    int rank;
    std::string host;
    int64_t pid;
    bool connected;
  };

  struct Round {
    uint64_t key;
    RoundKind kind;
    Clock::duration age;
    std::vector<int> arrived, missing;
  };

  Key job;
  uint64_t epoch = 0;
  int world_size = 0, min_workers = 0;
  std::vector<Worker> workers;
  std::vector<Round> open_rounds;
  uint64_t completed_rounds = 0;
};

// Thread-safe, and no call waits. A job that is over admits nobody, and holds no tensors once its
// work in progress has ended. It ignores calls from a member that it has ended.
class Job : public std::enable_shared_from_this<Job> {
 public:
  struct MemberId {
    int rank = 0;
    const WorkerChannel* channel = nullptr;
  };

  Job(JobContext& context, const JoinParams& first);
  virtual ~Job() = default;

  // Nothing if the job is over.
  std::optional<absl::StatusOr<MemberId>> Admit(const JoinParams& params,
                                                std::shared_ptr<WorkerChannel> channel);

  void Contribute(MemberId member, uint64_t tag, absl::StatusOr<Contribution> contribution);
  void Receive(MemberId member, uint64_t tag, base::ChunkSource& chunk);

  // A link's backlog has shrunk, or a ring has news.
  void Resume();

  // In good order, once its open rounds have ended.
  void Leave(MemberId member);

  // `how` completes "rank 2 ".
  void Lose(MemberId member, const std::string& how);

  // Returns whether it was still on.
  bool Abort(absl::StatusCode code, std::string_view why);

  // Meets the deadlines that have passed, and sets the alarm for the next.
  void Tick(Clock::time_point now);

  // Nothing if the job is over.
  std::optional<JobReport> Report() const;
  bool over() const { return over_; }

  const JoinParams::JobConfig& config() const { return config_; }

 protected:
  struct Member {
    std::shared_ptr<WorkerChannel> channel;  // Null unless connected.
    bool seen = false, leaving = false;
    std::string host;
    int64_t pid = 0;
    uint64_t worker_id = 0;
  };

  // Holds the lock. When it ends, the job advances, and what was queued for its members is sent.
  class JobLock {
   public:
    explicit JobLock(Job& job) : job_(job) { job_.mutex_.Lock(); }
    JobLock(const JobLock&) = delete;
    ~JobLock();

   private:
    Job& job_;
  };

  // All of the rest needs the lock.

  // May displace the rank's holder.
  virtual absl::StatusOr<int> ChooseRank(const JoinParams& params) = 0;
  virtual void OnAdmitted(int /*rank*/) {}
  virtual void OnContribution(int rank, uint64_t tag,
                              absl::StatusOr<Contribution> contribution) = 0;
  virtual void OnChunk(int rank, uint64_t tag, base::ChunkSource& chunk) = 0;
  virtual void OnLost(int rank, const std::string& how) = 0;
  virtual void OnTick(Clock::time_point now) = 0;

  // Ends every open round and every stream.
  virtual void Stop(const absl::Status& why) = 0;

  // Does whatever has become possible.
  virtual void Advance() = 0;
  virtual std::vector<JobReport::Round> OpenRounds(Clock::time_point now) const = 0;

  // Requires a connected rank.
  WorkerChannel& Channel(int rank);
  void Dismiss(int rank, absl::Status status);
  void DismissAll(const absl::Status& status);

  // Puts "job 'name': " before the message.
  absl::Status Failure(absl::StatusCode code, std::string_view message) const;

  static void Log(const absl::Status& failure);

  // Such as "rank 2 (host 'a', pid 7)".
  std::string NameWorker(int rank) const;

  Metrics& metrics() const { return context_.parts.metrics; }

  JobContext& context_;
  const Key key_;
  const JoinParams::JobConfig config_;
  const uint64_t epoch_;
  std::vector<Member> members_;  // By rank.
  uint64_t completed_rounds_ = 0;
  std::atomic<bool> over_ = false;

 private:
  absl::Status CheckConfig(const JoinParams& params) const;
  bool IsCurrent(MemberId member) const {
    return members_[member.rank].channel.get() == member.channel;
  }

  mutable absl::Mutex mutex_;
  std::vector<std::shared_ptr<WorkerChannel>> unflushed_;
};

std::shared_ptr<Job> MakeStrictJob(JobContext& context, const JoinParams& first);
std::shared_ptr<Job> MakeElasticJob(JobContext& context, const JoinParams& first);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_JOB_H_
