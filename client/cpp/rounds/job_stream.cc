#include "client/cpp/rounds/job_stream.h"

#include <functional>
#include <utility>

namespace fanfold::internal {

JobStream::JobStream(EventLoop& loop, Memory& memory, std::shared_ptr<Listener> listener,
                     const v1::JoinRequest& join)
    : BidiCall(loop, "/fanfold.v1.Rounds/Join"),
      memory_(memory),
      listener_(std::move(listener)),
      target_{.server = join.server_index(), .servers = join.servers_size()},
      queue_(/*elastic=*/join.min_workers() != 0) {
  v1::WorkerMessage message;
  *message.mutable_join() = join;
  control_message_ = message.SerializeAsString();
}

void JobStream::Send(RoundId id, const std::shared_ptr<Round>& round) {
  queue_.Add(shards_.try_emplace(id, round, id, target_).first->second);
  Write();
}

void JobStream::DropShards() {
  for (const auto& [id, shard] : shards_) shard.RetireRegions();
  queue_.Clear();
  shards_.clear();
}

void JobStream::Leave(const std::string& failure) {
  DropShards();
  // With the join still unsent, the server has never heard of this worker.
  if (!control_message_.empty()) return CancelCall();
  v1::WorkerMessage message;
  message.set_failure(failure);
  control_message_ = message.SerializeAsString();
  HalfClose();
}

grpc::ByteBuffer JobStream::NextMessage() {
  if (!control_message_.empty()) {
    const grpc::Slice slice(std::exchange(control_message_, {}));
    return {&slice, 1};
  }
  ShardQueue::Message message = queue_.NextMessage();
  // The whole result can precede the last chunk, if the server has no use for this rank's bytes.
  if (const ServerShard* shard = message.chunk_source; shard != nullptr && shard->done()) {
    loop().Post([this, self = shared_from_this(), id = shard->tag()] {
      FinishIfDone(id);
      Write();
    });
  }
  return message.frame;
}

void JobStream::Deliver(const grpc::ByteBuffer& frame) {
  Parse<v1::JobMessage>(frame, std::bind_front(&JobStream::Handle, this));
  Write();
}

// The listener may drop the shards, so each step looks its shard up afresh.
void JobStream::Handle(const v1::JobMessage& message, wire::Chunk& chunk) {
  queue_.OnCredit(message.credit_bytes());
  if (message.has_joined() && !std::exchange(joined_, true)) {
    const v1::SendPolicy& policy = message.joined().policy();
    queue_.SetPolicy(policy);
    target_.regions = regions();
    target_.max_inline_bytes = policy.max_inline_bytes();
    listener_->OnJoined(target_.server, message.joined());
  }
  for (const std::string& warning : message.warnings()) listener_->OnWarning(warning);
  for (const RoundId id : message.accepted()) {
    if (ServerShard* shard = FindSent(id)) queue_.OnAccepted(*shard);
  }
  for (const v1::RoundResult& result : message.results()) {
    ServerShard* shard = FindSent(result.tag());
    if (shard == nullptr) continue;
    shard->Receive(result, memory_);
    queue_.OnResult(*shard);
    FinishIfDone(result.tag());
  }
  if (ServerShard* shard = chunk.size() > 0 ? FindSent(message.chunk_tag()) : nullptr) {
    shard->Receive(chunk);
    FinishIfDone(message.chunk_tag());
  }
}

void JobStream::FinishIfDone(RoundId id) {
  const ServerShard* shard = FindSent(id);
  if (shard == nullptr || !shard->done()) return;
  const std::optional<Error> error = shard->error();
  shards_.erase(id);
  queue_.OnShardDone();
  listener_->OnShardDone(id, error);
}

ServerShard* JobStream::FindSent(RoundId id) {
  const auto found = shards_.find(id);
  return found != shards_.end() && queue_.WasSent(found->second) ? &found->second : nullptr;
}

void JobStream::Write() {
  Lock lock = TakeLock();
  Flush(lock);
}

void JobStream::OnEnded(const Error& error) {
  std::vector<RoundId> cut_off;
  cut_off.reserve(shards_.size());
  for (const auto& [id, shard] : shards_) cut_off.push_back(id);
  DropShards();
  std::exchange(listener_, nullptr)->OnStreamLost(target_.server, error, cut_off);
}

}  // namespace fanfold::internal
