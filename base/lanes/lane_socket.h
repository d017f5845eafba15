// A lane's connection, with or without TLS.

#ifndef FANFOLD_BASE_LANES_LANE_SOCKET_H_
#define FANFOLD_BASE_LANES_LANE_SOCKET_H_

#include <openssl/ssl.h>

#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <memory>
#include <optional>
#include <string>

#include "base/fd.h"
#include "base/lanes/frame.h"
#include "base/lanes/tls_context.h"

namespace fanfold::lanes {

// Only the thread of its loop may use it.
//
// OpenSSL works on the descriptor itself. Asio's TLS stream would copy each record once more, and
// make a system call for each.
class LaneSocket final : public ByteStream {
 public:
  using Wait = asio::socket_base::wait_type;

  explicit LaneSocket(asio::io_context& loop) : loop_(loop), tcp_(loop) {}

  // Each returns null, and closes the connection, if the loop cannot watch another descriptor.
  static std::shared_ptr<LaneSocket> Adopt(asio::io_context& loop, base::Fd connection);
  std::shared_ptr<LaneSocket> MoveTo(asio::io_context& loop);

  asio::io_context& loop() const { return loop_; }
  asio::ip::tcp::socket& tcp() { return tcp_; }

  // Call it once the connection is made, before the rest.
  void SetOptions();

  // Makes the socket refuse more once this many bytes wait for the link.
  void LimitUnsent(int bytes);

  // From here on the bytes are encrypted. A client names the server that it expects.
  absl::Status StartTls(const TlsContext& tls, const std::optional<std::string>& server_name);

  // Returns what the handshake has to wait for, or nothing once it is done.
  absl::StatusOr<std::optional<Wait>> ContinueTlsHandshake();

  absl::StatusOr<size_t> Read(std::span<std::byte> out) override;
  absl::StatusOr<size_t> Write(std::span<const std::span<const std::byte>> pieces) override;
  absl::StatusOr<bool> FlushWrites() override;

 private:
  // What an OpenSSL call that has returned `result` waits for.
  absl::StatusOr<Wait> TlsWait(int result);

  asio::io_context& loop_;
  asio::ip::tcp::socket tcp_;
  std::unique_ptr<SSL, void (*)(SSL*)> tls_{nullptr, SSL_free};
};

}  // namespace fanfold::lanes

#endif  // FANFOLD_BASE_LANES_LANE_SOCKET_H_
