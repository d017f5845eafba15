#include "server/rounds/strict/strict_round.h"

#include <cstring>
#include <numeric>

#include "base/status.h"

namespace fanfold::server {
namespace {

using Source = Contribution::Item::Source;

// A larger result is streamed.
constexpr int64_t kLargestWholeResult = 64 << 10;

// A destination is most often the input itself. So a block is written back while the lines that it
// was read from are still in the core's cache.
constexpr int64_t kBlockBytes = 64 << 10;

}  // namespace

std::vector<base::TensorStripes> StripesOf(const Contribution& contribution,
                                           const JoinParams::JobConfig& config) {
  std::vector<int64_t> sizes;
  sizes.reserve(contribution.items.size());
  for (const Contribution::Item& item : contribution.items)
    sizes.push_back(item.tensor.byte_count());
  return base::StripesOf(sizes, config.server_index, std::max<int>(1, config.servers.size()));
}

StrictRound::StrictRound(const JoinParams::JobConfig& config, int rank, Contribution first)
    : first_rank_(rank), stripes_(StripesOf(first, config)), parts_(config.world_size) {
  const bool gathers = first.kind == RoundKind::kAllGather;
  for (const Contribution::Item& item : first.items) {
    kernels::Shape shape = item.tensor.shape;
    if (gathers) shape.insert(shape.begin(), config.world_size);
    output_->items.push_back({{item.name, {item.tensor.dtype, std::move(shape)}}});
  }
  output_->contributors.resize(config.world_size);
  std::iota(output_->contributors.begin(), output_->contributors.end(), 0);
  for (const base::TensorStripes& stripes : stripes_) share_bytes_ += stripes.bytes();
  small_ = share_bytes_ * (gathers ? config.world_size : 1) <= kLargestWholeResult;
  Add(rank, std::move(first));
  SkipFinishedItems();
}

void StrictRound::Add(int rank, Contribution contribution) {
  Part& part = parts_[rank].emplace(Part{std::move(contribution)});
  for (size_t i = 0; i < stripes_.size(); ++i) {
    if (part.contribution.items[i].source == Source::kChunked) part.unsent += stripes_[i].bytes();
  }
  (DeliveryTo(rank) == RoundOutput::Delivery::kShared ? any_with_destination_
                                                      : any_without_destination_) = true;
  ++arrived_;
}

RoundOutput::Delivery StrictRound::DeliveryTo(int rank) const {
  const std::vector<Contribution::Item>& items = of(rank).items;
  if (of(rank).ring != nullptr || (!items.empty() && items[0].destination != nullptr))
    return RoundOutput::Delivery::kShared;
  return small_ ? RoundOutput::Delivery::kWhole : RoundOutput::Delivery::kStreamed;
}

absl::Status StrictRound::Receive(int rank, base::ChunkSource& chunk, kernels::BufferPool& pool) {
  Part& part = *parts_[rank];
  while (chunk.size() > 0) {
    if (part.contribution.items[part.item].source != Source::kChunked ||
        part.stripe == stripes_[part.item].count()) {
      ++part.item;
      part.stripe = 0;
      continue;
    }
    const int64_t length = stripes_[part.item].length(part.stripe);
    if (part.filled == 0) {
      FANFOLD_ASSIGN_OR_RETURN(kernels::Buffer stripe, pool.Allocate(length));
      part.stripes.push_back(std::move(stripe));
    }
    const int64_t count = std::min<int64_t>(chunk.size(), length - part.filled);
    chunk.Read({part.stripes.back().get() + part.filled, static_cast<size_t>(count)}, share_bytes_);
    part.unsent -= count;
    part.untaken += count;
    part.filled = (part.filled + count) % length;
    if (part.filled == 0) ++part.stripe;
  }
  return absl::OkStatus();
}

void StrictRound::SkipFinishedItems() {
  for (; !all_taken() && stripe_ == stripes_[item_].count(); stripe_ = 0) ++item_;
}

// A gather's result goes stripe by stripe, so it cannot take part of one.
int64_t StrictRound::step_bytes() const {
  return first().kind == RoundKind::kAllGather ? base::kStripeBytes : base::kStripeStepBytes;
}

bool StrictRound::starved_by(int rank) const {
  if (!has(rank)) return true;
  if (all_taken()) return false;
  if (of(rank).ring != nullptr) return taken_ == 0 && !of(rank).ring->ready();
  return of(rank).items[item_].source == Source::kChunked &&
         parts_[rank]->untaken < std::min(rest_of_stripe(), step_bytes());
}

bool StrictRound::lost_ring(int rank) const {
  return has(rank) && of(rank).ring != nullptr && starved_by(rank) && of(rank).ring->exhausted();
}

std::optional<StrictRound::Slice> StrictRound::TakeSlice() {
  if (!full() || all_taken()) return std::nullopt;
  int64_t length = rest_of_stripe();
  for (int rank = 0; rank < std::ssize(parts_); ++rank) {
    if (starved_by(rank)) return std::nullopt;
    const int64_t untaken = parts_[rank]->untaken;
    if (of(rank).items[item_].source == Source::kChunked && untaken < length)
      length = untaken / step_bytes() * step_bytes();
  }

  Slice slice{item_, stripes_[item_].offset(stripe_) + taken_, length};
  slice.inputs.reserve(parts_.size());
  for (std::optional<Part>& part : parts_) slice.inputs.push_back(TakeInput(*part, length));
  if (length < rest_of_stripe()) {
    taken_ += length;
  } else {
    slice.ends_stripe = true;
    taken_ = 0;
    ++stripe_;
    SkipFinishedItems();
  }
  return slice;
}

Bytes StrictRound::TakeInput(Part& part, int64_t length) {
  const Contribution::Item& item = part.contribution.items[item_];
  if (item.source == Source::kNone) return {};
  if (item.source == Source::kRing && taken_ == 0) {
    part.stripes.push_back(part.contribution.ring->Take());
    part.untaken = rest_of_stripe();
  }
  if (item.source == Source::kChunked || item.source == Source::kRing) {
    Bytes bytes = Bytes{part.stripes.front()}.Part(taken_, length);
    part.untaken -= length;
    if (length == rest_of_stripe()) part.stripes.pop_front();
    return bytes;
  }
  const int64_t start = item.source == Source::kShared ? stripes_[item_].offset(stripe_)
                                                       : stripe_ * base::kStripeBytes;
  return Bytes{item.tensor.data}.Part(start + taken_, length);
}

void StrictRound::Distribute(const Slice& slice, int64_t offset, const Bytes& bytes) const {
  for (int rank = 0; rank < std::ssize(parts_); ++rank) {
    if (DeliveryTo(rank) != RoundOutput::Delivery::kShared) continue;
    std::byte* start = of(rank).ring != nullptr
                           ? slice.inputs[rank].data.get()
                           : of(rank).items[slice.item].destination.get() + slice.offset;
    std::memmove(start + offset, bytes.data.get(), bytes.size);
  }
}

absl::Status StrictRound::Reduce(Slice& slice, JobContext& context) const {
  const DType dtype = first().items[slice.item].tensor.dtype;
  const int64_t block = any_with_destination_ ? std::min(slice.length, kBlockBytes) : slice.length;
  const int64_t bytes = any_without_destination_ ? slice.length : block;
  FANFOLD_ASSIGN_OR_RETURN(const kernels::Buffer result, context.parts.pool.Allocate(bytes));
  for (int64_t done = 0; done < slice.length; done += block) {
    const Bytes out = Bytes{result}.Part(done % bytes, std::min(block, slice.length - done));
    std::vector<Arithmetic::Term> terms;
    terms.reserve(parts_.size());
    for (int rank = 0; rank < std::ssize(parts_); ++rank)
      terms.push_back({slice.inputs[rank].Part(done, out.size).data, of(rank).weight});
    FANFOLD_RETURN_IF_ERROR(context.arithmetic.Reduce(
        first().op, dtype, out.size / ElementBytes(dtype), std::move(terms), out.data));
    Distribute(slice, done, out);
  }
  if (any_without_destination_) slice.results.push_back({result, bytes});
  return absl::OkStatus();
}

absl::Status StrictRound::Forward(int rank, int64_t row, Slice& slice,
                                  kernels::BufferPool& pool) const {
  const Contribution::Item& item = of(rank).items[slice.item];
  const Bytes& input = slice.inputs[rank];
  Distribute(slice, row * item.tensor.byte_count(), input);
  if (!any_without_destination_) return absl::OkStatus();
  Bytes& result = slice.results.emplace_back(input);
  if (item.source != Source::kShared) return absl::OkStatus();
  // Its owner may reuse it before the others have been sent it.
  FANFOLD_ASSIGN_OR_RETURN(result.data, pool.Allocate(input.size));
  std::memcpy(result.data.get(), input.data.get(), input.size);
  return absl::OkStatus();
}

absl::Status StrictRound::Compute(Slice& slice, JobContext& context) const {
  absl::Status status;
  if (first().kind == RoundKind::kAllReduce) {
    status = Reduce(slice, context);
  } else if (first().kind == RoundKind::kBroadcast) {
    status = Forward(first().root, 0, slice, context.parts.pool);
  } else {
    for (int rank = 0; rank < std::ssize(parts_); ++rank)
      status.Update(Forward(rank, rank, slice, context.parts.pool));
  }
  slice.inputs.clear();
  return status;
}

void StrictRound::Keep(const Slice& slice) {
  if (!small_) return;
  std::vector<Bytes>& pieces = output_->items[slice.item].pieces;
  pieces.insert(pieces.end(), slice.results.begin(), slice.results.end());
}

}  // namespace fanfold::server
