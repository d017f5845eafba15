#include "base/lanes/outgoing.h"

#include <algorithm>

#include "base/status.h"

namespace fanfold::lanes {
namespace {

// One system call writes a frame of this many pieces and its header.
constexpr size_t kMaxFramePieces = 512;

}  // namespace

struct Outgoing::Frame {
  // Replaces the pieces with a copy, since half a frame cannot be taken back. Returns the old ones.
  std::vector<Piece> Detach() {
    const absl::MutexLock lock(&mutex);
    const auto copy = std::make_shared<std::vector<std::byte>>();
    copy->reserve(header.length);
    for (const Piece& piece : pieces)
      copy->insert(copy->end(), piece.bytes.begin(), piece.bytes.end());
    return std::exchange(pieces, {{*copy, copy}});
  }

  FrameHeader header;
  std::shared_ptr<const Sender> last_of;  // Set for the last frame of a transfer, until it starts.
  absl::Mutex mutex;                      // Held while the pieces are read.
  std::vector<Piece> pieces;
  size_t written = 0;  // With the header.
};

uint64_t Outgoing::Open(int64_t bytes, Sender sender) {
  auto shared = std::make_shared<const Sender>(std::move(sender));
  const absl::MutexLock lock(&mutex_);
  ++last_tag_;
  if (!closed_) open_[last_tag_] = {.bytes = bytes, .sender = std::move(shared)};
  return last_tag_;
}

void Outgoing::Append(uint64_t tag, Piece piece) {
  const int64_t size = std::ssize(piece.bytes);
  const absl::MutexLock lock(&mutex_);
  const auto found = open_.find(tag);
  if (found == open_.end() || size == 0) return;
  found->second.appended += size;
  found->second.queued.push_back(std::move(piece));
  queued_bytes_ += size;
  unwritten_bytes_ += size;
}

void Outgoing::Cancel(uint64_t tag) {
  // These are destroyed after the lock is released, since an owner's deleter may do anything.
  Transfers::node_type ended;
  std::vector<std::vector<Piece>> detached;
  const absl::MutexLock lock(&mutex_);
  ended = open_.extract(tag);
  if (ended.empty()) return;
  const Transfer& transfer = ended.mapped();
  queued_bytes_ -= transfer.appended - transfer.framed;
  unwritten_bytes_ -= transfer.appended - transfer.written;
  for (const std::shared_ptr<Frame>& frame : transfer.in_flight)
    detached.push_back(frame->Detach());
}

void Outgoing::Close() {
  std::vector<uint64_t> tags;
  {
    const absl::MutexLock lock(&mutex_);
    closed_ = true;
    for (const auto& [tag, transfer] : open_) tags.push_back(tag);
  }
  for (const uint64_t tag : tags) Cancel(tag);
}

void Outgoing::OnReceipt(uint64_t tag) {
  absl::ReleasableMutexLock lock(&mutex_);
  const auto found = open_.find(tag);
  if (found == open_.end()) return;
  const std::shared_ptr<const Sender> sender = found->second.sender;
  const int64_t bytes = found->second.bytes;
  lock.Release();
  Cancel(tag);
  if (sender != nullptr) sender->on_written(bytes);
}

void Outgoing::AddReceipt(uint64_t tag) {
  const absl::MutexLock lock(&mutex_);
  if (!closed_) receipts_.push_back(tag);
}

bool Outgoing::has_receipt() const {
  const absl::MutexLock lock(&mutex_);
  return !receipts_.empty();
}

int64_t Outgoing::open_count() const {
  const absl::MutexLock lock(&mutex_);
  return std::ssize(open_);
}

int64_t Outgoing::ready_frames() const {
  const absl::MutexLock lock(&mutex_);
  const int64_t size = frame_bytes_;
  return (queued_bytes_ + size - 1) / size + (receipts_.empty() ? 0 : 1);
}

Outgoing::Transfers::iterator Outgoing::NextToSend() {
  if (queued_bytes_ == 0) return open_.end();
  const auto has_bytes = [](const auto& entry) { return !entry.second.queued.empty(); };
  // Only a server awaits receipts. Its transfers belong to rounds that may wait for each other, so
  // one with nothing to send must not hold up the next.
  if (settings_.in_order && settings_.awaits_receipts)
    return std::ranges::find_if(open_, has_bytes);
  if (settings_.in_order) {
    const auto first = std::ranges::find_if(
        open_, [](const auto& entry) { return entry.second.framed < entry.second.bytes; });
    return first != open_.end() && has_bytes(*first) ? first : open_.end();
  }
  const auto next = std::find_if(open_.upper_bound(last_framed_tag_), open_.end(), has_bytes);
  return next != open_.end() ? next : std::ranges::find_if(open_, has_bytes);
}

std::shared_ptr<Outgoing::Frame> Outgoing::TakeFrame() {
  const absl::MutexLock lock(&mutex_);
  if (!receipts_.empty()) {
    auto receipt = std::make_shared<Frame>();
    receipt->header.tag = receipts_.front();
    receipts_.pop_front();
    return receipt;
  }
  const auto next = NextToSend();
  if (next == open_.end()) return nullptr;
  auto& [tag, transfer] = *next;
  auto frame = std::make_shared<Frame>();
  const size_t largest = frame_bytes_;
  size_t room = largest;
  while (room > 0 && !transfer.queued.empty() && frame->pieces.size() < kMaxFramePieces) {
    Piece& piece = transfer.queued.front();
    const size_t size = std::min(room, piece.bytes.size());
    frame->pieces.push_back({piece.bytes.first(size), piece.owner});
    piece.bytes = piece.bytes.subspan(size);
    if (piece.bytes.empty()) transfer.queued.pop_front();
    room -= size;
  }
  frame->header = {tag, static_cast<uint64_t>(transfer.framed), largest - room};
  transfer.framed += frame->header.length;
  queued_bytes_ -= frame->header.length;
  if (transfer.framed == transfer.bytes) frame->last_of = transfer.sender;
  transfer.in_flight.push_back(frame);
  last_framed_tag_ = tag;
  return frame;
}

void Outgoing::MarkWritten(const std::shared_ptr<Frame>& frame) {
  std::shared_ptr<const Sender> sender;
  int64_t written = 0;
  {
    const absl::MutexLock lock(&mutex_);
    const auto found = open_.find(frame->header.tag);
    if (found == open_.end()) return;
    Transfer& transfer = found->second;
    std::erase(transfer.in_flight, frame);
    unwritten_bytes_ -= frame->header.length;
    written = transfer.written += frame->header.length;
    sender = written == transfer.bytes ? std::move(transfer.sender) : transfer.sender;
    if (written == transfer.bytes && !settings_.awaits_receipts) open_.erase(found);
  }
  frame->pieces.clear();
  sender->on_written(written);
}

void FrameWriter::AddHeartbeat() {
  if (frame_ == nullptr) frame_ = std::make_shared<Outgoing::Frame>();
}

absl::StatusOr<Pause> FrameWriter::WriteSome(ByteStream& stream) {
  if (frame_ == nullptr) frame_ = outgoing_.TakeFrame();
  if (frame_ == nullptr) return Pause::kOwner;
  if (frame_->last_of != nullptr) std::exchange(frame_->last_of, nullptr)->on_last_frame();
  FANFOLD_ASSIGN_OR_RETURN(const bool whole, WriteFrame(stream));
  if (!whole) return Pause::kSocket;
  const std::shared_ptr<Outgoing::Frame> frame = std::exchange(frame_, nullptr);
  if (frame->header.length > 0) {
    on_frame_(frame->header.length);
    outgoing_.MarkWritten(frame);
  }
  return Pause::kYield;
}

absl::StatusOr<bool> FrameWriter::WriteFrame(ByteStream& stream) {
  Outgoing::Frame& frame = *frame_;
  const absl::MutexLock lock(&frame.mutex);
  while (frame.written < sizeof(frame.header) + frame.header.length) {
    unwritten_.clear();
    size_t skip = frame.written;
    const auto add = [&](std::span<const std::byte> bytes) {
      if (skip < bytes.size()) unwritten_.push_back(bytes.subspan(skip));
      skip -= std::min(skip, bytes.size());
    };
    add(std::as_bytes(std::span(&frame.header, 1)));
    for (const Piece& piece : frame.pieces) add(piece.bytes);
    FANFOLD_ASSIGN_OR_RETURN(const size_t count, stream.Write(unwritten_));
    if (count == 0) return false;
    frame.written += count;
    total_bytes_ += count;
  }
  return stream.FlushWrites();
}

}  // namespace fanfold::lanes
