#include "server/rpc/outbox.h"

#include "server/rpc/call_lanes.h"
#include "server/rpc/codec/lanes_codec.h"
#include "server/rpc/codec/reply_codec.h"

namespace fanfold::server {
namespace {

// A message takes no further reply past this size.
constexpr size_t kFullMessage = 256 << 10;

}  // namespace

size_t Outbox::size() const {
  if (const size_t replies = finished_.size() + downloads_.size(); replies > 0) return replies;
  const bool has_notice = chunk_limit_ > 0 || (lanes_ != nullptr && lanes_->has_offer());
  return has_notice ? 1 : 0;
}

void Outbox::Clear() {
  finished_.clear();
  downloads_.clear();
}

void Outbox::WriteNextReply(v1::Reply& reply) {
  Download download{std::move(finished_.front())};
  finished_.pop_front();
  WriteReply(*download.request, reply, download.chunks);
  if (download.chunks.done()) {
    download.request->EndHold();
  } else if (lanes_ != nullptr && lanes_->ShouldCarry(download.chunks.unsent_bytes())) {
    reply.set_lane_tag(
        SendOnLanes(*lanes_, std::move(download.request), std::move(download.chunks), metrics_));
  } else {
    download.start = Clock::now();
    downloads_.push_back(std::move(download));
  }
}

grpc::ByteBuffer Outbox::NextStreamFrame() {
  const auto message = arena_.New<v1::StreamResponse>();
  message->set_chunk_limit(std::exchange(chunk_limit_, 0));
  if (const auto offer = lanes_ != nullptr ? lanes_->TakeOffer() : std::nullopt)
    WriteOffer(*offer, *message->mutable_lanes());
  size_t bytes = 0;
  while (!finished_.empty() && bytes < kFullMessage) {
    const std::shared_ptr<ReplyMemory> memory = finished_.front()->reply_memory();
    // A reply with memory of its own goes in a message of its own.
    if (memory != nullptr && bytes > 0) break;
    v1::Reply& reply = *message->add_replies();
    WriteNextReply(reply);
    if (memory != nullptr) return wire::MakeFrameIn(memory->bytes(), memory, *message);
    bytes += reply.ByteSizeLong();
  }
  if (downloads_.empty() || bytes > wire::kChunkBytes) return wire::MakeFrame(*message);

  Download download = std::move(downloads_.front());
  downloads_.pop_front();
  message->set_chunk_tag(download.request->origin().tag);
  grpc::ByteBuffer frame = download.chunks.NextFrame(*message);
  if (download.chunks.done()) {
    download.request->EndHold();
    metrics_.CountStage(Stage::kSend, Clock::now() - download.start);
  } else {
    downloads_.push_back(std::move(download));
  }
  return frame;
}

absl::StatusOr<grpc::ByteBuffer> Outbox::TakeUnaryFrame() {
  const auto reply = arena_.New<v1::Reply>();
  const std::shared_ptr<ReplyMemory> memory = finished_.front()->reply_memory();
  WriteNextReply(*reply);
  if (reply->code() != 0)
    return absl::Status(static_cast<absl::StatusCode>(reply->code()), reply->message());
  const auto* field = v1::Reply::descriptor()->FindFieldByNumber(reply->response_case());
  const auto& response = v1::Reply::GetReflection()->GetMessage(*reply, field);
  return memory != nullptr ? wire::MakeFrameIn(memory->bytes(), memory, response)
                           : wire::MakeFrame(response);
}

}  // namespace fanfold::server
