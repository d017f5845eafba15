// A job's ShmPipe, and the thread that copies its rounds through the pipe in their order.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_PIPE_COPIER_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_PIPE_COPIER_H_

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "client/cpp/memory/region.h"
#include "client/cpp/rounds/member_state.h"
#include "client/cpp/transport/shm_pipe.h"

namespace fanfold::internal {

// Any thread may call Open. The other methods are for one thread at a time.
class PipeCopier {
 public:
  // Runs on the copier's thread after each round. `ok` is false if the pipe broke.
  using OnCopied = std::function<void(RoundId id, bool ok)>;

  // `timeout` bounds the wait for the server to take the pipe.
  PipeCopier(std::string socket_path, std::chrono::milliseconds timeout, int slots,
             OnCopied on_copied);
  ~PipeCopier() { Stop(); }

  // Makes the pipe and the thread on the first call. Returns the value of Contribution.ring, or
  // nothing if the server has refused the pipe or the copier has stopped.
  std::optional<std::string> Open();

  // Queues a round's copies. Open must have succeeded. The memory must last until on_copied has run
  // for the round, or Stop has returned.
  void Add(RoundId id, std::vector<ShmPipe::Transfer> transfers);

  // Drops the queued rounds, and returns once the thread has ended.
  void Stop();

  // Also frees the pipe. A server that sees the pipe close takes the rank for lost, so call this
  // only once the job's stream has ended.
  void Close();

 private:
  struct QueuedRound {
    RoundId id;
    std::vector<ShmPipe::Transfer> transfers;
  };

  // Gives the server the pipe, and starts the thread. It waits for the server without mutex_, which
  // the poller needs for Stop.
  void Attach();
  void Run();

  const std::string socket_path_;
  const std::chrono::milliseconds timeout_;
  const int slots_;
  const OnCopied on_copied_;

  // Held throughout Open, so that every caller waits for the first one's attempt.
  std::mutex open_mutex_;
  bool tried_to_open_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopped_ = false;
  std::deque<QueuedRound> queue_;
  // Attach sets these once, under the lock, unless the copier has stopped. They are then used
  // without the lock.
  std::unique_ptr<Region> region_;
  std::unique_ptr<ShmPipe> pipe_;
  std::thread thread_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_PIPE_COPIER_H_
