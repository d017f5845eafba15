#include "server/rpc/call_socket.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <system_error>
#include <thread>

#include "base/fd.h"
#include "base/message_sizes.h"
#include "base/status.h"
#include "proto/wire/spinner.h"
#include "server/rpc/codec/call_codec.h"
#include "server/rpc/codec/message_arena.h"
#include "server/rpc/codec/reply_codec.h"

namespace fanfold::server {
namespace {

// Each takes a thread. Clients past this many use their streams.
constexpr int kMostCallSockets = 256;

}  // namespace

class CallSockets::CallSocket final : public Caller,
                                      public std::enable_shared_from_this<CallSocket> {
 public:
  CallSocket(CallSockets& all, base::Fd socket, Scope scope)
      : all_(all),
        socket_(std::move(socket)),
        scope_(std::move(scope)),
        inbox_(all.runtime_, all.context_.metrics) {
    ++all_.sockets_;
    usage = std::make_shared<ClientUsage>();
    // A packet must fit in the socket's buffer, which the system may have made small.
    int buffer_bytes = 0;
    socklen_t length = sizeof(buffer_bytes);
    getsockopt(socket_.get(), SOL_SOCKET, SO_SNDBUF, &buffer_bytes, &length);
    max_reply_bytes = std::min(base::kMaxPacketBytes, buffer_bytes) - 1024;
    fcntl(socket_.get(), F_SETFL, 0);
  }
  ~CallSocket() override { --all_.sockets_; }

  void Serve() {
    while (ServePacket()) {
    }
    Close();
  }

  void Close() {
    shutdown(socket_.get(), SHUT_RDWR);
    absl::MutexLock lock(&mutex_);
    closed_ = true;
    inbox_.StopAll(absl::CancelledError("the client has gone"));
  }

 private:
  // Spinning pays only after a cheap run. After any other, the client needs the core.
  ssize_t Receive() {
    ssize_t size = 0;
    const auto receive = [&](int flags) {
      size = recv(socket_.get(), packet_.get(), base::kMaxPacketBytes, MSG_TRUNC | flags);
      return size >= 0 || (errno != EAGAIN && errno != EINTR);
    };
    const bool spins = !ran_batch_ && all_.runtime_.scheduler().idle();
    if (spins && spinner_.Spin([&] { return receive(MSG_DONTWAIT); })) return size;
    while (!receive(0)) {
    }
    return size;
  }

  // Returns false if the client has gone, or breaks the protocol.
  bool ServePacket() {
    const ssize_t size = Receive();
    const Clock::time_point now = Clock::now();
    const auto message = arena_.New<v1::StreamRequest>();
    if (size <= 0 || size > base::kMaxPacketBytes || !inbox_.empty() ||
        !message->ParseFromArray(packet_.get(), static_cast<int>(size)) ||
        message->calls_size() != 1)
      return false;
    const v1::Call& call = message->calls(0);
    if (!call.has_run() || call.timeout_micros() != 0) return false;
    Metrics& metrics = all_.context_.metrics;
    metrics.CountBytes(Traffic::kGrpcIn, size);
    const absl::Status allowed = CheckAllowed(call, scope_);
    if (!allowed.ok()) metrics.CountRefusal(Refusal::kToken);

    absl::ReleasableMutexLock lock(&mutex_);
    if (closed_) return false;
    ++all_.context_.socket_calls;
    Scheduler::Volunteer volunteer(all_.runtime_.scheduler(), usage->queue);
    {
      const Scheduler::DispatchScope dispatch(all_.runtime_.scheduler());
      // It fails only for a tag in use, and the inbox is empty.
      AcceptCall(call, shared_from_this(), now, Clock::time_point::max(), inbox_, allowed)
          .IgnoreError();
      lock.Release();
    }
    ran_batch_ = volunteer.Run();
    return true;
  }

  // The send cannot block, since the client has read every earlier reply, or is cut off.
  void OnFinished(std::shared_ptr<Request> request) override {
    v1::Reply reply;
    wire::ChunkSender no_chunks;
    WriteReply(*request, reply, no_chunks);
    const std::string packet = reply.SerializeAsString();
    request->EndHold();
    inbox_.Forget(request->origin().tag);
    all_.context_.metrics.CountBytes(Traffic::kGrpcOut, std::ssize(packet));
    if (send(socket_.get(), packet.data(), packet.size(), MSG_NOSIGNAL | MSG_DONTWAIT) < 0)
      shutdown(socket_.get(), SHUT_RDWR);
    --all_.context_.socket_calls;
  }

  CallSockets& all_;
  const base::Fd socket_;
  const Scope scope_;

  // Only the socket's thread uses these four.
  const std::unique_ptr<char[]> packet_{new char[base::kMaxPacketBytes]};
  MessageArena arena_;
  wire::Spinner spinner_;
  bool ran_batch_ = false;

  absl::Mutex mutex_;  // Whoever holds it counts as the inbox's own thread.
  Inbox inbox_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

absl::StatusOr<std::function<void()>> CallSockets::Open(int socket,
                                                        std::string_view authorization) {
  const absl::StatusOr<Scope> scope =
      context_.tokens != nullptr ? context_.tokens->Check(authorization) : Scope();
  if (!scope.ok()) {
    context_.metrics.CountRefusal(Refusal::kToken);
    return scope.status();
  }
  base::Fd copy(fcntl(socket, F_DUPFD_CLOEXEC, 0));
  const absl::Status no_room =
      absl::ResourceExhaustedError("there is no room for another call socket");
  if (!copy.valid() || sockets_ >= kMostCallSockets) return no_room;
  const auto opened = std::make_shared<CallSocket>(*this, std::move(copy), *scope);
  try {
    std::thread([opened] { opened->Serve(); }).detach();
  } catch (const std::system_error&) {
    return no_room;
  }
  return [opened] { opened->Close(); };
}

void CallSockets::AwaitEnd() const {
  while (sockets_ > 0) absl::SleepFor(absl::Milliseconds(1));
}

}  // namespace fanfold::server
