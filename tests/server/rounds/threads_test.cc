#include "server/rounds/threads.h"

#include <gmock/gmock.h>

#include "absl/synchronization/notification.h"

namespace fanfold::server {
namespace {

TEST(TbbExecutor, ParallelForRunsEachIndexOnceFromBothKindsOfThread) {
  const std::unique_ptr<Executor> executor = MakeTbbExecutor(2);
  std::vector<std::vector<int>> runs(200, std::vector<int>(64));
  for (size_t i = 0; i < runs.size(); ++i) {
    const auto work = [&, &counts = runs[i]] {
      const absl::Status status = executor->ParallelFor(counts.size(), [&](size_t index) {
        ++counts[index];
        return index % 20 == 19 ? absl::InternalError(std::to_string(index)) : absl::OkStatus();
      });
      EXPECT_EQ(status.message(), "19");
      EXPECT_THAT(counts, testing::Each(1));
    };
    i % 2 == 0 ? executor->Post(work) : executor->PostBlocking(work);
  }
  executor->Finish();
  EXPECT_THAT(runs, testing::Each(testing::Each(1)));
}

TEST(TbbExecutor, ALongLoopHoldsUpNoOtherJob) {
  const std::unique_ptr<Executor> executor = MakeTbbExecutor(1);
  absl::Notification other_job_ran;
  executor->PostBlocking([&] {
    const absl::Status status = executor->ParallelFor(8, [&](size_t index) {
      if (index == 0) executor->Post([&] { other_job_ran.Notify(); });
      return other_job_ran.WaitForNotificationWithTimeout(absl::Seconds(30))
                 ? absl::OkStatus()
                 : absl::DeadlineExceededError("");
    });
    EXPECT_TRUE(status.ok());
  });
  executor->Finish();
}

TEST(TbbExecutor, WorkThatBlocksHoldsUpNoArithmetic) {
  const std::unique_ptr<Executor> executor = MakeTbbExecutor(1);
  absl::Notification computed;
  for (int i = 0; i < 8; ++i) {
    executor->PostBlocking(
        [&] { EXPECT_TRUE(computed.WaitForNotificationWithTimeout(absl::Minutes(1))); });
  }
  executor->Post([&] { computed.Notify(); });
  executor->Finish();
}

}  // namespace
}  // namespace fanfold::server
