#include "client/cpp/transport/call_socket.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>

#include "base/message_sizes.h"
#include "fanfold/error.h"

namespace fanfold::internal {

void CallSocket::Connect() {
  packet_.reset(new char[base::kMaxPacketBytes]);
  RegionSocket another = regions_->Another();
  try {
    another.OpenCalls(authorization_);
  } catch (const Error&) {
    return;  // The socket only saves time, so the runs use the stream.
  }
  const std::lock_guard lock(mutex_);
  if (!closed_) socket_ = another.TakeSocket();
}

CallSocket::Outcome CallSocket::Exchange(const std::string& message, v1::Reply& reply) {
  const std::unique_lock busy(busy_, std::try_to_lock);
  if (!busy || message.size() > base::kMaxPacketBytes) return Outcome::kNotSent;
  if (packet_ == nullptr) Connect();
  if (!socket_.valid() ||
      TEMP_FAILURE_RETRY(send(socket_.get(), message.data(), message.size(), MSG_NOSIGNAL)) < 0)
    return Outcome::kNotSent;
  ssize_t size = 0;
  const auto receive = [&](int flags) {
    size = TEMP_FAILURE_RETRY(recv(socket_.get(), packet_.get(), base::kMaxPacketBytes, flags));
    return size >= 0 || errno != EAGAIN;
  };
  if (!spinner_.Spin([&] { return receive(MSG_DONTWAIT); })) receive(0);
  return size > 0 && reply.ParseFromArray(packet_.get(), static_cast<int>(size))
             ? Outcome::kAnswered
             : Outcome::kLost;
}

void CallSocket::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  if (socket_.valid()) shutdown(socket_.get(), SHUT_RDWR);
}

}  // namespace fanfold::internal
