#include "server/rpc/rpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/stat.h>

#include <list>

#include "base/status.h"
#include "proto/wire/transport.h"
#include "server/rpc/address.h"
#include "server/rpc/health_service.h"
#include "server/rpc/poller.h"
#include "server/rpc/region_listener.h"

namespace fanfold::server {
namespace {

constexpr int64_t kSmallestQuota = 512 << 20;

std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const Tls& tls) {
  grpc::SslServerCredentialsOptions options(
      tls.client_authorities.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                     : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_key_cert_pairs = {{tls.key, tls.certificates}};
  options.pem_root_certs = tls.client_authorities;
  return grpc::SslServerCredentials(options);
}

// A link is quiet for a third of `keepalive` before it is pinged, and has a half to answer. The
// rest is for timers that run late.
void AddChannelSettings(absl::Duration keepalive, grpc::ServerBuilder& builder) {
  std::map<std::string, int> settings;
  for (const auto& [name, value] : wire::ChannelSettings()) settings[name] = value;
  const auto whole = static_cast<int>(absl::ToInt64Milliseconds(keepalive));
  settings[GRPC_ARG_KEEPALIVE_TIME_MS] = whole / 3;
  settings[GRPC_ARG_KEEPALIVE_TIMEOUT_MS] = whole / 2;
  for (const auto& [name, value] : settings) builder.AddChannelArgument(name, value);
}

// They were made private, so nobody had more access meanwhile.
absl::Status SetSocketMode(const std::string& path, int mode) {
  for (const std::string& socket : {path, path + ".shm"}) {
    if (chmod(socket.c_str(), mode) != 0)
      return absl::ErrnoToStatus(errno, "cannot set the mode of " + socket);
  }
  return absl::OkStatus();
}

class GrpcServer final : public RpcServer {
 public:
  explicit GrpcServer(Services& services) : services_(services), health_(services.draining) {}

  absl::Status Listen(const Settings& settings) {
    const std::vector<std::string>& addresses = settings.addresses;
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    std::vector<int> ports(addresses.size());
    for (size_t i = 0; i < addresses.size(); ++i) {
      FANFOLD_RETURN_IF_ERROR(CheckBindable(addresses[i]));
      const std::optional<std::string> path = UnixPathOf(addresses[i]);
      builder.AddListeningPort(
          addresses[i],
          settings.tls && !path ? CredentialsOf(*settings.tls) : grpc::InsecureServerCredentials(),
          &ports[i]);
      if (path) {
        FANFOLD_ASSIGN_OR_RETURN(region_listeners_.emplace_back(),
                                 RegionListener::Start(*path + ".shm", services_.regions));
      }
    }
    AddChannelSettings(settings.keepalive, builder);
    // Near it gRPC shrinks its windows, and past it cancels streams.
    builder.SetResourceQuota(
        grpc::ResourceQuota().Resize(std::max(services_.pool.limit_bytes() / 4, kSmallestQuota)));
    builder.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
    for (RawService& service : served_) builder.RegisterService(&service);
    builder.RegisterService(&health_);
    // Pollers pass the sockets between them at a cost in latency, so there are few.
    for (int i = 0; i < (services_.device.Describe().threads + 3) / 4; ++i)
      pollers_.emplace_back(builder.AddCompletionQueue(), services_);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr)
      return absl::UnavailableError("gRPC could not listen on every address; its log says why");
    for (size_t i = 0; i < addresses.size(); ++i)
      addresses_.push_back(WithPort(addresses[i], ports[i]));
    for (Poller& poller : pollers_) poller.Start(served_);
    absl::Status status;
    for (const std::string& address : addresses) {
      if (const auto path = UnixPathOf(address))
        status.Update(SetSocketMode(*path, settings.socket_mode));
    }
    if (!status.ok()) Drain(absl::ZeroDuration());
    return status;
  }

  const std::vector<std::string>& addresses() const override { return addresses_; }

  void Drain(absl::Duration timeout) override {
    services_.draining = true;
    services_.scheduler.StopDelaying();
    services_.jobs.Drain();
    // The sockets stay open meanwhile, so that health checks see NOT_SERVING.
    absl::Time deadline = absl::Now() + timeout;
    while (absl::Now() < deadline && std::ranges::any_of(pollers_, &Poller::rpcs))
      absl::SleepFor(absl::Milliseconds(1));
    // Their workers get a moment to hear why.
    if (services_.jobs.EndDrain()) deadline = absl::Now() + absl::Milliseconds(200);
    // Last replies may still be in the transport.
    server_->Shutdown(absl::ToChronoTime(std::min(deadline, absl::Now() + absl::Seconds(1))));
    for (Poller& poller : pollers_) poller.Join();
  }

 private:
  Services& services_;
  std::array<RawService, 2> served_{RawService("fanfold.v1.Runtime", RuntimeRoutes()),
                                    RawService("fanfold.v1.Rounds", RoundsRoutes())};
  HealthService health_;
  std::vector<std::unique_ptr<RegionListener>> region_listeners_;
  std::list<Poller> pollers_;
  std::unique_ptr<grpc::Server> server_;
  std::vector<std::string> addresses_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const Settings& settings,
                                                            Services& services) {
  auto server = std::make_unique<GrpcServer>(services);
  FANFOLD_RETURN_IF_ERROR(server->Listen(settings));
  return server;
}

}  // namespace fanfold::server
