// Serves every method of a gRPC service as a bidirectional stream of unparsed frames. A session can
// then check the token before it reads a request, and parse a message without copying its chunk.
//
// AsyncGenericService would do the same, but gRPC's reflection lists only named services.

#ifndef FANFOLD_SERVER_RPC_RAW_SERVICE_H_
#define FANFOLD_SERVER_RPC_RAW_SERVICE_H_

#include <google/protobuf/descriptor.h>

#include <functional>
#include <memory>
#include <vector>

#include "server/rpc/session.h"

namespace fanfold::server {

// Returns a session that waits on `queue` for the next RPC of one method.
using AwaitRpc = std::function<std::shared_ptr<Session>(grpc::ServerCompletionQueue& queue)>;

// `Generated` is the class that protoc generates for a service, such as v1::Runtime.
template <typename Generated>
class RawService final : public Generated::Service {
 public:
  // Call it before the service is registered. It appends an entry to `methods` for each handler,
  // which must name a method of the service.
  void AddHandlers(const std::vector<Handler>& handlers, const SessionContext& session_context,
                   std::vector<AwaitRpc>& methods) {
    const auto* service = google::protobuf::DescriptorPool::generated_pool()->FindServiceByName(
        Generated::service_full_name());
    for (const Handler& handler : handlers) {
      const int index = service->FindMethodByName(handler.method)->index();
      // The first call makes the method a stream, and drops its synchronous handler.
      this->MarkMethodStreamed(index, nullptr);
      this->MarkMethodRaw(index);
      methods.emplace_back(
          [this, index, session_context, make = handler.make](grpc::ServerCompletionQueue& queue) {
            std::shared_ptr<Session> session = make(session_context);
            session->set_queue(queue);
            this->RequestAsyncBidiStreaming(index, &session->context(), &session->stream(), &queue,
                                            &queue, &session->arrived());
            return session;
          });
    }
  }
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_RAW_SERVICE_H_
