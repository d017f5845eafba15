#include "server/scheduler/compile_queue.h"

#include <algorithm>
#include <ctime>

#include "absl/time/time.h"
#include "base/refusal.h"
#include "base/status.h"
#include "base/units.h"

namespace fanfold::server {
namespace {

// Time slices count CPU time, so that a busy machine does not make a short compile a long one.
Clock::duration ThreadCpuTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return absl::ToChronoNanoseconds(absl::DurationFromTimespec(time));
}

}  // namespace

void CompileQueue::FairQueue::Push(Entry entry) {
  auto found = std::ranges::find(clients_, entry.client, &ClientTasks::client);
  if (found == clients_.end()) found = clients_.insert(found, {entry.client, {}});
  found->tasks.push_back(std::move(entry.task));
}

CompileQueue::Entry CompileQueue::FairQueue::Pop() {
  const void* client = clients_.front().client;
  Entry entry{client, Remove(client, *clients_.front().tasks.front())};
  MoveToBack(client);
  return entry;
}

std::shared_ptr<CompileQueue::Task> CompileQueue::FairQueue::Remove(const void* client,
                                                                    const Task& task) {
  const auto owner = std::ranges::find(clients_, client, &ClientTasks::client);
  if (owner == clients_.end()) return nullptr;
  const auto found = std::ranges::find(owner->tasks, &task, &std::shared_ptr<Task>::get);
  if (found == owner->tasks.end()) return nullptr;
  std::shared_ptr<Task> removed = std::move(*found);
  owner->tasks.erase(found);
  if (owner->tasks.empty()) clients_.erase(owner);
  return removed;
}

void CompileQueue::FairQueue::MoveToBack(const void* client) {
  const auto found = std::ranges::find(clients_, client, &ClientTasks::client);
  if (found != clients_.end()) clients_.splice(clients_.end(), clients_, found);
}

// One run of the compiler for a task, and the memory that is reserved for it meanwhile.
class CompileQueue::Attempt {
 public:
  Attempt(CompileQueue& queue, Task& task, bool is_long)
      : queue_(queue), task_(task), is_long_(is_long) {}

  absl::Status Run() {
    FANFOLD_RETURN_IF_ERROR(task_.CheckWanted(Clock::now()));
    return task_.Compile([this](int64_t bytes) { return Poll(bytes); });
  }

  bool is_long() const { return is_long_; }
  bool preempted() const { return preempted_; }

 private:
  static constexpr int64_t kReservationStep = 1 << 20;

  absl::Status Poll(int64_t bytes) {
    FANFOLD_RETURN_IF_ERROR(task_.CheckWanted(Clock::now()));
    if (!is_long_ && ThreadCpuTime() >= slice_end_) {
      absl::MutexLock lock(&queue_.mutex_);
      preempted_ = queue_.long_running_ || !queue_.long_.empty();
      if (preempted_) return absl::AbortedError("another long compile goes first");
      is_long_ = queue_.long_running_ = true;
    }
    const int64_t counted = bytes - kUncountedBytes;
    return counted > reserved_bytes_ ? Reserve(counted) : absl::OkStatus();
  }

  // A compile may take only half of the free memory. Its heap grows in small steps, so without that
  // cap it would use up the budget, and other requests would be refused first.
  absl::Status Reserve(int64_t bytes) {
    reservation_ = {};
    reserved_bytes_ = kernels::RoundUp(bytes, kReservationStep);
    if (!queue_.pool_.CheckRoom(2 * reserved_bytes_).ok()) {
      return base::OutOfMemory(
          "compiling the program needs over ", base::FormatBytes(bytes),
          ", and a compile may take half of the free memory; --memory-limit raises it");
    }
    FANFOLD_ASSIGN_OR_RETURN(reservation_, queue_.pool_.Reserve(reserved_bytes_));
    return absl::OkStatus();
  }

  CompileQueue& queue_;
  Task& task_;
  const Clock::duration slice_end_ = ThreadCpuTime() + queue_.time_slice_;
  bool is_long_;
  bool preempted_ = false;
  kernels::BufferPool::Reservation reservation_;
  int64_t reserved_bytes_ = 0;
};

void CompileQueue::Submit(const void* client, std::shared_ptr<Task> task) {
  absl::MutexLock lock(&mutex_);
  untried_.Push({client, std::move(task)});
  PostRunNext();
}

void CompileQueue::Withdraw(const void* client, const Task& task, absl::Status status) {
  std::shared_ptr<Task> withdrawn;
  {
    absl::MutexLock lock(&mutex_);
    withdrawn = untried_.Remove(client, task);
    if (withdrawn == nullptr) withdrawn = long_.Remove(client, task);
  }
  if (withdrawn != nullptr) withdrawn->OnCompiled(std::move(status));
}

// Called whenever a task becomes able to start. RunNext picks the task only once a thread is free.
void CompileQueue::PostRunNext() {
  threads_.Post([this] { RunNext(); });
}

void CompileQueue::RunNext() {
  Entry entry;
  bool is_long = false;
  {
    absl::MutexLock lock(&mutex_);
    is_long = !long_running_ && !long_.empty();
    if (!is_long && untried_.empty()) return;
    long_running_ |= is_long;
    entry = (is_long ? long_ : untried_).Pop();
  }
  absl::Status status;
  bool preempted = false;
  {
    Attempt attempt(*this, *entry.task, is_long);
    status = attempt.Run();
    is_long = attempt.is_long();
    preempted = attempt.preempted();
  }
  {
    absl::MutexLock lock(&mutex_);
    if (is_long) {
      long_running_ = false;
      long_.MoveToBack(entry.client);
    }
    // This is checked under the lock, since a Withdraw during the attempt found nothing to remove.
    if (preempted) status = entry.task->CheckWanted(Clock::now());
    const bool waits = preempted && status.ok();
    if (waits) long_.Push(std::move(entry));
    if (!long_running_ && !long_.empty()) PostRunNext();
    if (waits) return;
  }
  entry.task->OnCompiled(std::move(status));  // NOLINT(bugprone-use-after-move): not if it waits.
}

}  // namespace fanfold::server
