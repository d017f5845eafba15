#include "server/scheduler/scheduler.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <optional>

namespace fanfold::server {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Holds submitted batches until the test ends them, so that the order of events is the test's.
class ManualDevice final : public kernels::Device {
 public:
  Description Describe() const override { return {"manual", "", 2}; }
  absl::StatusOr<std::shared_ptr<const kernels::Executable>> Prepare(
      kernels::Plan /*plan*/, const kernels::CompilePoll& /*poll*/) const override {
    return absl::UnimplementedError("the tests make their own executables");
  }
  void Submit(kernels::Batch batch) override { running.push_back(std::move(batch)); }
  void RunInline(kernels::Batch batch) override { batch.done(); }

  void EndOldest() {
    const kernels::Batch batch = std::move(running.front());
    running.pop_front();
    batch.done();
  }

  std::deque<kernels::Batch> running;
};

struct RecordedTask final : Scheduler::Task {
  RecordedTask(std::string name, std::shared_ptr<const kernels::Executable> executable,
               std::vector<std::string>& log)
      : name(std::move(name)), bound(std::move(executable)), log(log) {}

  kernels::Invocation& invocation() override { return bound; }
  absl::Status CheckWanted(Clock::time_point /*now*/) override { return wanted; }
  void OnEnded(absl::Status ended, const Scheduler::Timing& timing) override {
    status = ended;
    batch_size = timing.batch_size;
    log.push_back(name);
  }

  std::string name;
  kernels::Invocation bound;
  std::vector<std::string>& log;
  absl::Status wanted;
  absl::Status status = absl::UnknownError("not ended");
  int batch_size = 0;
};

class SchedulerTest : public testing::Test {
 protected:
  static constexpr double kTiny = 100, kMedium = 2 * kernels::kInlineCost, kHuge = 1e12;

  static std::shared_ptr<kernels::Executable> Costing(double cost) {
    auto executable = std::make_shared<kernels::Executable>();
    executable->cost = cost;
    return executable;
  }

  void Start(Scheduler::Limits limits) {
    scheduler_ = std::make_unique<Scheduler>(device_, metrics_, limits);
    scope_.emplace(*scheduler_);
  }

  // Closes the open scope, and opens the next.
  void Dispatch() { scope_.emplace(*scheduler_); }

  // The name's first letter picks the connection.
  std::shared_ptr<RecordedTask> Add(const std::string& name,
                                    const std::shared_ptr<kernels::Executable>& executable) {
    auto task = std::make_shared<RecordedTask>(name, executable, ended_);
    auto ticket = scheduler_->Admit(clients_[name[0]]);
    if (ticket.ok()) {
      scheduler_->Enqueue(task, *std::move(ticket));
    } else {
      task->status = ticket.status();
    }
    return task;
  }

  void TearDown() override { EndAll(); }

  void EndAll() {
    scheduler_->StopDelaying();
    while (!device_.running.empty()) device_.EndOldest();
  }

  ManualDevice device_;
  Metrics metrics_;
  std::map<char, Scheduler::ClientQueue> clients_;
  std::vector<std::string> ended_;
  std::unique_ptr<Scheduler> scheduler_;
  std::optional<Scheduler::DispatchScope> scope_;
};

TEST_F(SchedulerTest, BatchesWhatSharesAPlanAcrossConnections) {
  Start({});
  const auto shared = Costing(kTiny);
  const std::vector tasks = {Add("a1", shared), Add("a2", Costing(kTiny)), Add("b1", shared),
                             Add("a3", shared)};
  Dispatch();
  std::vector<int> sizes;
  sizes.reserve(tasks.size());
  for (const auto& task : tasks) sizes.push_back(task->batch_size);
  EXPECT_THAT(sizes, ElementsAre(3, 1, 3, 3));
  EXPECT_EQ(scheduler_->depth(), 0);
}

TEST_F(SchedulerTest, ATaskWaitsOnlyWhileAScopeIsOpen) {
  Start({});
  Add("a1", Costing(kTiny));
  EXPECT_TRUE(ended_.empty());
  scope_.reset();
  EXPECT_THAT(ended_, ElementsAre("a1"));
  Add("a2", Costing(kTiny));
  EXPECT_THAT(ended_, ElementsAre("a1", "a2"));
}

TEST_F(SchedulerTest, UpdatesAreNotMerged) {
  Start({});
  const auto update = Costing(kTiny);
  update->plan.updates.emplace_back();
  const std::vector tasks = {Add("a1", update), Add("a2", update)};
  Dispatch();
  for (const auto& task : tasks) EXPECT_EQ(task->batch_size, 1);
}

TEST_F(SchedulerTest, CheaperWorkPassesAFullLane) {
  Start({});
  for (const char* name : {"a1", "a2", "a3", "a4"}) Add(name, Costing(kHuge));
  Add("a5", Costing(kMedium));
  Add("a6", Costing(kTiny));
  Dispatch();
  EXPECT_THAT(ended_, ElementsAre("a6"));
  ASSERT_EQ(device_.running.size(), 3);
  EXPECT_EQ(device_.running.back().executable->cost, kMedium);
}

TEST_F(SchedulerTest, EndlessWorkOfOneConnectionLeavesAnotherRoomForOneTask) {
  Start({});
  for (const char* name : {"a1", "a2", "a3"}) Add(name, Costing(kHuge));
  Dispatch();
  for (const char* name : {"b1", "b2"}) Add(name, Costing(kHuge));
  for (const char* name : {"b1", "b2"}) {
    Dispatch();
    ASSERT_EQ(device_.running.size(), 3);
    std::swap(device_.running.front(), device_.running.back());
    device_.EndOldest();
    EXPECT_EQ(ended_.back(), name);
  }
}

TEST_F(SchedulerTest, ConnectionsTakeTurns) {
  Start({});
  for (const char* name : {"a1", "a2", "a3", "a4", "b1", "b2", "c1"}) Add(name, Costing(kHuge));
  EndAll();
  EXPECT_THAT(ended_, ElementsAre("a1", "b1", "c1", "a2", "b2", "a3", "a4"));
}

TEST_F(SchedulerTest, AFullQueueRefusesTheConnectionThatFilledIt) {
  Start({.max_queue_size = 3});
  std::vector<std::shared_ptr<RecordedTask>> greedy;
  for (const char* name : {"a1", "a2", "a3", "a4", "a5", "a6"})
    greedy.push_back(Add(name, Costing(kHuge)));
  ASSERT_EQ(device_.running.size(), 2);
  EXPECT_THAT(greedy[5]->status.message(), HasSubstr("--max-queue-size"));

  const auto modest = Add("b1", Costing(kHuge));
  EXPECT_TRUE(absl::IsResourceExhausted(greedy[4]->status));
  EXPECT_EQ(device_.running.size(), 3);
  EXPECT_EQ(scheduler_->depth(), 2);
  EndAll();
  EXPECT_TRUE(modest->status.ok());
  EXPECT_TRUE(greedy[3]->status.ok());
}

TEST_F(SchedulerTest, ADelayHoldsABatchOnlyUntilItIsFull) {
  Start({.max_batch_size = 3, .max_batch_delay = std::chrono::hours(1)});
  const auto plan = Costing(kTiny);
  Add("a1", plan);
  Add("b1", plan);
  Dispatch();
  EXPECT_TRUE(ended_.empty());
  const auto last = Add("c1", plan);
  Dispatch();
  EXPECT_EQ(last->batch_size, 3);
}

TEST_F(SchedulerTest, WithdrawnAndExpiredTasksNeverReachTheDevice) {
  Start({});
  const auto plan = Costing(kMedium);
  const auto withdrawn = Add("a1", plan);
  const auto expired = Add("a2", plan);
  const auto kept = Add("a3", plan);
  scheduler_->Withdraw(clients_['a'], *withdrawn, absl::CancelledError(""));
  expired->wanted = absl::DeadlineExceededError("");
  EndAll();
  EXPECT_TRUE(absl::IsCancelled(withdrawn->status));
  EXPECT_TRUE(absl::IsDeadlineExceeded(expired->status));
  EXPECT_EQ(kept->batch_size, 1);
}

}  // namespace
}  // namespace fanfold::server
