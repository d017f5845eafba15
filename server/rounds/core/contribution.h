// What a worker brings to a round, and what it gets back. rounds.proto gives the meanings.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_CONTRIBUTION_H_
#define FANFOLD_SERVER_ROUNDS_CORE_CONTRIBUTION_H_

#include <array>
#include <span>
#include <string>
#include <vector>

#include "kernels/core/buffer_pool.h"
#include "kernels/core/program.h"
#include "server/metrics/metrics.h"
#include "server/transport/shm_pipe.h"

namespace fanfold::server {

// In the order of Contribution.Kind, from 1.
enum class RoundKind : uint8_t {
  kAllReduce,
  kBroadcast,
  kAllGather,
  kBarrier,
  kInit,
  kLatest,
  kStep
};
std::string_view KindName(RoundKind kind);

enum class ReduceOp : uint8_t { kSum, kMean, kMin, kMax };
absl::StatusOr<ReduceOp> ParseReduceOp(const std::string& name);

struct Bytes {
  Bytes Part(int64_t offset, int64_t length) const { return {{data, data.get() + offset}, length}; }

  kernels::Buffer data;
  int64_t size = 0;
};

struct NamedTensor {
  // Such as "float32[2,3] 'bias'".
  std::string Describe() const;

  std::string name;
  kernels::Tensor tensor;
};

struct Contribution {
  struct Item : NamedTensor {
    enum class Source : uint8_t {
      kNone,
      kHeld,     // `data` has this server's stripes, packed.
      kChunked,  // No `data` yet.
      kShared,   // `data` is the whole tensor, in the worker's memory.
      kRing,     // No `data`: see `ring`.
    };

    Source source = Source::kNone;
    kernels::Buffer destination;  // For all of a contribution's items, or none.
  };

  // Of the whole tensors. Saturates.
  int64_t byte_count() const;

  // What CheckAgree compares, and no memory.
  Contribution Outline() const;

  uint64_t tag = 0;
  RoundKind kind = RoundKind::kBarrier;
  uint64_t key = 0;
  ReduceOp op = ReduceOp::kSum;
  double weight = 1;
  int root = 0;
  std::vector<Item> items;
  std::shared_ptr<ShmPipe> ring;     // If set, it carries all items and their results.
  kernels::Node optimizer;           // Its op and attributes, the latter sorted.
  std::vector<std::string> average;  // Sorted, and each name once.
  uint64_t weights_epoch = 0;
  Clock::time_point deadline = Clock::time_point::max();
  std::shared_ptr<kernels::BufferPool::Reservation> header_memory;
};

// The checks that need no other contribution.
absl::Status CheckContribution(const Contribution& contribution, int world_size, bool elastic);

// INVALID_ARGUMENT, with both ranks and what each gave, unless the two can share a round.
absl::Status CheckAgree(int rank, const Contribution& ours, int other_rank,
                        const Contribution& theirs);

// Such as "rank 2" or "rank 2, rank 3 and rank 5". A long list is cut short.
std::string NameRanks(std::span<const int> ranks);

// One result, shared by the workers who get it.
struct RoundOutput {
  enum class Delivery : uint8_t {
    kWhole,     // In `pieces`.
    kStreamed,  // In chunks that follow.
    kShared,    // At the worker's destinations, or through its ring.
  };

  struct Item : NamedTensor {
    std::vector<Bytes> pieces;
  };

  void AddWhole(std::string name, const kernels::Tensor& tensor) {
    items.push_back(
        {{std::move(name), {tensor.dtype, tensor.shape}}, {{tensor.data, tensor.byte_count()}}});
  }

  // Of the pieces.
  int64_t byte_count() const {
    int64_t bytes = 0;
    for (const Item& item : items) {
      for (const Bytes& piece : item.pieces) bytes += piece.size;
    }
    return bytes;
  }

  std::vector<Item> items;
  std::vector<int> contributors;
  uint64_t step = 0;
  std::string warning;  // For the worker's user, unless it is empty.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_CONTRIBUTION_H_
