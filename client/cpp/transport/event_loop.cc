#include "client/cpp/transport/event_loop.h"

#include <algorithm>

namespace fanfold::internal {
namespace {

// After this long with no waiter, the loop's own thread polls, so that an idle client answers pings
// and sees its server go.
constexpr auto kIdleAfter = std::chrono::milliseconds(20);

// A thread moves a few GB/s in the clear, and less with TLS or compression. The caller has work of
// its own, so the lanes take at most half of the cores.
constexpr unsigned kMaxLaneThreads = 4;

}  // namespace

gpr_timespec ToTimespec(Clock::time_point time) {
  if (time == kNever) return gpr_inf_future(GPR_CLOCK_MONOTONIC);
  const std::chrono::nanoseconds left = time - Clock::now();
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_nanos(std::max<int64_t>(left.count(), 0), GPR_TIMESPAN));
}

EventLoop::EventLoop()
    : on_interrupt_([this](bool) {
        const Lock lock(mutex_);
        interrupting_ = false;
      }),
      thread_([this] { Serve(); }) {}

EventLoop::~EventLoop() {
  if (thread_.joinable()) Stop();
  queue_.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue_.Next(&tag, &ok);) {
  }
}

lanes::LaneThreads& EventLoop::lane_threads() {
  if (lane_threads_ == nullptr) {
    const unsigned count = std::clamp(std::thread::hardware_concurrency() / 2, 1U, kMaxLaneThreads);
    lane_threads_ = std::make_unique<lanes::LaneThreads>(count);
  }
  return *lane_threads_;
}

void EventLoop::Stop() {
  lane_threads_.reset();
  {
    const Lock lock(mutex_);
    stopping_ = true;
    Interrupt();
  }
  thread_wanted_.notify_one();
  thread_.join();
}

void EventLoop::Schedule(Clock::time_point time, const void* key, Task task) {
  Lock lock(mutex_);
  if (stopped_) {
    lock.unlock();
    return task();
  }
  tasks_.emplace(time, std::pair(key, std::move(task)));
  if (time < polling_until_) Interrupt();
  if (key == nullptr && !HasPoller()) HandOverPolling();
}

void EventLoop::Unschedule(Clock::time_point time, const void* key) {
  const Lock lock(mutex_);
  const auto [first, last] = tasks_.equal_range(time);
  const auto found = std::find_if(first, last, [&](auto& t) { return t.second.first == key; });
  if (found != last) tasks_.erase(found);
}

void EventLoop::EnsurePoller() {
  if (OnPoller()) return;
  const Lock lock(mutex_);
  if (!HasPoller()) HandOverPolling();
}

void EventLoop::Raise(Signal& signal) {
  Lock lock(mutex_);
  expected_.fetch_sub(1, std::memory_order_relaxed);
  signal.raised_.store(true, std::memory_order_release);
  const std::vector<Task> tasks = std::move(signal.tasks_);
  lock.unlock();
  signal.changed_.notify_all();
  for (const Task& task : tasks) task();
}

void EventLoop::After(Signal& signal, Task task) {
  Lock lock(mutex_);
  if (!signal.raised()) return signal.tasks_.push_back(std::move(task));
  lock.unlock();
  Post(std::move(task));
}

bool EventLoop::Await(Signal& signal, Clock::time_point deadline) {
  const auto waits = [&] {
    return !signal.raised() && (deadline == kNever || Clock::now() < deadline);
  };
  Lock lock(mutex_);
  ++awaits_;
  while (HasPoller() && waits()) {
    waiting_.push_back(&signal);
    if (deadline == kNever) {
      signal.changed_.wait(lock);
    } else {
      signal.changed_.wait_until(lock, deadline);
    }
    waiting_.erase(std::ranges::find(waiting_, &signal));
  }
  if (HasPoller()) return signal.raised();
  poller_ = std::this_thread::get_id();
  while (waits()) Step(lock, deadline);
  poller_ = std::thread::id();
  HandOverPolling();
  return signal.raised();
}

bool EventLoop::RunTaskDueBy(Lock& lock, Clock::time_point time) {
  if (tasks_.empty() || tasks_.begin()->first > time) return false;
  Task task = std::move(tasks_.extract(tasks_.begin()).mapped().second);
  lock.unlock();
  std::exchange(task, nullptr)();
  lock.lock();
  return true;
}

void EventLoop::Step(Lock& lock, Clock::time_point deadline) {
  if (RunTaskDueBy(lock, Clock::now())) return;
  if (!tasks_.empty()) deadline = std::min(deadline, tasks_.begin()->first);
  polling_until_ = deadline;
  lock.unlock();
  // Spinning pays only for a lone call. With more in flight, the server has better use for the
  // core.
  const bool lone_call = expected_.load(std::memory_order_relaxed) == 1;
  const auto poll = [this] { return HandleNext(gpr_inf_past(GPR_CLOCK_MONOTONIC)); };
  if (!lone_call || !spinner_.Spin(poll)) HandleNext(ToTimespec(deadline));
  lock.lock();
}

bool EventLoop::HandleNext(gpr_timespec deadline) {
  void* tag = nullptr;
  bool ok = false;
  if (queue_.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return false;
  (*static_cast<Event*>(tag))(ok);
  return true;
}

void EventLoop::RunDeferred(Lock& lock) {
  if (RunTaskDueBy(lock, Clock::now())) return;
  lock.unlock();
  for (const Task& task : std::exchange(deferred_, {})) task();
  lock.lock();
}

void EventLoop::Interrupt() {
  if (interrupting_ || !HasPoller() || OnPoller()) return;
  interrupting_ = true;
  interrupt_.Set(&queue_, gpr_inf_past(GPR_CLOCK_MONOTONIC), &on_interrupt_);
}

void EventLoop::HandOverPolling() {
  const auto waiter = std::ranges::find(waiting_, false, &Signal::raised);
  if (waiter != waiting_.end()) return (*waiter)->changed_.notify_all();
  const bool posted = !tasks_.empty() && tasks_.begin()->first == Clock::time_point();
  if (!wanted_ && (posted || expected_.load(std::memory_order_relaxed) > 0)) {
    wanted_ = true;
    thread_wanted_.notify_one();
  }
}

void EventLoop::Serve() {
  Lock lock(mutex_);
  while (!stopping_ || HasPoller()) {
    const uint64_t awaits_before = awaits_;
    thread_wanted_.wait_for(lock, kIdleAfter,
                            [&] { return wanted_ || (stopping_ && !HasPoller()); });
    const bool needed = std::exchange(wanted_, false) || awaits_ == awaits_before;
    if (!needed || HasPoller()) continue;
    poller_ = std::this_thread::get_id();
    for (const uint64_t awaits = awaits_; awaits == awaits_ && !stopping_;) {
      deferred_.empty() ? Step(lock, kNever) : RunDeferred(lock);
    }
    poller_ = std::thread::id();
    HandOverPolling();
  }
  poller_ = std::this_thread::get_id();
  while (RunTaskDueBy(lock, kNever)) {
  }
  RunDeferred(lock);
  // poller_ stays set. Every signal has been raised, so no thread needs to poll again.
  stopped_ = true;
}

}  // namespace fanfold::internal
