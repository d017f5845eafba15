// One server's share of one round: the contribution, the stripes to upload, and where the bytes of
// the result go.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_SERVER_SHARD_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_SERVER_SHARD_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/chunk_receiver.h"
#include "base/stripes.h"
#include "client/cpp/rounds/round.h"
#include "client/cpp/rounds/upload.h"
#include "proto/wire/frame.h"

namespace fanfold::internal {

// The server that a shard is for.
struct ShardTarget {
  // The server's position in the job's list of servers, and the length of that list.
  int server = 0;
  int servers = 1;
  // Null where memory cannot be shared.
  std::shared_ptr<RegionSocket> regions;
  // SendPolicy.max_inline_bytes.
  int64_t max_inline_bytes = 0;
};

// Not thread-safe.
class ServerShard {
 public:
  // Throws Error if the contribution would be over the message limit.
  ServerShard(std::shared_ptr<Round> round, uint64_t tag, const ShardTarget& target);

  uint64_t tag() const { return tag_; }
  v1::Contribution::Kind kind() const { return round_->header.kind(); }

  // A serialized WorkerMessage with the one contribution. Concatenating such messages merges them.
  const std::string& message() const { return message_; }

  size_t unsent_bytes() const { return upload_.remaining_bytes(); }

  // The chunk bytes uploaded, less those downloaded.
  int64_t lead_bytes() const { return lead_bytes_; }

  // As Upload::TakeChunk.
  void TakeChunk(size_t size, std::vector<grpc::Slice>& message);
  void StopUpload() { upload_.Stop(); }

  // These fill in the round's Result. They throw Error if the reply does not fit the round.
  void Receive(const v1::RoundResult& result, Memory& memory);
  void Receive(wire::Chunk& chunk);

  // Whether the stream has nothing more to carry for this shard, in either direction.
  bool done() const { return answered_ && download_.missing_bytes() == 0 && unsent_bytes() == 0; }

  // The server's refusal, if the result was one.
  const std::optional<Error>& error() const { return error_; }

  // For a shard that will never be done: keeps the regions that the server may still write to from
  // being used again.
  void RetireRegions() const;

 private:
  void WriteShapes(v1::Contribution& out) const;
  bool WriteSharedRanges(const std::shared_ptr<RegionSocket>& regions, v1::Contribution& out) const;
  void WriteElements(int64_t max_inline_bytes, v1::Contribution& out);
  void ReceiveWeights(const v1::RoundResult& result, Memory& memory);
  void ReceiveTensor(const v1::Tensor& tensor, size_t index);

  const std::shared_ptr<Round> round_;
  const uint64_t tag_;
  // This server's stripes of each of the round's items.
  std::vector<base::TensorStripes> stripes_;
  // The round's route, or kStream if this server cannot map the round's regions.
  Round::Route route_;
  std::string message_;
  Upload upload_;
  int64_t lead_bytes_ = 0;
  bool answered_ = false;
  base::ChunkReceiver download_;
  std::optional<Error> error_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_SERVER_SHARD_H_
