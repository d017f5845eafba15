#include "server/rounds/collectives/slice_router.h"

#include <algorithm>
#include <cstring>

#include "base/status.h"

namespace fanfold::server {
namespace {

// A result that is written in place most often replaces the input itself. With blocks of this size,
// the write finds the input's lines still in the core's cache.
constexpr int64_t kBlockBytes = 64 << 10;

// Neither a slice nor a block may cut a page of a compressed tensor.
static_assert(kBlockBytes % base::kPageBytes == 0 &&
              base::kStripeStepBytes % base::kPageBytes == 0);

}  // namespace

SliceRouter::SliceRouter(const Slice& slice, std::span<const Contribution> contributions,
                         JobContext& context)
    : slice_(slice), contributions_(contributions), context_(&context) {
  inputs_.reserve(contributions.size());
  for (const Contribution& contribution : contributions)
    inputs_.push_back(contribution.source->Take(slice));
}

absl::Status SliceRouter::Forward(int from, int to, int64_t offset) {
  const Bytes& input = inputs_[from];
  WriteInPlace(to, offset, input);
  Bytes& piece = pieces_.emplace_back(Piece{to, {nullptr, input.size}}).bytes;
  if (!AnySink(to, /*in_place=*/false)) return absl::OkStatus();
  if (!contributions_[from].source->IsBorrowed(slice_.item)) {
    piece.data = input.data;
    return absl::OkStatus();
  }
  // The input's owner may change it before the other ranks have read their queues.
  FANFOLD_ASSIGN_OR_RETURN(piece.data, context_->pool.Allocate(input.size));
  std::memcpy(piece.data.get(), input.data.get(), input.size);
  return absl::OkStatus();
}

absl::Status SliceRouter::Compute(int to, int64_t offset, BlockFunction function) {
  const int64_t length = slice_.length;
  const int64_t block = AnySink(to, /*in_place=*/true) ? std::min(length, kBlockBytes) : length;
  // If no sink queues the result, all blocks use the same memory.
  const bool queued = AnySink(to, /*in_place=*/false);
  FANFOLD_ASSIGN_OR_RETURN(const kernels::Buffer result,
                           context_->pool.Allocate(queued ? length : block));
  for (int64_t start = 0; start < length; start += block) {
    const Bytes out = Bytes{result}.Subrange(queued ? start : 0, std::min(block, length - start));
    FANFOLD_RETURN_IF_ERROR(function(start, out));
    WriteInPlace(to, offset + start, out);
  }
  pieces_.push_back({to, {queued ? result : nullptr, length}});
  return absl::OkStatus();
}

std::span<const Contribution> SliceRouter::Receivers(int to) const {
  return to == kEveryRank ? contributions_ : contributions_.subspan(to, 1);
}

bool SliceRouter::AnySink(int to, bool in_place) const {
  return std::ranges::any_of(Receivers(to), [&](const Contribution& receiver) {
    return receiver.sink->in_place() == in_place;
  });
}

void SliceRouter::WriteInPlace(int to, int64_t offset, const Bytes& bytes) const {
  for (const Contribution& receiver : Receivers(to)) {
    if (receiver.sink->in_place()) receiver.sink->Write(slice_, offset, bytes);
  }
}

}  // namespace fanfold::server
