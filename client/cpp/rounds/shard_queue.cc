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
  if (elastic_ && shard.unsent_bytes() > 0) rounds_.uploads.push_back(&shard);
}

// Only a strict round that is going well has a use for chunks after its result.
void ShardQueue::OnResult(ServerShard& shard) {
  if (!elastic_ && !shard.error()) return;
  shard.StopUpload();
  std::erase(LineOf(shard).uploads, &shard);
}

void ShardQueue::Clear() {
  for (Line* line : {&rounds_, &point_to_point_}) *line = {.credit_bytes = line->credit_bytes};
}

bool ShardQueue::CanSendRound() const {
  return !rounds_.unsent.empty() && rounds_.open_contributions < max_open_contributions_;
}

size_t ShardQueue::NextChunkBytes(const Line& line) const {
  return std::min(chunk_bytes_, line.uploads.front()->unsent_bytes());
}

bool ShardQueue::CanSendChunk(const Line& line) const {
  if (line.uploads.empty()) return false;
  const ServerShard& shard = *line.uploads.front();
  const bool too_far_ahead = max_lead_bytes_ > 0 && shard.lead_bytes() >= max_lead_bytes_ &&
                             shard.kind() == v1::Contribution::KIND_ALL_REDUCE;
  return !too_far_ahead && (elastic_ || NextChunkBytes(line) <= line.credit_bytes);
}

ShardQueue::Message ShardQueue::NextMessage() {
  std::string contributions;
  std::vector<uint64_t> lane_uploads;
  while (!point_to_point_.unsent.empty() || CanSendRound()) {
    Line& line = point_to_point_.unsent.empty() ? rounds_ : point_to_point_;
    ServerShard& shard = *line.unsent.front();
    const size_t grown = contributions.size() + shard.message().size();
    if (!contributions.empty() && grown > wire::kChunkBytes) break;
    line.unsent.pop_front();
    ++line.open_contributions;
    shard.sent = true;
    contributions += shard.message();
    if (!elastic_ && shard.unsent_bytes() > 0) line.uploads.push_back(&shard);
    if (!elastic_ && shard.uploads_on_lanes()) lane_uploads.push_back(shard.tag());
  }
  std::vector<grpc::Slice> slices;
  if (!contributions.empty()) slices.emplace_back(contributions);

  // A contribution past a chunk's size may be close to the message limit, so it travels alone.
  ServerShard* chunk_source = nullptr;
  Line& line = CanSendChunk(point_to_point_) ? point_to_point_ : rounds_;
  if (contributions.size() <= wire::kChunkBytes && CanSendChunk(line)) {
    chunk_source = line.uploads.front();
    const size_t size = NextChunkBytes(line);
    if (!elastic_) line.credit_bytes -= size;
    chunk_source->TakeChunk(size, slices);
    if (chunk_source->unsent_bytes() == 0) line.uploads.pop_front();
  }
  return {grpc::ByteBuffer(slices.data(), slices.size()), chunk_source, std::move(lane_uploads)};
}

}  // namespace fanfold::internal
