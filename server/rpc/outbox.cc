#include "server/rpc/outbox.h"

#include "base/status.h"
#include "base/units.h"
#include "proto/wire/transport.h"

namespace fanfold::server {
namespace {

// A message takes no further reply past this size.
constexpr size_t kFullMessage = 256 << 10;

}  // namespace

void Outbox::Clear() {
  finished_.clear();
  downloads_.clear();
}

size_t Outbox::WriteNextReply(v1::Reply& reply) {
  Download download{std::move(finished_.front())};
  finished_.pop_front();
  download.request->WriteReply(reply, download.chunks);
  // Results were checked before they were computed, so only an explanation can be too long.
  if (reply.has_explain() && reply.ByteSizeLong() > wire::kMaxMessageBytes - 2 * kFullMessage) {
    reply.clear_explain();
    reply.set_code(static_cast<int>(absl::StatusCode::kResourceExhausted));
    reply.set_message("the explanation is over the message limit of " +
                      base::FormatBytes(wire::kMaxMessageBytes));
  }
  if (download.chunks.done()) {
    download.request->EndHold();
  } else {
    download.start = Clock::now();
    downloads_.push_back(std::move(download));
  }
  return reply.ByteSizeLong();
}

grpc::ByteBuffer Outbox::NextStreamFrame() {
  auto& message = arena_.Fresh<v1::StreamResponse>();
  message.set_chunk_limit(std::exchange(chunk_limit_, 0));
  size_t bytes = 0;
  while (!finished_.empty() && bytes < kFullMessage)
    bytes += WriteNextReply(*message.add_replies());
  if (downloads_.empty() || bytes > wire::kChunkBytes) return wire::MakeFrame(message);

  Download download = std::move(downloads_.front());
  downloads_.pop_front();
  message.set_chunk_tag(download.request->origin().tag);
  grpc::ByteBuffer frame = download.chunks.NextFrame(message);
  if (download.chunks.done()) {
    download.request->EndHold();
    metrics_.CountStage(Stage::kSend, Clock::now() - download.start);
  } else {
    downloads_.push_back(std::move(download));
  }
  return frame;
}

absl::StatusOr<grpc::ByteBuffer> Outbox::TakeUnaryFrame() {
  auto& reply = arena_.Fresh<v1::Reply>();
  WriteNextReply(reply);
  if (reply.code() != 0)
    return absl::Status(static_cast<absl::StatusCode>(reply.code()), reply.message());
  const auto* field = v1::Reply::descriptor()->FindFieldByNumber(reply.response_case());
  return wire::MakeFrame(v1::Reply::GetReflection()->GetMessage(reply, field));
}

}  // namespace fanfold::server
