// One Rounds.Join call, which carries a worker's shards to one server and their results back.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_JOB_STREAM_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_JOB_STREAM_H_

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "client/cpp/rounds/member_state.h"
#include "client/cpp/rounds/shard_queue.h"
#include "client/cpp/transport/bidi_call.h"

namespace fanfold::internal {

// Only the event loop's poller may use it.
class JobStream final : public BidiCall {
 public:
  // Hears what happens on the stream. All but OnWarning and OnLanesChanged are as in MemberState.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void OnJoined(int server, const v1::JoinResponse& response) = 0;
    virtual void OnWarning(const std::string& warning) = 0;
    // lanes().opening() may have become false.
    virtual void OnLanesChanged() = 0;
    virtual void OnShardDone(RoundId id, const std::optional<Error>& error) = 0;
    virtual void OnStreamLost(int server, const Error& error,
                              const std::vector<RoundId>& cut_off) = 0;
  };

  // The stream keeps `listener` alive until it has ended. `timeout` is the job's.
  JobStream(EventLoop& loop, Memory& memory, std::shared_ptr<Listener> listener,
            const v1::JoinRequest& join, Clock::duration timeout);

  // Sends this server's shard of the round. The server must have admitted the worker. Throws Error
  // as ServerShard's constructor does, or if the round needs a feature that the server lacks.
  void Send(RoundId id, const std::shared_ptr<Round>& round);

  // Forgets every shard, so that the stream never touches a round's memory again.
  void DropShards();

  // Drops the shards, tells the server `failure` unless it is empty, and half-closes.
  void Leave(const std::string& failure);

 private:
  bool HasMessage() const override;
  grpc::ByteBuffer NextMessage() override;
  bool ExpectsMessage() const override { return !joined_ || !shards_.empty(); }
  void Deliver(const grpc::ByteBuffer& frame) override;
  void OnEnded(const Error& error) override;
  void OnLanesChanged() override;
  void OnTransferDone(uint64_t tag) override;

  void Handle(const v1::JobMessage& message, wire::Chunk& chunk);
  // As ShardTarget::pipes_for. The first large upload opens them.
  StreamPipes* PipesFor(const v1::SendPolicy& policy, size_t upload_bytes);
  void ReceiveOnPipe(const v1::RoundResult& result, ServerShard* shard);
  // Reports the answered shards, up to the first that is not done.
  void FinishDoneShards();
  void Finish(RoundId id);
  // Null unless the shard has been sent, and is neither done nor dropped.
  ServerShard* FindSent(RoundId id);
  void Write();

  Memory& memory_;
  std::shared_ptr<Listener> listener_;
  ShardTarget target_;
  const std::string server_name_;
  bool joined_ = false;
  std::vector<std::string> features_;
  int open_collectives_ = 0;

  // The join or a failure, serialized. It is written before anything in the queue.
  std::string control_message_;
  std::unordered_map<RoundId, ServerShard> shards_;
  // The shards that have a RoundResult, in the order of those. They finish in this order, although
  // a small result on the stream can overtake a large one on the lanes.
  std::deque<RoundId> answered_;
  ShardQueue queue_;
  bool may_open_pipes_ = true;
  std::optional<StreamPipes> pipes_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_JOB_STREAM_H_
