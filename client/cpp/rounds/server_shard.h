// One server's share of one round: the contribution, the stripes to upload, and where the bytes of
// the result go.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_SERVER_SHARD_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_SERVER_SHARD_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/stripes.h"
#include "client/cpp/rounds/round.h"
#include "client/cpp/rounds/stream_pipes.h"
#include "client/cpp/transport/stream_lanes.h"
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
  bool elastic = false;
  // The lanes of the stream, which outlives its shards.
  StreamLanes* lanes = nullptr;
  // Whether the stream has a collective open, which may have filled the lanes with bytes that wait
  // for another rank. A send then goes in chunks.
  bool has_open_collective = false;
  // Elastic: gives the stream's pipes, or null, to a shard that uploads this many bytes.
  std::function<StreamPipes*(size_t upload_bytes)> pipes_for = {};
};

// Not thread-safe. Once a shard is destroyed, no lane or pipe touches its round's memory.
class ServerShard {
 public:
  // Throws Error if the contribution would be over the message limit.
  ServerShard(std::shared_ptr<Round> round, uint64_t tag, const ShardTarget& target);
  ~ServerShard();

  uint64_t tag() const { return tag_; }
  v1::Contribution::Kind kind() const { return round_->header.kind(); }
  bool point_to_point() const { return round_->point_to_point(); }

  // Whether the contribution has gone into a message. ShardQueue sets it.
  bool sent = false;

  // A serialized WorkerMessage with the one contribution. Concatenating such messages merges them.
  const std::string& message() const { return message_; }

  // The bytes that have yet to go in chunks.
  size_t unsent_bytes() const { return upload_.remaining_bytes(); }

  // The chunk bytes uploaded, less those downloaded. It is 0 if the lanes bring the result, since
  // their progress does not wake the stream.
  int64_t lead_bytes() const { return download_.on_lanes() ? 0 : lead_bytes_; }

  bool uploads_on_lanes() const { return lane_upload_ != nullptr; }
  void StartLaneUpload() {
    if (lane_upload_) lane_upload_->Start();
  }

  // For a shard that names the stream's pipes. The first is for when it has been accepted, and the
  // second for after Receive, which it matches in throwing.
  void StartPipeUpload(StreamPipes& pipes);
  ShmPipe::OnSlot SlotTaker(size_t ring_bytes);

  // As Upload::TakeChunk.
  void TakeChunk(size_t size, std::vector<grpc::Slice>& message);
  void StopUpload();

  // These fill in the round's Result. They throw Error if the reply does not fit the round.
  void Receive(const v1::RoundResult& result, Memory& memory);
  void Receive(wire::Chunk& chunk);

  // Whether all of the result is in place, or the server has refused the round.
  bool has_result() const { return answered_ && download_.missing_bytes() == 0; }

  // Whether the stream has nothing more to carry for this shard, in either direction.
  bool done() const {
    return has_result() && unsent_bytes() == 0 && (!lane_upload_ || lane_upload_->done());
  }

  // The server's refusal, if the result was one.
  const std::optional<Error>& error() const { return error_; }

  // For a shard that will never be done: keeps the regions that the server may still write to from
  // being used again.
  void RetireRegions() const;

 private:
  // What the pipes' threads share with the shard, which they may outlast.
  struct Piped;

  void WriteShapes(v1::Contribution& out) const;
  bool WriteSharedRanges(const std::shared_ptr<RegionSocket>& regions, v1::Contribution& out) const;
  void WriteElements(const ShardTarget& target, v1::Contribution& out);
  void ReceiveResults(const v1::RoundResult& result, Memory& memory);
  void ReceiveWeights(const v1::RoundResult& result, Memory& memory);
  // The caller's `out` for each of the result's weights, or Tensor().
  std::vector<Tensor> FittingOut(const v1::RoundResult& result, const std::vector<int>& order);
  void ReceiveTensor(const v1::Tensor& tensor, size_t index);

  // Decodes the stripes of an encoded tensor into `output`, at once if it is `raw`, and otherwise
  // as its bytes arrive. If there is a `held` weight, they are differences to add to it.
  void ReceiveEncoded(const v1::Tensor& tensor, const base::TensorStripes& stripes,
                      const Tensor& held, const Tensor& output, Memory& memory);

  const std::shared_ptr<Round> round_;
  const uint64_t tag_;
  StreamLanes& lanes_;
  // This server's stripes of each of the round's items, and of one row of each of its outputs.
  std::vector<base::TensorStripes> stripes_, result_stripes_;
  // The round's route, or kStream if this server cannot map the round's regions.
  Round::Route route_;
  std::string message_;
  Upload upload_;
  std::unique_ptr<LaneUpload> lane_upload_;
  std::shared_ptr<Piped> piped_;
  size_t pipe_upload_bytes_ = 0;
  int64_t lead_bytes_ = 0;
  bool answered_ = false;
  // Where the encoded bytes of the result wait to be decoded. They must outlive download_.
  std::vector<Tensor> encoded_;
  Download download_;
  std::optional<Error> error_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_SERVER_SHARD_H_
