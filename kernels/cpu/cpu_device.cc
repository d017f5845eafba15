#include "kernels/cpu/cpu_device.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <thread>

#include "absl/container/fixed_array.h"
#include "absl/synchronization/mutex.h"
#include "base/status.h"
#include "kernels/common/compile_meter.h"
#include "kernels/cpu/matmul/gemm_dispatch.h"
#include "kernels/cpu/matmul/matmul_phases.h"
#include "kernels/cpu/parallel/phase.h"
#include "kernels/cpu/sparse_phases.h"
#include "kernels/cpu/tiling/fused_phases.h"

namespace fanfold::kernels {
namespace {

struct CpuExecutable : Executable {
  cpu::Phases phases;
  size_t first_update_phase = SIZE_MAX;  // See Plan::first_update_kernel.
};

// A share of the open pass's tasks. A thread works through one lane before it helps with others,
// so that it reads memory in long runs, and meets the data that it left in its cache.
struct alignas(64) TaskRange {
  std::atomic<int64_t> next = 0, end = 0;
};

// A batch in progress. Its tasks are numbered through all phases, passes and launches. Whoever ends
// a pass's last task opens the next pass, so no thread ever waits.
struct BatchRun {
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
  const cpu::Phase& open_phase() const { return *executable().phases[phase]; }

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

  // Between passes: moves on to the next. False if there is none, or if every launch has failed.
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
      // The last chance to stop: no task of an update asks.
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

  Batch batch;
  std::vector<Progress> progress;  // By launch.
  absl::Mutex failure_mutex;
  size_t phase = 0;
  int64_t pass = -1;
  int64_t first = 0, end = 0;  // The open pass's tasks.
  absl::FixedArray<TaskRange, 4> ranges;
  std::atomic<int> queued_helpers = 0;  // Queued.
  std::atomic<int64_t> ended = 0;
};

class CpuDevice final : public Device {
 public:
  // The arena keeps no slot for a caller, so it has `threads` workers.
  explicit CpuDevice(int threads)
      : threads_(threads),
        limit_(std::in_place, tbb::global_control::max_allowed_parallelism,
               TbbThreadLimit(threads)),
        arena_(threads, 0) {}

  // With one thread RunInline asks for no helper. The limit is process-wide, so this sets none.
  CpuDevice() : threads_(1), arena_(1, 0) {}

  ~CpuDevice() override {
    while (enqueued_ > 0) std::this_thread::yield();
  }

  Description Describe() const override { return {"cpu", cpu::WidestInstructionSet(), threads_}; }

  absl::StatusOr<std::shared_ptr<const Executable>> Prepare(
      Plan plan, const CompilePoll& poll) const override {
    CompileMeter meter(poll);
    FANFOLD_RETURN_IF_ERROR(meter.Hold(plan));
    auto executable = std::make_shared<CpuExecutable>();
    cpu::Phases& phases = executable->phases;
    for (int k = 0; k < plan.kernels.size(); ++k) {
      // Lowering one kernel can take a few hundred microseconds.
      FANFOLD_RETURN_IF_ERROR(meter.Poll());
      const size_t first = phases.size();
      if (k == plan.first_update_kernel) executable->first_update_phase = first;
      std::visit([&](const auto& work) { cpu::AppendPhases(work, phases); }, plan.kernels[k].work);
      for (const auto& phase : std::span(phases).subspan(first)) {
        executable->scratch_bytes = std::max(executable->scratch_bytes, phase->scratch_bytes);
        executable->cost += kPhaseCost + phase->cost;
        if (phase->optional_copy) executable->optional_copies.push_back(*phase->optional_copy);
        FANFOLD_RETURN_IF_ERROR(meter.Hold(cpu::kPhaseBytes + phase->owned_bytes +
                                           kVectorEntryBytes<void*> +
                                           kVectorEntryBytes<Executable::Copy>));
      }
    }
    FANFOLD_RETURN_IF_ERROR(meter.Hold(BlockBytes(sizeof(CpuExecutable) + 16)));
    FANFOLD_RETURN_IF_ERROR(meter.Poll());
    executable->bytes = meter.bytes();
    executable->plan = std::move(plan);
    return executable;
  }

  void Submit(Batch batch) override {
    Enqueue([this, run = NewRun(std::move(batch))] { Start(run); });
  }

  void RunInline(Batch batch) override { Start(NewRun(std::move(batch))); }

 private:
  static constexpr double kPhaseCost = 1024;

  // A thread gives its turn to other jobs after about this much work.
  static constexpr double kTimeSliceCost = 2 * kInlineCost;

  template <typename Work>
  void Enqueue(Work work) {
    ++enqueued_;
    ++waiting_;
    arena_.enqueue([this, work = std::make_shared<std::optional<Work>>(std::move(work))] {
      --waiting_;
      (**work)();
      work->reset();
      --enqueued_;
    });
  }

  std::shared_ptr<BatchRun> NewRun(Batch batch) const {
    const double cost = batch.executable->cost * static_cast<double>(batch.launches.size());
    return std::make_shared<BatchRun>(std::move(batch), cost <= kInlineCost ? 1 : threads_);
  }

  void Start(const std::shared_ptr<BatchRun>& run) {
    if (OpenNextPass(run, 0)) RunTasks(run, 0);
  }

  // False if there was none, and the batch is done. Helpers are sent to the lanes after `home`.
  bool OpenNextPass(const std::shared_ptr<BatchRun>& run, size_t home) {
    if (!run->Advance()) {
      std::exchange(run->batch.done, nullptr)();
      return false;
    }
    const cpu::Phase& phase = run->open_phase();
    const auto launches = static_cast<int64_t>(run->batch.launches.size());
    const int64_t tasks = phase.tasks * launches;
    const int64_t first = run->first = std::exchange(run->end, run->end + tasks);
    const int64_t ranges = phase.cost / phase.passes * launches <= kInlineCost
                               ? 1
                               : std::min<int64_t>(run->ranges.size(), tasks);
    // No lane is empty, so the pass cannot end before the last is set.
    for (int64_t i = 0; i < ranges; ++i) {
      run->ranges[i].next = first + tasks * i / ranges;
      run->ranges[i].end = first + tasks * (i + 1) / ranges;
    }
    for (int64_t i = run->queued_helpers + 1; i < ranges; ++i) AddHelper(run, (home + i) % ranges);
    return true;
  }

  void AddHelper(const std::shared_ptr<BatchRun>& run, size_t home) {
    ++run->queued_helpers;
    Enqueue([this, run, home] {
      --run->queued_helpers;
      RunTasks(run, home);
    });
  }

  void RunTasks(const std::shared_ptr<BatchRun>& run, size_t home) {
    double spent = 0;
    for (size_t exhausted = 0; exhausted < run->ranges.size();) {
      TaskRange& range = run->ranges[(home + exhausted) % run->ranges.size()];
      int64_t task = range.next;
      if (task >= range.end) {
        ++exhausted;
        continue;
      }
      if (spent > kTimeSliceCost && waiting_ > run->queued_helpers) return AddHelper(run, home);
      if (!range.next.compare_exchange_weak(task, task + 1)) continue;
      const int64_t end = run->end;
      const cpu::Phase& phase = run->open_phase();
      const int64_t launch = (task - run->first) / phase.tasks;
      const int64_t launch_first = run->first + launch * phase.tasks;
      int64_t taken = 1;
      if (RunTask(*run, launch, task - launch_first)) {
        spent += phase.cost / phase.passes / phase.tasks;
      } else {
        taken += TakeUpTo(range, launch_first + phase.tasks);
      }
      if ((run->ended += taken) != end) continue;
      if (!OpenNextPass(run, home)) return;
      exhausted = 0;
    }
  }

  // False if the task is to be skipped, and so are its launch's later ones.
  static bool RunTask(BatchRun& run, int64_t launch, int64_t task) {
    if (run.phase < run.executable().first_update_phase) run.CancelIfStopped(launch);
    if (task >= run.progress[launch].failed_task) return false;
    if (const auto fault = run.open_phase().Run(run.pass, task, *run.batch.launches[launch]))
      run.Fail(launch, task, FaultStatus(run.executable().plan, *fault));
    return true;
  }

  // Takes all of the lane's tasks before `end` at once, since there may be billions to skip.
  // Returns how many. The caller holds one of the lane's tasks, which keeps the pass open.
  static int64_t TakeUpTo(TaskRange& range, int64_t end) {
    end = std::min<int64_t>(end, range.end);
    int64_t next = range.next;
    while (next < end && !range.next.compare_exchange_weak(next, end)) {
    }
    return std::max<int64_t>(end - next, 0);
  }

  const int threads_;
  const std::optional<tbb::global_control> limit_;
  tbb::task_arena arena_;
  std::atomic<int64_t> enqueued_ = 0;  // Waiting or running.
  std::atomic<int64_t> waiting_ = 0;
};

}  // namespace

std::unique_ptr<Device> MakeCpuDevice(int threads) { return std::make_unique<CpuDevice>(threads); }

std::unique_ptr<Device> MakeInlineCpuDevice() { return std::make_unique<CpuDevice>(); }

int64_t CountCpuTasks(const Executable& executable) {
  const cpu::Phases& phases = static_cast<const CpuExecutable&>(executable).phases;
  return phases.empty() ? 0 : (*std::ranges::max_element(phases, {}, &cpu::Phase::cost))->tasks;
}

}  // namespace fanfold::kernels
