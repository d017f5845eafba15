// A worker's life in a job: joining, its open rounds, and leaving. What a failure means is up to
// the two subclasses, in strict.cc and elastic.cc.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_JOB_MEMBER_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_JOB_MEMBER_H_

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/calls/dispatcher.h"
#include "client/cpp/rounds/job_stream.h"

namespace fanfold::internal {

// The public methods are thread-safe. They hand their work to the poller, which owns the rest.
class JobMember : public JobStream::Owner, public std::enable_shared_from_this<JobMember> {
 public:
  // Returns once every server has admitted the worker, or throws Error.
  static std::shared_ptr<JobMember> Join(std::shared_ptr<Dispatcher> dispatcher,
                                         const std::string& name, const JobOptions& options);

  int rank() const { return rank_; }
  int world_size() const { return options_.world_size; }
  uint64_t epoch() const { return epoch_; }
  std::vector<int> contributors() const;

  Result Perform(RoundRequest request);
  Future Submit(RoundRequest request);

  // Leave lets the open rounds end first, and Quit cancels them. Each waits until the servers know,
  // except that Quit in a callback does not.
  void Leave();
  void Quit();

 protected:
  JobMember(std::shared_ptr<Dispatcher> dispatcher, v1::JoinRequest request,
            const JobOptions& options);

  // Sends a round that has just been opened. Throws Error as ServerShard does.
  virtual void Send(const std::shared_ptr<Round>& round) = 0;

  // Ends a round before its servers have: it was cancelled, or could not be sent, or they are
  // silent.
  virtual void GiveUp(Round& round, const Error& error) = 0;

  // Called where a link has ended, and the worker is not leaving.
  virtual void OnLost(const JobStream& link, const Error& error,
                      const std::vector<std::shared_ptr<Round>>& cut_off) = 0;

  void OnJoined(const JobStream& link, const v1::JoinResponse& response) override;
  void OnWarning(const std::string& warning) final;

  // Opens a new link to a server, after `pause`.
  void Connect(int server, Clock::duration pause = {});

  void Finish(Round& round, std::optional<Error> error);

  // Ends the membership with this error, unless it has one. Fail lets the rounds that are not
  // doomed end first, and Abort dooms them all.
  void Fail(const Error& error);
  void Abort(const Error& error);

  const JobOptions& options() const { return options_; }
  Dispatcher& dispatcher() const { return *dispatcher_; }
  v1::JoinRequest& request() { return request_; }
  // Null where a server has no link just now.
  const std::vector<std::shared_ptr<JobStream>>& links() const { return links_; }
  // In the order of their calls.
  const std::deque<std::shared_ptr<Round>>& open_rounds() const { return open_; }
  bool admitted() const { return admitted_; }

 private:
  std::shared_ptr<Call> Start(RoundRequest request);
  void Open(const std::shared_ptr<Round>& round);
  void OnLinkEnded(const JobStream& link, const Error& error,
                   const std::vector<std::shared_ptr<Round>>& cut_off) final;
  void Close(Round& round, std::optional<Error> error);
  // Takes the next step towards the end, if there is a failure or the worker is leaving.
  void Review();
  void Announce(EventLoop::Signal& signal);

  const std::shared_ptr<Dispatcher> dispatcher_;
  const JobOptions options_;
  bool shares_memory_ = false;

  std::atomic<int> rank_ = 0;
  std::atomic<uint64_t> epoch_ = 0;
  std::atomic<bool> admitted_ = false;
  mutable std::mutex mutex_;
  std::vector<int> contributors_;  // Under mutex_.

  // The first is raised when the worker is admitted, or with the second if it never is.
  EventLoop::Signal answered_, ended_;

  v1::JoinRequest request_;
  std::vector<std::shared_ptr<JobStream>> links_;
  std::deque<std::shared_ptr<Round>> open_;
  std::optional<Error> failure_;
  bool leaving_ = false;
  bool half_closed_ = false;
};

std::shared_ptr<JobMember> MakeStrict(std::shared_ptr<Dispatcher> dispatcher,
                                      v1::JoinRequest request, const JobOptions& options);
std::shared_ptr<JobMember> MakeElastic(std::shared_ptr<Dispatcher> dispatcher,
                                       v1::JoinRequest request, const JobOptions& options);

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_JOB_MEMBER_H_
