#include "server/rpc/region_listener.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cstring>
#include <list>
#include <set>

#include "base/status.h"
#include "fanfold/v1/tensor.pb.h"

namespace fanfold::server {
namespace {

// Descriptors that connections to PATH.shm leave for checkpoints, metrics and the regions' files.
constexpr int kSpareForFiles = 12;

// One client's socket, and the regions that end with it.
class RegionOwner {
 public:
  RegionOwner(base::Fd socket, Regions& regions, CallSockets& calls)
      : socket_(std::move(socket)), regions_(regions), calls_(calls) {}
  ~RegionOwner() {
    if (close_calls_) close_calls_();
    if (pipe_ != nullptr) pipe_->Close();
    for (const std::string& token : tokens_) regions_.Release(token);
  }

  int fd() const { return socket_.get(); }

  // A call socket has a thread of its own to read it, so only its end is awaited here.
  int16_t events() const { return close_calls_ ? POLLRDHUP : POLLIN; }

  // False if the client has gone, does not read its answers, or misuses its pipe.
  bool AnswerPacket() {
    if (close_calls_) return false;
    std::array<char, 16 << 10> packet;  // It may hold a token.
    iovec buffer{packet.data(), packet.size()};
    // The kernel closes any descriptors that do not fit.
    alignas(cmsghdr) std::array<char, CMSG_LEN(sizeof(int))> control{};
    msghdr message{.msg_iov = &buffer,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = control.size()};
    const ssize_t size = recvmsg(fd(), &message, MSG_CMSG_CLOEXEC);
    int passed = -1;
    if (const cmsghdr* header = CMSG_FIRSTHDR(&message);
        size >= 0 && header != nullptr && header->cmsg_type == SCM_RIGHTS) {
      std::memcpy(&passed, CMSG_DATA(header), sizeof(passed));
    }
    const base::Fd memory(passed);
    if (size <= 0) return false;
    if (pipe_ != nullptr) return size == 1 && pipe_->Fill();

    v1::RegionRequest request;
    v1::RegionResponse response;
    const bool whole = (message.msg_flags & (MSG_TRUNC | MSG_CTRUNC)) == 0 &&
                       request.ParseFromArray(packet.data(), static_cast<int>(size));
    const absl::Status status =
        whole ? Answer(request, memory, response)
              : base::Invalid("a packet must be one RegionRequest, with at most one descriptor");
    response.set_code(static_cast<int>(status.code()));
    if (!status.ok()) response.set_message(std::string(status.message()));
    // An empty packet would read as the end of the connection.
    if (response.ByteSizeLong() == 0) response.set_region(request.release());
    const std::string bytes = response.SerializeAsString();
    return send(fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT) == bytes.size();
  }

 private:
  absl::Status Answer(const v1::RegionRequest& request, const base::Fd& memory,
                      v1::RegionResponse& response) {
    if (request.has_open_calls()) {
      FANFOLD_ASSIGN_OR_RETURN(close_calls_, calls_.Open(fd(), request.open_calls()));
      response.set_message("open");
      return absl::OkStatus();
    }
    if (request.has_release()) {
      if (tokens_.erase(request.release()) == 0)
        return absl::NotFoundError("this socket registered no such region");
      regions_.Release(request.release());
      return absl::OkStatus();
    }
    if (!(request.attach() || request.attach_ring()) || !memory.valid())
      return base::Invalid(
          "a request must release a region, or attach one and carry its descriptor");
    const auto signal = [this] { send(fd(), "", 1, MSG_NOSIGNAL); };
    FANFOLD_ASSIGN_OR_RETURN(*response.mutable_region(),
                             request.attach() ? regions_.Attach(memory.get())
                                              : regions_.AttachPipe(memory.get(), signal));
    tokens_.insert(response.region());
    if (request.attach_ring()) pipe_ = *regions_.FindPipe(response.region());
    return absl::OkStatus();
  }

  const base::Fd socket_;
  Regions& regions_;
  CallSockets& calls_;
  std::function<void()> close_calls_;  // Set once this is a call socket.
  std::set<std::string> tokens_;
  std::shared_ptr<ShmPipe> pipe_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RegionListener>> RegionListener::Start(const std::string& address,
                                                                      Regions& regions,
                                                                      CallSockets& calls) {
  FANFOLD_ASSIGN_OR_RETURN(auto listener, Listener::Open(address, SOCK_SEQPACKET));
  base::Fd wakeup(eventfd(0, EFD_CLOEXEC));
  if (!wakeup.valid()) return absl::ErrnoToStatus(errno, "cannot listen on " + address);
  return std::make_unique<RegionListener>(std::move(listener), std::move(wakeup), regions, calls);
}

RegionListener::RegionListener(std::unique_ptr<Listener> listener, base::Fd wakeup,
                               Regions& regions, CallSockets& calls)
    : listener_(std::move(listener)),
      wakeup_(std::move(wakeup)),
      regions_(regions),
      calls_(calls),
      thread_([this](const std::stop_token& stop) { Serve(stop); }) {
  listener_->Start(kSpareForFiles, [this](base::Fd client) {
    absl::MutexLock lock(&mutex_);
    accepted_.push_back(std::move(client));
    eventfd_write(wakeup_.get(), 1);
  });
}

RegionListener::~RegionListener() {
  listener_.reset();
  thread_.request_stop();
  eventfd_write(wakeup_.get(), 1);
}

void RegionListener::Serve(const std::stop_token& stop) {
  std::list<RegionOwner> owners;
  while (!stop.stop_requested()) {
    std::vector<pollfd> fds = {{wakeup_.get(), POLLIN}};
    for (const RegionOwner& owner : owners) fds.push_back({owner.fd(), owner.events()});
    if (poll(fds.data(), fds.size(), -1) < 0) continue;
    auto polled = fds.begin();
    owners.remove_if(
        [&](RegionOwner& owner) { return (++polled)->revents != 0 && !owner.AnswerPacket(); });
    if (eventfd_t count = 0; fds[0].revents == 0 || eventfd_read(wakeup_.get(), &count) != 0)
      continue;
    absl::MutexLock lock(&mutex_);
    for (base::Fd& client : std::exchange(accepted_, {}))
      owners.emplace_back(std::move(client), regions_, calls_);
  }
}

}  // namespace fanfold::server
