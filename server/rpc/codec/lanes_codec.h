// The messages of lanes.proto, which both kinds of stream carry.

#ifndef FANFOLD_SERVER_RPC_CODEC_LANES_CODEC_H_
#define FANFOLD_SERVER_RPC_CODEC_LANES_CODEC_H_

#include "fanfold/v1/lanes.pb.h"
#include "server/transport/lanes/stream_lanes.h"

namespace fanfold::server {

// `lanes` is null if the stream has been offered none. A failure of either must end the stream.
absl::Status OpenLanes(const v1::LaneRequest& request, StreamLanes* lanes);
absl::Status CheckLaneTag(uint64_t lane_tag, StreamLanes* lanes);

void WriteOffer(const LaneOffer& offer, v1::LaneOffer& out);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_CODEC_LANES_CODEC_H_
