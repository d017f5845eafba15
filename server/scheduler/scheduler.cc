#include "server/scheduler/scheduler.h"

#include <algorithm>

#include "base/status.h"

namespace fanfold::server {
namespace {

// The most that a batch in each lane may cost: about 30 us, 1 ms and 30 ms of one core. Anything
// dearer runs alone, in the last lane.
constexpr std::array<double, Scheduler::kLanes - 1> kLaneCosts = {
    kernels::kInlineCost, 32 * kernels::kInlineCost, 1024 * kernels::kInlineCost};

const kernels::Executable& ExecutableOf(Scheduler::Job& job) {
  return *job.invocation().executable();
}

size_t LaneOf(Scheduler::Job& job) {
  return std::ranges::lower_bound(kLaneCosts, ExecutableOf(job).cost) - kLaneCosts.begin();
}

}  // namespace

Scheduler::Scheduler(kernels::Device& device, Metrics& metrics, Limits limits)
    : device_(device),
      metrics_(metrics),
      limits_(limits),
      batches_per_lane_(std::max(2, device.Describe().threads)),
      delaying_(limits.max_batch_delay > Clock::duration::zero()) {
  if (!delaying_) return;
  timer_ = std::jthread([this] {
    for (alarm_.Wait(); delaying_; alarm_.Wait()) Dispatch();
  });
}

Scheduler::~Scheduler() {
  StopDelaying();
  while (!idle()) std::this_thread::yield();
}

absl::Status Scheduler::QueueFull() const {
  return absl::ResourceExhaustedError(base::Cat("the queue is full, at ", limits_.max_queue_size,
                                                " requests; --max-queue-size raises it"));
}

void Scheduler::Vacate(Account& account) {
  --account.places_;
  --depth_;
}

absl::StatusOr<Scheduler::Place> Scheduler::Admit(Account& account) {
  ++account.places_;
  Place place(&account, {this});
  if (++depth_ <= limits_.max_queue_size) return place;

  std::shared_ptr<Job> evicted;
  {
    absl::MutexLock lock(&mutex_);
    Account* heaviest = &account;
    size_t its_lane = 0;
    for (size_t lane = kLanes; lane-- > 0;) {
      for (Account* other : lanes_[lane].turns) {
        if (other->places_ > heaviest->places_)
          std::tie(heaviest, its_lane) = std::pair(other, lane);
      }
    }
    if (heaviest == &account) return QueueFull();
    evicted = Remove(*heaviest, its_lane, heaviest->queues_[its_lane].size() - 1);
  }
  evicted->OnEnded(QueueFull(), {});
  return place;
}

void Scheduler::Enqueue(std::shared_ptr<Job> job, Place place) {
  const size_t lane = LaneOf(*job);
  job->enqueued_ = Clock::now();
  bool full = false;
  {
    absl::MutexLock lock(&mutex_);
    auto& queue = place->queues_[lane];
    if (queue.empty()) lanes_[lane].turns.push_back(place.get());
    job->account_ = place.get();
    job->queue_place_ = std::move(place);
    queue.push_back(std::move(job));
    full = queue.size() >= limits_.max_batch_size || depth_ >= limits_.max_queue_size;
  }
  if (full) Dispatch();
}

std::shared_ptr<Scheduler::Job> Scheduler::Remove(Account& account, size_t lane, size_t index) {
  auto& queue = account.queues_[lane];
  std::shared_ptr<Job> job = std::move(queue[index]);
  queue.erase(queue.begin() + index);
  if (queue.empty()) std::erase(lanes_[lane].turns, &account);
  job->queue_place_.reset();
  return job;
}

void Scheduler::Withdraw(Account& account, Job& job, absl::Status status) {
  std::shared_ptr<Job> withdrawn;
  {
    absl::MutexLock lock(&mutex_);
    if (!job.queue_place_) return;
    const size_t lane = LaneOf(job);
    const auto& queue = account.queues_[lane];
    withdrawn = Remove(account, lane,
                       std::ranges::find(queue, &job, &std::shared_ptr<Job>::get) - queue.begin());
  }
  withdrawn->OnEnded(std::move(status), {});
}

Scheduler::Jobs Scheduler::TakeBatch(size_t lane) {
  std::deque<Account*>& turns = lanes_[lane].turns;
  const bool last = lane == kLanes - 1;
  if (lane > 0 && lanes_[lane].running >= batches_per_lane_) {
    const auto idle =
        last ? std::ranges::find(turns, 0, &Account::running_in_last_lane_) : turns.end();
    if (idle == turns.end()) return {};
    std::rotate(turns.begin(), idle, std::next(idle));
  }
  for (size_t tries = turns.size(); tries > 0; --tries) {
    Job& first = *turns.front()->queues_[lane].front();
    const kernels::Executable& executable = ExecutableOf(first);
    const bool merges = !last && executable.plan.updates.empty();
    const auto most = static_cast<size_t>(
        merges ? std::min<double>(limits_.max_batch_size, kLaneCosts[lane] / executable.cost) : 1);

    // One position at a time across the connections, so that none fills the batch ahead of the
    // rest.
    absl::InlinedVector<std::pair<Account*, size_t>, 64> chosen;
    bool more = true;
    for (size_t index = 0; more && index < 2 * most; ++index) {
      more = false;
      for (Account* account : turns) {
        if (index >= account->queues_[lane].size() || chosen.size() == most) continue;
        more = true;
        if (&ExecutableOf(*account->queues_[lane][index]) == &executable)
          chosen.emplace_back(account, index);
      }
    }
    turns.push_back(turns.front());
    turns.pop_front();
    if (const auto due = first.enqueued_ + limits_.max_batch_delay;
        delaying_ && chosen.size() < most && Clock::now() < due) {
      alarm_.Set(due);
      continue;
    }
    Jobs jobs(chosen.size());
    for (size_t i = chosen.size(); i-- > 0;)
      jobs[i] = Remove(*chosen[i].first, lane, chosen[i].second);
    if (lane > 0) ++lanes_[lane].running;
    if (last) ++jobs[0]->account_->running_in_last_lane_;
    return jobs;
  }
  return {};
}

void Scheduler::Dispatch() {
  while (true) {
    Jobs jobs;
    size_t lane = kLanes;
    {
      // Dearest first, since handing those to the device takes no time.
      absl::MutexLock lock(&mutex_);
      while (jobs.empty() && lane > 0) jobs = TakeBatch(--lane);
    }
    if (jobs.empty()) return;
    Launch(lane, std::move(jobs));
  }
}

void Scheduler::Launch(size_t lane, Jobs jobs) {
  const Clock::time_point start = Clock::now();
  const std::shared_ptr<Job> first = jobs[0];
  std::erase_if(jobs, [&](const std::shared_ptr<Job>& job) {
    const absl::Status status = job->CheckWanted(start);
    if (!status.ok()) job->OnEnded(status, {});
    return !status.ok();
  });
  if (jobs.empty()) return LeaveLane(lane, *first);
  kernels::Batch batch{jobs[0]->invocation().executable()};
  batch.launches.reserve(jobs.size());
  for (const auto& job : jobs) batch.launches.push_back(&job->invocation().launch());
  batch.done = [this, lane, start, jobs = std::move(jobs)] {
    const Clock::duration kernel = Clock::now() - start;
    metrics_.CountBatch(jobs.size());
    metrics_.CountStage(Stage::kKernel, kernel);
    if (lane > 0) LeaveLane(lane, *jobs[0]);
    for (const auto& job : jobs) {
      metrics_.CountQueueTime(start - job->enqueued_);
      job->OnEnded(job->invocation().launch().status,
                   {start - job->enqueued_, kernel, static_cast<int>(jobs.size())});
    }
    if (lane == 0) return;
    Dispatch();
    --running_;
  };
  if (lane == 0) return device_.Join(std::move(batch));
  ++running_;
  device_.Submit(std::move(batch));
}

void Scheduler::LeaveLane(size_t lane, Job& first) {
  absl::MutexLock lock(&mutex_);
  if (lane > 0) --lanes_[lane].running;
  if (lane == kLanes - 1) --first.account_->running_in_last_lane_;
}

bool Scheduler::MayWaitLong(const Account& account, double cost) {
  if (cost <= kLaneCosts.back()) return false;
  absl::MutexLock lock(&mutex_);
  return account.running_in_last_lane_ > 0 || !account.queues_.back().empty();
}

void Scheduler::StopDelaying() {
  delaying_ = false;
  alarm_.Set(Clock::now());
  Dispatch();
}

}  // namespace fanfold::server
