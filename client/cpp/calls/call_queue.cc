#include "client/cpp/calls/call_queue.h"

#include <algorithm>

namespace fanfold::internal {

void CallQueue::Remove(CallAttempt& attempt) {
  if (!attempt.sent) {
    std::erase(calls_, &attempt);
  } else if (attempt.upload.remaining_bytes() > 0) {
    std::erase(uploads_, &attempt);
  }
}

grpc::Slice CallQueue::TakeCalls() {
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
    CallAttempt& attempt = *calls_.front();
    calls_.pop_front();
    end += attempt.message.copy(end, attempt.message.size());
    attempt.sent = true;
    if (attempt.upload.remaining_bytes() > 0) uploads_.push_back(&attempt);
  }
  return {slice, grpc::Slice::STEAL_REF};
}

grpc::ByteBuffer CallQueue::NextMessage() {
  grpc::Slice calls = TakeCalls();
  // A call past a chunk's size may be close to the message limit, so it travels alone.
  if (calls.size() > wire::kChunkBytes || (!CanUpload() && cancels_.empty())) {
    return {&calls, 1};
  }

  v1::StreamRequest rest;
  rest.mutable_cancel()->Add(cancels_.begin(), cancels_.end());
  cancels_.clear();
  rest.set_paced(paced_ && CanUpload());
  std::vector<grpc::Slice> slices = {std::move(calls), grpc::Slice(rest.SerializeAsString())};
  if (CanUpload()) {
    CallAttempt& attempt = *uploads_.front();
    uploads_.pop_front();
    const size_t size = std::min(attempt.upload.remaining_bytes(), wire::kChunkBytes);
    chunk_bytes_ += size;
    attempt.upload.TakeChunk(attempt.tag, size, slices);
    if (attempt.upload.remaining_bytes() > 0) uploads_.push_back(&attempt);
  }
  return {slices.data(), slices.size()};
}

}  // namespace fanfold::internal
