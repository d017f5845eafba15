#include "server/rpc/outbox.h"

namespace fanfold::server {
namespace {

// A message takes no further reply past this size.
constexpr size_t kFullMessage = 256 << 10;

}  // namespace

void Outbox::Clear() {
  finished_.clear();
  downloads_.clear();
}

std::shared_ptr<const void> Outbox::WriteNextReply(v1::Reply& reply) {
  Download download{std::move(finished_.front())};
  finished_.pop_front();
  download.request->WriteReply(reply, download.chunks);
  std::shared_ptr<const void> memory = download.request->TakeReplyMemory();
  if (download.chunks.done()) {
    download.request->EndHold();
  } else {
    download.start = Clock::now();
    downloads_.push_back(std::move(download));
  }
  return memory;
}

grpc::ByteBuffer Outbox::NextStreamFrame() {
  const auto message = arena_.New<v1::StreamResponse>();
  message->set_chunk_limit(std::exchange(chunk_limit_, 0));
  size_t bytes = 0;
  while (!finished_.empty() && bytes < kFullMessage) {
    v1::Reply& reply = *message->add_replies();
    if (auto memory = WriteNextReply(reply))
      return wire::MakeFrame(*message, {}, std::move(memory));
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
  std::shared_ptr<const void> memory = WriteNextReply(*reply);
  if (reply->code() != 0)
    return absl::Status(static_cast<absl::StatusCode>(reply->code()), reply->message());
  const auto* field = v1::Reply::descriptor()->FindFieldByNumber(reply->response_case());
  return wire::MakeFrame(v1::Reply::GetReflection()->GetMessage(*reply, field), {},
                         std::move(memory));
}

}  // namespace fanfold::server
