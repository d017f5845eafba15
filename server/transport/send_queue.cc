#include "server/transport/send_queue.h"

#include "server/transport/send_policy.h"

namespace fanfold::server {
namespace {

// What an item counts for in unread_bytes. A result of many tiny tensors takes far more memory than
// its elements do.
int64_t QueuedBytes(const SendQueue::Result& result) {
  size_t bytes = 0;
  for (const std::string& tensor : result.inline_bytes)
    bytes += sizeof(std::string) + tensor.size();
  return static_cast<int64_t>(bytes);
}

constexpr int64_t kChunkOverheadBytes = sizeof(SendQueue::Result);

}  // namespace

void SendQueue::Welcome(int rank, uint64_t epoch) {
  const absl::MutexLock lock(&mutex_);
  notices_.joined = {rank, epoch};
}

void SendQueue::Refuse(uint64_t tag, absl::Status why) {
  Push(Result{.tag = tag, .refusal = std::move(why)});
}

void SendQueue::Warn(std::string warning) {
  const absl::MutexLock lock(&mutex_);
  notices_.warnings.push_back(std::move(warning));
}

void SendQueue::End(absl::Status status) {
  const absl::MutexLock lock(&mutex_);
  ending_ = std::move(status);
}

int64_t SendQueue::unread_bytes() const {
  return queued_bytes_ + piped_bytes_ + (lanes_ != nullptr ? lanes_->group().unwritten_bytes() : 0);
}

void SendQueue::Flush() {
  if (lanes_ != nullptr) lanes_->group().Flush();
  absl::ReleasableMutexLock lock(&mutex_);
  if (IsEmpty() && !ending_) return;
  lock.Release();
  wake_writer_();
}

void SendQueue::Grant(int64_t credit_bytes, bool for_sends) {
  const absl::MutexLock lock(&mutex_);
  (for_sends ? notices_.send_credit_bytes : notices_.credit_bytes) += credit_bytes;
}

void SendQueue::Accept(uint64_t tag) {
  const absl::MutexLock lock(&mutex_);
  notices_.accepted.push_back(tag);
}

void SendQueue::Push(Result result) {
  queued_bytes_ += QueuedBytes(result);
  const absl::MutexLock lock(&mutex_);
  items_.emplace_back(std::move(result));
}

void SendQueue::Push(Chunk chunk) {
  queued_bytes_ += kChunkOverheadBytes + chunk.bytes.size;
  const absl::MutexLock lock(&mutex_);
  items_.emplace_back(std::move(chunk));
}

bool SendQueue::empty() const {
  const absl::MutexLock lock(&mutex_);
  return IsEmpty();
}

std::optional<SendQueue::Result> SendQueue::TakeResult() {
  const absl::MutexLock lock(&mutex_);
  if (items_.empty() || !std::holds_alternative<Result>(items_.front())) return std::nullopt;
  Result result = std::get<Result>(std::move(items_.front()));
  items_.pop_front();
  CountTaken(QueuedBytes(result));
  return result;
}

std::optional<SendQueue::Chunk> SendQueue::TakeChunk() {
  const absl::MutexLock lock(&mutex_);
  Chunk* first = items_.empty() ? nullptr : std::get_if<Chunk>(&items_.front());
  if (first == nullptr) return std::nullopt;
  Chunk chunk;
  if (const int64_t size = first->bytes.size; size > kMaxChunkBytes) {
    chunk = {first->tag, first->bytes.Subrange(0, kMaxChunkBytes)};
    first->bytes = first->bytes.Subrange(kMaxChunkBytes, size - kMaxChunkBytes);
  } else {
    chunk = JoinSmallChunks();
  }
  CountTaken(chunk.bytes.size);
  return chunk;
}

// Takes the first chunk, together with the small ones of the same result that follow it. The
// tensors of a state dict are mostly small, and a message for each would cost more than copying
// them.
SendQueue::Chunk SendQueue::JoinSmallChunks() {
  Chunk chunk = std::get<Chunk>(items_.front());
  auto end = items_.begin() + 1;
  for (; end != items_.end(); ++end) {
    const Chunk* next = std::get_if<Chunk>(&*end);
    if (next == nullptr || next->tag != chunk.tag ||
        chunk.bytes.size + next->bytes.size > kMaxInlineBytes)
      break;
    chunk.bytes.size += next->bytes.size;
  }
  if (end - items_.begin() > 1) {
    const auto joined = std::make_shared<std::vector<std::byte>>();
    joined->reserve(chunk.bytes.size);
    for (auto item = items_.begin(); item != end; ++item) {
      const Bytes& bytes = std::get<Chunk>(*item).bytes;
      joined->insert(joined->end(), bytes.data.get(), bytes.data.get() + bytes.size);
    }
    chunk.bytes.data = {joined, joined->data()};
  }
  CountTaken(kChunkOverheadBytes * (end - items_.begin()));
  items_.erase(items_.begin(), end);
  return chunk;
}

SendQueue::Notices SendQueue::TakeNotices() {
  const absl::MutexLock lock(&mutex_);
  return std::exchange(notices_, {});
}

std::optional<absl::Status> SendQueue::ending() const {
  const absl::MutexLock lock(&mutex_);
  if (!ending_ || !IsEmpty() || piped_bytes_ > 0) return std::nullopt;
  return lanes_ == nullptr || lanes_->group().open_sends() == 0 ? ending_ : std::nullopt;
}

void SendQueue::Clear() {
  const absl::MutexLock lock(&mutex_);
  items_.clear();
}

void SendQueue::CountTaken(int64_t bytes) {
  if (queued_bytes_.fetch_sub(bytes) >= kMinWindowBytes) room_gained_ = true;
}

}  // namespace fanfold::server
