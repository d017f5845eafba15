#include "base/lanes/lane_threads.h"

#include <pthread.h>

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <csignal>

namespace fanfold::lanes {

// Because this constructor delegates, the destructor joins the first threads if a later one throws.
LaneThreads::LaneThreads(int count) : LaneThreads() {
  for (int i = 0; i < count; ++i) {
    const auto loop = loops_.emplace_back(std::make_shared<asio::io_context>(1));
    // The first socket makes the loop's descriptors, which a busy server might be out of later.
    const asio::ip::tcp::socket first(*loop);
    threads_.emplace_back([loop] {
      pthread_setname_np(pthread_self(), "fanfold-lane");
      // OpenSSL writes without MSG_NOSIGNAL, and a program's own handlers belong on its own
      // threads.
      sigset_t signals;
      sigfillset(&signals);
      for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
      pthread_sigmask(SIG_BLOCK, &signals, nullptr);
      const auto work = asio::make_work_guard(*loop);
      loop->run();
    });
  }
}

LaneThreads::~LaneThreads() {
  for (const auto& loop : loops_) loop->stop();
  for (std::thread& thread : threads_)
    thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
}

}  // namespace fanfold::lanes
