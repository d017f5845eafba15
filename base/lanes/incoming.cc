#include "base/lanes/incoming.h"

#include <algorithm>
#include <array>

#include "base/status.h"
#include "base/stripes.h"

namespace fanfold::lanes {
namespace {

// Honest lanes leave a gap only for each frame that is still in a socket's buffers. The limit
// bounds the memory that scattered frames could take.
constexpr int64_t kMaxClaimedRuns = 16384;

}  // namespace

// A set of offsets, as runs that neither overlap nor touch.
class Runs {
 public:
  // Returns false, and adds nothing, if the set has any offset of that range.
  bool Add(int64_t begin, int64_t end) {
    const auto next = ends_.lower_bound(begin);
    const auto previous = next == ends_.begin() ? ends_.end() : std::prev(next);
    if (next != ends_.end() && next->first < end) return false;
    if (previous != ends_.end() && previous->second > begin) return false;
    if (previous != ends_.end() && previous->second == begin) begin = previous->first;
    if (next != ends_.end() && next->first == end) end = ends_.extract(next).mapped();
    ends_[begin] = end;
    return true;
  }

  int64_t count() const { return std::ssize(ends_); }

  // The length of the run that starts at 0.
  int64_t prefix() const {
    return !ends_.empty() && ends_.begin()->first == 0 ? ends_.begin()->second : 0;
  }

 private:
  std::map<int64_t, int64_t> ends_;  // By the run's first offset.
};

struct Incoming::Transfer {
  void Stop() {
    const absl::WriterMutexLock lock(&in_use);
    stopped = true;
  }

  const uint64_t tag;
  const int64_t bytes;
  const Receiver receiver;
  Runs claimed, arrived;  // Guarded by the mutex of the Incoming.

  // Each lane that touches the receiver's memory holds this as a reader.
  absl::Mutex in_use;
  bool stopped ABSL_GUARDED_BY(in_use) = false;

  absl::Mutex reporting;
  int64_t reported_bytes ABSL_GUARDED_BY(reporting) = 0;
};

absl::Status Incoming::CheckTag(uint64_t tag) const {
  const absl::MutexLock lock(&mutex_);
  if (tag > last_tag_) return absl::OkStatus();
  return base::Invalid("lane_tag ", tag, " is not above the last one, ", last_tag_);
}

absl::Status Incoming::Open(uint64_t tag, int64_t bytes, Receiver receiver) {
  FANFOLD_RETURN_IF_ERROR(CheckTag(tag));
  {
    const absl::MutexLock lock(&mutex_);
    last_tag_ = tag;
    if (bytes > 0 && !closed_) {
      open_[tag].reset(new Transfer{tag, bytes, std::move(receiver)});
      return absl::OkStatus();
    }
  }
  on_ended_(tag);
  return absl::OkStatus();
}

// A transfer leaves `open_` only once it has stopped, so that every caller waits for its lanes.
void Incoming::Cancel(uint64_t tag) {
  std::shared_ptr<Transfer> transfer;
  {
    const absl::MutexLock lock(&mutex_);
    const auto found = open_.find(tag);
    if (found == open_.end()) return;
    transfer = found->second;
  }
  transfer->Stop();
  {
    const absl::MutexLock lock(&mutex_);
    if (open_.erase(tag) == 0) return;
    claimed_runs_ -= transfer->claimed.count();
  }
  on_ended_(tag);
}

void Incoming::Close() {
  absl::ReleasableMutexLock lock(&mutex_);
  closed_ = true;
  const auto transfers = open_;
  lock.Release();
  for (const auto& [tag, transfer] : transfers) Cancel(tag);
}

bool Incoming::lacks_bytes() const {
  const absl::MutexLock lock(&mutex_);
  return !open_.empty();
}

absl::StatusOr<std::optional<std::shared_ptr<Incoming::Transfer>>> Incoming::Claim(
    const FrameHeader& header) {
  using Claimed = std::optional<std::shared_ptr<Transfer>>;
  const absl::MutexLock lock(&mutex_);
  if (header.tag > last_tag_) return Claimed();
  const auto found = open_.find(header.tag);
  if (found == open_.end()) return Claimed(nullptr);
  Transfer& transfer = *found->second;
  const auto refuse = [&](const std::string& why) {
    return base::Invalid("a lane's frame of ", header.length, " bytes at offset ", header.offset,
                         " ", why);
  };
  const auto bytes = static_cast<uint64_t>(transfer.bytes);
  if (header.offset > bytes || header.length > bytes - header.offset)
    return refuse(base::Cat("ends past its tensors, which have ", bytes, " bytes"));
  const int64_t runs = transfer.claimed.count();
  if (!transfer.claimed.Add(header.offset, header.offset + header.length))
    return refuse("overlaps another");
  claimed_runs_ += transfer.claimed.count() - runs;
  if (claimed_runs_ > kMaxClaimedRuns)
    return refuse(base::Cat("leaves more than ", kMaxClaimedRuns, " gaps between frames"));
  return Claimed(found->second);
}

void Incoming::MarkArrived(Transfer& transfer, int64_t begin, int64_t end) {
  int64_t prefix = 0;
  {
    const absl::MutexLock lock(&mutex_);
    transfer.arrived.Add(begin, end);
    prefix = transfer.arrived.prefix();
  }
  {
    const absl::ReaderMutexLock use(&transfer.in_use);
    const absl::MutexLock lock(&transfer.reporting);
    if (transfer.stopped || prefix <= transfer.reported_bytes) return;
    transfer.reported_bytes = prefix;
    transfer.receiver.on_arrived(prefix);
  }
  if (prefix == transfer.bytes) Cancel(transfer.tag);
  transfer.receiver.on_progress(prefix);
}

absl::StatusOr<Pause> FrameReader::ReadSome(ByteStream& stream) {
  while (true) {
    FANFOLD_ASSIGN_OR_RETURN(const std::optional<Pause> pause, header_bytes_ < sizeof(header_)
                                                                   ? ReadHeader(stream)
                                                               : claimed_ ? ReadBody(stream)
                                                                          : ClaimFrame());
    if (pause) return *pause;
  }
}

absl::StatusOr<std::optional<Pause>> FrameReader::ReadHeader(ByteStream& stream) {
  const std::span<std::byte> header = std::as_writable_bytes(std::span(&header_, 1));
  FANFOLD_ASSIGN_OR_RETURN(const size_t count, stream.Read(header.subspan(header_bytes_)));
  header_bytes_ += count;
  total_bytes_ += count;
  return count == 0 ? std::optional(Pause::kSocket) : std::nullopt;
}

absl::StatusOr<std::optional<Pause>> FrameReader::ClaimFrame() {
  if (header_.length > kMaxFrameBytes) {
    return base::Invalid("a lane's frame has ", header_.length, " bytes, over the limit of ",
                         kMaxFrameBytes);
  }
  if (header_.length == 0 ? header_.offset != 0 : header_.tag == 0)
    return base::Invalid("a lane's frame has bytes and no tag, or an offset and no bytes");
  if (header_.length == 0) {
    header_bytes_ = 0;
    if (header_.tag != 0) events_.on_receipt(header_.tag);
    return Pause::kYield;
  }
  FANFOLD_ASSIGN_OR_RETURN(auto transfer, incoming_.Claim(header_));
  if (!transfer) return Pause::kOwner;
  transfer_ = *std::move(transfer);
  claimed_ = true;
  body_bytes_ = reported_bytes_ = 0;
  return std::nullopt;
}

absl::StatusOr<std::optional<Pause>> FrameReader::ReadBody(ByteStream& stream) {
  FANFOLD_ASSIGN_OR_RETURN(const std::optional<size_t> count, ReadIntoPlace(stream));
  if (!count) {
    // The receiver may make room only once it has heard of the bytes so far.
    ReportArrived();
    return Pause::kOwner;
  }
  if (*count == 0) return Pause::kSocket;
  body_bytes_ += *count;
  total_bytes_ += *count;
  const bool whole = body_bytes_ == header_.length;
  if (!whole && body_bytes_ - reported_bytes_ < base::kStripeBytes) return std::nullopt;
  if (whole) events_.on_frame(body_bytes_);
  ReportArrived();
  if (whole) {
    transfer_ = nullptr;
    claimed_ = false;
    header_bytes_ = 0;
  }
  return Pause::kYield;
}

absl::StatusOr<std::optional<size_t>> FrameReader::ReadIntoPlace(ByteStream& stream) {
  const auto read = [&](std::span<std::byte> out) -> absl::StatusOr<std::optional<size_t>> {
    if (out.empty()) return std::nullopt;
    return stream.Read(out.first(std::min<size_t>(out.size(), header_.length - body_bytes_)));
  };
  absl::Status refusal;
  if (transfer_ != nullptr) {
    const absl::ReaderMutexLock use(&transfer_->in_use);
    if (!transfer_->stopped) {
      const auto place = transfer_->receiver.place(header_.offset + body_bytes_);
      if (place.ok()) return read(*place);
      refusal = place.status();
    }
  }
  if (const auto ended = std::exchange(transfer_, nullptr); !refusal.ok()) {
    incoming_.Cancel(ended->tag);
    ended->receiver.on_progress(refusal);
  }
  std::array<std::byte, 64 << 10> discarded;
  return read(discarded);
}

void FrameReader::ReportArrived() {
  const int64_t begin = std::exchange(reported_bytes_, body_bytes_);
  if (transfer_ != nullptr && begin < body_bytes_)
    incoming_.MarkArrived(*transfer_, header_.offset + begin, header_.offset + body_bytes_);
}

}  // namespace fanfold::lanes
