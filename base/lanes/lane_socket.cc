#include "base/lanes/lane_socket.h"

#include <netinet/tcp.h>
#include <openssl/err.h>
#include <sys/uio.h>

#include <asio/ssl/context.hpp>
#include <system_error>

#include "absl/container/inlined_vector.h"
#include "base/status.h"

namespace fanfold::lanes {
namespace {

// TLS records have at most 16 KiB, and each system call moves this much of them. OpenSSL's own
// read-ahead would move all that it has left after each record.
constexpr size_t kTlsBufferBytes = 320 << 10;

absl::Status Closed() { return absl::UnavailableError("the other end closed it"); }

absl::StatusOr<size_t> CountOrErrno(ssize_t count) {
  if (count >= 0) return count;
  if (errno == EAGAIN || errno == EINTR) return 0;
  return absl::UnavailableError(std::generic_category().message(errno));
}

}  // namespace

std::shared_ptr<LaneSocket> LaneSocket::Adopt(asio::io_context& loop, base::Fd connection) {
  auto socket = std::make_shared<LaneSocket>(loop);
  // Asio uses the protocol only to open a socket, so this one serves IPv4 too.
  std::error_code error;
  socket->tcp_.assign(asio::ip::tcp::v6(), connection.get(), error);
  if (error) return nullptr;
  connection.Release();
  return socket;
}

std::shared_ptr<LaneSocket> LaneSocket::MoveTo(asio::io_context& loop) {
  std::shared_ptr<LaneSocket> moved = Adopt(loop, base::Fd(tcp_.release()));
  if (moved != nullptr) moved->tls_ = std::move(tls_);
  return moved;
}

void LaneSocket::SetOptions() {
  std::error_code ignored;
  tcp_.non_blocking(true, ignored);
  tcp_.set_option(asio::ip::tcp::no_delay(true), ignored);
}

void LaneSocket::LimitUnsent(int bytes) {
  setsockopt(tcp_.native_handle(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &bytes, sizeof(bytes));
}

absl::Status LaneSocket::StartTls(const TlsContext& tls,
                                  const std::optional<std::string>& server_name) {
  tls_.reset(SSL_new(tls->native_handle()));
  SSL* ssl = tls_.get();
  if (ssl == nullptr) return absl::ResourceExhaustedError("OpenSSL is out of memory");
  SSL_set_mode(ssl, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  BIO* buffer = BIO_new(BIO_f_buffer());
  BIO_set_buffer_size(buffer, kTlsBufferBytes);
  BIO_push(buffer, BIO_new_socket(tcp_.native_handle(), BIO_NOCLOSE));
  SSL_set_bio(ssl, buffer, buffer);
  if (!server_name) {
    SSL_set_accept_state(ssl);
    return absl::OkStatus();
  }
  SSL_set_connect_state(ssl);
  if (server_name->empty() || SSL_set1_host(ssl, server_name->c_str()) != 1)
    return base::Invalid(base::Quote(*server_name), " is not a name for a TLS server");
  return absl::OkStatus();
}

absl::StatusOr<LaneSocket::Wait> LaneSocket::TlsWait(int result) {
  const int error = SSL_get_error(tls_.get(), result);
  if (error == SSL_ERROR_WANT_READ) return Wait::wait_read;
  if (error == SSL_ERROR_WANT_WRITE) return Wait::wait_write;
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  // OpenSSL keeps errors for each thread, and would report this one for the thread's next lane.
  ERR_clear_error();
  return reason != nullptr ? absl::UnavailableError(base::Cat("TLS: ", reason)) : Closed();
}

absl::StatusOr<std::optional<LaneSocket::Wait>> LaneSocket::ContinueTlsHandshake() {
  const int result = SSL_do_handshake(tls_.get());
  if (result == 1) return std::nullopt;
  return TlsWait(result);
}

absl::StatusOr<size_t> LaneSocket::Read(std::span<std::byte> out) {
  if (tls_ == nullptr) {
    const ssize_t count = recv(tcp_.native_handle(), out.data(), out.size(), 0);
    return count == 0 ? Closed() : CountOrErrno(count);
  }
  size_t count = 0;
  if (SSL_read_ex(tls_.get(), out.data(), out.size(), &count) == 1) return count;
  FANFOLD_RETURN_IF_ERROR(TlsWait(0).status());
  return 0;
}

absl::StatusOr<size_t> LaneSocket::Write(std::span<const std::span<const std::byte>> pieces) {
  if (tls_ == nullptr) {
    absl::InlinedVector<iovec, 8> vectors;
    for (const std::span<const std::byte> piece : pieces)
      vectors.push_back({const_cast<std::byte*>(piece.data()), piece.size()});
    const msghdr message{.msg_iov = vectors.data(), .msg_iovlen = vectors.size()};
    return CountOrErrno(sendmsg(tcp_.native_handle(), &message, MSG_NOSIGNAL));
  }
  size_t count = 0;

  if (SSL_write_ex(tls_.get(), pieces[0].data(), pieces[0].size(), &count) == 1) return count;
  FANFOLD_RETURN_IF_ERROR(TlsWait(0).status());
  return 0;
}

absl::StatusOr<bool> LaneSocket::FlushWrites() {
  if (tls_ == nullptr) return true;
  BIO* buffer = SSL_get_wbio(tls_.get());
  if (BIO_flush(buffer) == 1) return true;
  if (BIO_should_retry(buffer) != 0) return false;
  ERR_clear_error();
  return Closed();
}

}  // namespace fanfold::lanes
