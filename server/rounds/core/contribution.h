// What one worker brings to one round. Contribution in rounds.proto gives the meanings.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_CONTRIBUTION_H_
#define FANFOLD_SERVER_ROUNDS_CORE_CONTRIBUTION_H_

#include <compare>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/parts.h"
#include "kernels/core/buffer_pool.h"
#include "kernels/core/program.h"
#include "server/metrics/metrics.h"
#include "server/rounds/core/slice_sink.h"
#include "server/rounds/core/slice_source.h"

namespace fanfold::server {

// A value of Contribution.Kind. Each collective has its own; these are the ones that the jobs name.
struct RoundKind {
  bool operator==(const RoundKind& other) const { return number == other.number; }
  auto operator<=>(const RoundKind& other) const { return number <=> other.number; }

  int number = 0;
  std::string_view name;
};
inline constexpr RoundKind kAllReduce{1, "all_reduce"};
inline constexpr RoundKind kInit{5, "init"};
inline constexpr RoundKind kLatest{6, "latest"};
inline constexpr RoundKind kStep{7, "step"};
inline constexpr RoundKind kSend{14, "send"};
inline constexpr RoundKind kRecv{15, "recv"};

enum class ReduceOp : uint8_t { kSum, kMean, kMin, kMax, kProduct, kAnd, kOr, kXor };
absl::StatusOr<ReduceOp> ParseReduceOp(std::string_view name);
inline bool IsBitwise(ReduceOp op) { return op >= ReduceOp::kAnd; }

// Where a server stands in a worker's list.
struct ServerPosition {
  bool operator==(const ServerPosition&) const = default;

  int64_t index = 0, count = 1;
};

struct Contribution {
  // The size of the whole tensors, on all servers. It saturates.
  int64_t byte_count() const;

  // Sets `compression`, and makes the items that it applies to encoded ones. Only an all-reduce or
  // a step may have one.
  absl::Status Compress(base::Compression format);

  // A copy that CheckAgree can compare, with no tensor data, ties, source or sink.
  Contribution Outline() const;

  bool point_to_point() const { return kind == kSend || kind == kRecv; }

  // The tensors of parts.given[i], and those of parts.received[i] if the worker has said what it
  // expects.
  std::span<const NamedTensor> GivenPart(size_t i) const;
  std::span<const NamedTensor> ExpectedPart(size_t i) const;

  uint64_t tag = 0;
  RoundKind kind;
  uint64_t key = 0;
  ReduceOp op = ReduceOp::kSum;
  double weight = 1;
  int root = 0;
  base::Compression compression = base::Compression::kNone;

  // The tensors have no data, until an elastic job has received them from the source.
  std::vector<NamedTensor> items;
  std::shared_ptr<SliceSource> source;
  std::shared_ptr<SliceSink> sink;

  int rank = 0;  // The worker's, when it sent the contribution.
  base::Parts parts;
  std::vector<NamedTensor> expected;
  bool probe = false;
  std::optional<int> peer;
  uint64_t match = 0;
  std::string tree;
  std::vector<uint32_t> ties;
  bool takes_ties = false;

  kernels::Node optimizer;           // Its attributes are sorted by name.
  std::vector<std::string> average;  // Sorted, with each name once.
  uint64_t weights_epoch = 0, held_version = 0;
  std::string fragment;
  ServerPosition position;
  bool needs_same_model = false;
  bool may_delete = true;  // False if the sender has a worker's token.
  std::optional<uint64_t> unless_at_step;
  std::optional<double> clip_norm;
  bool median = false;
  Clock::time_point deadline = Clock::time_point::max();

  // Counts the names and shapes against the memory limit.
  std::shared_ptr<kernels::BufferPool::Reservation> header_memory;
};

// The checks of op, weight, ties and size, which every kind of round needs.
absl::Status CheckContribution(const Contribution& contribution, int world_size);

// INVALID_ARGUMENT, with both ranks and what each gave, unless the two have the same kind,
// arguments, names, dtypes and shapes.
absl::Status CheckAgree(int rank, const Contribution& ours, int other_rank,
                        const Contribution& theirs);

// The two halves of CheckAgree: all but the tensors, and the tensors.
absl::Status CheckSameArguments(int rank, const Contribution& ours, int other_rank,
                                const Contribution& theirs);

// Tensors that a rank gives, or expects to receive.
struct RankTensors {
  int rank = 0;
  std::span<const NamedTensor> items;
  bool expected = false;
};
absl::Status CheckSameTensors(const RankTensors& ours, const RankTensors& theirs,
                              bool shapes_may_differ = false);

// Such as "rank 2" or "rank 2, rank 3 and rank 5". A long list is cut short.
std::string NameRanks(std::span<const int> ranks);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_CONTRIBUTION_H_
