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

SliceRouter::SliceRouter(const Slice& slice, const PartEnds& ends, JobContext& context)
    : slice_(slice), ends_(&ends), context_(&context) {
  inputs_.reserve(ends.givers.size());
  for (const PartEnds::End& end : ends.givers)
    inputs_.push_back(end.contribution->source->Take(SliceOf(end)));
}

absl::Status SliceRouter::Forward(int from, int64_t offset) {
  const Bytes& input = inputs_[from];
  WriteInPlace(offset, input);
  Bytes& piece = pieces_.emplace_back(Bytes{nullptr, input.size});
  if (!AnySink(/*in_place=*/false)) return absl::OkStatus();
  if (!giver(from).source->IsBorrowed(SliceOf(ends_->givers[from]).item)) {
    piece.data = input.data;
    return absl::OkStatus();
  }
  // The input's owner may change it before the other ranks have read their queues.
  FANFOLD_ASSIGN_OR_RETURN(piece.data, context_->pool.Allocate(input.size));
  std::memcpy(piece.data.get(), input.data.get(), input.size);
  return absl::OkStatus();
}

absl::Status SliceRouter::Compute(BlockFunction function) {
  const int64_t length = slice_.length;
  const int64_t block = AnySink(/*in_place=*/true) ? std::min(length, kBlockBytes) : length;
  // If no sink queues the result, all blocks use the same memory.
  const bool queued = AnySink(/*in_place=*/false);
  FANFOLD_ASSIGN_OR_RETURN(const kernels::Buffer result,
                           context_->pool.Allocate(queued ? length : block));
  for (int64_t start = 0; start < length; start += block) {
    const Bytes out = Bytes{result}.Subrange(queued ? start : 0, std::min(block, length - start));
    FANFOLD_RETURN_IF_ERROR(function(start, out));
    WriteInPlace(slice_.offset + start, out);
  }
  pieces_.push_back({queued ? result : nullptr, length});
  return absl::OkStatus();
}

bool SliceRouter::AnySink(bool in_place) const {
  return std::ranges::any_of(ends_->receivers, [&](const PartEnds::End& receiver) {
    return receiver.contribution->sink->in_place() == in_place;
  });
}

void SliceRouter::WriteInPlace(int64_t offset, const Bytes& bytes) const {
  for (const PartEnds::End& receiver : ends_->receivers) {
    SliceSink& sink = *receiver.contribution->sink;
    if (sink.in_place()) sink.Write(SliceOf(receiver), offset, bytes);
  }
}

}  // namespace fanfold::server
