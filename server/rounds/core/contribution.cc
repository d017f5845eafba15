#include "server/rounds/core/contribution.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "kernels/core/plan.h"

namespace fanfold::server {
namespace {

constexpr std::array<std::string_view, 4> kReduceOpNames = {"sum", "mean", "min", "max"};

std::string_view OpName(ReduceOp op) { return kReduceOpNames[static_cast<size_t>(op)]; }

absl::Status CheckWeight(const Contribution& contribution) {
  const double weight = contribution.weight;
  if (!std::isfinite(weight) || weight < 0)
    return base::Invalid("the weight must be finite and not negative, not ", weight);
  if (weight == 1) return absl::OkStatus();
  if (contribution.op == ReduceOp::kMin || contribution.op == ReduceOp::kMax)
    return base::Invalid(OpName(contribution.op), " takes no weight, but ", weight, " was given");
  if (contribution.op == ReduceOp::kMean || (weight == std::trunc(weight) && weight < 0x1p63))
    return absl::OkStatus();
  for (const NamedTensor& item : contribution.items) {
    if (!IsFloat(item.layout().dtype))
      return base::Invalid("a sum of ", item.Describe(), " needs a whole weight, not ", weight);
  }
  return absl::OkStatus();
}

std::string DescribeOptimizer(const kernels::Node& optimizer) {
  std::string text = optimizer.op;
  for (const auto& [name, value] : optimizer.attributes) {
    absl::StrAppend(&text, " ", base::Quote(name), "=");
    if (const auto* number = std::get_if<double>(&value)) absl::StrAppend(&text, *number);
    if (const auto* flag = std::get_if<bool>(&value)) text += *flag ? "true" : "false";
    if (const auto* word = std::get_if<std::string>(&value)) text += base::Quote(*word);
  }
  return text;
}

std::string DescribeItem(const Contribution& contribution, size_t i) {
  return i < contribution.items.size() ? contribution.items[i].Describe() : "no such tensor";
}

}  // namespace

absl::StatusOr<ReduceOp> ParseReduceOp(std::string_view name) {
  const auto* found = std::ranges::find(
      kReduceOpNames, name.empty() ? "sum" : absl::AsciiStrToLower(std::string(name)));
  if (found == kReduceOpNames.end())
    return base::Invalid("unknown op ", base::Quote(name), "; use sum, mean, min or max");
  return static_cast<ReduceOp>(found - kReduceOpNames.begin());
}

int64_t Contribution::byte_count() const {
  int64_t bytes = 0;
  for (const NamedTensor& item : items) bytes = kernels::AddBytes(bytes, item.tensor.byte_count());
  return bytes;
}

absl::Status Contribution::Compress(base::Compression format) {
  if (kind != kAllReduce && kind != kStep)
    return base::Invalid(kind.name, " cannot be compressed; only all_reduce and step can");
  compression = format;
  for (NamedTensor& item : items) {
    if (!std::ranges::binary_search(average, item.name)) item.Compress(format);
  }
  return absl::OkStatus();
}

Contribution Contribution::Outline() const {
  Contribution outline = *this;
  for (NamedTensor& item : outline.items) item.tensor.data = nullptr;
  outline.source = nullptr;
  outline.sink = nullptr;
  return outline;
}

absl::Status CheckContribution(const Contribution& contribution, int world_size) {
  FANFOLD_RETURN_IF_ERROR(CheckWeight(contribution));
  if (contribution.byte_count() > kernels::kTooManyBytes / (4 * world_size))
    return absl::ResourceExhaustedError("the tensors are larger than any memory");
  return absl::OkStatus();
}

absl::Status CheckAgree(int rank, const Contribution& ours, int other_rank,
                        const Contribution& theirs) {
  const auto differ = [&](const auto& describe) {
    const std::string other =
        other_rank == rank ? "its earlier call in this round" : base::Cat("rank ", other_rank);
    return base::Invalid("rank ", rank, " gave ", describe(ours), ", but ", other, " gave ",
                         describe(theirs));
  };
  using C = const Contribution&;
  if (ours.kind != theirs.kind) return differ([](C c) { return c.kind.name; });
  if (ours.op != theirs.op) return differ([](C c) { return base::Cat("op ", OpName(c.op)); });
  if (ours.root != theirs.root) return differ([](C c) { return base::Cat("root ", c.root); });
  if (ours.compression != theirs.compression)
    return differ([](C c) { return base::Cat("compression ", CompressionName(c.compression)); });
  const auto [differing, other] =
      std::ranges::mismatch(ours.items, theirs.items, [](const auto& a, const auto& b) {
        return a.name == b.name && a.layout().dtype == b.layout().dtype &&
               a.layout().shape == b.layout().shape;
      });
  if (differing != ours.items.end() || other != theirs.items.end())
    return differ([i = differing - ours.items.begin()](C c) { return DescribeItem(c, i); });
  if (ours.average != theirs.average) {
    std::vector<std::string> disputed;
    std::ranges::set_symmetric_difference(ours.average, theirs.average,
                                          std::back_inserter(disputed));
    return differ([&](C c) {
      return base::Cat("an average ",
                       std::ranges::binary_search(c.average, disputed[0]) ? "with " : "without ",
                       base::Quote(disputed[0]));
    });
  }
  const bool same_optimizer =
      ours.optimizer.op == theirs.optimizer.op &&
      std::ranges::equal(
          ours.optimizer.attributes, theirs.optimizer.attributes,
          [](const auto& a, const auto& b) { return a.name == b.name && a.value == b.value; });
  return same_optimizer ? absl::OkStatus()
                        : differ([](C c) { return DescribeOptimizer(c.optimizer); });
}

std::string NameRanks(std::span<const int> ranks) {
  constexpr size_t kMostNamed = 64;
  const size_t named = std::min(ranks.size(), kMostNamed);
  std::string text;
  for (size_t i = 0; i < named; ++i)
    absl::StrAppend(&text, i == 0 ? "" : (i + 1 == ranks.size() ? " and " : ", "), "rank ",
                    ranks[i]);
  if (named < ranks.size()) absl::StrAppend(&text, " and ", ranks.size() - named, " more");
  return text;
}

}  // namespace fanfold::server
