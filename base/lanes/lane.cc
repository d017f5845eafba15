#include "base/lanes/lane.h"

#include <asio/post.hpp>

#include "absl/time/time.h"
#include "base/lanes/round_trip.h"
#include "base/status.h"

namespace fanfold::lanes {
namespace {

// Time is counted in ticks of the lane's timer, so a process that was paused does not take its own
// silence for the peer's.
constexpr int kTicksPerKeepalive = 12;
constexpr int kHeartbeatTicks = 2;
constexpr int kStallTicks = 9;

// A socket takes no more while it has this many frames that it cannot send yet, so the next frame
// goes to a lane that is moving. With one, the link would idle while the writer wakes.
constexpr int kUnsentFrames = 2;

// A client that reads nothing for this long loses its stream, and the memory that it holds.
constexpr std::chrono::seconds kLongestUnread{60};

constexpr std::chrono::seconds kLongestLinger{5};

template <typename Callback>
Callback OrNothing(Callback callback) {
  return callback ? std::move(callback) : [](auto...) {};
}

}  // namespace

GroupState::GroupState(LaneGroup::Settings given)
    : settings(std::move(given)),
      outgoing({settings.frame_bytes, settings.in_order,
                /*awaits_receipts=*/is_server()}),
      incoming([this](uint64_t tag) {
        if (!is_server()) outgoing.AddReceipt(tag);
      }) {}

Lane::Lane(std::shared_ptr<GroupState> group, std::shared_ptr<LaneSocket> socket)
    : group_(std::move(group)),
      socket_(std::move(socket)),
      descriptor_(socket_->tcp().native_handle()),
      reader_(group_->incoming, {.on_receipt =
                                     [this](uint64_t tag) {
                                       if (!group_->is_server()) return;
                                       group_->outgoing.OnReceipt(tag);
                                       OrNothing(group_->settings.on_receipt)();
                                     },
                                 .on_frame = OrNothing(group_->settings.on_frame_read)}),
      writer_(group_->outgoing, OrNothing(group_->settings.on_frame_written)),
      timer_(socket_->loop()) {}

void Lane::Start() {
  socket_->LimitUnsent(static_cast<int>(kUnsentFrames * group_->outgoing.frame_bytes()));
  RunSoon(reading_);
  RunSoon(writing_);
  asio::post(socket_->loop(), [self = shared_from_this()] { self->Tick(); });
}

std::chrono::microseconds Lane::round_trip() const { return ShortestRoundTrip(descriptor_); }

bool Lane::Wake(Side& side) {
  if (!side.awaits_owner.exchange(false)) return false;
  RunSoon(side);
  return true;
}

void Lane::RunSoon(Side& side) {
  asio::post(socket_->loop(), [self = shared_from_this(), &side] { self->Run(side); });
}

void Lane::Run(Side& side) {
  if (group_->ended) return;
  const bool reads = &side == &reading_;
  const uint64_t flushes = group_->flushes;
  const absl::StatusOr<Pause> pause =
      reads ? reader_.ReadSome(*socket_) : writer_.WriteSome(*socket_);
  if (!pause.ok()) return Fail(pause.status());
  // The frame may have ended a transfer, which needs a receipt.
  if (reads && !group_->is_server() && group_->outgoing.has_receipt()) WakeWriter();
  switch (*pause) {
    case Pause::kYield:
      return RunSoon(side);
    case Pause::kSocket:
      side.awaits_socket = true;
      return socket_->tcp().async_wait(side.socket_event,
                                       [self = shared_from_this(), &side](std::error_code) {
                                         side.awaits_socket = false;
                                         self->Run(side);
                                       });
    case Pause::kOwner:
      side.awaits_owner = true;
      if (group_->flushes != flushes) Wake(side);
  }
}

void Lane::Tick() {
  if (group_->ended) return;
  const std::chrono::microseconds tick = group_->settings.keepalive / kTicksPerKeepalive;
  const auto count_quiet = [](Side& side, int64_t total_bytes, bool counts) {
    const bool moved = std::exchange(side.bytes_at_tick, total_bytes) != total_bytes;
    return side.quiet_ticks = counts && !moved ? side.quiet_ticks + 1 : 0;
  };
  const auto describe = [tick](int64_t ticks) {
    return absl::FormatDuration(
        absl::Trunc(absl::FromChrono(tick * ticks), absl::Milliseconds(10)));
  };
  const bool owed = group_->incoming.lacks_bytes() || group_->outgoing.open_count() > 0;
  if (count_quiet(reading_, reader_.total_bytes(), owed && reading_.awaits_socket) >= kStallTicks) {
    return Fail(absl::UnavailableError(base::Cat(
        "nothing came on it for ", describe(kStallTicks - 1),
        ", which the server's --keepalive sets",
        group_->is_server() ? "; a call that holds Python's GIL for so long has that effect too"
                            : "")));
  }
  const int64_t unwritten_ticks = count_quiet(writing_, writer_.total_bytes(), true);
  if (group_->is_server() && writing_.awaits_socket && unwritten_ticks > kStallTicks &&
      unwritten_ticks * tick > kLongestUnread)
    return Fail(
        absl::UnavailableError("the client read nothing from it for " + describe(unwritten_ticks)));
  if (unwritten_ticks >= kHeartbeatTicks) {
    writer_.AddHeartbeat();
    WakeWriter();
  }
  timer_.expires_after(tick);
  timer_.async_wait([self = shared_from_this()](std::error_code) { self->Tick(); });
}

void Lane::Fail(const absl::Status& why) {
  if (group_->ended.exchange(true)) return;
  group_->settings.on_failed(absl::IsUnavailable(why) ? base::Annotate(why, "a lane was lost")
                                                      : why);
}

void Lane::Close() {
  asio::post(socket_->loop(), [this, self = shared_from_this()] {
    std::error_code ignored;
    socket_->tcp().cancel(ignored);
    timer_.expires_after(group_->is_server() ? kLongestLinger : std::chrono::seconds(0));
    timer_.async_wait([this, self](std::error_code error) { socket_->tcp().close(error); });
    if (group_->is_server()) DiscardUntilClosed();
  });
}

void Lane::DiscardUntilClosed() {
  socket_->tcp().async_wait(
      LaneSocket::Wait::wait_read, [this, self = shared_from_this()](std::error_code error) {
        if (error) return;
        // With MSG_TRUNC, TCP drops the bytes and copies none.
        const ssize_t count = recv(socket_->tcp().native_handle(), nullptr, INT_MAX, MSG_TRUNC);
        if (count > 0 || (count < 0 && errno == EAGAIN)) return DiscardUntilClosed();
        timer_.cancel();
      });
}

}  // namespace fanfold::lanes
