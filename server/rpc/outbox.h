// Turns the finished requests of one caller into the frames to send.

#ifndef FANFOLD_SERVER_RPC_OUTBOX_H_
#define FANFOLD_SERVER_RPC_OUTBOX_H_

#include <deque>
#include <memory>

#include "fanfold/v1/runtime.pb.h"
#include "proto/wire/chunks.h"
#include "server/rpc/codec/message_arena.h"
#include "server/runtime/request.h"
#include "server/transport/lanes/stream_lanes.h"

namespace fanfold::server {

// Not thread-safe. Replies go ahead of chunks, and downloads take turns, so that no result waits
// for a larger one.
class Outbox {
 public:
  explicit Outbox(Metrics& metrics) : metrics_(metrics) {}

  // Large results then go on the lanes, and the frames carry their offers.
  void AttachLanes(StreamLanes* lanes) { lanes_ = lanes; }

  void Add(std::shared_ptr<Request> finished) { finished_.push_back(std::move(finished)); }
  void SetChunkLimit(uint64_t limit) { chunk_limit_ = limit; }

  // The unsent replies. With none, a new chunk limit or an offer of lanes counts as one.
  size_t size() const;
  bool empty() const { return size() == 0; }
  void Clear();

  // Returns the next StreamResponse. Requires !empty().
  grpc::ByteBuffer NextStreamFrame();

  // Returns the response message of a unary call, or its failure.
  absl::StatusOr<grpc::ByteBuffer> TakeUnaryFrame();

 private:
  // A request whose reply has been sent, and whose large tensors have chunks left.
  struct Download {
    std::shared_ptr<Request> request;
    wire::ChunkSender chunks;
    Clock::time_point start;
  };

  void WriteNextReply(v1::Reply& reply);

  Metrics& metrics_;
  StreamLanes* lanes_ = nullptr;
  MessageArena arena_;
  std::deque<std::shared_ptr<Request>> finished_;
  std::deque<Download> downloads_;
  uint64_t chunk_limit_ = 0;  // A new chunk limit to send, or 0.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_OUTBOX_H_
