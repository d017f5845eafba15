// Makes gRPC channels to one target, with its proxy, TLS settings and token, and explains failures
// to reach it.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_CHANNEL_FACTORY_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_CHANNEL_FACTORY_H_

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <memory>
#include <string>

#include "client/cpp/transport/address.h"
#include "client/cpp/transport/proxy.h"
#include "fanfold/client.h"

namespace fanfold::internal {

// Immutable, and so thread-safe.
class ChannelFactory {
 public:
  // Throws Error if `target` is not an address, or if a TLS file or the token cannot be used.
  ChannelFactory(const std::string& target, const ClientOptions& options);

  const std::string& target() const { return address_.name; }

  // Empty unless the target is unix:PATH.
  const std::string& path() const { return address_.path; }

  // Returns a channel with a connection of its own.
  std::shared_ptr<grpc::Channel> Dial() const;

  void Authorize(grpc::ClientContext& context) const;

  // The Error for a gRPC call that failed as a whole.
  Error Explain(const std::string& method, const grpc::Status& status, bool connected) const;

 private:
  const Address address_;
  const Proxy proxy_;
  const std::string authorization_;
  std::shared_ptr<grpc::ChannelCredentials> credentials_;
  grpc::ChannelArguments arguments_;
  // Advice for the user, for when a server is listening but the handshake fails.
  std::string handshake_advice_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TRANSPORT_CHANNEL_FACTORY_H_
