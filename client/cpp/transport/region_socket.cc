#include "client/cpp/transport/region_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <system_error>

#include "client/cpp/fail.h"
#include "fanfold/v1/tensor.pb.h"

namespace fanfold::internal {
namespace {

bool SendPacket(int socket, std::string packet, int memfd) {
  iovec part{packet.data(), packet.size()};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  if (memfd >= 0) {
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof(int));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &memfd, sizeof(int));
  }
  return TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL)) >= 0;
}

}  // namespace

std::string RegionSocket::Attach(int memfd) {
  v1::RegionRequest request;
  request.set_attach(true);
  return RequestToken(request, memfd);
}

std::string RegionSocket::AttachPipe(int memfd) {
  v1::RegionRequest request;
  request.set_attach_ring(true);
  return RequestToken(request, memfd);
}

void RegionSocket::OpenCalls(const std::string& authorization) {
  v1::RegionRequest request;
  request.set_open_calls(authorization);
  RequestToken(request, -1);
}

base::Fd RegionSocket::TakeSocket() {
  const std::lock_guard lock(mutex_);
  SetTimeouts(std::chrono::milliseconds(0));
  return std::move(socket_);
}

std::string RegionSocket::RequestToken(const v1::RegionRequest& request, int memfd) {
  v1::RegionResponse response;
  if (!RoundTrip(request, memfd, response)) {
    Fail(Code::kUnavailable, "cannot share memory through ", base::Quote(path_), ": ", failure_);
  }
  if (response.code() != 0) Fail(CodeFromWire(response.code()), response.message());
  return response.region();
}

void RegionSocket::Release(const std::string& token) {
  v1::RegionRequest request;
  request.set_release(token);
  v1::RegionResponse response;
  RoundTrip(request, -1, response);
}

bool RegionSocket::Broken() {
  const std::lock_guard lock(mutex_);
  pollfd hangup{.fd = socket_.get()};
  return !failure_.empty() || poll(&hangup, 1, 0) > 0;
}

bool RegionSocket::Connect() {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path_.size() >= sizeof(address.sun_path)) {
    errno = ENAMETOOLONG;
    return false;
  }
  path_.copy(address.sun_path, path_.size());
  socket_ = base::Fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  return socket_.valid() && SetTimeouts(timeout_) &&
         connect(socket_.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0;
}

bool RegionSocket::SetTimeouts(std::chrono::milliseconds timeout) {
  const timeval limit{timeout.count() / 1000, timeout.count() % 1000 * 1000};
  return setsockopt(socket_.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit)) == 0 &&
         setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit)) == 0;
}

bool RegionSocket::RoundTrip(const v1::RegionRequest& request, int memfd,
                             v1::RegionResponse& response) {
  const std::lock_guard lock(mutex_);
  if (!failure_.empty()) return false;
  if ((socket_.valid() || Connect()) &&
      SendPacket(socket_.get(), request.SerializeAsString(), memfd)) {
    std::array<char, 4096> packet;
    const auto size = TEMP_FAILURE_RETRY(recv(socket_.get(), packet.data(), packet.size(), 0));
    if (size > 0 && response.ParseFromArray(packet.data(), size)) return true;
    if (size >= 0) errno = ECONNRESET;
  }
  failure_ = std::generic_category().message(errno);
  return false;
}

}  // namespace fanfold::internal
