#include "base/lanes/tls_context.h"

#include <asio/ssl/context.hpp>

#include "base/status.h"

namespace fanfold::lanes {
namespace {

absl::StatusOr<TlsContext> MakeTls(const TlsPem& pem, bool server) {
  using asio::ssl::context;
  try {
    auto tls = std::make_shared<context>(server ? context::tls_server : context::tls_client);
    SSL_CTX* native = tls->native_handle();
    SSL_CTX_set_min_proto_version(native, TLS1_2_VERSION);
    // These are the ciphers that gRPC allows. The server prefers the first, which is the fastest.
    SSL_CTX_set_ciphersuites(
        native, "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256");
    SSL_CTX_set_cipher_list(native, "ECDHE+AESGCM");
    SSL_CTX_set_options(native, SSL_OP_CIPHER_SERVER_PREFERENCE | SSL_OP_NO_RENEGOTIATION |
                                    SSL_OP_NO_TICKET | SSL_OP_IGNORE_UNEXPECTED_EOF);
    SSL_CTX_set_num_tickets(native, 0);
    SSL_CTX_set_session_cache_mode(native, SSL_SESS_CACHE_OFF);
    if (!pem.certificates.empty()) {
      tls->use_certificate_chain(asio::buffer(pem.certificates));
      tls->use_private_key(asio::buffer(pem.key), context::pem);
    }
    if (!pem.authorities.empty()) {
      tls->add_certificate_authority(asio::buffer(pem.authorities));
    } else if (!server) {
      tls->set_default_verify_paths();
    }
    if (!server || !pem.authorities.empty())
      tls->set_verify_mode(asio::ssl::verify_peer | asio::ssl::verify_fail_if_no_peer_cert);
    return tls;
  } catch (const std::system_error& error) {
    return base::Invalid("TLS for lanes: ", error.what());
  }
}

}  // namespace

absl::StatusOr<TlsContext> MakeServerTls(const TlsPem& pem) { return MakeTls(pem, true); }
absl::StatusOr<TlsContext> MakeClientTls(const TlsPem& pem) { return MakeTls(pem, false); }

}  // namespace fanfold::lanes
