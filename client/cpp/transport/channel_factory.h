// Makes gRPC channels to one target, with its proxy, TLS settings and token, and explains failures
// to reach it. It also says where the target's lanes go.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_CHANNEL_FACTORY_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_CHANNEL_FACTORY_H_

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "base/lanes/handshake.h"
#include "client/cpp/transport/address.h"
#include "client/cpp/transport/proxy.h"
#include "fanfold/client.h"

namespace fanfold::internal {

// Thread-safe.
class ChannelFactory {
 public:
  // Throws Error if `target` is not an address, or if a TLS file or the token cannot be used.
  ChannelFactory(const std::string& target, const ClientOptions& options);

  const std::string& target() const { return address_.name; }

  // Empty unless the target is unix:PATH.
  const std::string& path() const { return address_.path; }

  // Returns a channel with a connection of its own.
  std::shared_ptr<grpc::Channel> Dial() const;

  const std::string& authorization() const { return authorization_; }
  void Authorize(grpc::ClientContext& context) const;

  // Why no stream to this target can have lanes, or nothing if one can.
  std::string WhyNoLanes() const;

  // Where to dial the lanes of a stream whose ClientContext::peer() is `peer`.
  absl::StatusOr<lanes::LaneAddress> LaneAddressOf(const std::string& peer) const;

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

  // Set if the target uses TLS.
  std::optional<lanes::TlsPem> tls_pem_;
  const std::string tls_server_name_;
  // Reading the system's CAs takes a while, so only the first lane does it.
  mutable std::once_flag lane_tls_made_;
  mutable absl::StatusOr<lanes::TlsContext> lane_tls_ = lanes::TlsContext();
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TRANSPORT_CHANNEL_FACTORY_H_
