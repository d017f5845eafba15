#include "server/scheduler/compile_queue.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>

#include "base/status.h"

namespace fanfold::server {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr int64_t kMiB = 1 << 20;

// The queue has no threads and a slice of no time, so a compile that polls is a long one. One that
// calls RunOne meanwhile stands in for the second thread.
class CompileQueueTest : public testing::Test {
 protected:
  using Body = std::function<absl::Status(const kernels::CompilePoll&)>;

  struct ScriptedTask final : CompileQueue::Task {
    absl::Status Compile(const kernels::CompilePoll& poll) override { return body(poll); }
    absl::Status CheckWanted(Clock::time_point /*now*/) override { return wanted; }
    void OnCompiled(absl::Status ended) override {
      status = std::move(ended);
      log->push_back(name);
    }

    std::string name;
    Body body;
    std::vector<std::string>* log = nullptr;
    absl::Status wanted, status = absl::UnknownError("not ended");
  };

  static absl::Status Short(const kernels::CompilePoll& /*poll*/) { return absl::OkStatus(); }
  static absl::Status Long(const kernels::CompilePoll& poll) { return poll(0); }

  // The name's first letter picks the client.
  std::shared_ptr<ScriptedTask> Add(const std::string& name, Body body) {
    auto task = std::make_shared<ScriptedTask>();
    std::tie(task->name, task->body, task->log) = std::tuple(name, std::move(body), &ended_);
    queue_.Submit(&clients_[name[0]], task);
    return task;
  }

  // Runs a long compile, during which `meanwhile` is called and the other thread does all it can.
  void WhileALongCompileRuns(const std::function<void()>& meanwhile) {
    Add("a0", [&](const kernels::CompilePoll& poll) {
      EXPECT_TRUE(poll(0).ok());
      meanwhile();
      RunAll();
      return absl::OkStatus();
    });
    RunAll();
  }

  void RunAll() {
    while (queue_.RunOne()) {
    }
  }

  kernels::BufferPool pool_{64 * kMiB};
  CompileQueue queue_{pool_, /*threads=*/0, /*time_slice=*/{}};
  std::map<char, int> clients_;
  std::vector<std::string> ended_;
};

TEST_F(CompileQueueTest, ClientsTakeTurns) {
  for (const char* name : {"a1", "a2", "a3", "b1", "b2", "c1"}) Add(name, Short);
  RunAll();
  EXPECT_THAT(ended_, ElementsAre("a1", "b1", "c1", "a2", "b2", "a3"));
}

TEST_F(CompileQueueTest, ShortCompilesPassLongOnesWhichThenTakeTurns) {
  std::shared_ptr<ScriptedTask> restarted;
  WhileALongCompileRuns([&] {
    restarted = Add("a1", Long);
    Add("a2", Long);
    Add("a3", Short);
    Add("b1", Long);
    Add("b2", Short);
  });
  EXPECT_THAT(ended_, ElementsAre("b2", "a3", "a0", "b1", "a1", "a2"));
  EXPECT_TRUE(restarted->status.ok());
}

TEST_F(CompileQueueTest, AWaitingCompileIsWithdrawnAtOnce) {
  WhileALongCompileRuns([&] {
    const auto preempted = Add("b1", Long);
    RunAll();
    const auto untried = Add("b2", Long);
    for (const auto& task : {preempted, untried}) {
      queue_.Withdraw(&clients_['b'], *task, absl::CancelledError(""));
      EXPECT_TRUE(absl::IsCancelled(task->status));
    }
  });
  EXPECT_THAT(ended_, ElementsAre("b1", "b2", "a0"));
}

TEST_F(CompileQueueTest, ACompileThatIsStoppedAsItIsPreemptedDoesNotWait) {
  std::shared_ptr<ScriptedTask> task;
  WhileALongCompileRuns([&] {
    task = Add("b1", [&](const kernels::CompilePoll& poll) {
      absl::Status status = poll(0);
      task->wanted = absl::CancelledError("");
      return status;
    });
  });
  EXPECT_THAT(ended_, ElementsAre("b1", "a0"));
  EXPECT_TRUE(absl::IsCancelled(task->status));
}

TEST_F(CompileQueueTest, ACompileIsCountedAndLeavesHalfOfTheFreeMemory) {
  const auto others = pool_.Reserve(24 * kMiB);
  int64_t most_used = 0;
  const auto task = Add("a1", [&](const kernels::CompilePoll& poll) {
    for (int64_t bytes = 0;; bytes += kMiB / 3) {
      FANFOLD_RETURN_IF_ERROR(poll(bytes));
      most_used = pool_.used_bytes();
      EXPECT_GE(most_used - 24 * kMiB, bytes - CompileQueue::kUncountedBytes);
    }
  });
  RunAll();
  EXPECT_TRUE(absl::IsResourceExhausted(task->status));
  EXPECT_THAT(task->status.message(), HasSubstr("--memory-limit"));
  EXPECT_EQ(most_used, 44 * kMiB);
  EXPECT_EQ(pool_.used_bytes(), 24 * kMiB);
}

}  // namespace
}  // namespace fanfold::server
