// The operands and results of requests, on the lanes of their stream.

#ifndef FANFOLD_SERVER_RPC_CALL_LANES_H_
#define FANFOLD_SERVER_RPC_CALL_LANES_H_

#include <functional>
#include <memory>

#include "proto/wire/chunks.h"
#include "server/runtime/request.h"
#include "server/transport/lanes/stream_lanes.h"

namespace fanfold::server {

// Has the lanes fill the request's upload. A lane's thread calls `on_whole` once they have, unless
// the request stops first.
void ReceiveOnLanes(const std::shared_ptr<StreamLanes>& lanes, uint64_t lane_tag, Request& request,
                    std::function<void()> on_whole);

// Sends all that `tensors` has, and returns the transfer's tag.
uint64_t SendOnLanes(StreamLanes& lanes, std::shared_ptr<Request> request,
                     wire::ChunkSender tensors, Metrics& metrics);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_CALL_LANES_H_
