#include "server/rpc/codec/lanes_codec.h"

#include "base/status.h"

namespace fanfold::server {

absl::Status OpenLanes(const v1::LaneRequest& request, StreamLanes* lanes) {
  for (const std::string& ticket : request.opened()) {
    if (lanes == nullptr || !lanes->Open(ticket))
      return base::Invalid("`opened` has a ticket that no new lane of this stream has redeemed");
  }
  return absl::OkStatus();
}

absl::Status CheckLaneTag(uint64_t lane_tag, StreamLanes* lanes) {
  if (lanes == nullptr || lanes->group().lane_count() == 0)
    return base::Invalid("a message has a lane_tag, but its stream has no open lane");
  return lanes->group().CheckTag(lane_tag);
}

void WriteOffer(const LaneOffer& offer, v1::LaneOffer& out) {
  for (const std::string& ticket : offer.tickets) out.add_tickets(ticket);
  out.set_min_transfer_bytes(offer.min_transfer_bytes);
  out.set_frame_bytes(offer.frame_bytes);
  out.set_window_bytes(offer.window_bytes);
  out.set_keepalive_micros(offer.keepalive.count());
}

}  // namespace fanfold::server
