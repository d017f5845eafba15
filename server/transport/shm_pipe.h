// A few slots of a worker's memory, through which its stripes come and their results go.
// Contribution.ring in rounds.proto gives the protocol.

#ifndef FANFOLD_SERVER_TRANSPORT_SHM_PIPE_H_
#define FANFOLD_SERVER_TRANSPORT_SHM_PIPE_H_

#include <functional>

#include "absl/synchronization/mutex.h"
#include "kernels/core/tensor.h"

namespace fanfold::server {

// A slot is filled by the worker, taken by a job, and then returned to the worker, all in turn. In
// a pipe for results, the worker fills a slot only in that it hands it over. Thread-safe. A client
// may name one pipe in two jobs, which spoils their results, but no order of calls leads outside
// the pipe's memory.
class ShmPipe {
 public:
  static constexpr int64_t kMaxSlots = 64;

  // `signal` tells the worker that a slot is its own again. It must not block, and is not called
  // after Close.
  ShmPipe(kernels::Buffer memory, int64_t slots, std::function<void()> signal)
      : memory_(std::move(memory)), slots_(slots), signal_(std::move(signal)) {}

  // The worker has filled a slot. Returns false if none was free.
  bool Fill();
  void Close();

  // Has Fill and Close call `listener`, with no lock held.
  void Listen(std::function<void()> listener);

  // Sets aside the next `slots` uses of a slot for one contribution, and returns the first's
  // number. Rounds that run at once then take the slots in the order of their contributions.
  int64_t Claim(int64_t slots);

  // Whether a filled slot has yet to be taken, and all uses before `first_claimed` have ended.
  bool HasFilledSlot(int64_t first_claimed) const;

  // Whether the pipe is closed, and every filled slot has been taken.
  bool IsExhausted() const;

  // The start of the next slot, which should be a filled one.
  std::byte* TakeSlot();

  // Gives the oldest slot that was taken back to the worker.
  void ReturnSlot();

 private:
  const kernels::Buffer memory_;
  const int64_t slots_;

  mutable absl::Mutex mutex_;
  std::function<void()> signal_ ABSL_GUARDED_BY(mutex_);  // Null once the pipe is closed.
  std::function<void()> listener_ ABSL_GUARDED_BY(mutex_) = [] {};
  int64_t claimed_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t filled_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t taken_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t returned_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_SHM_PIPE_H_
