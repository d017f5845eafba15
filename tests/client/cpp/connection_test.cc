#include "tests/client/cpp/helpers.h"

namespace fanfold::test {
namespace {

FANFOLD_OVER_EACH_TRANSPORT(Connection);

TEST(Target, MustBeAnAddress) {
  for (const char* target : {"localhost", "127.0.0.1:", "127.0.0.1:99999", "ftp://127.0.0.1:1"}) {
    EXPECT_FAILS(Client{target}, kInvalidArgument, "HOST:PORT");
  }
  EXPECT_FAILS(Client("unix:/" + std::string(200, 'a')), kInvalidArgument, "107 bytes");
  EXPECT_FAILS(Client(" "), kInvalidArgument, "no target");
}

TEST_P(Connection, ComesBackWithTheServer) {
  ServerProcess server;
  Client client(TargetOf(server));
  client.Run("neg", {1});
  server.Kill();
  EXPECT_FAILS(Client{TargetOf(server)}, kUnavailable,
               "no Fanfold server answers at " + TargetOf(server));
  EXPECT_FAILS(client.Run("neg", {Ramp(kLarge)}), kUnavailable, TargetOf(server));
  EXPECT_FAILS(client.Health(), kUnavailable, TargetOf(server));
  server.Restart();
  EXPECT_TRUE(IsRamp(client.Run("add", {Ramp(kLarge), 1}), kLarge, 1));
  server.Restart();
  EXPECT_TRUE(client.Health());
  EXPECT_THAT(Values(client.Run("neg", {2})), ElementsAre(-2));
}

TEST_P(Connection, ASilentHostMeetsTheConnectTimeout) {
  const ServerProcess server;
  server.Pause();
  EXPECT_FAILS(Client(TargetOf(server), {.connect_timeout = milliseconds(100)}), kUnavailable,
               TargetOf(server));
}

TEST_P(Connection, OnlyWhatIsSafeToRepeatIsRepeated) {
  // Calls of each kind are cut off by the server's death, and the window outlasts its restart.
  const auto cut_off = [](const auto& submit) {
    ServerProcess server;
    Client client(TargetOf(server), {.retry_window = seconds(60)});
    client.Run("neg", {Ramp(kLarge)});
    server.Pause();
    Future future = submit(client);
    EXPECT_FALSE(future.WaitFor(milliseconds(20)));
    server.Restart();
    future.error();
    return future;
  };
  const Future read = cut_off([](Client& c) { return c.Submit("neg", {Ramp(kLarge, 1)}); });
  EXPECT_TRUE(IsRamp(read.Get(), kLarge, -1, -1));
  const Future update = cut_off([](Client& c) {
    return c.Submit("Assign_Add", {Resident{"w"}, 1});
  });
  EXPECT_FAILS(update.Get(), kUnavailable, "may have been made");
  // The server's Info says that the op only reads, so the new server gets the call.
  const Future resident = cut_off([](Client& c) { return c.Submit("Neg", {Resident{"w"}}); });
  EXPECT_FAILS(resident.Get(), kNotFound, "w");
  const Tensor x = Ramp(4);
  const Future in_place =
      cut_off([&](Client& c) { return c.Submit("neg", {x}, {}, {.out = {x}}); });
  EXPECT_FAILS(in_place.Get(), kUnavailable, "lost the connection");
}

TEST_P(Connection, ACallThatWaitsToRetryCanBeCancelledOrTimeOut) {
  ServerProcess server;
  Client client(TargetOf(server), {.retry_window = seconds(600)});
  server.Kill();
  const Future future = client.Submit("neg", {1});
  EXPECT_FAILS(client.Run("neg", {1}, {}, {.timeout = milliseconds(80)}), kDeadlineExceeded, "");
  future.Cancel();
  EXPECT_FAILS(future.Get(), kCancelled, "cancelled");
  const Future abandoned = client.Submit("neg", {1});
  client = std::move(client_);
  EXPECT_FAILS(abandoned.Get(), kCancelled, "closed");
}

TEST_P(Connection, ResidentTensorsUseTheFirstTargetAndOtherCallsAny) {
  ServerProcess first;
  Client client(TargetOf(first) + ", " + TargetOf(CommonServer()));
  for (int i = 0; i < 4; ++i) client.Put(std::to_string(i), i);
  EXPECT_EQ(Client(first.tcp()).List().size(), 4);

  first.Pause();
  std::vector<Future> futures;
  futures.reserve(8);
  for (int i = 0; i < 8; ++i) futures.push_back(client.Submit("add", {Ramp(4), i}));
  first.Kill();
  for (int i = 0; i < 8; ++i) EXPECT_TRUE(IsRamp(futures[i].Get(), 4, i));
  EXPECT_FAILS(client.Run("neg", {Resident{"0"}}), kUnavailable, TargetOf(first));

  Client late(std::vector{TargetOf(first), TargetOf(CommonServer())});
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(IsRamp(late.Run("add", {Ramp(kLarge), i}), kLarge, i));
}

TEST(Targets, ShareTheCalls) {
  const ServerProcess a;
  const ServerProcess b;
  Client client(std::vector{a.unix_socket(), b.unix_socket()});
  for (int i = 0; i < 1000 && (a.MappedRegions() == 0 || b.MappedRegions() == 0); ++i) {
    EXPECT_TRUE(IsRamp(client.Run("add", {Ramp(20'000), i}), 20'000, i));
  }
  EXPECT_GT(a.MappedRegions(), 0);
  EXPECT_GT(b.MappedRegions(), 0);
}

}  // namespace
}  // namespace fanfold::test
