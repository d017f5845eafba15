#include <atomic>
#include <latch>
#include <thread>

#include "tests/client/cpp/helpers.h"

namespace fanfold::test {
namespace {

FANFOLD_OVER_EACH_TRANSPORT(Futures);

TEST_P(Futures, EachGetsItsOwnResult) {
  for (const bool pack : {true, false}) {
    Client client(TargetOf(CommonServer()), {.pack_calls = pack});
    const auto size = [](int i) { return i % 50 == 0 ? kLarge : 8; };
    std::vector<Future> futures;
    futures.reserve(300);
    for (int i = 0; i < 300; ++i) futures.push_back(client.Submit("add", {Ramp(size(i)), i}));
    for (int i = 299; i >= 0; --i) EXPECT_TRUE(IsRamp(futures[i].Get(), size(i), i));
  }
}

TEST_P(Futures, ThreadsShareOneClient) {
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int t = 0; t < 8; ++t) {
    threads.emplace_back([this, t] {
      for (int i = 0; i < 150; ++i) {
        const int64_t size = i % 30 == t ? 100'000 : 4;
        const std::vector<Operand> operands = {Ramp(size), 1000 * t + i};
        const Tensor sum = t % 2 == 0 ? client_.Run("add", operands, {}, {.timeout = seconds(60)})
                                      : client_.Submit("add", operands).Get();
        EXPECT_TRUE(IsRamp(sum, size, 1000 * t + i));
      }
    });
  }
}

TEST_P(Futures, CallbacksRunWithNobodyWaitingAndMaySubmit) {
  std::latch finished(1);
  Tensor last;
  std::function<void(const Future&)> count_on = [&](const Future& future) {
    last = future.Get();
    if (Values(last)[0] == 100) return finished.count_down();
    client_.Submit("add", {last, 1}).OnDone(count_on);
  };
  client_.Submit("add", {Ramp(2), 1}).OnDone(count_on);
  finished.wait();
  EXPECT_THAT(Values(last), ElementsAre(100, 101));
}

TEST_P(Futures, ACallbackAddedLateRunsAndMayNotWait) {
  const Future future = client_.Submit("no_such_op", {1});
  ASSERT_NE(future.error(), nullptr);
  EXPECT_TRUE(future.done());
  std::latch called(1);
  future.OnDone([&](const Future& same) {
    EXPECT_FAILS(same.Get(), kInvalidArgument, "no_such_op");
    EXPECT_FAILS(client_.Run("neg", {1}), kFailedPrecondition, "callback");
    called.count_down();
  });
  called.wait();
}

TEST_P(Futures, ASilentServerMeetsTheTimeoutAndTheLateReplyIsDropped) {
  const ServerProcess server;
  Client client(TargetOf(server));
  client.Run("neg", {1});
  server.Pause();
  const Tensor out = Ramp(3);
  const Future patient = client.Submit("neg", {2});
  EXPECT_FALSE(patient.WaitFor(milliseconds(10)));
  EXPECT_FAILS(client.Run("add", {Ramp(3), 1}, {}, {.timeout = milliseconds(20), .out = {out}}),
               kDeadlineExceeded, "timeout");
  EXPECT_FAILS(client.Info({.timeout = milliseconds(20)}), kDeadlineExceeded, "");
  server.Resume();
  EXPECT_THAT(Values(patient.Get()), ElementsAre(-2));
  EXPECT_THAT(Values(client.Run("neg", {3})), ElementsAre(-3));
  EXPECT_TRUE(IsRamp(out, 3, 0));
}

// While no thread of a client polls, gRPC queues its messages from a thread of another client.
TEST_P(Futures, AClientClosesThoughItsLastReplyIsQueuedUnread) {
  const ServerProcess server;
  Client polling(TargetOf(server));
  for (int attempt = 0; attempt < 20; ++attempt) {
    Client client(TargetOf(server));
    client.Info();
    server.Pause();
    EXPECT_FAILS(client.Run("neg", {1}, {}, {.timeout = milliseconds(1)}), kDeadlineExceeded, "");
    server.Resume();
    EXPECT_THAT(Values(polling.Run("neg", {2})), ElementsAre(-2));
  }
}

// The server is paused while the calls queue up, and flow control holds the upload partway.
class BehindAnUpload : public testing::TestWithParam<std::string> {
 protected:
  BehindAnUpload() {
    client_.Run("neg", {Ramp(kLarge)});
    server_.Pause();
    upload_ = client_.Submit("sum", {Tensor::Zeros(DType::kFloat32, {32 << 20})});
  }

  // Lets the client's thread handle what has been asked of it so far.
  void Settle() {
    EXPECT_FAILS(client_.Run("neg", {1}, {}, {.timeout = milliseconds(1)}), kDeadlineExceeded, "");
  }

  ServerProcess server_{{"--lanes=" + GetParam()}};
  Client client_{server_.tcp()};
  std::optional<Future> upload_;
};
INSTANTIATE_TEST_SUITE_P(Lanes, BehindAnUpload, testing::Values("on", "off"),
                         [](const auto& test) { return test.param; });

TEST_P(BehindAnUpload, ASmallCallOvertakesIt) {
  std::atomic<bool> overtook = false;
  client_.Submit("neg", {5}).OnDone([&](const Future&) { overtook = !upload_->done(); });
  Settle();
  server_.Resume();
  EXPECT_THAT(Values(upload_->Get()), ElementsAre(0));
  EXPECT_TRUE(overtook);
}

TEST_P(BehindAnUpload, CancellingItSparesTheOthers) {
  const Future other = client_.Submit("add", {Ramp(kLarge), 1});
  upload_->Cancel();
  Settle();
  server_.Resume();
  EXPECT_FAILS(upload_->Get(), kCancelled, "");
  EXPECT_TRUE(IsRamp(other.Get(), kLarge, 1));
  other.Cancel();
  EXPECT_EQ(other.error(), nullptr);
}

TEST_P(BehindAnUpload, DestroyingTheClientCancelsIt) {
  client_ = Client(CommonServer().tcp());
  EXPECT_FAILS(upload_->Get(), kCancelled, "closed");
  bool called = false;
  upload_->OnDone([&](const Future&) { called = true; });
  EXPECT_TRUE(called);
}

}  // namespace
}  // namespace fanfold::test
