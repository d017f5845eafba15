// The threads that read and write lanes.

#ifndef FANFOLD_BASE_LANES_LANE_THREADS_H_
#define FANFOLD_BASE_LANES_LANE_THREADS_H_

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

namespace asio {
class io_context;
}

namespace fanfold::lanes {

// Each thread runs an event loop, and an open lane stays on one loop. Thread-safe.
class LaneThreads {
 public:
  // Throws std::system_error if the process is out of threads or descriptors.
  explicit LaneThreads(int count);

  // Drops the connections that are left. Every LaneGroup that has used these threads must be closed
  // by now, and every LaneSocket destroyed. It may run on one of the threads.
  ~LaneThreads();

  int count() const { return static_cast<int>(threads_.size()); }

  // The loop of any thread's number, which wraps around; or of each thread in turn.
  asio::io_context& Loop(size_t thread) { return *loops_[thread % loops_.size()]; }
  asio::io_context& NextLoop() { return Loop(next_++); }

 private:
  LaneThreads() = default;

  std::vector<std::shared_ptr<asio::io_context>> loops_;
  std::vector<std::thread> threads_;
  std::atomic<size_t> next_ = 0;
};

}  // namespace fanfold::lanes

#endif  // FANFOLD_BASE_LANES_LANE_THREADS_H_
