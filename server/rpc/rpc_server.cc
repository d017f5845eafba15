// gRPC's completion queues are used, and not its callback API: in 1.51 that starts polling threads
// of its own, which cost each message a thread switch and sleep for 100 ms after an idle second.

#include "server/rpc/rpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <list>
#include <thread>

#include "base/status.h"
#include "proto/wire/transport.h"
#include "server/address.h"
#include "server/rpc/health_service.h"
#include "server/rpc/region_listener.h"
#include "server/rpc/session.h"

namespace fanfold::server {
namespace {

constexpr std::chrono::milliseconds kLongestTick{100};
constexpr std::chrono::milliseconds kShortestTick{1};

// Every method is taken as a stream of raw frames; on the wire a unary call is one.
class RuntimeService final : public grpc::Service {
 public:
  RuntimeService() {
    for (std::string_view method : kMethodNames) Add(method);
    Add("Stream");
  }

  void Await(Session& session, grpc::ServerCompletionQueue& queue) {
    const std::optional<Method> method = session.method();
    const int index = method ? static_cast<int>(*method) : static_cast<int>(kMethodNames.size());
    RequestAsyncBidiStreaming(index, &session.context(), &session.stream(), &queue, &queue,
                              &session.arrived());
  }

 private:
  void Add(std::string_view method) {
    const std::string& path = paths_.emplace_back(base::Cat("/fanfold.v1.Runtime/", method));
    AddMethod(new grpc::internal::RpcServiceMethod(
        path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
    MarkMethodRaw(static_cast<int>(paths_.size()) - 1);
  }

  std::list<std::string> paths_;
};

// One completion queue, its thread and its sessions.
class Poller {
 public:
  Poller(std::unique_ptr<grpc::ServerCompletionQueue> queue, RuntimeService& service,
         Services& services)
      : queue_(std::move(queue)), service_(service), services_(services) {}

  ~Poller() {
    queue_->Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_->Next(&tag, &ok);) {
    }
  }

  // The thread ends when the server has shut down and the last session has ended.
  void Start() {
    for (size_t method = 0; method < kMethodNames.size(); ++method)
      Await(static_cast<Method>(method));
    Await(std::nullopt);
    thread_ = std::thread([this] { Poll(); });
  }

  void Join() { thread_.join(); }
  int rpcs() const { return rpcs_; }

 private:
  void Await(std::optional<Method> method) {
    const auto session = std::make_shared<Session>(services_, method);
    sessions_[session.get()] = session;
    service_.Await(*session, *queue_);
  }

  void Poll() {
    for (Clock::time_point next_tick; !sessions_.empty();) {
      const Clock::time_point now = Clock::now();
      if (now >= next_tick) next_tick = Tick(now);
      void* tag = nullptr;
      bool ok = false;
      const auto wait =
          gpr_time_from_nanos(std::chrono::nanoseconds(next_tick - now).count(), GPR_TIMESPAN);
      if (queue_->AsyncNext(&tag, &ok, gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), wait)) !=
          grpc::CompletionQueue::GOT_EVENT)
        continue;
      const auto [session, kind] = *static_cast<Session::Event*>(tag);
      if (kind == Session::Event::Kind::kArrived && ok) {
        ++rpcs_;
        Await(session->method());
      }
      if (kind == Session::Event::Kind::kClosed) --rpcs_;
      session->Handle(kind, ok);
      next_tick = std::min(next_tick, std::max(session->next_deadline(), now + kShortestTick));
      if (session->ended()) sessions_.erase(session);
    }
  }

  Clock::time_point Tick(Clock::time_point now) {
    Clock::time_point next = now + (services_.draining ? kShortestTick : kLongestTick);
    absl::erase_if(sessions_, [&](const auto& entry) {
      entry.first->Tick(now);
      next = std::min(next, entry.first->next_deadline());
      return entry.first->ended();
    });
    services_.scheduler.Dispatch();
    return std::max(next, now + kShortestTick);
  }

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  RuntimeService& service_;
  Services& services_;
  absl::flat_hash_map<Session*, std::shared_ptr<Session>> sessions_;
  std::atomic<int> rpcs_ = 0;
  std::thread thread_;
};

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
      absl::SleepFor(absl::FromChrono(kShortestTick));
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
