#include "server/rpc/worker_stream.h"

#include <cstring>

#include "absl/strings/escaping.h"
#include "base/status.h"
#include "base/stripes.h"
#include "server/rpc/rounds_codec.h"
#include "server/rpc/tensor_codec.h"

namespace fanfold::server {
namespace {

constexpr size_t kMaxOpenContributions = 1024;

// A message takes no further result past this size.
constexpr size_t kFullJobMessage = 256 << 10;

// A worker's words go on to the others as text, and no longer than fits in gRPC's trailers.
std::string Relayed(const std::string& text) {
  constexpr size_t kLongest = 1024;
  std::string relayed = text;
  if (relayed.size() > kLongest) relayed = absl::CHexEscape(text.substr(0, kLongest / 2)) + "...";
  std::ranges::replace_if(
      relayed, [](unsigned char c) { return c < ' ' || c == 0x7F; }, ' ');
  return relayed;
}

}  // namespace

absl::Status WorkerStream::Take(const grpc::ByteBuffer& frame, Clock::time_point now) {
  const auto received = received_.New<v1::WorkerMessage>();
  v1::WorkerMessage& message = *received;
  wire::Chunk chunk;
  FANFOLD_RETURN_IF_ERROR(wire::ParseFrame(frame, message, chunk));
  if (message.has_join() == member_.has_value())
    return base::Invalid("the first message, and no other, must hold a join");
  if (message.has_join()) {
    config_ = DecodeJoinParams(message.join()).config;
    FANFOLD_ASSIGN_OR_RETURN(
        member_, services_.jobs.Join(DecodeJoinParams(message.join()), shared_from_this()));
  }
  const auto& [job, id] = *member_;
  for (const v1::Contribution& given : message.contributions()) {
    FANFOLD_RETURN_IF_ERROR(Open(given));
    job->Contribute(id, given.tag(), DecodeContribution(given, *member_, now, services_));
  }
  if (chunk.size() > 0) job->Receive(id, message.chunk_tag(), chunk);
  if (!message.failure().empty()) job->Lose(id, "gave up: " + Relayed(message.failure()));
  return absl::OkStatus();
}

absl::Status WorkerStream::Open(const v1::Contribution& contribution) {
  absl::MutexLock lock(&mutex_);
  if (open_.size() == kMaxOpenContributions)
    return absl::ResourceExhaustedError(
        base::Cat("a worker may have ", kMaxOpenContributions, " contributions open"));
  const auto [entry, added] = open_.try_emplace(contribution.tag());
  if (!added) return base::Invalid("tag ", contribution.tag(), " is still in use");
  for (const v1::Tensor& destination : contribution.destinations())
    entry->second.push_back(destination.shared());
  return absl::OkStatus();
}

void WorkerStream::Leave() {
  if (member_) member_->job->Leave(member_->id);
}

void WorkerStream::Abandon(const absl::Status& why) {
  if (const std::optional<Jobs::Membership> member = std::exchange(member_, std::nullopt)) {
    member->job->Lose(member->id, absl::IsCancelled(why) ? "was lost"
                                                         : base::Cat("broke the protocol: ",
                                                                     std::string(why.message())));
  }
  absl::MutexLock lock(&mutex_);
  parcels_.clear();
}

void WorkerStream::OnWritten() {
  if (backlog_shrunk_.exchange(false) && member_) member_->job->Resume();
}

void WorkerStream::Welcome(int rank, uint64_t epoch) {
  absl::MutexLock lock(&mutex_);
  next_.mutable_joined()->set_rank(rank);
  next_.mutable_joined()->set_epoch(epoch);
  for (const char* feature : kRoundsFeatures) next_.mutable_joined()->add_features(feature);
  const auto servers = std::max<int64_t>(1, std::ssize(config_.servers));
  v1::SendPolicy& policy = *next_.mutable_joined()->mutable_policy();
  policy.set_chunk_bytes(std::max<int64_t>(1, 4 / servers) * base::kStripeStepBytes);
  policy.set_max_inline_bytes(wire::kSmallestChunked);
  policy.set_max_open_contributions(kMaxOpenContributions);
  if (servers > 1) policy.set_max_lead_bytes(4 * policy.chunk_bytes());
  if (servers == 1 && config_.min_workers == 0 && config_.world_size <= 8) {
    policy.set_pipe_slots(2);
    policy.set_min_pipe_bytes(4 << 20);
    policy.set_min_pipe_bytes_per_tensor(base::kStripeBytes / 4);
  }
}

void WorkerStream::Grant(int64_t credit_bytes) {
  absl::MutexLock lock(&mutex_);
  next_.set_credit_bytes(next_.credit_bytes() + credit_bytes);
}

void WorkerStream::Accept(uint64_t tag) {
  absl::MutexLock lock(&mutex_);
  next_.add_accepted(tag);
}

void WorkerStream::Answer(uint64_t tag, std::shared_ptr<const RoundOutput> output,
                          RoundOutput::Delivery delivery) {
  if (delivery == RoundOutput::Delivery::kWhole) backlog_ += output->byte_count();
  Queue({tag, std::move(output), delivery});
}

void WorkerStream::Refuse(uint64_t tag, absl::Status why) {
  Queue({.tag = tag, .refusal = std::move(why)});
}

void WorkerStream::Warn(std::string warning) {
  absl::MutexLock lock(&mutex_);
  next_.add_warnings(std::move(warning));
}

void WorkerStream::SendChunk(uint64_t tag, Bytes bytes) {
  backlog_ += bytes.size;
  Queue({.tag = tag, .chunk = std::move(bytes)});
}

void WorkerStream::Queue(OutgoingItem parcel) {
  absl::MutexLock lock(&mutex_);
  parcels_.push_back(std::move(parcel));
}

// The job need not hear of a backlog too small to hold it up.
void WorkerStream::Unqueue(int64_t bytes) {
  if (backlog_.fetch_sub(bytes) >= kSmallestWindow) backlog_shrunk_ = true;
}

void WorkerStream::End(absl::Status status) {
  absl::MutexLock lock(&mutex_);
  ending_ = std::move(status);
}

bool WorkerStream::has_news() const {
  absl::MutexLock lock(&mutex_);
  return !parcels_.empty() || next_.ByteSizeLong() > 0;
}

std::optional<absl::Status> WorkerStream::ending() const {
  absl::MutexLock lock(&mutex_);
  return parcels_.empty() && next_.ByteSizeLong() == 0 ? ending_ : std::nullopt;
}

// A large whole result goes back to the head of the queue as chunks.
void WorkerStream::WriteResult(const OutgoingItem& parcel, v1::RoundResult& out) {
  const std::vector<v1::SharedRange> destinations = std::move(open_.extract(parcel.tag).mapped());
  out.set_tag(parcel.tag);
  if (!parcel.refusal.ok()) {
    out.set_code(static_cast<int>(parcel.refusal.code()));
    return out.set_message(std::string(parcel.refusal.message()));
  }
  const RoundOutput& output = *parcel.output;
  out.mutable_contributors()->Add(output.contributors.begin(), output.contributors.end());
  out.set_step(output.step);
  std::vector<OutgoingItem> chunks;
  const int64_t bytes = parcel.delivery == RoundOutput::Delivery::kWhole ? output.byte_count() : 0;
  for (size_t i = 0; i < output.items.size(); ++i) {
    const RoundOutput::Item& item = output.items[i];
    v1::Tensor& tensor = *out.add_tensors();
    tensor.set_name(item.name);
    WriteLayout(item.tensor, tensor);
    if (parcel.delivery == RoundOutput::Delivery::kShared) {
      // What came back through a ring has no destination.
      if (!destinations.empty()) *tensor.mutable_shared() = destinations[i];
    } else if (parcel.delivery == RoundOutput::Delivery::kStreamed ||
               bytes > wire::kSmallestChunked) {
      tensor.set_chunked(true);
      for (const Bytes& piece : item.pieces) {
        if (piece.size > 0) chunks.push_back({.tag = parcel.tag, .chunk = piece});
      }
    } else {
      std::string& raw = *tensor.mutable_raw();
      for (const Bytes& piece : item.pieces)
        raw.append(reinterpret_cast<const char*>(piece.data.get()), piece.size);
    }
  }
  if (chunks.empty()) Unqueue(bytes);
  parcels_.insert(parcels_.begin(), chunks.begin(), chunks.end());
}

// The small tensors of a state dict share a chunk, since a message costs more than their copy.
Bytes WorkerStream::TakeChunk() {
  OutgoingItem& first = parcels_.front();
  if (first.chunk.size > wire::kChunkBytes) {
    const Bytes whole = first.chunk;
    first.chunk = whole.Part(wire::kChunkBytes, whole.size - wire::kChunkBytes);
    return whole.Part(0, wire::kChunkBytes);
  }
  size_t count = 1;
  int64_t size = first.chunk.size;
  for (; count < parcels_.size(); ++count) {
    const OutgoingItem& next = parcels_[count];
    if (next.tag != first.tag || next.chunk.size == 0 ||
        size + next.chunk.size > wire::kSmallestChunked)
      break;
    size += next.chunk.size;
  }
  Bytes chunk = first.chunk;
  if (count > 1) {
    const auto joined = std::make_shared<std::vector<std::byte>>();
    joined->reserve(size);
    for (size_t i = 0; i < count; ++i) {
      const Bytes& part = parcels_[i].chunk;
      joined->insert(joined->end(), part.data.get(), part.data.get() + part.size);
    }
    chunk = {{joined, joined->data()}, size};
  }
  parcels_.erase(parcels_.begin(), parcels_.begin() + static_cast<ptrdiff_t>(count));
  return chunk;
}

grpc::ByteBuffer WorkerStream::NextFrame() {
  absl::MutexLock lock(&mutex_);
  size_t bytes = 0;
  while (!parcels_.empty() && parcels_.front().chunk.size == 0 && bytes < kFullJobMessage) {
    const OutgoingItem parcel = std::move(parcels_.front());
    parcels_.pop_front();
    v1::RoundResult& result = *next_.add_results();
    WriteResult(parcel, result);
    bytes += result.ByteSizeLong();
  }
  Bytes chunk;
  if (!parcels_.empty() && parcels_.front().chunk.size > 0 && bytes < kFullJobMessage) {
    next_.set_chunk_tag(parcels_.front().tag);
    chunk = TakeChunk();
    Unqueue(chunk.size);
  }
  grpc::ByteBuffer frame =
      wire::MakeFrame(next_, {chunk.data.get(), static_cast<size_t>(chunk.size)}, chunk.data);
  next_.Clear();
  return frame;
}

}  // namespace fanfold::server
