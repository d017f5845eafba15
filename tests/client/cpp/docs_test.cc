// Runs the samples of docs/cpp-client.md, which CMake cuts out of the page.

#include <array>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iostream>

#include "tests/client/cpp/ranks.h"

namespace fanfold::test {
namespace {

using namespace std::chrono_literals;

static_assert(FANFOLD_DOC_SAMPLES == 9, "each sample of the page needs a test here");

Tensor Filled(Shape shape, float value) {
  return FillRamp(Tensor::Empty(DType::kFloat32, std::move(shape)), value, 0);
}

TEST(Docs, FirstCall) {
  const std::string target = CommonServer().tcp();
  ::testing::internal::CaptureStdout();
#include "samples/the_c___client.inc"
  EXPECT_EQ(::testing::internal::GetCapturedStdout(),
            "float32 [2,2]\n[[11.0, 22.0],\n [13.0, 24.0]]\n");
}

TEST(Docs, Calls) {
  Client client(CommonServer().tcp());
  const Tensor x = Filled({3, 1024}, 5);
  const Tensor g = Filled({3, 1024}, 2);
  const Tensor y = Filled({3, 1024}, 0);
  const Tensor b = Filled({1024}, 1);
  const Tensor s = Filled({1024}, 7);
#include "samples/calls.inc"
  EXPECT_TRUE(IsRamp(db, 1024, 6, 0));
  EXPECT_THAT(Values(axes[1]), ElementsAre(0, 2));
  EXPECT_TRUE(IsRamp(grads[1], 1024, 30, 0));
  EXPECT_TRUE(IsRamp(y, y.size(), 6, 0));
}

TEST(Docs, Futures) {
  Client client(CommonServer().tcp());
  const Tensor x = Ramp(4);
  const Tensor b = Filled({1}, 10);
  std::promise<bool> succeeded;
#include "samples/futures.inc"
  EXPECT_TRUE(IsRamp(y, 4, 10));
  EXPECT_TRUE(succeeded.get_future().get());
}

TEST(Docs, Programs) {
  Client client(CommonServer().tcp());
  const Tensor xs = Filled({4, 1}, 0.25);
  const Tensor bs = Filled({1}, 0.5);
  ::testing::internal::CaptureStdout();
#include "samples/programs.inc"
  EXPECT_THAT(::testing::internal::GetCapturedStdout(), ::testing::HasSubstr("tanh"));
  const double t = std::tanh(0.75);
  EXPECT_NEAR(Values(db)[0], 2 * t * (1 - t * t), 1e-6);
}

TEST(Docs, ResidentTensors) {
  const ScratchFolder folder;
  const ServerProcess server({"--state-dir=" + folder.path()});
  Client client(server.tcp());
  const Tensor weights = Ramp(4, 3);
  const Tensor delta = Filled({4}, 1);
#include "samples/resident_tensors.inc"
  EXPECT_FALSE(stored);
  EXPECT_EQ(held.version, w.version);
  EXPECT_NE(version, w.version);
  EXPECT_TRUE(IsRamp(value, 4, 2));
  EXPECT_THAT(client.List(), ::testing::IsEmpty());
}

TEST(Docs, StrictJobs) {
  OnThreads(4, [](int rank) {
    Client client(CommonServer().tcp());
    const auto make = [&] { return Filled({2}, static_cast<float>(rank + 1)); };
    const auto [weights, loss, dw, db, grads, x] =
        std::array{make(), make(), make(), make(), make(), make()};
#include "samples/strict_jobs.inc"
    EXPECT_THAT(Values(weights), ElementsAre(1, 1));
    EXPECT_THAT(Values(total), ElementsAre(10, 10));
    EXPECT_THAT(Values(db), ElementsAre(2.5, 2.5));
    EXPECT_THAT(Values(bucket.Get()), ElementsAre(10, 10));
    EXPECT_THAT(Values(rows), ElementsAre(1, 1, 2, 2, 3, 3, 4, 4));
    EXPECT_THAT(Values(own), ElementsAre(4 * (rank + 1), 4 * (rank + 1)));
    EXPECT_EQ(runs.shape()[0], (std::array{8, 0, 4, 4}[rank]));
    EXPECT_EQ(Values(neighbour)[0], (rank + 3) % 4 + 1);
    EXPECT_EQ(sent.error(), nullptr);
  });
}

TEST(Docs, ElasticJobs) {
  OnThreads(6, [](int worker) {
    Client client(CommonServer().tcp());
    const Tensor x = Filled({1}, static_cast<float>(worker));
    const Tensor w = Filled({1}, 10);
    const Tensor b = Filled({}, 0);
    const uint64_t steps = 2;
    const auto train_locally = [](const Result& /*weights*/) {
      return Tensors{{"w", Filled({1}, 1)}, {"b", Filled({}, 0)}};
    };
#include "samples/elastic_jobs.inc"
    EXPECT_THAT(Values(mean), ElementsAre(2.5));
    EXPECT_NEAR(Values(job.Latest()["w"])[0], 10 - 0.7 * (1.9 + 2.71), 1e-5);
    EXPECT_THAT(Values(head["w"]), ElementsAre(9));
  });
}

TEST(Docs, Compression) {
  const ServerProcess server;
  OnThreads(2, [&](int rank) {
    Client client(server.tcp());
    // These are exact in both formats, and so are their sums and means.
    const auto own = [&] { return Filled({2000}, 889.0F * static_cast<float>(1 + 2 * rank)); };
    const auto [grads, a, b] = std::array{own(), own(), own()};
#include "samples/compression.inc"
    EXPECT_TRUE(IsRamp(grads, 2000, 2 * 889, 0));
    EXPECT_TRUE(IsRamp(first.Get(), 2000, 4 * 889, 0));
    EXPECT_TRUE(IsRamp(second.Get(), 2000, 4 * 889, 0));
  });
}

TEST(Docs, TokensAndTls) {
  const ScratchFolder folder;
  const std::string ca_file = folder.path() + "/cert.pem";
  const std::string key_file = folder.path() + "/key.pem";
  const std::string token = "opens-the-door";
  std::ofstream(folder.path() + "/token") << token;
  const std::string make_certificate =
      "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
      "-addext subjectAltName=IP:127.0.0.1 -out '" +
      ca_file + "' -keyout '" + key_file + "'";
  ASSERT_EQ(std::system(make_certificate.c_str()), 0);
  const ServerProcess server({"--tls-cert=" + ca_file, "--tls-key=" + key_file,
                              "--token-file=" + folder.path() + "/token"});
  const std::string& target = server.tcp();
#include "samples/tokens_and_tls.inc"
  EXPECT_THAT(Values(client.Run("neg", {2})), ElementsAre(-2));
  EXPECT_FAILS(Client(target, {.tls_ca = ca_file}), kUnauthenticated, "needs a token");
  EXPECT_FAILS(Client(target, {.token = "guess", .tls_ca = ca_file}), kUnauthenticated,
               "not accept");
  EXPECT_FAILS(Client(target, {.token = "a\nb", .tls_ca = ca_file}), kInvalidArgument, "ASCII");
  EXPECT_FAILS(Client(target, {.token = token}), kUnavailable, "if the server uses TLS");
}

}  // namespace
}  // namespace fanfold::test
