// A strict job's ShmPipes, and the thread that copies its rounds through them in their order.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_PIPE_COPIER_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_PIPE_COPIER_H_

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "client/cpp/rounds/member_state.h"
#include "client/cpp/rounds/stream_pipes.h"

namespace fanfold::internal {

// Any thread may call Open. The other methods are for one thread at a time.
class PipeCopier {
 public:
  // Runs on the copier's thread after each round. `ok` is false if the pipe broke.
  using OnCopied = std::function<void(RoundId id, bool ok)>;

  // One round's passage through the pipes.
  struct Copies {
    ShmPipe::Sources sources;
    ShmPipe::Destinations destinations;
    // Each source's result replaces it in the first pipe. Otherwise results take the second.
    bool in_place = false;
  };

  PipeCopier(std::shared_ptr<RegionSocket> socket, int slots, size_t max_pipes, OnCopied on_copied);
  ~PipeCopier() { Stop(); }

  // Makes that many pipes, and the thread, on first use. Returns the values of Contribution.ring
  // and result_ring, or nothing if the server has refused a pipe or the copier has stopped.
  std::vector<std::string> Open(size_t pipes);

  // Queues a round's copies. Open must have succeeded. The memory must last until on_copied has run
  // for the round, or Stop has returned.
  void Add(RoundId id, Copies copies);

  // Drops the queued rounds, and returns once the thread has ended.
  void Stop();

  // Also frees the pipe. A server that sees the pipe close takes the rank for lost, so call this
  // only once the job's stream has ended.
  void Close();

 private:
  struct QueuedRound {
    RoundId id;
    Copies copies;
  };

  // Gives the server the next pipe, and with the first starts the thread. It waits for the server
  // without mutex_, which the poller needs for Stop. Returns whether it succeeded.
  bool Attach();
  void Run();

  const std::shared_ptr<RegionSocket> socket_;
  const int slots_;
  const OnCopied on_copied_;

  // Held throughout Open, so that every caller waits for the first one's attempt.
  std::mutex open_mutex_;
  size_t max_pipes_;
  size_t attached_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopped_ = false;
  std::deque<QueuedRound> queue_;
  // For inputs, and for results. Attach sets each once, under the lock, unless the copier has
  // stopped. It is then used without the lock.
  std::array<std::unique_ptr<MappedPipe>, 2> pipes_;
  std::thread thread_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_PIPE_COPIER_H_
