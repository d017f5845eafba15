#include "server/rpc/rpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <list>

#include "base/status.h"
#include "proto/wire/transport.h"
#include "server/address.h"
#include "server/rpc/health_service.h"
#include "server/rpc/poller.h"
#include "server/rpc/region_listener.h"

namespace fanfold::server {
namespace {

class GrpcServer final : public RpcServer {
 public:
  explicit GrpcServer(Services& services) : services_(services), health_(services.draining) {}

  absl::Status Listen(const std::vector<std::string>& addresses) {
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    std::vector<int> ports(addresses.size());
    for (size_t i = 0; i < addresses.size(); ++i) {
      FANFOLD_RETURN_IF_ERROR(CheckBindable(addresses[i]));
      builder.AddListeningPort(addresses[i], grpc::InsecureServerCredentials(), &ports[i]);
      if (const std::optional<std::string> path = UnixPathOf(addresses[i])) {
        FANFOLD_ASSIGN_OR_RETURN(region_listeners_.emplace_back(),
                                 RegionListener::Start(*path + ".shm", services_.regions));
      }
    }
    for (const auto& [name, value] : wire::ChannelSettings())
      builder.AddChannelArgument(name, value);
    builder.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
    builder.RegisterService(&runtime_);
    builder.RegisterService(&health_);
    // Pollers pass the sockets between them at a cost in latency, so there are few.
    for (int i = 0; i < (services_.device.Describe().threads + 3) / 4; ++i)
      pollers_.emplace_back(builder.AddCompletionQueue(), runtime_, services_);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr)
      return absl::UnavailableError("gRPC could not listen on every address; its log says why");
    for (size_t i = 0; i < addresses.size(); ++i)
      addresses_.push_back(WithPort(addresses[i], ports[i]));
    for (Poller& poller : pollers_) poller.Start();
    return absl::OkStatus();
  }

  const std::vector<std::string>& addresses() const override { return addresses_; }

  void Drain(absl::Duration timeout) override {
    services_.draining = true;
    services_.scheduler.StopDelaying();
    // The sockets stay open meanwhile, so that health checks see NOT_SERVING.
    const absl::Time deadline = absl::Now() + timeout;
    while (absl::Now() < deadline && std::ranges::any_of(pollers_, &Poller::rpcs))
      absl::SleepFor(absl::Milliseconds(1));
    // Last replies may still be in the transport.
    server_->Shutdown(absl::ToChronoTime(std::min(deadline, absl::Now() + absl::Seconds(1))));
    for (Poller& poller : pollers_) poller.Join();
  }

 private:
  Services& services_;
  RuntimeService runtime_;
  HealthService health_;
  std::vector<std::unique_ptr<RegionListener>> region_listeners_;
  std::list<Poller> pollers_;
  std::unique_ptr<grpc::Server> server_;
  std::vector<std::string> addresses_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(
    const std::vector<std::string>& addresses, Services& services) {
  auto server = std::make_unique<GrpcServer>(services);
  FANFOLD_RETURN_IF_ERROR(server->Listen(addresses));
  return server;
}

}  // namespace fanfold::server
