#include "server/scheduler/scheduler.h"

#include <algorithm>

#include "base/refusal.h"
#include "base/status.h"

namespace fanfold::server {
namespace {

// The most that a batch in each tier may cost: about 30 us, 1 ms and 30 ms of one core. A task that
// costs more runs alone, in the last tier.
constexpr std::array<double, Scheduler::kTiers - 1> kTierCosts = {
    kernels::kInlineCost, 32 * kernels::kInlineCost, 1024 * kernels::kInlineCost};

const kernels::Executable& ExecutableOf(Scheduler::Task& task) {
  return *task.invocation().executable();
}

size_t TierOf(Scheduler::Task& task) {
  return std::ranges::lower_bound(kTierCosts, task.invocation().cost()) - kTierCosts.begin();
}

thread_local Scheduler::Volunteer* volunteer = nullptr;

}  // namespace

Scheduler::Volunteer::Volunteer(Scheduler& scheduler, const ClientQueue& client)
    : scheduler_(scheduler), client_(client) {
  volunteer = this;
}

bool Scheduler::Volunteer::Run() {
  volunteer = nullptr;
  if (!batch_) return false;
  scheduler_.device_.RunInline(*std::move(batch_));
  return true;
}

Scheduler::Scheduler(kernels::Device& device, Metrics& metrics, Limits limits)
    : device_(device),
      metrics_(metrics),
      limits_(limits),
      batches_per_tier_(std::max(2, device.Describe().threads)),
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
  const std::string message = base::Cat("the queue is full, at ", limits_.max_queue_size,
                                        " requests; --max-queue-size raises it");
  return base::WithRefusal(absl::ResourceExhaustedError(message), Refusal::kQueue);
}

void Scheduler::Release(ClientQueue& client) {
  --client.tickets_;
  --depth_;
}

absl::StatusOr<Scheduler::QueueTicket> Scheduler::Admit(ClientQueue& client) {
  ++client.tickets_;
  QueueTicket ticket(&client, {this});
  if (++depth_ <= limits_.max_queue_size) return ticket;

  std::shared_ptr<Task> evicted;
  {
    absl::MutexLock lock(&mutex_);
    ClientQueue* heaviest = &client;
    size_t heaviest_tier = 0;
    for (size_t tier = kTiers; tier-- > 0;) {
      for (ClientQueue* other : tiers_[tier].turns) {
        if (other->tickets_ > heaviest->tickets_)
          std::tie(heaviest, heaviest_tier) = std::pair(other, tier);
      }
    }
    if (heaviest == &client) return QueueFull();
    evicted = Remove(*heaviest, heaviest_tier, heaviest->queues_[heaviest_tier].size() - 1);
  }
  evicted->OnEnded(QueueFull(), {});
  return ticket;
}

void Scheduler::Enqueue(std::shared_ptr<Task> task, QueueTicket ticket) {
  const size_t tier = TierOf(*task);
  task->enqueued_ = Clock::now();
  bool full = false;
  {
    absl::MutexLock lock(&mutex_);
    auto& queue = ticket->queues_[tier];
    if (queue.empty()) tiers_[tier].turns.push_back(ticket.get());
    task->client_ = ticket.get();
    task->queue_ticket_ = std::move(ticket);
    queue.push_back(std::move(task));
    full = queue.size() >= limits_.max_batch_size || depth_ >= limits_.max_queue_size;
  }
  // A scope that is still open here closes after the task was queued, and so will dispatch it.
  if (full || open_scopes_ == 0) Dispatch();
}

std::shared_ptr<Scheduler::Task> Scheduler::Remove(ClientQueue& client, size_t tier, size_t index) {
  auto& queue = client.queues_[tier];
  std::shared_ptr<Task> task = std::move(queue[index]);
  queue.erase(queue.begin() + index);
  if (queue.empty()) std::erase(tiers_[tier].turns, &client);
  task->queue_ticket_.reset();
  return task;
}

void Scheduler::Withdraw(ClientQueue& client, Task& task, absl::Status status) {
  std::shared_ptr<Task> withdrawn;
  {
    absl::MutexLock lock(&mutex_);
    if (!task.queue_ticket_) return;
    const size_t tier = TierOf(task);
    const auto& queue = client.queues_[tier];
    withdrawn = Remove(
        client, tier, std::ranges::find(queue, &task, &std::shared_ptr<Task>::get) - queue.begin());
  }
  withdrawn->OnEnded(std::move(status), {});
}

// Removes and returns the next batch of a tier, or nothing if the tier is full or no batch is due.
Scheduler::Tasks Scheduler::TakeBatch(size_t tier) {
  std::deque<ClientQueue*>& turns = tiers_[tier].turns;
  const bool last = tier == kTiers - 1;
  if (tier > 0 && tiers_[tier].running >= batches_per_tier_) {
    const auto idle =
        last ? std::ranges::find(turns, 0, &ClientQueue::running_in_last_tier_) : turns.end();
    if (idle == turns.end()) return {};
    std::rotate(turns.begin(), idle, std::next(idle));
  }
  for (size_t tries = turns.size(); tries > 0; --tries) {
    Task& first = *turns.front()->queues_[tier].front();
    const kernels::Executable& executable = ExecutableOf(first);
    const bool merges = !last && executable.plan.updates.empty();
    const auto most =
        static_cast<size_t>(merges ? std::min<double>(limits_.max_batch_size,
                                                      kTierCosts[tier] / first.invocation().cost())
                                   : 1);

    // Take every client's first task, then every second one and so on, so that no client fills the
    // batch ahead of the others.
    absl::InlinedVector<std::pair<ClientQueue*, size_t>, 64> chosen;
    bool more = true;
    for (size_t index = 0; more && index < 2 * most; ++index) {
      more = false;
      for (ClientQueue* client : turns) {
        if (index >= client->queues_[tier].size() || chosen.size() == most) continue;
        more = true;
        if (&ExecutableOf(*client->queues_[tier][index]) == &executable)
          chosen.emplace_back(client, index);
      }
    }
    turns.push_back(turns.front());
    turns.pop_front();
    if (const auto due = first.enqueued_ + limits_.max_batch_delay;
        delaying_ && chosen.size() < most && Clock::now() < due) {
      alarm_.Set(due);
      continue;
    }
    Tasks tasks(chosen.size());
    for (size_t i = chosen.size(); i-- > 0;)
      tasks[i] = Remove(*chosen[i].first, tier, chosen[i].second);
    if (tier > 0) ++tiers_[tier].running;
    if (last) ++tasks[0]->client_->running_in_last_tier_;
    return tasks;
  }
  return {};
}

void Scheduler::Dispatch() {
  while (true) {
    Tasks tasks;
    size_t tier = kTiers;
    {
      // The costly tiers go first, since submitting a batch is quick and running one inline is not.
      absl::MutexLock lock(&mutex_);
      while (tasks.empty() && tier > 0) tasks = TakeBatch(--tier);
    }
    if (tasks.empty()) return;
    Launch(tier, std::move(tasks));
  }
}

void Scheduler::Launch(size_t tier, Tasks tasks) {
  const Clock::time_point start = Clock::now();
  const std::shared_ptr<Task> first = tasks[0];
  std::erase_if(tasks, [&](const std::shared_ptr<Task>& task) {
    const absl::Status status = task->CheckWanted(start);
    if (!status.ok()) task->OnEnded(status, {});
    return !status.ok();
  });
  if (tasks.empty()) return LeaveTier(tier, *first);
  const bool volunteered = volunteer != nullptr && &volunteer->client_ == tasks[0]->client_;
  kernels::Batch batch{tasks[0]->invocation().executable()};
  batch.launches.reserve(tasks.size());
  for (const auto& task : tasks) batch.launches.push_back(&task->invocation().launch());
  batch.done = [this, tier, start, tasks = std::move(tasks)] {
    const Clock::duration kernel = Clock::now() - start;
    metrics_.CountBatch(tasks.size());
    metrics_.CountStage(Stage::kKernel, kernel);
    if (tier > 0) LeaveTier(tier, *tasks[0]);
    for (const auto& task : tasks) {
      metrics_.CountQueueTime(start - task->enqueued_);
      task->OnEnded(task->invocation().launch().status,
                    {start - task->enqueued_, kernel, static_cast<int>(tasks.size())});
    }
    if (tier == 0) return;
    Dispatch();
    --running_;
  };
  if (tier == 0) return device_.RunInline(std::move(batch));
  if (running_++ == 0 && volunteered) {
    volunteer->batch_ = std::move(batch);
  } else {
    device_.Submit(std::move(batch));
  }
}

void Scheduler::LeaveTier(size_t tier, Task& first) {
  absl::MutexLock lock(&mutex_);
  if (tier > 0) --tiers_[tier].running;
  if (tier == kTiers - 1) --first.client_->running_in_last_tier_;
}

bool Scheduler::MayWaitLong(const ClientQueue& client, double cost) {
  if (cost <= kTierCosts.back()) return false;
  absl::MutexLock lock(&mutex_);
  return client.running_in_last_tier_ > 0 || !client.queues_.back().empty();
}

void Scheduler::StopDelaying() {
  delaying_ = false;
  alarm_.Set(Clock::now());
  Dispatch();
}

}  // namespace fanfold::server
