#include "server/rounds/elastic/merger.h"

#include <algorithm>
#include <set>

#include "base/compression/codec.h"
#include "base/status.h"
#include "server/rounds/weights/finite.h"

namespace fanfold::server {
namespace {

// A run is as long as keeps its copies of spilled or decoded tensors in a core's cache.
constexpr int64_t kLongestRun = 1 << 17, kShortestRun = 1 << 13;
constexpr int64_t kCopiedElements = 1 << 18;

}  // namespace

double ClipScale(const HeldContribution& held) {
  const std::optional<double>& limit = held.contribution.clip_norm;
  return limit && held.norm && *held.norm > *limit ? static_cast<double>(*limit / *held.norm) : 1;
}

Merger::Merger(const Contribution& outline, std::vector<HeldContribution> given,
               JobContext& context)
    : outline_(outline),
      given_(std::move(given)),
      context_(context),
      recyclable_(outline.items.size()) {
  std::erase_if(given_, [](const HeldContribution& held) { return held.contribution.weight == 0; });
  if (outline.median && !given_.empty()) median_.emplace(given_.size());
  for (const HeldContribution& held : given_) {
    const auto& [items, ties] = std::tie(held.contribution.items, held.contribution.ties);
    std::set<size_t> shared;
    for (size_t i = 0; i < ties.size(); ++i) {
      if (IsTied(ties, i)) shared.insert({i, ties[i]});
    }
    for (size_t i = 0; i < items.size(); ++i) {
      if (items[i].tensor.data != nullptr && items[i].encoding == nullptr && !shared.contains(i))
        recyclable_[i].push_back(items[i].tensor.data);
    }
  }
}

std::vector<ItemRun> Merger::Runs() const {
  const int64_t copied = std::ranges::count_if(
      given_, [&](const HeldContribution& held) { return median_ || held.file != nullptr; });
  int64_t length =
      std::clamp(kCopiedElements / std::max<int64_t>(copied, 1), kShortestRun, kLongestRun);
  const int64_t unit = outline_.compression == base::Compression::kNone
                           ? kShortestRun
                           : base::PageElements(outline_.compression);
  length = std::max(unit, length - length % unit);
  std::vector<ItemRun> runs;
  for (size_t item = 0; item < outline_.items.size(); ++item) {
    const int64_t size = outline_.items[item].layout().size();
    for (int64_t first = 0; first < size; first += length)
      runs.push_back({item, first, std::min(length, size - first)});
  }
  return runs;
}

absl::StatusOr<std::vector<Arithmetic::Term>> Merger::Read(const ItemRun& run) const {
  const NamedTensor& item = outline_.items[run.item];
  const auto bytes = [&](int64_t elements) {
    return item.encoding != nullptr ? base::EncodedBytes(item.encoding->format, elements)
                                    : elements * ElementBytes(item.tensor.dtype);
  };
  std::vector<Arithmetic::Term> terms;
  terms.reserve(given_.size());
  for (const HeldContribution& held : given_) {
    FANFOLD_ASSIGN_OR_RETURN(kernels::Buffer elements, held.Read(run.item, bytes(run.first),
                                                                 bytes(run.count), context_.pool));
    terms.push_back({std::move(elements), held.contribution.weight, ClipScale(held)});
  }
  return terms;
}

absl::Status Merger::Reduce(const ItemRun& run, std::optional<DType> dtype,
                            const kernels::Buffer& out) const {
  FANFOLD_ASSIGN_OR_RETURN(std::vector<Arithmetic::Term> terms, Read(run));
  const NamedTensor& item = outline_.items[run.item];
  if (item.encoding != nullptr)
    return Arithmetic::ReduceEncoded(outline_.op, item.encoding->format, run.count, terms, out,
                                     dtype);
  return context_.arithmetic.Reduce(outline_.op, item.tensor.dtype, run.count, std::move(terms),
                                    out, dtype);
}

absl::Status Merger::MergeByMedian(const ItemRun& run, const kernels::Tensor& out) const {
  FANFOLD_ASSIGN_OR_RETURN(std::vector<Arithmetic::Term> terms, Read(run));
  const NamedTensor& item = outline_.items[run.item];
  std::vector<Median::Term> values;
  for (Arithmetic::Term& term : terms) {
    if (item.encoding != nullptr) {
      FANFOLD_ASSIGN_OR_RETURN(kernels::Buffer decoded,
                               context_.pool.Allocate(run.count * sizeof(float)));
      base::Decode(item.encoding->format, term.elements.get(), run.count, DType::kFloat32,
                   decoded.get());
      term.elements = std::move(decoded);
    }
    values.push_back({term.elements.get(), term.scale});
  }
  median_->Compute(values, item.encoding != nullptr ? DType::kFloat32 : item.tensor.dtype, out);
  return absl::OkStatus();
}

absl::Status Merger::Merge(const ItemRun& run, DType dtype, const kernels::Buffer& out) const {
  return median_ ? MergeByMedian(run, {dtype, {run.count}, out}) : Reduce(run, dtype, out);
}

kernels::Buffer Merger::Recycle(size_t item, const kernels::Tensor& like) {
  std::vector<kernels::Buffer>& buffers = recyclable_[item];
  if (buffers.empty() || like.byte_count() != outline_.items[item].tensor.byte_count())
    return nullptr;
  kernels::Buffer buffer = std::move(buffers.back());
  buffers.pop_back();
  return buffer;
}

absl::Status Merger::ReduceInto(const Contribution& result) const {
  const std::vector<ItemRun> runs = Runs();
  return context_.executor.ParallelFor(runs.size(), [&](size_t i) {
    const ItemRun& run = runs[i];
    const NamedTensor& out = result.items[run.item];
    return Reduce(run, std::nullopt,
                  out.encoding != nullptr ? out.EncodedFrom(run.first)
                                          : FlatView(out.tensor, run.first, run.count).data);
  });
}

}  // namespace fanfold::server
