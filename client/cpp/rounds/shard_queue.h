// What a job's stream may send next, under the server's flow control and its SendPolicy. It does no
// I/O.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_SHARD_QUEUE_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_SHARD_QUEUE_H_

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <deque>
#include <vector>

#include "client/cpp/rounds/server_shard.h"

namespace fanfold::internal {

// A strict job uploads its collectives in order, as far as its credit goes. Its sends have their
// own order and credit, and never wait for a collective. An elastic job uploads a shard once the
// server has accepted it. Not thread-safe.
class ShardQueue {
 public:
  struct Message {
    grpc::ByteBuffer frame;
    // The shard whose chunk the frame holds, or null.
    ServerShard* chunk_source = nullptr;
    // The tags of the strict shards whose lane uploads the frame announces.
    std::vector<uint64_t> lane_uploads;
  };

  explicit ShardQueue(bool elastic);

  void SetPolicy(const v1::SendPolicy& policy);

  // The shard must live until OnShardDone or Clear.
  void Add(ServerShard& shard) { LineOf(shard).unsent.push_back(&shard); }

  void OnCredit(uint64_t bytes, uint64_t bytes_for_sends) {
    rounds_.credit_bytes += bytes;
    point_to_point_.credit_bytes += bytes_for_sends;
  }
  void OnAccepted(ServerShard& shard);

  // Call this after the shard has received its RoundResult.
  void OnResult(ServerShard& shard);

  // A shard that was sent is done. The server counts it as open until the last byte of its result.
  void OnShardDone(const ServerShard& shard) { --LineOf(shard).open_contributions; }

  // Forgets every shard.
  void Clear();

  bool HasMessage() const {
    return !point_to_point_.unsent.empty() || CanSendRound() || CanSendChunk(point_to_point_) ||
           CanSendChunk(rounds_);
  }

  // Waiting contributions, up to about 1 MiB, and then at most one chunk. Requires HasMessage().
  Message NextMessage();

 private:
  // Shards that are sent in order, and whose chunks share a credit.
  struct Line {
    std::deque<ServerShard*> unsent;
    // The shards whose chunks may be sent, in order.
    std::deque<ServerShard*> uploads;
    int open_contributions = 0;
    // Only a strict job uses credit.
    uint64_t credit_bytes = 0;
  };

  Line& LineOf(const ServerShard& shard) {
    return shard.point_to_point() ? point_to_point_ : rounds_;
  }
  bool CanSendRound() const;
  bool CanSendChunk(const Line& line) const;
  size_t NextChunkBytes(const Line& line) const;

  const bool elastic_;
  size_t chunk_bytes_;
  int max_open_contributions_;
  int64_t max_lead_bytes_ = 0;

  // The second has the sends and receives, and the first all the rest.
  Line rounds_, point_to_point_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_SHARD_QUEUE_H_
