// One completion queue, its thread and its sessions.
//
// gRPC's callback API is not used: in 1.51 it starts polling threads of its own, which cost each
// message a thread switch, and sleep for 100 ms after an idle second.

#ifndef FANFOLD_SERVER_RPC_POLLER_H_
#define FANFOLD_SERVER_RPC_POLLER_H_

#include <optional>
#include <span>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "proto/wire/spinner.h"
#include "server/rpc/raw_service.h"
#include "server/scheduler/scheduler.h"

namespace fanfold::server {

// Reads the messages that have already arrived, from any connection, and only then dispatches and
// replies. So requests that arrive together share a batch and a reply message, and no request waits
// for another to arrive.
class Poller {
 public:
  Poller(std::unique_ptr<grpc::ServerCompletionQueue> queue, Scheduler& scheduler,
         const std::atomic<bool>& draining)
      : queue_(std::move(queue)), scheduler_(scheduler), draining_(draining) {}

  // The gRPC server must have shut down first.
  ~Poller();

  // Starts the thread. `methods` must outlive the poller.
  void Start(std::span<const AwaitRpc> methods);

  // The thread ends when the server has shut down and the last session has ended.
  void Join() { thread_.join(); }

  // The number of open RPCs.
  int rpcs() const { return rpcs_; }

 private:
  struct Entry {
    std::shared_ptr<Session> session;
    const AwaitRpc* method;
  };

  struct Completion {
    Session::Event event;
    bool ok;
  };

  void Await(const AwaitRpc& method);
  void Poll();

  // Each returns nothing if no event came in time.
  std::optional<Completion> WaitUntilTick(Clock::time_point now);
  std::optional<Completion> Next(gpr_timespec deadline);
  std::optional<Completion> NextIfReady() { return Next(gpr_inf_past(GPR_CLOCK_MONOTONIC)); }

  void Handle(Completion completion);
  void Gather();
  void SendReplies();
  void Tick(Clock::time_point now);

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  Scheduler& scheduler_;
  const std::atomic<bool>& draining_;
  absl::flat_hash_map<Session*, Entry> sessions_;
  std::vector<std::shared_ptr<Session>> corked_;
  int64_t gathered_ = 0;  // Requests read since the last SendReplies.
  int lone_calls_ = 0;
  Clock::time_point last_tick_, next_tick_;
  wire::Spinner spinner_;
  std::atomic<int> rpcs_ = 0;
  std::thread thread_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_POLLER_H_
