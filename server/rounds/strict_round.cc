#include "server/rounds/strict_round.h"

#include <cstring>
#include <numeric>

#include "base/status.h"

namespace fanfold::server {
namespace {

using Source = Contribution::Item::Source;

// A larger result is streamed.
constexpr int64_t kLargestWholeResult = 64 << 10;

}  // namespace

std::vector<wire::TensorStripes> StripesOf(const Contribution& contribution,
                                           const Application::Terms& terms) {
  std::vector<int64_t> sizes;
  sizes.reserve(contribution.items.size());
  for (const Contribution::Item& item : contribution.items)
    sizes.push_back(item.tensor.byte_count());
  return wire::StripesOf(sizes, terms.server_index, std::max<int>(1, terms.servers.size()));
}

StrictRound::StrictRound(const Application::Terms& terms, int rank, Contribution first)
    : first_rank_(rank), stripes_(StripesOf(first, terms)), parts_(terms.world_size) {
  const bool gathers = first.kind == RoundKind::kAllGather;
  for (const Contribution::Item& item : first.items) {
    kernels::Shape shape = item.tensor.shape;
    if (gathers) shape.insert(shape.begin(), terms.world_size);
    outcome_->items.push_back({{item.name, {item.tensor.dtype, std::move(shape)}}});
  }
  outcome_->contributors.resize(terms.world_size);
  std::iota(outcome_->contributors.begin(), outcome_->contributors.end(), 0);
  for (const wire::TensorStripes& stripes : stripes_) share_bytes_ += stripes.bytes();
  small_ = share_bytes_ * (gathers ? terms.world_size : 1) <= kLargestWholeResult;
  Add(rank, std::move(first));
  SkipFinishedItems();
}

void StrictRound::Add(int rank, Contribution contribution) {
  Part& part = parts_[rank].emplace(Part{std::move(contribution)});
  for (size_t i = 0; i < stripes_.size(); ++i) {
    if (part.contribution.items[i].source == Source::kChunked) part.unsent += stripes_[i].bytes();
  }
  any_without_destination_ |= DeliveryTo(rank) != Outcome::Delivery::kShared;
  ++arrived_;
}

Outcome::Delivery StrictRound::DeliveryTo(int rank) const {
  const std::vector<Contribution::Item>& items = of(rank).items;
  if (!items.empty() && items[0].destination != nullptr) return Outcome::Delivery::kShared;
  return small_ ? Outcome::Delivery::kWhole : Outcome::Delivery::kStreamed;
}

absl::Status StrictRound::Receive(int rank, int64_t bytes, Job::ChunkReader read,
                                  kernels::BufferPool& pool) {
  Part& part = *parts_[rank];
  while (bytes > 0) {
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
    const int64_t count = std::min(bytes, length - part.filled);
    read({part.stripes.back().get() + part.filled, static_cast<size_t>(count)});
    bytes -= count;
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
  return first().kind == RoundKind::kAllGather ? wire::kStripeBytes : wire::kStripeStepBytes;
}

bool StrictRound::starved_by(int rank) const {
  if (!has(rank)) return true;
  return !all_taken() && of(rank).items[item_].source == Source::kChunked &&
         parts_[rank]->untaken < std::min(rest_of_stripe(), step_bytes());
}

std::optional<StrictRound::Slice> StrictRound::TakeSlice() {
  if (!full() || all_taken()) return std::nullopt;
  int64_t length = rest_of_stripe();
  for (const std::optional<Part>& part : parts_) {
    if (part->contribution.items[item_].source == Source::kChunked && part->untaken < length)
      length = part->untaken / step_bytes() * step_bytes();
  }
  if (length == 0) return std::nullopt;

  Slice slice{item_, stripes_[item_].offset(stripe_) + taken_, length};
  slice.inputs.reserve(parts_.size());
  for (std::optional<Part>& part : parts_) slice.inputs.push_back(TakeInput(*part, length));
  if (length < rest_of_stripe()) {
    taken_ += length;
  } else {
    taken_ = 0;
    ++stripe_;
    SkipFinishedItems();
  }
  return slice;
}

Bytes StrictRound::TakeInput(Part& part, int64_t length) {
  const Contribution::Item& item = part.contribution.items[item_];
  if (item.source == Source::kNone) return {};
  if (item.source == Source::kChunked) {
    Bytes bytes = Bytes{part.stripes.front()}.Part(taken_, length);
    part.untaken -= length;
    if (length == rest_of_stripe()) part.stripes.pop_front();
    return bytes;
  }
  const int64_t start = item.source == Source::kShared ? stripes_[item_].offset(stripe_)
                                                       : stripe_ * wire::kStripeBytes;
  return Bytes{item.tensor.data}.Part(start + taken_, length);
}

// One run for a reduction or a broadcast, and one for each rank in a gather.
absl::StatusOr<std::vector<Bytes>> StrictRound::Combine(const Slice& slice,
                                                        Workshop& workshop) const {
  kernels::BufferPool& pool = workshop.parts.pool;
  std::vector<Bytes> results;
  if (first().kind == RoundKind::kAllReduce) {
    const DType dtype = first().items[slice.item].tensor.dtype;
    std::vector<Arithmetic::Term> terms;
    terms.reserve(parts_.size());
    for (int rank = 0; rank < std::ssize(parts_); ++rank)
      terms.push_back({slice.inputs[rank].data, of(rank).weight});
    FANFOLD_ASSIGN_OR_RETURN(const kernels::Buffer out, pool.Allocate(slice.length));
    FANFOLD_RETURN_IF_ERROR(workshop.arithmetic.Reduce(
        first().op, dtype, slice.length / ElementBytes(dtype), std::move(terms), out));
    results.push_back({out, slice.length});
    return results;
  }
  for (int rank = 0; rank < std::ssize(parts_); ++rank) {
    if (first().kind == RoundKind::kBroadcast && rank != first().root) continue;
    Bytes& result = results.emplace_back(slice.inputs[rank]);
    if (!any_without_destination_ || of(rank).items[slice.item].source != Source::kShared) continue;
    // Its owner may reuse it before the others have been sent it.
    FANFOLD_ASSIGN_OR_RETURN(result.data, pool.Allocate(slice.length));
    std::memcpy(result.data.get(), slice.inputs[rank].data.get(), slice.length);
  }
  return results;
}

absl::Status StrictRound::Compute(Slice& slice, Workshop& workshop) const {
  FANFOLD_ASSIGN_OR_RETURN(std::vector<Bytes> results, Combine(slice, workshop));
  const int64_t row_bytes = first().items[slice.item].tensor.byte_count();
  for (int rank = 0; rank < std::ssize(parts_); ++rank) {
    std::byte* destination = of(rank).items[slice.item].destination.get();
    for (size_t row = 0; destination != nullptr && row < results.size(); ++row)
      std::memmove(destination + row * row_bytes + slice.offset, results[row].data.get(),
                   slice.length);
  }
  slice.inputs.clear();
  if (any_without_destination_) slice.results = std::move(results);
  return absl::OkStatus();
}

void StrictRound::Keep(const Slice& slice) {
  if (!small_) return;
  std::vector<Bytes>& pieces = outcome_->items[slice.item].pieces;
  pieces.insert(pieces.end(), slice.results.begin(), slice.results.end());
}

}  // namespace fanfold::server
