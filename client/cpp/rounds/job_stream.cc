#include "client/cpp/rounds/job_stream.h"

#include <algorithm>
#include <limits>

namespace fanfold::internal {
namespace {

constexpr size_t kMaxOpenContributions = 1024;

}  // namespace

JobStream::JobStream(EventLoop& loop, Memory& memory, std::shared_ptr<Owner> owner,
                     const v1::JoinRequest& join)
    : BidiCall(loop, "/fanfold.v1.Rounds/Join"),
      memory_(memory),
      owner_(std::move(owner)),
      server_(join.server_index()),
      servers_(join.servers_size()),
      elastic_(join.min_workers() != 0),
      credit_bytes_(elastic_ ? std::numeric_limits<int64_t>::max() : 0) {
  v1::WorkerMessage message;
  *message.mutable_join() = join;
  preface_ = message.SerializeAsString();
}

void JobStream::Send(const std::shared_ptr<Round>& round, bool probe) {
  const uint64_t tag = next_tag_++;
  const ShardTarget way{server_, servers_, regions(), probe};
  unsent_.push_back(&parts_.try_emplace(tag, round, tag, way).first->second);
  Write();
}

void JobStream::DropParts() {
  for (const auto& [tag, part] : parts_) part.Retire();
  unsent_.clear();
  uploads_.clear();
  parts_.clear();
}

void JobStream::Leave(const std::string& failure) {
  DropParts();
  v1::WorkerMessage message;
  message.set_failure(failure);
  // With the join still unsent, the server has never heard of this worker.
  if (!preface_.empty()) return CancelCall();
  preface_ = message.SerializeAsString();
  HalfClose();
}

bool JobStream::CanSendPart() const {
  return !unsent_.empty() && parts_.size() - unsent_.size() < kMaxOpenContributions;
}

bool JobStream::CanSendChunk() const {
  return !uploads_.empty() && uploads_.front()->next_chunk_bytes() <= credit_bytes_ &&
         !uploads_.front()->too_far_ahead();
}

grpc::ByteBuffer JobStream::NextMessage() {
  std::string head = std::exchange(preface_, {});
  while (CanSendPart() &&
         (head.empty() || head.size() + unsent_.front()->message().size() <= wire::kChunkBytes)) {
    ServerShard* part = unsent_.front();
    unsent_.pop_front();
    head += part->message();
    if (!elastic_ && part->next_chunk_bytes() > 0) uploads_.push_back(part);
  }
  std::vector<grpc::Slice> slices;
  if (head.size() <= wire::kChunkBytes && CanSendChunk()) {
    ServerShard& part = *uploads_.front();
    credit_bytes_ -= part.next_chunk_bytes();
    part.NextChunk().Dump(&slices);
    if (part.next_chunk_bytes() == 0) uploads_.pop_front();
    // The result can come first where the server has no use for this rank's bytes.
    if (part.done()) {
      loop().Post([this, self = shared_from_this(), tag = part.tag()] { FinishIfDone(tag); });
    }
  }
  if (!head.empty()) slices.emplace(slices.begin(), head);
  return {slices.data(), slices.size()};
}

void JobStream::Deliver(const grpc::ByteBuffer& frame) {
  Parse<v1::JobMessage>(frame, std::bind_front(&JobStream::Apply, this));
  Write();
}

void JobStream::Apply(const v1::JobMessage& message, wire::Chunk& chunk) {
  credit_bytes_ += message.credit_bytes();
  if (message.has_joined() && !std::exchange(joined_, true)) {
    owner_->OnJoined(*this, message.joined());
  }
  for (const std::string& warning : message.warnings()) owner_->OnWarning(warning);
  for (const uint64_t tag : message.accepted()) {
    ServerShard* part = Find(tag);
    if (part != nullptr && part->next_chunk_bytes() > 0) uploads_.push_back(part);
  }
  for (const v1::RoundResult& result : message.results()) {
    ServerShard* part = Find(result.tag());
    if (part == nullptr) continue;
    if (elastic_ || result.code() != 0) {
      part->StopUpload();
      std::erase(uploads_, part);
    }
    part->Receive(result, memory_);
    FinishIfDone(result.tag());
  }
  if (ServerShard* part = chunk.size() > 0 ? Find(message.chunk_tag()) : nullptr) {
    part->Receive(chunk);
    FinishIfDone(message.chunk_tag());
  }
}

void JobStream::FinishIfDone(uint64_t tag) {
  const ServerShard* part = Find(tag);
  if (part == nullptr || !part->done()) return;
  const auto finished = parts_.extract(tag);
  owner_->OnPartDone(finished.mapped());
}

ServerShard* JobStream::Find(uint64_t tag) {
  const auto found = parts_.find(tag);
  const bool sent = unsent_.empty() || tag < unsent_.front()->tag();
  return found != parts_.end() && sent ? &found->second : nullptr;
}

void JobStream::Write() {
  Lock lock = TakeLock();
  Flush(lock);
}

void JobStream::OnEnded(const Error& error) {
  std::vector<std::shared_ptr<Round>> cut_off;
  cut_off.reserve(parts_.size());
  for (const auto& [tag, part] : parts_) cut_off.push_back(part.round());
  DropParts();
  std::exchange(owner_, nullptr)->OnLinkEnded(*this, error, cut_off);
}

}  // namespace fanfold::internal
