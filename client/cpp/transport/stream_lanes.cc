#include "client/cpp/transport/stream_lanes.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "client/cpp/fail.h"

namespace fanfold::internal {
namespace {

// A server that exits closes its lanes too, and they may be the first to say so. The stream's own
// status is the better reason, so it gets this long to arrive.
constexpr Clock::duration kLongestWaitForStatus = std::chrono::seconds(1);

}  // namespace

void StreamLanes::Start(const ChannelFactory& factory) {
  factory_ = &factory;
  const std::lock_guard lock(mutex_);
  why_none_ = factory.WhyNoLanes();
  if (!why_none_.empty()) return;
  why_none_ = "the server offers none";
  if (!settings_.wanted) return;
  request_.set_wanted(true);
  has_request_ = opening_ = true;
}

EventLoop::Task StreamLanes::Guarded(Task task) {
  return [weak = weak_from_this(), task = std::move(task)] {
    if (const auto self = weak.lock(); self && self->owner_ != nullptr) task(*self);
  };
}

std::function<void()> StreamLanes::DoneReporter(uint64_t tag) {
  const auto report = [tag](StreamLanes& lanes) { lanes.owner_->OnTransferDone(tag); };
  return [&loop = loop_, task = Guarded(report)] { loop.Post(task); };
}

void StreamLanes::StopWaitingAt(Clock::time_point time) {
  if (opening_) loop_.Schedule(time, this, Guarded(&StreamLanes::StopWaiting));
}

void StreamLanes::StopWaiting() {
  EndOpening();
  owner_->OnLanesChanged();
}

void StreamLanes::EndOpening() {
  if (!opening_.exchange(false)) return;
  loop_.Expect();
  loop_.Raise(opened_);
}

std::string StreamLanes::AwaitOpening(Clock::time_point deadline) {
  if (opening_) loop_.Await(opened_, deadline);
  const std::lock_guard lock(mutex_);
  return min_upload_bytes_ == kNoUploads ? why_none_ : "";
}

v1::LaneRequest StreamLanes::TakeRequest() {
  const std::lock_guard lock(mutex_);
  has_request_ = false;
  // A lane is used only once the server is told of it, which a half-closed stream can no longer do.
  for (const std::string& ticket : request_.opened()) {
    if (auto dialled = dialled_.extract(ticket)) group_->Add(std::move(dialled.mapped()));
  }
  return std::exchange(request_, {});
}

void StreamLanes::OnOffer(const v1::LaneOffer& offer, const std::string& peer) {
  if (offer.frame_bytes() <= 0 || offer.window_bytes() <= 0 || offer.keepalive_micros() <= 0) {
    FailMalformed("an offer of lanes that lacks a size or a time");
  }
  offer_ = offer;
  *window_bytes_ = offer.window_bytes();
  if (group_ == nullptr) MakeGroup(offer);
  group_->SetFrameBytes(offer.frame_bytes());
  if (!offer.tickets().empty() && !failed_) {
    const absl::StatusOr<lanes::LaneAddress> address = factory_->LaneAddressOf(peer);
    for (const std::string& ticket : offer.tickets()) {
      ++dials_;
      if (address.ok()) {
        Dial(*address, ticket);
      } else {
        OnDialled(ticket, address.status());
      }
    }
  }
  if (dials_ == 0) StopWaiting();
}

void StreamLanes::MakeGroup(const v1::LaneOffer& offer) {
  group_ = lanes::LaneGroup::Create(
      {.in_order = settings_.in_order,
       .frame_bytes = offer.frame_bytes(),
       .keepalive = std::chrono::microseconds(offer.keepalive_micros()),
       .on_failed = [weak = weak_from_this()](const absl::Status& why) {
         const auto self = weak.lock();
         if (self == nullptr) return;
         self->loop_.Post(self->Guarded([why](StreamLanes& lanes) { lanes.OnLaneFailed(why); }));
       }});
}

// The socket goes straight to `dialled_`, so that no task of the event loop holds one when the
// lanes' threads end.
void StreamLanes::Dial(const lanes::LaneAddress& address, const std::string& ticket) {
  const auto done = [weak = weak_from_this(),
                     ticket](absl::StatusOr<std::shared_ptr<lanes::LaneSocket>> socket) {
    const auto self = weak.lock();
    if (self == nullptr) return;
    const absl::Status status = socket.status();
    if (const std::lock_guard lock(self->mutex_); status.ok() && !self->closed_)
      self->dialled_[ticket] = *std::move(socket);
    self->loop_.Post(
        self->Guarded([ticket, status](StreamLanes& lanes) { lanes.OnDialled(ticket, status); }));
  };
  {
    const std::lock_guard lock(mutex_);
    why_none_ = "the server has not answered on a lane";
  }
  try {
    lanes::DialLane(loop_.lane_threads(), address, ticket,
                    std::chrono::ceil<std::chrono::milliseconds>(settings_.dial_timeout), done);
  } catch (const std::system_error& error) {
    done(absl::ResourceExhaustedError(error.what()));
  }
}

void StreamLanes::OnDialled(const std::string& ticket, const absl::Status& status) {
  if (const std::lock_guard lock(mutex_); !status.ok()) {
    why_none_ = base::Cat("dialling one failed: ", status.message());
  } else if (!failed_) {
    request_.add_opened(ticket);
    has_request_ = true;
    min_upload_bytes_ = std::max<int64_t>(offer_.min_transfer_bytes(), 1);
  }
  if (--dials_ == 0) EndOpening();
  owner_->OnLanesChanged();
}

void StreamLanes::OnLaneFailed(const absl::Status& why) {
  failed_ = true;
  {
    const std::lock_guard lock(mutex_);
    min_upload_bytes_ = kNoUploads;
    why_none_ = std::string(why.message());
  }
  if (!absl::IsUnavailable(why)) {
    return owner_->Abort(
        {Code::kInternal, base::Cat(factory_->target(), " sent a bad frame: ", why.message())});
  }
  // A stall is seen after three quarters of the keepalive, and must be reported within all of it.
  const Clock::duration keepalive = std::chrono::microseconds(offer_.keepalive_micros());
  const Error error(Code::kUnavailable, base::Cat("lost the connection to ", factory_->target(),
                                                  " (", why.message(), ")"));
  loop_.Schedule(Clock::now() + std::min(keepalive / 16, kLongestWaitForStatus), this,
                 Guarded([error](StreamLanes& lanes) { lanes.owner_->Abort(error); }));
  owner_->WatchForEnd();
}

std::unique_ptr<LaneUpload> StreamLanes::Send(uint64_t tag, Upload upload, bool windowed) {
  return std::make_unique<LaneUpload>(
      std::move(upload), LaneUpload::Settings{.group = group_,
                                              .window_bytes = windowed ? window_bytes_ : nullptr,
                                              .on_done = DoneReporter(tag)});
}

void StreamLanes::Receive(uint64_t tag, uint64_t lane_tag, Download& download,
                          std::function<void(int64_t)> on_progress) {
  if (group_ == nullptr) FailMalformed("a lane_tag, on a stream with no lanes");
  download.ReceiveFrom(
      group_, lane_tag,
      [total = static_cast<int64_t>(download.missing_bytes()), on_progress = std::move(on_progress),
       on_done = DoneReporter(tag)](int64_t bytes) {
        if (on_progress) on_progress(bytes);
        if (bytes == total) on_done();
      });
  last_received_ = lane_tag;
}

void StreamLanes::DiscardUnlessReceived(uint64_t lane_tag) {
  if (lane_tag == 0 || lane_tag == last_received_) return;
  Download nothing;
  Receive(/*tag=*/0, lane_tag, nothing);
}

void StreamLanes::Close() {
  owner_ = nullptr;
  if (group_) group_->Close();
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    dialled_.clear();
  }
  if (const std::lock_guard lock(mutex_); opening_ || min_upload_bytes_ != kNoUploads) {
    min_upload_bytes_ = kNoUploads;
    why_none_ = "the connection was lost";
  }
  EndOpening();
}

}  // namespace fanfold::internal
