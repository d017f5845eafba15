#include "server/rpc/rpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <netinet/tcp.h>
#include <sys/stat.h>

#include <future>
#include <list>

#include "base/status.h"
#include "fanfold/v1/rounds.grpc.pb.h"
#include "fanfold/v1/runtime.grpc.pb.h"
#include "grpc/health/v1/health.grpc.pb.h"
#include "proto/wire/transport.h"
#include "server/rpc/address.h"
#include "server/rpc/listener.h"
#include "server/rpc/poller.h"
#include "server/rpc/region_listener.h"
#include "server/rpc/worker_stream.h"

namespace fanfold::server {
namespace {

using Acceptor = grpc::experimental::ExternalConnectionAcceptor;

constexpr int64_t kSmallestQuota = 512 << 20;

// gRPC connections leave this many descriptors, so that clients who are connected already can still
// checkpoint and reach PATH.shm.
constexpr int kSpareDescriptors = 32;

// An open RPC holds some tens of KiB outside the budget. A client queues its calls past this many.
constexpr int kMostCallsPerConnection = 2048;

// gRPC's reflection service takes a thread for each stream, and needs no token. Streams past this
// many are refused.
constexpr int kMostReflectionThreads = 16;

// Each moves a few GB a second.
constexpr int kMostLaneThreads = 16;

std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const Tls& tls) {
  grpc::SslServerCredentialsOptions options(
      tls.client_authorities.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                     : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_key_cert_pairs = {{tls.key, tls.certificates}};
  options.pem_root_certs = tls.client_authorities;
  return grpc::SslServerCredentials(options);
}

// A connection is pinged after a third of `keepalive` in silence, and has half of it to answer. The
// rest allows for timers that run late.
int KeepaliveTimeoutMs(absl::Duration keepalive) {
  return static_cast<int>(absl::ToInt64Milliseconds(keepalive / 2));
}

void AddChannelSettings(absl::Duration keepalive, grpc::ServerBuilder& builder) {
  std::map<std::string, int> settings;
  for (const auto& [name, value] : wire::ChannelSettings()) settings[name] = value;
  settings[GRPC_ARG_MAX_CONCURRENT_STREAMS] = kMostCallsPerConnection;
  settings[GRPC_ARG_KEEPALIVE_TIME_MS] = static_cast<int>(absl::ToInt64Milliseconds(keepalive / 3));
  settings[GRPC_ARG_KEEPALIVE_TIMEOUT_MS] = KeepaliveTimeoutMs(keepalive);
  for (const auto& [name, value] : settings) builder.AddChannelArgument(name, value);
}

// gRPC sets these options only on sockets that it made. A ping queues behind unsent data, so only
// the kernel's timeout notices a connection that is cut in the middle of a write.
void SetTcpOptions(const base::Fd& connection, absl::Duration keepalive) {
  const int on = 1, timeout = KeepaliveTimeoutMs(keepalive);
  setsockopt(connection.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  setsockopt(connection.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &timeout, sizeof(timeout));
}

void ServeGrpc(Acceptor& acceptor, base::Fd connection) {
  Acceptor::NewConnectionParameters parameters{.fd = connection.Release()};
  acceptor.HandleNewConnection(&parameters);
}

// The umask made the sockets private, so until this call nobody had more access than `mode` gives.
absl::Status SetSocketMode(const std::string& path, int mode) {
  for (const std::string& socket : {path, path + ".shm"}) {
    if (chmod(socket.c_str(), mode) != 0)
      return absl::ErrnoToStatus(errno, "cannot set the mode of " + socket);
  }
  return absl::OkStatus();
}

class GrpcServer final : public RpcServer {
 public:
  GrpcServer(const Settings& settings, const Parts& parts)
      : runtime_(parts.runtime),
        regions_(parts.regions),
        rounds_{parts.jobs, parts.pool, parts.regions, parts.metrics},
        tokens_(settings.tokens),
        session_context_{parts.metrics, tokens_ ? &*tokens_ : nullptr, runtime_.draining(),
                         socket_calls_},
        call_sockets_(runtime_, session_context_) {}

  absl::Status Listen(const Settings& settings) {
    for (const std::string& address : settings.addresses) {
      FANFOLD_ASSIGN_OR_RETURN(listeners_.emplace_back(), Listener::Open(address));
      addresses_.push_back(listeners_.back()->address());
      if (const std::optional<std::string> path = UnixPathOf(address)) {
        FANFOLD_ASSIGN_OR_RETURN(region_listeners_.emplace_back(),
                                 RegionListener::Start(address + ".shm", regions_, call_sockets_));
        FANFOLD_RETURN_IF_ERROR(SetSocketMode(*path, settings.socket_mode));
      }
    }
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    const auto add_acceptor = [&](std::shared_ptr<grpc::ServerCredentials> credentials) {
      return builder.experimental().AddExternalConnectionAcceptor(
          grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
          std::move(credentials));
    };
    unix_acceptor_ = add_acceptor(grpc::InsecureServerCredentials());
    tcp_acceptor_ = add_acceptor(settings.tls ? CredentialsOf(*settings.tls)
                                              : grpc::InsecureServerCredentials());
    FANFOLD_RETURN_IF_ERROR(StartLaneServer(settings));
    AddChannelSettings(settings.keepalive, builder);
    // Near its memory quota gRPC shrinks its windows, and past it cancels streams.
    builder.SetResourceQuota(
        grpc::ResourceQuota()
            .Resize(std::max(runtime_.info().memory_limit_bytes / 4, kSmallestQuota))
            .SetMaxThreads(kMostReflectionThreads));
    builder.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
    runtime_service_.AddHandlers(RuntimeHandlers(runtime_, rounds_.lanes), session_context_,
                                 methods_);
    rounds_service_.AddHandlers(RoundsHandlers(rounds_), session_context_, methods_);
    health_service_.AddHandlers(HealthHandlers(), session_context_, methods_);
    builder.RegisterService(&runtime_service_)
        .RegisterService(&rounds_service_)
        .RegisterService(&health_service_);
    // There is one poller for every four device threads, since passing sockets between pollers adds
    // latency.
    for (int i = 0; i < (runtime_.info().device.threads + 3) / 4; ++i)
      pollers_.emplace_back(builder.AddCompletionQueue(), runtime_.scheduler(),
                            runtime_.draining());
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return absl::UnavailableError("gRPC could not start; its log says why");
    for (Poller& poller : pollers_) poller.Start(methods_);
    for (const std::unique_ptr<Listener>& listener : listeners_) {
      const bool tcp = !UnixPathOf(listener->address());
      listener->Start(kSpareDescriptors, [this, tcp](base::Fd connection) {
        tcp ? lane_server_->Accept(std::move(connection))
            : ServeGrpc(*unix_acceptor_, std::move(connection));
      });
    }
    return absl::OkStatus();
  }

  const std::vector<std::string>& addresses() const override { return addresses_; }

  void Drain(absl::Duration timeout) override {
    runtime_.Drain();
    rounds_.jobs.Drain();
    // The sockets stay open meanwhile, so that health checks see NOT_SERVING.
    absl::Time deadline = absl::Now() + timeout;
    while (absl::Now() < deadline &&
           (socket_calls_ > 0 || std::ranges::any_of(pollers_, &Poller::rpcs)))
      absl::SleepFor(absl::Milliseconds(1));
    // If jobs had to be ended, their workers get a moment to hear why.
    if (rounds_.jobs.EndDrain()) deadline = absl::Now() + absl::Milliseconds(200);
    for (const auto& listener : listeners_) listener->Stop();
    // The last replies may still be in gRPC's buffers.
    deadline = std::min(deadline, absl::Now() + absl::Seconds(1));
    const std::future<void> shutdown =
        std::async(std::launch::async, [&] { server_->Shutdown(absl::ToChronoTime(deadline)); });
    // At the deadline gRPC cancels every call, but then waits for its writes, even to a client
    // that never reads.
    const auto cut_time = absl::ToChronoTime(deadline + absl::Milliseconds(100));
    if (shutdown.wait_until(cut_time) == std::future_status::timeout) {
      for (const auto& listener : listeners_) listener->ShutDownConnections();
    }
    shutdown.wait();
    for (Poller& poller : pollers_) poller.Join();
    region_listeners_.clear();
    call_sockets_.AwaitEnd();
  }

 private:
  // Every TCP connection goes to the lane server first, even with lanes off: it also drops those
  // that say nothing.
  absl::Status StartLaneServer(const Settings& settings) {
    const bool offered = runtime_.info().has_lanes;
    LaneServer::Settings lanes{
        .threads = offered ? std::min(settings.threads, kMostLaneThreads) : 1,
        .keepalive = absl::ToChronoMicroseconds(settings.keepalive)};
    if (const std::optional<Tls>& tls = settings.tls) {
      FANFOLD_ASSIGN_OR_RETURN(
          lanes.tls, lanes::MakeServerTls({tls->certificates, tls->key, tls->client_authorities}));
    }
    lane_server_.emplace(lanes, rounds_.metrics,
                         [this, keepalive = settings.keepalive](base::Fd connection) {
                           SetTcpOptions(connection, keepalive);
                           ServeGrpc(*tcp_acceptor_, std::move(connection));
                         });
    if (offered) rounds_.lanes = &*lane_server_;
    return absl::OkStatus();
  }

  Runtime& runtime_;
  Regions& regions_;
  RoundsServices rounds_;
  const std::optional<Tokens> tokens_;
  std::atomic<int> socket_calls_ = 0;
  const SessionContext session_context_;
  CallSockets call_sockets_;
  RawService<v1::Runtime> runtime_service_;
  RawService<v1::Rounds> rounds_service_;
  RawService<grpc::health::v1::Health> health_service_;
  std::vector<AwaitRpc> methods_;
  std::vector<std::unique_ptr<RegionListener>> region_listeners_;
  std::list<Poller> pollers_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Acceptor> unix_acceptor_, tcp_acceptor_;
  std::optional<LaneServer> lane_server_;
  std::vector<std::unique_ptr<Listener>> listeners_;
  std::vector<std::string> addresses_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const Settings& settings,
                                                            const Parts& parts) {
  auto server = std::make_unique<GrpcServer>(settings, parts);
  FANFOLD_RETURN_IF_ERROR(server->Listen(settings));
  return server;
}

}  // namespace fanfold::server
