// A worker's life in a job. JobMember owns the streams, the timer and the pipe. It feeds their
// events to a MemberState, and carries out what that decides.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_JOB_MEMBER_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_JOB_MEMBER_H_

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "client/cpp/calls/dispatcher.h"
#include "client/cpp/rounds/job_stream.h"
#include "client/cpp/rounds/member_state.h"
#include "client/cpp/rounds/pipe_copier.h"
#include "client/cpp/rounds/remainders.h"

namespace fanfold::internal {

// What the members of one worker report to its caller, whichever server they are on.
struct JobNews {
  std::mutex mutex;
  std::vector<int> contributors;
};

// The public methods are thread-safe. They hand their work to the event loop's poller, on which all
// of the private ones run, apart from Start.
class JobMember final : public MemberState::Driver,
                        public JobStream::Listener,
                        public std::enable_shared_from_this<JobMember> {
 public:
  // For a member of an elastic job, which has only one of the dispatcher's servers.
  struct Seat {
    int server;
    // The worker's rank on its first server, which it asks for on the others.
    std::optional<int> rank;
  };

  // Returns once every server has admitted the worker and the first lanes have been dialled, or
  // throws Error.
  static std::shared_ptr<JobMember> Join(std::shared_ptr<Dispatcher> dispatcher,
                                         const std::string& name, const JobOptions& options,
                                         std::shared_ptr<JobNews> news, Seat seat);

  int rank() const { return rank_; }
  int world_size() const { return options_.world_size; }
  uint64_t epoch() const { return epoch_; }
  bool ending() const { return ending_; }

  Result Perform(RoundRequest request);
  Future Submit(RoundRequest request);

  // Leave lets the open rounds end first, and Quit cancels them. Each waits until the servers know,
  // except that Quit in a callback does not wait.
  void Leave();
  void Quit();

 private:
  // A shard whose result has arrived.
  struct DoneShard {
    RoundId id;
    std::optional<Error> error;
  };

  JobMember(std::shared_ptr<Dispatcher> dispatcher, const std::string& name, JobOptions options,
            std::shared_ptr<JobNews> news, Seat seat);

  // Makes a round on the caller's thread, and has the poller open it.
  std::shared_ptr<Call> Start(RoundRequest request);
  void Open(const std::shared_ptr<Round>& round);

  // Every event reaches the state through Feed, which calls event(state) and then updates the
  // timer. PostEvent does the same from any thread.
  template <typename Event>
  void Feed(Event event);
  template <typename Event>
  void PostEvent(Event event);

  void UpdateTimer();
  void CancelTimer();
  void OnTimer();

  // A round may use the pipes only if `may_use_pipes`.
  Round::Context RoundContext(bool may_use_pipes);

  // Sends the round itself, now that its probe has been answered.
  void FollowProbe(RoundId id, MemberState& state);

  bool LanesOpening() const;
  bool MustWait(RoundId id) const;
  void SendNow(RoundId id);
  // Sends the waiting rounds that need wait no longer.
  void SendWaiting(MemberState& state);

  // Updates what compression keeps from round to round.
  void EndCompression(RoundId id, const Round& round, bool succeeded);

  // Gives a strict job a pipe, if the server's policy has one and its memory can be shared.
  void MakePipe(const v1::JoinResponse& joined);

  // The copier has finished with a round. `ok` is false if the pipe broke.
  void OnCopiesDone(RoundId id, bool ok);

  // Reports the held shards to the state, up to the first whose copies are still under way.
  void ReleaseHeldShards();

  // JobStream::Listener.
  void OnJoined(int server, const v1::JoinResponse& response) override;
  void OnWarning(const std::string& warning) override { Warn(warning); }
  void OnLanesChanged() override;
  void OnShardDone(RoundId id, const std::optional<Error>& error) override;
  void OnStreamLost(int server, const Error& error, const std::vector<RoundId>& cut_off) override;

  // MemberState::Driver.
  void Connect(int server) override;
  void Send(RoundId id, uint64_t weights_epoch) override;
  void Withdraw(RoundId id) override;
  void Finish(RoundId id, std::optional<Error> error) override;
  void Warn(const std::string& warning) override;
  void Admit() override;
  void CloseStreams(const std::string& failure) override;
  void ReportEnded(const std::optional<Error>& failure) override;

  void Raise(EventLoop::Signal& signal);
  bool elastic() const { return options_.min_workers != 0; }
  EventLoop& loop() const { return dispatcher_->loop(); }

  const std::shared_ptr<Dispatcher> dispatcher_;
  const JobOptions options_;
  const std::shared_ptr<JobNews> news_;
  const int first_server_;
  const bool shares_memory_;

  // Constant once the worker is admitted.
  v1::SendPolicy pipe_policy_;
  std::optional<PipeCopier> pipe_;

  // The poller writes these, and any thread reads them.
  std::atomic<int> rank_ = 0;
  std::atomic<uint64_t> epoch_ = 0;
  std::atomic<bool> admitted_ = false;
  std::atomic<bool> ending_ = false;  // The streams are closing, or soon will be.
  std::optional<Error> failure_;      // Constant once ended_ is raised.

  // Raised when the worker is admitted and no lanes are opening, or else when it has ended.
  EventLoop::Signal join_answered_;
  EventLoop::Signal ended_;

  // Only the poller uses the rest.
  std::unique_ptr<MemberState> state_;
  // By server. An entry is null while that server has no stream.
  std::vector<std::shared_ptr<JobStream>> streams_;
  std::unordered_map<RoundId, std::shared_ptr<Round>> rounds_;
  RoundId next_round_ = 1;
  // The rounds that the state has sent, and that wait for the lanes, for their remainders, or for
  // the answer to an earlier collective's probe.
  std::set<RoundId> waiting_;
  // The rounds whose probes are out, and the collectives that have been sent.
  std::set<RoundId> probing_, sent_collectives_;
  Remainders remainders_;
  // By fragment, from its first compressed step on. An entry is empty until weights have come.
  std::unordered_map<std::string, std::shared_ptr<const HeldWeights>> held_weights_;
  // A piped round's result can arrive before its last copies are done. Its shard waits here for
  // them, and later shards wait behind it, so that rounds end in call order.
  std::deque<DoneShard> held_shards_;
  // When the timer fires, if it is set.
  std::optional<Clock::time_point> timer_;
  bool closing_ = false;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_JOB_MEMBER_H_
