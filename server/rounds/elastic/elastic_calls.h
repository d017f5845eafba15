// The calls of an elastic job's workers, from their arrival to their answer: uploads, results and
// errors.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_CALLS_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_CALLS_H_

#include <deque>
#include <map>
#include <memory>

#include "server/rounds/elastic/elastic_members.h"
#include "server/rounds/elastic/upload.h"

namespace fanfold::server {

// The base class of ElasticJob, which adds the rounds and the weights. Every method needs the lock.
class ElasticCalls : public ElasticMembers {
 protected:
  using CallId = std::pair<int, uint64_t>;  // Rank and tag.
  using Result = absl::StatusOr<std::shared_ptr<const RoundOutput>>;

  // A contribution that has not been answered.
  struct PendingCall {
    int rank() const { return id.first; }

    CallId id;
    RoundId round;
    Contribution contribution;  // Emptied once it has arrived whole, or is not wanted.
    std::shared_ptr<SliceSink> sink;
    Clock::time_point arrival, deadline;
    uint64_t held_version = 0;
    bool takes_ties = false;
    bool in_round = false;
    bool displaced = false;  // Its round holds another worker's contribution under its rank.
    std::shared_ptr<Upload> upload;  // Set while its bytes are arriving.
  };
  using CallPtr = std::shared_ptr<PendingCall>;

  using ElasticMembers::ElasticMembers;

  // A call has come, or all of its bytes have.
  virtual void OnCall(const CallPtr& call) = 0;
  virtual void OnUploaded(const CallPtr& call, HeldContribution whole) = 0;

  // Runs `work` on the executor without the lock, after the job's earlier blocking work. Then
  // passes its result to `then`, with the lock held, unless the job is over.
  template <typename Work, typename Then>
  void RunBlocking(Work work, Then then) {
    blocking_work_.emplace_back([this, work = std::move(work), then = std::move(then)]() mutable {
      auto result = work();
      const JobLock lock(*this);
      if (!over_) then(std::move(result));
      blocking_work_.pop_front();
      PostNext();
    });
    if (blocking_work_.size() == 1) PostNext();
  }

  template <typename Wanted>
  std::vector<CallPtr> CallsWhere(Wanted wanted) const {
    std::vector<CallPtr> calls;
    for (const auto& [id, call] : calls_) {
      if (wanted(*call)) calls.push_back(call);
    }
    return calls;
  }

  bool Unanswered(const CallPtr& call) const;

  // Does nothing if the call has been answered.
  void Answer(CallPtr call, const Result& result);
  static Result ToResult(absl::StatusOr<RoundOutput> output);

  // Fails the call, and stops its round from waiting for its worker.
  void RefuseTensors(const CallPtr& call, const absl::Status& why);

  void StartUpload(const CallPtr& call, const HoldLimits& limits);

  // Lets go of the call's tensors, and of any upload. The call still awaits its answer.
  static void Discard(PendingCall& call);

  void Drop(int rank, const absl::Status& why) final;

  std::map<CallId, CallPtr> calls_;

 private:
  void OnContribution(int rank, uint64_t tag, absl::StatusOr<Contribution> given) final;
  void ReportUpload(MemberId member, uint64_t tag, const absl::Status& status) final;
  void OnUploadFailed(int rank, uint64_t tag, const absl::Status& why) final;
  void EndUpload(const CallPtr& call, const absl::Status& status);
  void SendResult(const PendingCall& call, std::shared_ptr<const RoundOutput> output);
  void PostNext();

  const std::shared_ptr<ContributionMemory> in_memory_ = std::make_shared<ContributionMemory>(0);
  std::deque<std::function<void()>> blocking_work_;  // Only the first has been posted.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_ELASTIC_CALLS_H_
