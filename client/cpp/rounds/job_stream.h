// One Rounds.Join call: a worker's parts on one server, under that server's flow control.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_JOB_STREAM_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_JOB_STREAM_H_

#include <deque>
#include <memory>
#include <string>
#include <unordered_map>

#include "client/cpp/rounds/server_shard.h"
#include "client/cpp/transport/bidi_call.h"

namespace fanfold::internal {

// The poller's own.
class JobStream final : public BidiCall {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void OnJoined(const JobStream& link, const v1::JoinResponse& response) = 0;
    virtual void OnWarning(const std::string& warning) = 0;
    // The part has its whole result, or the server's refusal.
    virtual void OnPartDone(const ServerShard& part) = 0;
    // The rounds whose parts were left unfinished are in `cut_off`.
    virtual void OnLinkEnded(const JobStream& link, const Error& error,
                             const std::vector<std::shared_ptr<Round>>& cut_off) = 0;
  };

  // The link holds `owner` until it has ended.
  JobStream(EventLoop& loop, Memory& memory, std::shared_ptr<Owner> owner,
            const v1::JoinRequest& join);

  int server() const { return server_; }
  bool joined() const { return joined_; }

  // Sends this server's part of the round, once joined. Throws Error as ServerShard does.
  void Send(const std::shared_ptr<Round>& round, bool probe = false);

  // Forgets every part, so that the link never touches a round's memory again.
  void DropParts();

  // Drops the parts, tells the server the failure unless that is empty, and half-closes.
  void Leave(const std::string& failure);

 private:
  bool HasMessage() const override { return !preface_.empty() || CanSendPart() || CanSendChunk(); }
  grpc::ByteBuffer NextMessage() override;
  bool ExpectsMessage() const override { return !joined_ || !parts_.empty(); }
  void Deliver(const grpc::ByteBuffer& frame) override;
  void OnEnded(const Error& error) override;

  bool CanSendPart() const;
  bool CanSendChunk() const;
  void Apply(const v1::JobMessage& message, wire::Chunk& chunk);
  void FinishIfDone(uint64_t tag);
  ServerShard* Find(uint64_t tag);
  void Write();

  Memory& memory_;
  std::shared_ptr<Owner> owner_;
  const int server_;
  const int servers_;
  const bool elastic_;
  bool joined_ = false;

  // A serialized message that goes before all else: the join, or a failure.
  std::string preface_;
  uint64_t next_tag_ = 1;
  std::unordered_map<uint64_t, ServerShard> parts_;
  std::deque<ServerShard*> unsent_;
  // Those whose chunks may be sent, as far as the credit goes.
  std::deque<ServerShard*> uploads_;
  uint64_t credit_bytes_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_JOB_STREAM_H_
