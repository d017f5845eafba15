#include "server/rounds/core/contribution.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "kernels/core/plan.h"

namespace fanfold::server {
namespace {

constexpr std::array<std::string_view, 8> kReduceOpNames = {"sum",     "mean", "min", "max",
                                                            "product", "and",  "or",  "xor"};

std::string_view OpName(ReduceOp op) { return kReduceOpNames[static_cast<size_t>(op)]; }

absl::Status CheckWeight(const Contribution& contribution) {
  const double weight = contribution.weight;
  if (!std::isfinite(weight) || weight < 0)
    return base::Invalid("the weight must be finite and not negative, not ", weight);
  if (weight == 1) return absl::OkStatus();
  if (contribution.op != ReduceOp::kSum && contribution.op != ReduceOp::kMean)
    return base::Invalid(OpName(contribution.op), " takes no weight, but ", weight, " was given");
  if (contribution.op == ReduceOp::kMean || (weight == std::trunc(weight) && weight < 0x1p63))
    return absl::OkStatus();
  for (const NamedTensor& item : contribution.items) {
    if (!IsFloat(item.layout().dtype))
      return base::Invalid("a sum of ", item.Describe(), " needs a whole weight, not ", weight);
  }
  return absl::OkStatus();
}

absl::Status CheckOp(const Contribution& contribution) {
  if (contribution.op == ReduceOp::kProduct && contribution.compression != base::Compression::kNone)
    return base::Invalid("a product cannot be compressed");
  if (!IsBitwise(contribution.op)) return absl::OkStatus();
  for (const NamedTensor& item : contribution.items) {
    if (IsFloat(item.layout().dtype))
      return base::Invalid("the op ", OpName(contribution.op), " takes integers and bools, not ",
                           item.Describe());
  }
  return absl::OkStatus();
}

absl::Status CheckTies(const Contribution& contribution) {
  const std::vector<uint32_t>& ties = contribution.ties;
  if (ties.empty()) return absl::OkStatus();
  const std::vector<NamedTensor>& items = contribution.items;
  bool valid = !contribution.parts.given.empty() && ties.size() == contribution.GivenPart(0).size();
  for (size_t i = 0; valid && i < ties.size(); ++i)
    valid = ties[i] <= i && ties[ties[i]] == ties[i] && items[i].HasLayoutOf(items[ties[i]]);
  if (valid) return absl::OkStatus();
  return base::Invalid(
      "ties must give each tensor of a part the index of the first one with its elements, which "
      "has its dtype, shape and compression");
}

int64_t ByteCount(std::span<const NamedTensor> items) {
  int64_t bytes = 0;
  for (const NamedTensor& item : items) bytes = kernels::AddBytes(bytes, item.tensor.byte_count());
  return bytes;
}

std::span<const NamedTensor> PartOf(std::span<const NamedTensor> items, size_t parts, size_t i) {
  return items.subspan(items.size() / parts * i, items.size() / parts);
}

std::string NameOther(int rank, int other_rank) {
  return other_rank == rank ? "its earlier call in this round" : base::Cat("rank ", other_rank);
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

// Such as "gave float32[2] 'bias'".
std::string DescribeItem(const RankTensors& tensors, size_t i) {
  return base::Cat(tensors.expected ? "expects " : "gave ",
                   i < tensors.items.size() ? tensors.items[i].Describe() : "no such tensor");
}

}  // namespace

absl::StatusOr<ReduceOp> ParseReduceOp(std::string_view name) {
  const auto* found = std::ranges::find(
      kReduceOpNames, name.empty() ? "sum" : absl::AsciiStrToLower(std::string(name)));
  if (found == kReduceOpNames.end())
    return base::Invalid("unknown op ", base::Quote(name),
                         "; use sum, mean, min, max, product, and, or or xor");
  return static_cast<ReduceOp>(found - kReduceOpNames.begin());
}

int64_t Contribution::byte_count() const { return ByteCount(items); }

std::span<const NamedTensor> Contribution::GivenPart(size_t i) const {
  return PartOf(items, parts.given.size(), i);
}

std::span<const NamedTensor> Contribution::ExpectedPart(size_t i) const {
  return PartOf(expected, parts.received.size(), i);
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
  outline.ties.clear();
  outline.source = nullptr;
  outline.sink = nullptr;
  return outline;
}

absl::Status CheckContribution(const Contribution& contribution, int world_size) {
  FANFOLD_RETURN_IF_ERROR(CheckOp(contribution));
  FANFOLD_RETURN_IF_ERROR(CheckTies(contribution));
  FANFOLD_RETURN_IF_ERROR(CheckWeight(contribution));
  if (std::max(contribution.byte_count(), ByteCount(contribution.expected)) >
      kernels::kTooManyBytes / (4 * world_size))
    return absl::ResourceExhaustedError("the tensors are larger than any memory");
  return absl::OkStatus();
}

absl::Status CheckAgree(int rank, const Contribution& ours, int other_rank,
                        const Contribution& theirs) {
  FANFOLD_RETURN_IF_ERROR(CheckSameArguments(rank, ours, other_rank, theirs));
  return CheckSameTensors({rank, ours.items}, {other_rank, theirs.items});
}

absl::Status CheckSameTensors(const RankTensors& ours, const RankTensors& theirs,
                              bool shapes_may_differ) {
  const auto [differing, other] =
      std::ranges::mismatch(ours.items, theirs.items, [&](const auto& a, const auto& b) {
        return a.name == b.name && a.layout().dtype == b.layout().dtype &&
               (shapes_may_differ || a.layout().shape == b.layout().shape);
      });
  if (differing == ours.items.end() && other == theirs.items.end()) return absl::OkStatus();
  const size_t i = differing - ours.items.begin();
  const bool one_call =
      (ours.expected != theirs.expected || shapes_may_differ) && ours.rank == theirs.rank;
  return base::Invalid("rank ", ours.rank, " ", DescribeItem(ours, i), ", but ",
                       one_call ? "it" : NameOther(ours.rank, theirs.rank), " ",
                       DescribeItem(theirs, i));
}

absl::Status CheckSameArguments(int rank, const Contribution& ours, int other_rank,
                                const Contribution& theirs) {
  const auto differ = [&](const auto& describe) {
    return base::Invalid("rank ", rank, " gave ", describe(ours), ", but ",
                         NameOther(rank, other_rank), " gave ", describe(theirs));
  };
  using C = const Contribution&;
  if (ours.kind != theirs.kind) return differ([](C c) { return c.kind.name; });
  if (ours.op != theirs.op) return differ([](C c) { return base::Cat("op ", OpName(c.op)); });
  if (ours.root != theirs.root) return differ([](C c) { return base::Cat("root ", c.root); });
  if (ours.compression != theirs.compression)
    return differ([](C c) { return base::Cat("compression ", CompressionName(c.compression)); });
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
  if (ours.median != theirs.median)
    return differ([](C c) { return c.median ? "merge median" : "merge mean"; });
  if (ours.clip_norm != theirs.clip_norm) {
    return differ(
        [](C c) { return c.clip_norm ? base::Cat("clip_norm ", *c.clip_norm) : "no clip_norm"; });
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
