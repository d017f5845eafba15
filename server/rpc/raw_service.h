// A gRPC service whose methods are all taken as streams of raw frames.

#ifndef FANFOLD_SERVER_RPC_RAW_SERVICE_H_
#define FANFOLD_SERVER_RPC_RAW_SERVICE_H_

#include <grpcpp/impl/service_type.h>

#include <list>

#include "server/rpc/session.h"

namespace fanfold::server {

class RawService final : public grpc::Service {
 public:
  RawService(const std::string& name, std::vector<Route> routes, const SessionContext& shared)
      : routes_(std::move(routes)), shared_(shared) {
    for (const Route& route : routes_) {
      const std::string& path = paths_.emplace_back("/" + name + "/" + route.method);
      AddMethod(new grpc::internal::RpcServiceMethod(
          path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
      MarkMethodRaw(static_cast<int>(paths_.size()) - 1);
    }
  }

  int methods() const { return static_cast<int>(routes_.size()); }

  // A session that waits for the method's next RPC.
  std::shared_ptr<Session> Await(int method, grpc::ServerCompletionQueue& queue) {
    std::shared_ptr<Session> session = routes_[method].make(shared_);
    RequestAsyncBidiStreaming(method, &session->context(), &session->stream(), &queue, &queue,
                              &session->arrived());
    return session;
  }

 private:
  const std::vector<Route> routes_;
  const SessionContext shared_;
  std::list<std::string> paths_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_RAW_SERVICE_H_
