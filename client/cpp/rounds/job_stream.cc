#include "client/cpp/rounds/job_stream.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "client/cpp/fail.h"

namespace fanfold::internal {

JobStream::JobStream(EventLoop& loop, Memory& memory, std::shared_ptr<Listener> listener,
                     const v1::JoinRequest& join, Clock::duration timeout)
    : BidiCall(loop, "/fanfold.v1.Rounds/Join",
               // A round that waits for the lanes has half of its time left for chunks.
               {.in_order = join.min_workers() == 0,
                .dial_timeout = std::min(kLanePatience, timeout / 2)}),
      memory_(memory),
      listener_(std::move(listener)),
      target_{.server = join.server_index(),
              .servers = join.servers_size(),
              .elastic = join.min_workers() != 0,
              .lanes = &lanes()},
      server_name_(join.servers(join.server_index())),
      queue_(target_.elastic) {
  v1::WorkerMessage message;
  *message.mutable_join() = join;
  control_message_ = message.SerializeAsString();
}

void JobStream::Send(RoundId id, const std::shared_ptr<Round>& round) {
  for (const std::string& feature : round->NeededFeatures()) {
    if (std::ranges::count(features_, feature) > 0) continue;
    Fail(Code::kUnimplemented, "the server at ", server_name_,
         " is older than this client, and lacks the feature ", feature);
  }
  target_.has_open_collective = open_collectives_ > 0;
  queue_.Add(shards_.try_emplace(id, round, id, target_).first->second);
  if (!round->point_to_point()) ++open_collectives_;
  Write();
}

void JobStream::DropShards() {
  for (const auto& [id, shard] : shards_) shard.RetireRegions();
  queue_.Clear();
  answered_.clear();
  shards_.clear();
  open_collectives_ = 0;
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

bool JobStream::HasMessage() const {
  return !control_message_.empty() || lanes().has_request() || queue_.HasMessage();
}

grpc::ByteBuffer JobStream::NextMessage() {
  if (!control_message_.empty() || lanes().has_request()) {
    const grpc::Slice slice(std::exchange(control_message_, {}) +
                            TakeLaneRequest<v1::WorkerMessage>());
    return {&slice, 1};
  }
  ShardQueue::Message message = queue_.NextMessage();
  // An upload may start by encoding, which should not delay its announcement.
  for (const RoundId id : message.lane_uploads) {
    loop().Post([this, self = shared_from_this(), id] {
      if (ServerShard* shard = FindSent(id)) shard->StartLaneUpload();
    });
  }
  // The whole result can precede the last chunk, if the server has no use for this rank's bytes.
  if (const ServerShard* shard = message.chunk_source; shard != nullptr && shard->done()) {
    loop().Post([this, self = shared_from_this(), id = shard->tag()] { OnTransferDone(id); });
  }
  return message.frame;
}

void JobStream::Deliver(const grpc::ByteBuffer& frame) {
  Parse<v1::JobMessage>(frame, std::bind_front(&JobStream::Handle, this));
  Write();
}

void JobStream::OnLanesChanged() {
  Write();
  listener_->OnLanesChanged();
}

void JobStream::OnTransferDone(uint64_t /*tag*/) {
  FinishDoneShards();
  Write();
}

// The listener may drop the shards, so each step looks its shard up afresh.
void JobStream::Handle(const v1::JobMessage& message, wire::Chunk& chunk) {
  queue_.OnCredit(message.credit_bytes(), message.send_credit_bytes());
  if (message.has_joined() && !std::exchange(joined_, true)) {
    const v1::SendPolicy& policy = message.joined().policy();
    queue_.SetPolicy(policy);
    target_.regions = regions();
    target_.max_inline_bytes = policy.max_inline_bytes();
    if (target_.elastic && regions() && policy.pipe_slots() > 0) {
      target_.pipes_for = std::bind_front(&JobStream::PipesFor, this, policy);
    }
    features_.assign(message.joined().features().begin(), message.joined().features().end());
    if (!message.has_lanes()) lanes().OnNoOffer();
    listener_->OnJoined(target_.server, message.joined());
  }
  for (const std::string& warning : message.warnings()) listener_->OnWarning(warning);
  for (const RoundId id : message.accepted()) {
    ServerShard* shard = FindSent(id);
    if (shard == nullptr) continue;
    queue_.OnAccepted(*shard);
    shard->StartLaneUpload();
    if (pipes_) shard->StartPipeUpload(*pipes_);
  }
  for (const v1::RoundResult& result : message.results()) {
    ServerShard* shard = FindSent(result.tag());
    if (shard != nullptr) {
      shard->Receive(result, memory_);
      queue_.OnResult(*shard);
      answered_.push_back(result.tag());
    }
    if (result.ring_bytes() > 0) ReceiveOnPipe(result, shard);
    lanes().DiscardUnlessReceived(result.lane_tag());
    FinishDoneShards();
  }
  if (ServerShard* shard = chunk.size() > 0 ? FindSent(message.chunk_tag()) : nullptr) {
    shard->Receive(chunk);
    FinishDoneShards();
  }
}

StreamPipes* JobStream::PipesFor(const v1::SendPolicy& policy, size_t upload_bytes) {
  if (std::cmp_greater_equal(upload_bytes, policy.min_pipe_bytes()) &&
      std::exchange(may_open_pipes_, false)) {
    try {
      pipes_.emplace(*regions(), policy.pipe_slots(), [this] { CancelCall(); });
    } catch (const Error&) {
      // The pipes only save time, so the bytes go in chunks.
      return nullptr;
    }
  }
  return pipes_ ? &*pipes_ : nullptr;
}

void JobStream::ReceiveOnPipe(const v1::RoundResult& result, ServerShard* shard) {
  if (!pipes_) FailMalformed("a result in a ring that this worker never named");
  ShmPipe::OnSlot take = [](std::span<std::byte> /*slot*/) { return true; };
  if (shard != nullptr) take = shard->SlotTaker(result.ring_bytes());
  pipes_->Receive(result.ring_bytes(), std::move(take),
                  [this, weak = weak_from_this(), id = result.tag()] {
                    loop().Post([this, weak, id] {
                      if (const auto self = weak.lock()) OnTransferDone(id);
                    });
                  });
}

void JobStream::FinishDoneShards() {
  while (!answered_.empty() && shards_.at(answered_.front()).done()) {
    const RoundId id = answered_.front();
    answered_.pop_front();
    Finish(id);
  }
}

void JobStream::Finish(RoundId id) {
  const ServerShard& shard = shards_.at(id);
  const std::optional<Error> error = shard.error();
  queue_.OnShardDone(shard);
  if (!shard.point_to_point()) --open_collectives_;
  shards_.erase(id);
  listener_->OnShardDone(id, error);
}

ServerShard* JobStream::FindSent(RoundId id) {
  const auto found = shards_.find(id);
  return found != shards_.end() && found->second.sent ? &found->second : nullptr;
}

void JobStream::Write() {
  Lock lock = TakeLock();
  Flush(lock);
}

void JobStream::OnEnded(const Error& error) {
  may_open_pipes_ = false;
  pipes_.reset();
  // The lanes or a pipe may have brought the last of a result just before the stream ended. A shard
  // may then finish ahead of its upload, so the queue must forget it first.
  queue_.Clear();
  for (const RoundId id : std::exchange(answered_, {})) {
    if (const ServerShard* shard = FindSent(id); shard != nullptr && shard->has_result())
      Finish(id);
  }
  std::vector<RoundId> cut_off;
  cut_off.reserve(shards_.size());
  for (const auto& [id, shard] : shards_) cut_off.push_back(id);
  DropShards();
  std::exchange(listener_, nullptr)->OnStreamLost(target_.server, error, cut_off);
}

}  // namespace fanfold::internal
