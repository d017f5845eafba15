#include "base/lanes/handshake.h"

#include <asio/connect.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <deque>

#include "base/lanes/lane_socket.h"
#include "base/status.h"

namespace fanfold::lanes {
namespace {

// Its first byte is neither that of HTTP/2's preface nor that of a TLS record.
constexpr std::string_view kPreface = "FANFOLD-LANE/1\r\n";

// Runs a list of steps on a socket's thread, within a time limit.
class Handshake : public std::enable_shared_from_this<Handshake> {
 public:
  using Wait = std::optional<LaneSocket::Wait>;

  // A step is repeated after each wait that it asks for, until it gives none.
  using Step = std::function<absl::StatusOr<Wait>(const std::shared_ptr<LaneSocket>&)>;
  using Done = std::function<void(absl::StatusOr<std::shared_ptr<LaneSocket>>)>;

  Handshake(std::shared_ptr<LaneSocket> socket, Done done)
      : socket_(std::move(socket)),
        resolver_(socket_->loop()),
        timer_(socket_->loop()),
        done_(std::move(done)) {}

  void Then(Step step) { steps_.push_back(std::move(step)); }

  void ThenSend(std::string_view text) {
    Then([rest = std::string(text)](const auto& socket) mutable -> absl::StatusOr<Wait> {
      const std::span<const std::byte> bytes = std::as_bytes(std::span(rest));
      if (!rest.empty()) {
        FANFOLD_ASSIGN_OR_RETURN(const size_t count, socket->Write({&bytes, 1}));
        rest.erase(0, count);
      }
      FANFOLD_ASSIGN_OR_RETURN(const bool flushed, socket->FlushWrites());
      return rest.empty() && flushed ? Wait() : LaneSocket::Wait::wait_write;
    });
  }

  // Reads exactly `size` bytes, and passes them to `check`.
  template <typename Check>
  void ThenReceive(size_t size, Check check) {
    Then([text = std::string(size, 0), filled = size_t{0},
          check = std::move(check)](const auto& socket) mutable -> absl::StatusOr<Wait> {
      while (filled < text.size()) {
        const std::span<std::byte> rest = std::as_writable_bytes(std::span(text)).subspan(filled);
        FANFOLD_ASSIGN_OR_RETURN(const size_t count, socket->Read(rest));
        if (count == 0) return LaneSocket::Wait::wait_read;
        filled += count;
      }
      FANFOLD_RETURN_IF_ERROR(check(text, socket));
      return Wait();
    });
  }

  void ThenExpectPreface() {
    ThenReceive(kPreface.size(), [](const std::string& text, const auto& /*socket*/) {
      return text == kPreface ? absl::OkStatus()
                              : absl::UnavailableError("what answers there is not a lane");
    });
  }

  void ThenStartTls(const TlsContext& tls, const std::optional<std::string>& server_name) {
    if (tls == nullptr) return;
    Then([tls, server_name](const auto& socket) -> absl::StatusOr<Wait> {
      FANFOLD_RETURN_IF_ERROR(socket->StartTls(tls, server_name));
      return Wait();
    });
    Then([](const auto& socket) { return socket->ContinueTlsHandshake(); });
  }

  // Runs the steps on a socket that is connected.
  void Start(std::chrono::milliseconds timeout) {
    asio::post(socket_->loop(), [self = shared_from_this(), timeout] {
      self->SetTimeout(timeout);
      self->Run();
    });
  }

  // The methods from here on run on the socket's thread.

  void SetTimeout(std::chrono::milliseconds timeout) {
    timer_.expires_after(timeout);
    timer_.async_wait([self = shared_from_this()](std::error_code cancelled) {
      if (!cancelled) self->End(absl::DeadlineExceededError("there was no answer in time"));
    });
  }

  void ConnectAndRun(const std::string& host, int port) {
    connecting_ = true;
    const auto connected = [self = shared_from_this()](std::error_code error, const auto&) {
      if (error) return self->End(absl::UnavailableError(error.message()));
      self->connecting_ = false;
      self->socket_->SetOptions();
      self->Run();
    };
    resolver_.async_resolve(
        host, std::to_string(port),
        [self = shared_from_this(), connected](std::error_code error, const auto& endpoints) {
          if (error || self->done_ == nullptr)
            return self->End(absl::UnavailableError(error.message()));
          asio::async_connect(self->socket_->tcp(), endpoints, connected);
        });
  }

  void Run() {
    if (done_ == nullptr) return;
    for (; !steps_.empty(); steps_.pop_front()) {
      const absl::StatusOr<Wait> wait = steps_.front()(socket_);
      if (!wait.ok()) return End(wait.status());
      if (!*wait) continue;
      return socket_->tcp().async_wait(**wait, [self = shared_from_this()](std::error_code error) {
        error ? self->End(absl::UnavailableError(error.message())) : self->Run();
      });
    }
    End(absl::OkStatus());
  }

  void End(const absl::Status& status) {
    const Done done = std::exchange(done_, nullptr);
    if (done == nullptr) return;
    timer_.cancel();
    if (status.ok()) return done(socket_);
    resolver_.cancel();
    // A connected socket closes only with its last owner, since OpenSSL holds its descriptor.
    std::error_code ignored;
    connecting_ ? socket_->tcp().close(ignored) : socket_->tcp().cancel(ignored);
    done(status);
  }

 private:
  const std::shared_ptr<LaneSocket> socket_;
  asio::ip::tcp::resolver resolver_;
  asio::steady_timer timer_;
  std::deque<Step> steps_;
  bool connecting_ = false;
  Done done_;  // Null once the handshake has ended.
};

// Ends the handshake unless the connection starts as a lane does.
absl::StatusOr<Handshake::Wait> PassOnOthers(LaneSocket& socket, const Greeter& greeter) {
  char first = 0;
  const ssize_t count = recv(socket.tcp().native_handle(), &first, 1, MSG_PEEK);
  if (count < 0 && errno == EAGAIN) return LaneSocket::Wait::wait_read;
  if (count <= 0) return absl::UnavailableError("the other end closed it");
  if (first != kPreface[0]) {
    greeter.on_other(base::Fd(socket.tcp().release()));
    return absl::CancelledError("it is not a lane");
  }
  socket.SetOptions();
  return Handshake::Wait();
}

void Admit(LaneThreads& threads, LaneSocket& greeted, const Admission& admission,
           std::chrono::milliseconds timeout) {
  const std::shared_ptr<LaneSocket> socket = greeted.MoveTo(threads.Loop(admission.thread));
  if (socket == nullptr) return;
  const auto answer = std::make_shared<Handshake>(socket, [](const auto& /*outcome*/) {});
  answer->ThenSend(kPreface);
  admission.take(socket);
  answer->Start(timeout);
}

}  // namespace

void DialLane(LaneThreads& threads, const LaneAddress& address, const std::string& ticket,
              std::chrono::milliseconds timeout,
              std::function<void(absl::StatusOr<std::shared_ptr<LaneSocket>>)> done) {
  asio::io_context& loop = threads.NextLoop();
  auto handshake = std::make_shared<Handshake>(std::make_shared<LaneSocket>(loop), std::move(done));
  handshake->ThenSend(kPreface);
  handshake->ThenStartTls(address.tls, address.tls_server_name);
  handshake->ThenSend(ticket);
  handshake->ThenExpectPreface();
  asio::post(loop, [handshake = std::move(handshake), address, timeout] {
    handshake->SetTimeout(timeout);
    try {
      handshake->ConnectAndRun(address.host, address.port);
    } catch (const std::system_error& error) {  // The resolver could not start its thread.
      handshake->End(absl::ResourceExhaustedError(error.what()));
    }
  });
}

void Greet(LaneThreads& threads, base::Fd connection, const Greeter& greeter) {
  std::shared_ptr<LaneSocket> accepted =
      LaneSocket::Adopt(threads.NextLoop(), std::move(connection));
  if (accepted == nullptr) return;
  const auto handshake =
      std::make_shared<Handshake>(std::move(accepted), [](const auto& /*outcome*/) {});
  handshake->Then([&greeter](const auto& socket) { return PassOnOthers(*socket, greeter); });
  handshake->ThenExpectPreface();
  handshake->ThenStartTls(greeter.tls, std::nullopt);
  handshake->ThenReceive(kTicketBytes,
                         [&threads, &greeter](const std::string& ticket, const auto& socket) {
                           const std::optional<Admission> admission = greeter.on_ticket(ticket);
                           if (!admission)
                             return absl::UnauthenticatedError("the ticket is not good");
                           Admit(threads, *socket, *admission, greeter.timeout);
                           return absl::OkStatus();
                         });
  handshake->Start(greeter.timeout);
}

}  // namespace fanfold::lanes
