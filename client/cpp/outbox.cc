#include "client/cpp/outbox.h"

#include <algorithm>

namespace fanfold::internal {

void Outbox::Remove(Exchange& exchange) {
  if (!exchange.sent) {
    std::erase(calls_, &exchange);
  } else if (!exchange.upload.done()) {
    std::erase(uploads_, &exchange);
  }
}

grpc::Slice Outbox::TakeCalls() {
  size_t count = 0;
  size_t size = 0;
  for (; count < std::min(calls_.size(), calls_per_message_); ++count) {
    const size_t grown = size + calls_[count]->message.size();
    if (count > 0 && grown > wire::kChunkBytes) break;
    size = grown;
  }
  grpc_slice slice = grpc_slice_malloc(size);
  auto* end = reinterpret_cast<char*>(GRPC_SLICE_START_PTR(slice));
  for (; count > 0; --count) {
    Exchange& exchange = *calls_.front();
    calls_.pop_front();
    end += exchange.message.copy(end, exchange.message.size());
    exchange.sent = true;
    if (!exchange.upload.done()) uploads_.push_back(&exchange);
  }
  return {slice, grpc::Slice::STEAL_REF};
}

grpc::ByteBuffer Outbox::NextMessage() {
  grpc::Slice calls = TakeCalls();
  // A call past a chunk's size may be close to the message limit, so it travels alone.
  if (calls.size() > wire::kChunkBytes || (!CanUpload() && cancels_.empty())) {
    return {&calls, 1};
  }

  v1::StreamRequest rest;
  rest.mutable_cancel()->Add(cancels_.begin(), cancels_.end());
  cancels_.clear();
  std::vector<grpc::Slice> slices;
  if (!CanUpload()) {
    slices.emplace_back(rest.SerializeAsString());
  } else {
    Exchange& exchange = *uploads_.front();
    uploads_.pop_front();
    rest.set_chunk_tag(exchange.tag);
    rest.set_paced(paced_);
    chunk_bytes_ += exchange.upload.next_size();
    exchange.upload.NextFrame(rest).Dump(&slices);
    if (!exchange.upload.done()) uploads_.push_back(&exchange);
  }
  slices.insert(slices.begin(), std::move(calls));
  return {slices.data(), slices.size()};
}

}  // namespace fanfold::internal
