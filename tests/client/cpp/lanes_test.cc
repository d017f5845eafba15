// Large tensors on lanes and in chunks. tests/rounds has the faults of a link.

#include <sys/mman.h>

#include <cstdlib>

#include "client/cpp/transport/address.h"
#include "tests/client/cpp/ranks.h"

namespace fanfold::test {
namespace {

using std::chrono::microseconds;

// Float32 elements that fill the sockets' buffers several times over.
constexpr int64_t kHuge = 8 << 20;

// Memory with no owner, which the test takes away as a caller may once a call has ended.
class Pages {
 public:
  explicit Pages(int64_t floats)
      : bytes_(floats * sizeof(float)),
        data_(mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
        tensor_(Tensor::Wrap(DType::kFloat32, {floats}, data_)) {}
  Pages(const Pages&) = delete;
  ~Pages() { munmap(data_, bytes_); }

  const Tensor& tensor() const { return tensor_; }

  // After this, a copy would crash, and a system call would fail and lose its lane.
  void Revoke() const { mprotect(data_, bytes_, PROT_NONE); }

 private:
  const size_t bytes_;
  void* const data_;
  const Tensor tensor_;
};

// A server for TLS with a self-signed certificate, which the client may show too.
struct Secured {
  explicit Secured(bool client_certificate) {
    const std::string cert = folder.path() + "/cert.pem", key = folder.path() + "/key.pem";
    const std::string command =
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=DNS:reducer.test 2>/dev/null -out '" +
        cert + "' -keyout '" + key + "'";
    if (std::system(command.c_str()) != 0) throw std::runtime_error("openssl failed");
    flags = {"--tls-cert=" + cert, "--tls-key=" + key};
    options = {.tls_ca = cert, .tls_server_name = "reducer.test"};
    if (!client_certificate) return;
    flags.push_back("--tls-client-ca=" + cert);
    options.tls_cert = cert;
    options.tls_key = key;
  }

  const ScratchFolder folder;
  std::vector<std::string> flags;
  ClientOptions options;
};

void ExpectExactResults(const std::vector<std::string>& flags, const ClientOptions& options,
                        const std::string& path) {
  const ServerProcess server(flags);
  const Tensor sum = SumOfNoise(kLarge, 2);
  OnThreads(2, [&](int rank) {
    Client client(server.tcp(), options);
    const Tensor x = Noise(kLarge, rank);
    const std::string name = std::to_string(rank);
    client.Put(name, x);
    EXPECT_TRUE(SameBits(client.Get(name), x));
    EXPECT_TRUE(SameBits(client.Run("add", {Resident{name}, Noise(kLarge, 1 - rank)}), sum));

    Job strict = client.Join("strict", {.rank = rank, .world_size = 2});
    EXPECT_TRUE(SameBits(strict.AllReduce(x), sum));
    EXPECT_TRUE(SameBits(strict.Broadcast(x, 1), Noise(kLarge, 1)));
    EXPECT_TRUE(SameBits(strict.AllGather(x)[0].Slice(rank, rank + 1).Reshape({kLarge}), x));
    Job elastic = client.Join("elastic", {.world_size = 2, .min_workers = 2});
    EXPECT_TRUE(SameBits(elastic.AllReduce(x, {.key = 0}), sum));
    EXPECT_EQ(client.Info().path, path);
  });
}

TEST(Paths, LanesGiveExactResults) { ExpectExactResults({}, {}, "lanes"); }

TEST(Paths, ChunksGiveExactResults) { ExpectExactResults({"--lanes=off"}, {}, "chunks"); }

TEST(Paths, LanesUseTlsAndClientCertificates) {
  for (const bool client_certificate : {false, true}) {
    const Secured secured(client_certificate);
    ExpectExactResults(secured.flags, secured.options, "lanes");
  }
}

TEST(Paths, InfoSaysWhyThereAreNoLanes) {
  const std::string& socket = CommonServer().unix_socket();
  EXPECT_EQ(Client(CommonServer().tcp()).Info().why_no_lanes, "");
  EXPECT_EQ(Client(socket).Info().path, "shared_memory");
  const ServerInfo unshared = Client(socket, {.shared_memory = false}).Info();
  EXPECT_EQ(unshared.path, "chunks");
  EXPECT_THAT(unshared.why_no_lanes, ::testing::HasSubstr("not a TCP address"));
}

TEST(Paths, APeerIsAnAddressAndAPort) {
  using internal::ParsePeer;
  EXPECT_EQ(ParsePeer("ipv4:127.0.0.1:80"), std::pair(std::string("127.0.0.1"), 80));
  EXPECT_EQ(ParsePeer("ipv6:%5B::1%5D:81"), std::pair(std::string("::1"), 81));
  EXPECT_EQ(ParsePeer("ipv6:[::1]:82"), std::pair(std::string("::1"), 82));
  EXPECT_EQ(ParsePeer("dns:///localhost:83"), std::nullopt);
}

TEST(Lanes, CallsOnResidentNamesKeepTheirOrderWhileTheLanesOpen) {
  const ServerProcess server;
  Client(server.tcp()).Put("w", Ramp(kLarge));
  Client client(server.tcp());
  server.Pause();
  const Future large = client.Submit("assign_add", {Resident{"w"}, Ramp(kLarge, 1, 0)});
  const Future small = client.Submit("max", {Resident{"w"}});
  server.Resume();
  EXPECT_THAT(Values(small.Get()), ElementsAre(kLarge));
}

TEST(Lanes, ASmallRoundDoesNotEndBeforeALargeOneAheadOfIt) {
  Ranks ranks(CommonServer().tcp(), 1);
  const Tensor x = Tensor::Zeros(DType::kFloat32, {kHuge});
  for (int repeat = 0; repeat < 4; ++repeat) {
    const Future large = ranks[0].SubmitAllGather(x);
    ranks[0].Barrier();
    EXPECT_TRUE(large.done());
  }
}

TEST(Lanes, ThousandsOfSmallTensorsShareFrames) {
  Ranks ranks(CommonServer().tcp(), 2);
  ranks.Together([](Job& job, int rank) {
    std::vector<Tensors::Named> tensors;
    tensors.reserve(3000);
    for (int i = 0; i < 3000; ++i) tensors.emplace_back(std::to_string(i), Ramp(i % 700, rank + i));
    const Result sums = job.AllReduce(tensors);
    for (int i = 0; i < 3000; ++i) ASSERT_TRUE(IsRamp(sums[i], i % 700, 1 + 2 * i, 2)) << i;
  });
}

FANFOLD_OVER(Interrupted, "tcp", "chunks");

TEST_P(Interrupted, AnUploadLetsGoOfItsMemoryAndTheStreamGoesOn) {
  const ServerProcess server(Flags());
  Client client(server.tcp());
  client.Put("w", Ramp(kLarge));
  for (const bool cancel : {false, true}) {
    const Pages input(kHuge);
    server.Pause();
    const Future upload = client.Submit("neg", {input.tensor()}, {},
                                        {.timeout = milliseconds(cancel ? 60'000 : 100)});
    // This call is never repeated, so it fails if the stream is lost.
    const Future update = client.Submit("assign_add", {Resident{"w"}, Ramp(kLarge, 1, 0)});
    if (cancel) {
      EXPECT_FALSE(upload.WaitFor(milliseconds(50)));
      upload.Cancel();
      // A cancelled call waits for the server's word on it.
      EXPECT_FALSE(upload.WaitFor(milliseconds(50)));
      server.Resume();
    }
    ASSERT_NE(upload.error(), nullptr);
    input.Revoke();
    server.Resume();
    update.Get();
    EXPECT_TRUE(IsRamp(client.Get("w"), kLarge, cancel ? 2 : 1));
  }
}

// The timeouts grow until one is enough, so some of them fall within the download.
TEST_P(Interrupted, ADownloadLetsGoOfItsMemoryAndTheStreamGoesOn) {
  const ServerProcess server(Flags());
  Client client(server.tcp());
  client.Put("huge", Tensor::Zeros(DType::kFloat32, {kHuge}));
  client.Put("w", Ramp(kLarge));
  bool timed_out = true;
  int updates = 0;
  server.Pause();  // The first attempt times out, however the threads are scheduled.
  for (microseconds timeout(500); timed_out; timeout *= 2) {
    const Pages out(kHuge);
    const Future update = client.Submit("assign_add", {Resident{"w"}, 1});
    try {
      client.Get("huge", {.timeout = timeout, .out = {out.tensor()}});
      timed_out = false;
    } catch (const Error& error) {
      ASSERT_EQ(error.code(), Code::kDeadlineExceeded) << error.what();
    }
    out.Revoke();
    server.Resume();
    client.Run("assign_add", {Resident{"w"}, Ramp(kLarge, 1, 0)});
    update.Get();
    updates += 2;
  }
  EXPECT_GT(updates, 2);
  EXPECT_TRUE(IsRamp(client.Get("w"), kLarge, updates));
}

TEST_P(Interrupted, ARoundLetsGoOfItsMemory) {
  for (const int min_workers : {0, 1}) {
    for (const char* compress : {"", "float16"}) {
      bool cancelled = true;
      for (microseconds delay(1000); cancelled; delay *= 3) {
        Ranks ranks(TargetOf(SharedServer()), 1, {.min_workers = min_workers});
        const auto key = [&](uint64_t k) {
          return min_workers > 0 ? std::optional(k) : std::nullopt;
        };
        const Pages input(kHuge), out(kHuge);
        const Future round = ranks[0].SubmitAllReduce(
            input.tensor(), {.key = key(0), .out = {out.tensor()}, .compress = compress});
        if (!round.WaitFor(delay)) round.Cancel();
        cancelled = round.error() != nullptr;
        input.Revoke();
        out.Revoke();
        if (cancelled) {
          ASSERT_EQ(round.error()->code(), Code::kCancelled) << round.error()->what();
        }
        if (min_workers == 0) continue;
        EXPECT_TRUE(IsRamp(ranks[0].AllReduce(Ramp(kLarge), {.key = key(1)}), kLarge, 0));
      }
    }
  }
}

}  // namespace
}  // namespace fanfold::test
