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

// A strict job uploads its shards in order, as far as its credit goes. An elastic job uploads a
// shard once the server has accepted it. Not thread-safe.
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

  // The shard must live until OnShardDone or Clear. Tags must rise from shard to shard.
  void Add(ServerShard& shard) { unsent_.push_back(&shard); }

  // Whether the contribution of a shard that was added has gone into a message.
  bool WasSent(const ServerShard& shard) const {
    return unsent_.empty() || shard.tag() < unsent_.front()->tag();
  }

  void OnCredit(uint64_t bytes) { credit_bytes_ += bytes; }
  void OnAccepted(ServerShard& shard);

  // Call this after the shard has received its RoundResult.
  void OnResult(ServerShard& shard);

  // A shard that was sent is done. The server counts it as open until the last byte of its result.
  void OnShardDone() { --open_contributions_; }

  // Forgets every shard.
  void Clear();

  bool HasMessage() const { return CanSendContribution() || CanSendChunk(); }

  // Waiting contributions, up to about 1 MiB, and then at most one chunk. Requires HasMessage().
  Message NextMessage();

 private:
  bool CanSendContribution() const;
  bool CanSendChunk() const;
  size_t NextChunkBytes() const;

  const bool elastic_;
  size_t chunk_bytes_;
  int max_open_contributions_;
  int64_t max_lead_bytes_ = 0;

  std::deque<ServerShard*> unsent_;
  // The shards whose chunks may be sent, in order.
  std::deque<ServerShard*> uploads_;
  int open_contributions_ = 0;
  // Only a strict job uses credit.
  uint64_t credit_bytes_ = 0;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_SHARD_QUEUE_H_
