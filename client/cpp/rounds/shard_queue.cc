#include "client/cpp/rounds/shard_queue.h"

#include <algorithm>
#include <string>
#include <vector>

#include "proto/wire/chunks.h"

namespace fanfold::internal {
namespace {

// The protocol's limit. Like wire::kChunkBytes, it applies where the policy sets none.
constexpr int kMaxOpenContributions = 1024;

}  // namespace

ShardQueue::ShardQueue(bool elastic)
    : elastic_(elastic),
      chunk_bytes_(wire::kChunkBytes),
      max_open_contributions_(kMaxOpenContributions) {}

void ShardQueue::SetPolicy(const v1::SendPolicy& policy) {
  if (policy.chunk_bytes() > 0) chunk_bytes_ = policy.chunk_bytes();
  if (policy.max_open_contributions() > 0) {
    max_open_contributions_ = policy.max_open_contributions();
  }
  max_lead_bytes_ = policy.max_lead_bytes();
}

void ShardQueue::OnAccepted(ServerShard& shard) {
  if (elastic_ && shard.unsent_bytes() > 0) uploads_.push_back(&shard);
}

// Only a strict round that is going well has a use for chunks after its result.
void ShardQueue::OnResult(ServerShard& shard) {
  if (!elastic_ && !shard.error()) return;
  shard.StopUpload();
  std::erase(uploads_, &shard);
}

void ShardQueue::Clear() {
  unsent_.clear();
  uploads_.clear();
  open_contributions_ = 0;
}

bool ShardQueue::CanSendContribution() const {
  return !unsent_.empty() && open_contributions_ < max_open_contributions_;
}

size_t ShardQueue::NextChunkBytes() const {
  return std::min(chunk_bytes_, uploads_.front()->unsent_bytes());
}

bool ShardQueue::CanSendChunk() const {
  if (uploads_.empty()) return false;
  const ServerShard& shard = *uploads_.front();
  const bool too_far_ahead = max_lead_bytes_ > 0 && shard.lead_bytes() >= max_lead_bytes_ &&
                             shard.kind() == v1::Contribution::KIND_ALL_REDUCE;
  return !too_far_ahead && (elastic_ || NextChunkBytes() <= credit_bytes_);
}

ShardQueue::Message ShardQueue::NextMessage() {
  std::string contributions;
  std::vector<uint64_t> lane_uploads;
  while (CanSendContribution()) {
    ServerShard& shard = *unsent_.front();
    const size_t grown = contributions.size() + shard.message().size();
    if (!contributions.empty() && grown > wire::kChunkBytes) break;
    unsent_.pop_front();
    ++open_contributions_;
    contributions += shard.message();
    if (!elastic_ && shard.unsent_bytes() > 0) uploads_.push_back(&shard);
    if (!elastic_ && shard.uploads_on_lanes()) lane_uploads.push_back(shard.tag());
  }
  std::vector<grpc::Slice> slices;
  if (!contributions.empty()) slices.emplace_back(contributions);

  // A contribution past a chunk's size may be close to the message limit, so it travels alone.
  ServerShard* chunk_source = nullptr;
  if (contributions.size() <= wire::kChunkBytes && CanSendChunk()) {
    chunk_source = uploads_.front();
    const size_t size = NextChunkBytes();
    if (!elastic_) credit_bytes_ -= size;
    chunk_source->TakeChunk(size, slices);
    if (chunk_source->unsent_bytes() == 0) uploads_.pop_front();
  }
  return {grpc::ByteBuffer(slices.data(), slices.size()), chunk_source, std::move(lane_uploads)};
}

}  // namespace fanfold::internal
