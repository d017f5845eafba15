#include "server/transport/lanes/stream_lanes.h"

namespace fanfold::server {
namespace {

constexpr int64_t kMinTransferBytes = 128 << 10;

// The smallest window holds two of a strict worker's frames.
constexpr int64_t kMaxStrictFrameBytes = 512 << 10;
constexpr int64_t kMaxFrameBytes = 2 << 20;

// Past this many results without a receipt, the next go on the stream, which has its own limit.
constexpr int64_t kMaxOpenSends = 1024;

// A measurement lasts this many round trips, so that TCP's filling of the link's queue does not
// pass for bandwidth, and at least this long.
constexpr int kSampleRoundTrips = 5;
constexpr std::chrono::milliseconds kShortestSample{20};

}  // namespace

StreamLanes::StreamLanes(LaneServer& server, StreamKind kind, int64_t max_window_bytes, int peers,
                         Events events)
    : server_(server),
      events_(std::move(events)),
      first_thread_(server.NextThread(kind)),
      peers_(peers),
      plan_({max_window_bytes, (server.settings().threads + peers - 1) / peers,
             kind == StreamKind::kStrictWorker ? kMaxStrictFrameBytes : kMaxFrameBytes}) {}

std::shared_ptr<StreamLanes> StreamLanes::Create(LaneServer& server, StreamKind kind,
                                                 int64_t max_window_bytes, int peers,
                                                 Events events) {
  std::shared_ptr<StreamLanes> lanes(
      new StreamLanes(server, kind, max_window_bytes, peers, std::move(events)));
  lanes->self_ = lanes;
  const auto count_frames = [weak = lanes->self_](Traffic direction) {
    return [weak, direction](int64_t bytes) {
      if (const std::shared_ptr<StreamLanes> self = weak.lock()) self->OnFrame(direction, bytes);
    };
  };
  lanes->group_ = lanes::LaneGroup::Create({.role = lanes::LaneGroup::Role::kServer,
                                            .in_order = kind == StreamKind::kStrictWorker,
                                            .frame_bytes = base::kStripeStepBytes,
                                            .keepalive = server.settings().keepalive,
                                            .on_failed = lanes->events_.on_failed,
                                            .on_receipt = lanes->events_.wake_writer,
                                            .on_frame_read = count_frames(Traffic::kLaneIn),
                                            .on_frame_written = count_frames(Traffic::kLaneOut)});
  const absl::MutexLock lock(&lanes->mutex_);
  lanes->OfferPlan();
  return lanes;
}

void StreamLanes::OfferPlan() {
  window_bytes_ = plan_.window_bytes();
  group_->SetFrameBytes(plan_.frame_bytes());
  LaneOffer& offer = offer_ ? *offer_ : offer_.emplace();
  offer = {std::move(offer.tickets), kMinTransferBytes, plan_.frame_bytes(), plan_.window_bytes(),
           server_.settings().keepalive};
  for (; tickets_issued_ < plan_.lanes(); ++tickets_issued_) {
    const size_t thread = first_thread_ + tickets_issued_ * peers_;
    const auto ticket =
        server_.IssueTicket(thread, [weak = self_](const auto& redeemed, auto socket) {
          if (const std::shared_ptr<StreamLanes> self = weak.lock())
            self->OnRedeemed(redeemed, std::move(socket));
        });
    if (!ticket.ok()) return;
    offer.tickets.push_back(*ticket);
    unopened_[*ticket] = nullptr;
  }
}

bool StreamLanes::has_offer() const {
  const absl::MutexLock lock(&mutex_);
  return offer_.has_value();
}

std::optional<LaneOffer> StreamLanes::TakeOffer() {
  const absl::MutexLock lock(&mutex_);
  return std::exchange(offer_, std::nullopt);
}

void StreamLanes::OnRedeemed(const std::string& ticket, std::shared_ptr<lanes::LaneSocket> socket) {
  const absl::MutexLock lock(&mutex_);
  if (!closed_) unopened_[ticket] = std::move(socket);
}

bool StreamLanes::Open(const std::string& ticket) {
  const absl::MutexLock lock(&mutex_);
  const auto found = unopened_.find(ticket);
  if (found == unopened_.end() || found->second == nullptr) return false;
  group_->Add(std::move(unopened_.extract(found).mapped()));
  ++lanes_opened_;
  server_.metrics().CountOpenLanes(+1);
  return true;
}

void StreamLanes::PlanAhead() {
  const absl::MutexLock lock(&mutex_);
  if (!closed_ && plan_.Update(0, group_->round_trip())) OfferPlan();
}

bool StreamLanes::ShouldCarry(int64_t bytes) const {
  return bytes >= kMinTransferBytes && group_->lane_count() > 0 &&
         group_->open_sends() < kMaxOpenSends;
}

void StreamLanes::FinishAnnouncing(uint64_t lane_tag) {
  if (group_->CheckTag(lane_tag).ok()) group_->Receive(lane_tag, 0, {}).IgnoreError();
  group_->Flush();
}

void StreamLanes::OnFrame(Traffic direction, int64_t bytes) {
  server_.metrics().CountBytes(direction, bytes);
  if (direction == Traffic::kLaneIn) events_.on_read();
  const Clock::time_point now = Clock::now();
  {
    const absl::MutexLock lock(&mutex_);
    (direction == Traffic::kLaneIn ? sample_read_ : sample_written_) += bytes;
    if (now < sample_end_ || closed_) return;
    const std::chrono::duration<double> elapsed = now - std::exchange(sample_start_, now);
    const int64_t most =
        std::max(std::exchange(sample_read_, 0), std::exchange(sample_written_, 0));
    const std::chrono::microseconds round_trip = group_->round_trip();
    sample_end_ = now + std::max<Clock::duration>(kSampleRoundTrips * round_trip, kShortestSample);
    if (!plan_.Update(most / elapsed.count(), round_trip)) return;
    OfferPlan();
  }
  group_->Flush();
  events_.wake_writer();
}

void StreamLanes::Close() {
  group_->Close();
  const absl::MutexLock lock(&mutex_);
  closed_ = true;
  offer_.reset();
  for (const auto& [ticket, socket] : std::exchange(unopened_, {})) server_.RevokeTicket(ticket);
  server_.metrics().CountOpenLanes(-std::exchange(lanes_opened_, 0));
}

}  // namespace fanfold::server
