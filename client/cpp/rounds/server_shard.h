// One server's part of a round: its contribution, the stripes to upload, and the way back from its
// result.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_SERVER_SHARD_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_SERVER_SHARD_H_

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/stripes.h"
#include "client/cpp/rounds/round.h"
#include "proto/wire/chunks.h"

namespace fanfold::internal {

struct ShardTarget {
  // The server's position in the job's list, and the length of that.
  int server = 0;
  int servers = 1;
  // Null where memory cannot be shared.
  std::shared_ptr<RegionSocket> regions;
  // Asks for the job's weights in place of the round, which is a step.
  bool probe = false;
};

// The poller's own.
class ServerShard {
 public:
  // Throws Error if the contribution would be over the message limit.
  ServerShard(std::shared_ptr<Round> round, uint64_t tag, const ShardTarget& way);

  const std::shared_ptr<Round>& round() const { return round_; }
  uint64_t tag() const { return tag_; }
  bool probe() const { return probe_; }

  // A serialized WorkerMessage with the one contribution. Such messages merge when they are joined.
  const std::string& message() const { return message_; }

  // 0 once the upload is over.
  size_t next_chunk_bytes() const {
    return next_ < upload_.size() ? upload_[next_].bytes.size() : 0;
  }
  // Whether the next chunk should wait for more of the result.
  bool too_far_ahead() const { return lead_ >= max_lead_; }
  grpc::ByteBuffer NextChunk();
  void StopUpload() { next_ = upload_.size(); }

  // These fill in the round's Result, and throw Error for what does not fit the round.
  void Receive(const v1::RoundResult& result, Memory& memory);
  void Receive(wire::Chunk& chunk);

  bool done() const {
    return answered_ && download_.missing_bytes() == 0 && next_chunk_bytes() == 0;
  }

  // The failure that the result held.
  const std::optional<Error>& error() const { return error_; }

  // For a part that will never be done: keeps its blocks from being used again.
  void Retire() const;

 private:
  struct Piece {
    std::span<const std::byte> bytes;
    const Tensor* tensor;
  };

  bool WriteSharedTensors(const std::shared_ptr<RegionSocket>& regions,
                          v1::Contribution& out) const;
  void WriteTensors(int64_t chunk_bytes, v1::Contribution& out);
  void ReceiveWeights(const v1::RoundResult& result, Memory& memory);
  void ReceiveTensor(const v1::Tensor& tensor, size_t index);

  const std::shared_ptr<Round> round_;
  const uint64_t tag_;
  const bool probe_;
  // By item.
  std::vector<base::TensorStripes> stripes_;
  bool shared_ = false;
  std::string message_;
  std::vector<Piece> upload_;
  size_t next_ = 0;
  // Bytes uploaded, less those downloaded.
  int64_t lead_ = 0;
  int64_t max_lead_ = INT64_MAX;
  bool answered_ = false;
  base::ChunkReceiver download_;
  std::optional<Error> error_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_SERVER_SHARD_H_
