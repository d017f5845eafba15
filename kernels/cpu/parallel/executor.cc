#include "kernels/cpu/parallel/executor.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/container/fixed_array.h"
#include "absl/synchronization/mutex.h"

namespace fanfold::kernels::cpu {
namespace {

// After about this much work on one batch, a thread moves on to any other batch that is waiting.
constexpr double kTimeSliceCost = 2 * kInlineCost;

}  // namespace

// One thread's share of the open pass's tasks. A thread finishes its own range before it helps with
// others, so that it reads memory in long runs and finds the data that it left in its cache.
struct alignas(64) Executor::TaskRange {
  // Takes all remaining tasks before `limit` at once, since there may be billions to skip, and
  // returns how many it took. The caller must hold one of the range's tasks, which keeps the pass
  // open.
  int64_t TakeUpTo(int64_t limit) {
    limit = std::min<int64_t>(limit, end);
    int64_t first = next;
    while (first < limit && !next.compare_exchange_weak(first, limit)) {
    }
    return std::max<int64_t>(limit - first, 0);
  }

  std::atomic<int64_t> next = 0, end = 0;
};

// A batch in progress. Its tasks are numbered consecutively through all phases, passes and
// launches.
struct Executor::BatchRun {
  struct Progress {
    static constexpr int64_t kNoFailure = INT64_MAX;

    // The launch's tasks from this one on are skipped. Earlier ones still run, and the earliest
    // failure is the one reported, so the status does not depend on the threads.
    std::atomic<int64_t> failed_task = kNoFailure;
  };

  BatchRun(Batch given, int threads)
      : batch(std::move(given)), progress(batch.launches.size()), ranges(threads) {}

  const CpuExecutable& executable() const {
    return static_cast<const CpuExecutable&>(*batch.executable);
  }
  const Phase& open_phase() const { return *executable().phases[phase]; }

  void Fail(int64_t launch, int64_t task, absl::Status status) {
    absl::MutexLock lock(&failure_mutex);
    if (task >= progress[launch].failed_task) return;
    progress[launch].failed_task = task;
    batch.launches[launch]->status = std::move(status);
  }

  void CancelIfStopped(int64_t launch) {
    const std::atomic<bool>* stop = batch.launches[launch]->stop;
    if (stop != nullptr && *stop)
      Fail(launch, 0, absl::CancelledError("the request was cancelled"));
  }

  // Moves on to the next pass, once the open one has ended. Returns false if there is none, or if
  // every launch has failed.
  bool Advance() {
    const CpuExecutable& code = executable();
    if (pass >= 0 && pass + 1 == open_phase().passes) {
      ++phase;
      pass = -1;
    }
    ++pass;
    if (phase == code.phases.size()) return false;
    bool any_left = false;
    for (int64_t launch = 0; launch < std::ssize(progress); ++launch) {
      // This is the last chance to stop, since the tasks of an update do not check.
      if (phase == code.first_update_phase && pass == 0) CancelIfStopped(launch);
      std::atomic<int64_t>& failed_task = progress[launch].failed_task;
      if (failed_task == Progress::kNoFailure) {
        any_left = true;
      } else {
        failed_task = 0;
      }
    }
    return any_left;
  }

  // Whether the open phase only copies a tensor, and every launch has that tensor in place already.
  bool PhaseIsNeedless() const {
    const std::optional<Executable::Copy>& copy = open_phase().optional_copy;
    return copy && copy->cost > 0 && std::ranges::all_of(batch.launches, [&](const Launch* launch) {
             return launch->slots[copy->from] == launch->slots[copy->to];
           });
  }

  // Returns false if the task was skipped, in which case the launch's later tasks must be skipped
  // too.
  bool RunTask(int64_t launch, int64_t task) {
    if (phase < executable().first_update_phase) CancelIfStopped(launch);
    if (task >= progress[launch].failed_task) return false;
    if (const auto fault = open_phase().Run(pass, task, *batch.launches[launch]))
      Fail(launch, task, FaultStatus(executable().plan, *fault));
    return true;
  }

  Batch batch;
  std::vector<Progress> progress;  // By launch.
  absl::Mutex failure_mutex;
  size_t phase = 0;
  int64_t pass = -1;
  int64_t first = 0, end = 0;  // The numbers of the open pass's tasks.
  absl::FixedArray<TaskRange, 4> ranges;
  std::atomic<int> queued_helpers = 0;
  std::atomic<int64_t> ended = 0, opened_passes = 0;
  std::atomic<bool> has_guest = false, finished = false;
};

// The arena reserves no slot for a caller, so it has `threads` threads of its own.
Executor::Executor(int threads, int process_thread_limit)
    : threads_(threads),
      limit_(std::in_place, tbb::global_control::max_allowed_parallelism, process_thread_limit),
      arena_(threads, 0),
      guests_arena_(std::max(1, threads - 1), 0) {}

// With one thread, RunInline queues no helper. oneTBB's limit is process-wide, so this sets none.
Executor::Executor() : threads_(1), arena_(1, 0), guests_arena_(1, 0) {}

Executor::~Executor() {
  while (enqueued_ > 0) std::this_thread::yield();
}

void Executor::Submit(Batch batch) {
  Enqueue(arena_, [this, run = NewRun(std::move(batch))] {
    if (OpenNextPass(run, 0)) RunTasks(run, 0, /*guest=*/false);
  });
}

// The guest stays between passes, since a thread that took its place would have to be woken.
void Executor::RunInline(Batch batch) {
  const std::shared_ptr<BatchRun> run = NewRun(std::move(batch));
  run->has_guest = true;
  if (!OpenNextPass(run, 0)) return;
  while (true) {
    const int64_t passes = run->opened_passes;
    if (!RunTasks(run, 0, /*guest=*/true)) return;
    ++run->queued_helpers;
    while (run->opened_passes == passes && !run->finished && in_arena_ == 0)
      std::this_thread::yield();
    --run->queued_helpers;
    if (run->finished) return;
    if (in_arena_ > 0) return Leave(run, 0);
  }
}

void Executor::Leave(const std::shared_ptr<BatchRun>& run, size_t home) {
  run->has_guest = false;
  AddHelper(run, home);
}

template <typename Work>
void Executor::Enqueue(tbb::task_arena& arena, Work work) {
  const int64_t own = &arena == &arena_ ? 1 : 0;
  ++enqueued_;
  in_arena_ += own;
  waiting_ += own;
  arena.enqueue([this, own, work = std::make_shared<std::optional<Work>>(std::move(work))] {
    waiting_ -= own;
    (**work)();
    work->reset();
    in_arena_ -= own;
    --enqueued_;
  });
}

std::shared_ptr<Executor::BatchRun> Executor::NewRun(Batch batch) const {
  const double cost = batch.executable->cost * static_cast<double>(batch.launches.size());
  return std::make_shared<BatchRun>(std::move(batch), cost <= kInlineCost ? 1 : threads_);
}

bool Executor::OpenNextPass(const std::shared_ptr<BatchRun>& run, size_t home) {
  do {
    if (!run->Advance()) {
      run->finished = true;
      std::exchange(run->batch.done, nullptr)();
      return false;
    }
  } while (run->PhaseIsNeedless());
  const Phase& phase = run->open_phase();
  const auto launches = static_cast<int64_t>(run->batch.launches.size());
  const int64_t tasks = phase.tasks * launches;
  const int64_t first = run->first = std::exchange(run->end, run->end + tasks);
  const int64_t ranges = phase.cost / phase.passes * launches <= kInlineCost
                             ? 1
                             : std::min<int64_t>(run->ranges.size(), tasks);
  // No range is empty, so the pass cannot end before the last range is set.
  for (int64_t i = 0; i < ranges; ++i) {
    run->ranges[i].next = first + tasks * i / ranges;
    run->ranges[i].end = first + tasks * (i + 1) / ranges;
  }
  const int64_t first_helper = run->queued_helpers + 1;
  ++run->opened_passes;
  for (int64_t i = first_helper; i < ranges; ++i) AddHelper(run, (home + i) % ranges);
  return true;
}

void Executor::AddHelper(const std::shared_ptr<BatchRun>& run, size_t home) {
  ++run->queued_helpers;
  Enqueue(run->has_guest ? guests_arena_ : arena_, [this, run, home] {
    --run->queued_helpers;
    RunTasks(run, home, /*guest=*/false);
  });
}

bool Executor::RunTasks(const std::shared_ptr<BatchRun>& run, size_t home, bool guest) {
  const bool with_guest = run->has_guest;
  double spent = 0;
  for (size_t exhausted = 0; exhausted < run->ranges.size();) {
    TaskRange& range = run->ranges[(home + exhausted) % run->ranges.size()];
    int64_t task = range.next;
    if (task >= range.end) {
      ++exhausted;
      continue;
    }
    // A guest and its helpers move to the arena once that has work, so that no more threads run
    // than the arena has.
    if (spent > kTimeSliceCost &&
        (guest ? in_arena_ > 0
               : waiting_ > run->queued_helpers || (with_guest && !run->has_guest))) {
      guest ? Leave(run, home) : AddHelper(run, home);
      return false;
    }
    if (!range.next.compare_exchange_weak(task, task + 1)) continue;
    const int64_t end = run->end;
    const Phase& phase = run->open_phase();
    const int64_t launch = (task - run->first) / phase.tasks;
    const int64_t launch_first = run->first + launch * phase.tasks;
    int64_t taken = 1;
    if (run->RunTask(launch, task - launch_first)) {
      spent += phase.cost / phase.passes / phase.tasks;
    } else {
      taken += range.TakeUpTo(launch_first + phase.tasks);
    }
    if ((run->ended += taken) != end) continue;
    if (!OpenNextPass(run, home)) return false;
    exhausted = 0;
  }
  return true;
}

}  // namespace fanfold::kernels::cpu
