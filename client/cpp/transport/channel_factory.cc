#include "client/cpp/transport/channel_factory.h"

#include <grpcpp/create_channel.h>

#include <algorithm>
#include <cstdlib>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/deadlock_detection.h"
#include "base/secrets.h"
#include "client/cpp/fail.h"
#include "proto/wire/transport.h"

namespace fanfold::internal {
namespace {

// Servers refuse a call whose metadata passes 8 KiB.
constexpr size_t kMaxTokenBytes = 4096;

// gRPC aborts the process on metadata that is not printable, and logs the value.
std::string AuthorizationFor(const std::string& given) {
  const absl::string_view token =
      absl::StripAsciiWhitespace(absl::StripPrefix(given, "\xEF\xBB\xBF"));
  if (token.size() > kMaxTokenBytes || !std::ranges::all_of(token, absl::ascii_isprint)) {
    FailInvalid("the token must be at most ", kMaxTokenBytes, " printable ASCII characters");
  }
  return token.empty() ? "" : base::Cat("Bearer ", token);
}

std::string ReadPem(const std::string& path, const char* what, const char* label) {
  if (path.empty()) return "";
  // Error messages quote the path, so PEM text given in its place could leak a private key.
  if (absl::StrContains(path, "-----BEGIN")) FailInvalid(what, " must be a path, not PEM text");
  const absl::StatusOr<std::string> read = base::ReadSecretFile(path);
  OrThrow(base::Annotate(read.status(), what));
  const std::string& pem = *read;
  if (absl::StrContains(pem, "ENCRYPTED PRIVATE KEY") || absl::StrContains(pem, "4,ENCRYPTED")) {
    FailInvalid(what, " ", base::Quote(path), " is encrypted; remove its passphrase");
  }
  if (!absl::StrContains(pem, base::Cat(label, "-----"))) {
    FailInvalid(what, " ", base::Quote(path), " holds no ", label, " in PEM format");
  }
  return pem;
}

lanes::TlsPem ReadTlsFiles(const ClientOptions& options) {
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    FailInvalid("a TLS client certificate and its key must be given together");
  }
  lanes::TlsPem pem;
  pem.authorities = ReadPem(options.tls_ca, "the TLS CA file", "CERTIFICATE");
  pem.key = ReadPem(options.tls_key, "the TLS client key", "PRIVATE KEY");
  pem.certificates = ReadPem(options.tls_cert, "the TLS client certificate", "CERTIFICATE");
  return pem;
}

// With no CA file, gRPC trusts those that its variable names in place of the system's. So do lanes.
absl::StatusOr<lanes::TlsContext> MakeLaneTls(lanes::TlsPem pem) {
  const char* path = std::getenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH");
  if (pem.authorities.empty() && path != nullptr && *path != '\0') {
    FANFOLD_ASSIGN_OR_RETURN(pem.authorities, base::ReadSecretFile(path));
  }
  return lanes::MakeClientTls(pem);
}

std::string TlsAdvice(const ClientOptions& options) {
  return base::Cat(
      "; check that the server uses TLS, that ",
      options.tls_ca.empty() ? "a system CA" : "the CA in " + base::Quote(options.tls_ca),
      " signed its certificate, that the certificate names ",
      options.tls_server_name.empty() ? "this host" : base::Quote(options.tls_server_name),
      options.tls_cert.empty()
          ? ", and whether it needs a client certificate"
          : ", and that the client certificate matches its key and is one that the server trusts");
}

}  // namespace

ChannelFactory::ChannelFactory(const std::string& target, const ClientOptions& options)
    : address_(ParseAddress(target)),
      proxy_(ProxyFor(address_.host)),
      authorization_(AuthorizationFor(options.token)),
      credentials_(grpc::InsecureChannelCredentials()),
      tls_server_name_(options.tls_server_name.empty() ? address_.host : options.tls_server_name) {
  for (const auto& [name, value] : wire::ChannelSettings()) arguments_.SetInt(name, value);
  arguments_.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Despite their names, the larger of the next two settings is the time allowed for an attempt to
  // connect.
  arguments_.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments_.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS,
                    std::clamp<int64_t>(options.connect_timeout.count(), 100, INT32_MAX));
  arguments_.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, proxy_.url.empty() ? 0 : 1);
  arguments_.SetString(GRPC_ARG_HTTP_PROXY, proxy_.url);
  // The proxy's password goes in a header and not in the URL, since gRPC may log the URL and cannot
  // parse every password in one.
  if (!proxy_.authorization.empty()) {
    arguments_.SetString("grpc.http_connect_headers",
                         "Proxy-Authorization:" + proxy_.authorization);
  }
  if (!path().empty()) return;
  if (!address_.tls &&
      (options.tls_ca + options.tls_cert + options.tls_key + options.tls_server_name).empty()) {
    if (!proxy_.url.empty()) return;
    handshake_advice_ =
        "; if the server uses TLS, set the `tls_ca` option to its CA, or pass --tls-ca";
    return;
  }
  tls_pem_ = ReadTlsFiles(options);
  credentials_ = grpc::SslCredentials({.pem_root_certs = tls_pem_->authorities,
                                       .pem_private_key = tls_pem_->key,
                                       .pem_cert_chain = tls_pem_->certificates});
  handshake_advice_ = TlsAdvice(options);
  if (!options.tls_server_name.empty()) {
    arguments_.SetSslTargetNameOverride(options.tls_server_name);
  }
}

std::shared_ptr<grpc::Channel> ChannelFactory::Dial() const {
  return grpc::CreateCustomChannel(address_.uri, credentials_, arguments_);
}

void ChannelFactory::Authorize(grpc::ClientContext& context) const {
  if (!authorization_.empty()) context.AddMetadata("authorization", authorization_);
}

std::string ChannelFactory::WhyNoLanes() const {
  if (address_.host.empty()) return "the target is not a TCP address";
  return proxy_.url.empty() ? "" : "the connection goes through an HTTP proxy";
}

// A name may stand for several servers, and only the one that gRPC reached knows the ticket.
absl::StatusOr<lanes::LaneAddress> ChannelFactory::LaneAddressOf(const std::string& peer) const {
  lanes::LaneAddress lane{.tls_server_name = tls_server_name_};
  std::tie(lane.host, lane.port) =
      ParsePeer(peer).value_or(std::pair(address_.host, address_.port));
  if (lane.port == 0) return absl::UnavailableError("the server's address is not known");
  if (tls_pem_) std::call_once(lane_tls_made_, [this] { lane_tls_ = MakeLaneTls(*tls_pem_); });
  FANFOLD_ASSIGN_OR_RETURN(lane.tls, lane_tls_);
  return lane;
}

Error ChannelFactory::Explain(const std::string& method, const grpc::Status& status,
                              bool connected) const {
  const std::string& message = status.error_message();
  const std::string detail = message.empty() ? "" : base::Cat(" (", message, ")");
  switch (status.error_code()) {
    case grpc::OK:
    case grpc::CANCELLED:
    case grpc::UNKNOWN:
    case grpc::UNAVAILABLE:
      if (connected)
        return {Code::kUnavailable,
                base::Cat("lost the connection to ", target(), detail, proxy_.note)};
      // Only the advice depends on gRPC's wording, never the code.
      return {Code::kUnavailable,
              base::Cat("no Fanfold server answers at ", target(), detail, proxy_.note,
                        absl::StrContains(message, "refused") ? "" : handshake_advice_)};
    case grpc::DEADLINE_EXCEEDED:
      return {Code::kDeadlineExceeded, base::Cat(target(), ": ", message, proxy_.note)};
    case grpc::UNIMPLEMENTED:
      return {Code::kUnimplemented, "the server at " + target() + " does not offer " + method};
    case grpc::UNAUTHENTICATED:
      return {Code::kUnauthenticated,
              base::Cat("the server at ", target(),
                        authorization_.empty()
                            ? " needs a token; set the `token` option, or pass --token-file"
                            : " does not accept this client's token")};
    default:
      return {CodeFromWire(status.error_code()), base::Cat(target(), ": ", message)};
  }
}

}  // namespace fanfold::internal
