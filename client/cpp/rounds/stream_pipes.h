// The two ShmPipes of an elastic job's stream, whose slots take the place of chunks.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_STREAM_PIPES_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_STREAM_PIPES_H_

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "client/cpp/memory/region.h"
#include "client/cpp/transport/shm_pipe.h"
#include "fanfold/v1/rounds.pb.h"

namespace fanfold::internal {

// A ShmPipe with its memory.
struct MappedPipe {
  // Throws Error unless the server behind `socket` takes it.
  MappedPipe(const RegionSocket& socket, int slots, bool for_results);

  Region region;
  ShmPipe pipe;
};

// Each pipe has a thread, which carries transfers in the order that they were given. For one thread
// at a time.
class StreamPipes {
 public:
  // Throws as MappedPipe does. `on_broken` runs on a pipe's thread if a transfer cannot be
  // finished.
  StreamPipes(const RegionSocket& socket, int slots, const std::function<void()>& on_broken)
      : uploads_(socket, slots, /*for_results=*/false, on_broken),
        results_(socket, slots, /*for_results=*/true, on_broken) {}

  void WriteNames(v1::Contribution& out) const;

  // `fill` and `take` are as in ShmPipe.
  void Send(size_t size, ShmPipe::OnSlot fill);
  void Receive(size_t size, ShmPipe::OnSlot take, std::function<void()> on_done);

 private:
  class Carrier {
   public:
    using Transfer = std::function<bool(ShmPipe&)>;

    Carrier(const RegionSocket& socket, int slots, bool for_results,
            std::function<void()> on_broken);

    // Takes the results that are in their slots already, and waits for the thread to end.
    ~Carrier();

    const std::string& token() const { return mapped_.pipe.token(); }
    void Add(Transfer transfer);

   private:
    void Run(const std::function<void()>& on_broken);

    MappedPipe mapped_;
    std::mutex mutex_;
    std::condition_variable changed_;
    // An empty one ends the thread.
    std::deque<Transfer> transfers_;
    std::thread thread_;
  };

  Carrier uploads_, results_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_STREAM_PIPES_H_
