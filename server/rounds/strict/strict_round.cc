#include "server/rounds/strict/strict_round.h"

#include <algorithm>
#include <numeric>

#include "base/status.h"

namespace fanfold::server {

StrictRound::StrictRound(const Collective& collective, const Contribution& first,
                         const JobConfig& config, JobContext& context)
    : collective_(collective),
      context_(context),
      opened_(context.timer.now()),
      contributions_(config.world_size) {
  std::vector<base::TensorStripes> tensors = config.StripesOf(first.items);
  input_bytes_ = TotalBytes(tensors);
  cursor_ = SliceCursor(std::move(tensors));
}

absl::Status StrictRound::Add(int rank, Contribution contribution,
                              std::function<void()> on_progress) {
  if (arrived_ == 0) {
    first_rank_ = rank;
  } else {
    FANFOLD_RETURN_IF_ERROR(
        collective_.ValidatePair(rank, contribution, first_rank_, of(first_rank_)));
  }
  const auto allocate = [&pool = context_.pool](const Slice& stripe) -> absl::StatusOr<Bytes> {
    FANFOLD_ASSIGN_OR_RETURN(kernels::Buffer memory, pool.Allocate(stripe.length));
    return Bytes{std::move(memory), stripe.length};
  };
  contribution.source->Open({allocate, std::move(on_progress)});
  contributions_[rank] = std::move(contribution);
  ++arrived_;
  return absl::OkStatus();
}

int64_t StrictRound::ReadyBytes(int rank, const Slice& next) const {
  const int64_t arrived = of(rank).source->ArrivedBytes(next);
  return arrived == next.length ? arrived : arrived - arrived % collective_.slice_step_bytes();
}

bool StrictRound::WaitsFor(int rank) const {
  return !all_taken() &&
         (ReadyBytes(rank, cursor_.Peek()) == 0 || of(rank).sink->room_bytes() <= 0);
}

bool StrictRound::IsCutOff(int rank) const {
  return !all_taken() && of(rank).source->IsCutOff(cursor_.Peek());
}

StrictRound::Batch StrictRound::TakeBatch(int64_t max_bytes) {
  Batch batch;
  for (int64_t taken = 0; !all_taken() && taken < max_bytes;) {
    const Slice next = cursor_.Peek();
    int64_t length = next.length;
    for (int rank = 0; rank < world_size(); ++rank) {
      length = std::min(length, ReadyBytes(rank, next));
      const int64_t promised = collective_.ResultBytes(of(rank), taken, rank, world_size());
      if (length == 0 || promised >= of(rank).sink->room_bytes()) return batch;
    }
    batch.emplace_back(cursor_.Take(length), contributions_, context_);
    taken += length;
  }
  return batch;
}

absl::Status StrictRound::Route(SliceRouter& router) const {
  absl::Status status = collective_.Route(router);
  router.DropInputs();
  return status;
}

kernels::Shape StrictRound::ResultShape(int rank, size_t item) const {
  return collective_.ResultShape(of(rank), item, rank, world_size());
}

std::shared_ptr<const RoundOutput> StrictRound::MakeOutput(int rank) const {
  auto output = std::make_shared<RoundOutput>();
  for (size_t i = 0; i < of(rank).items.size(); ++i) {
    const auto& [name, input, encoding] = of(rank).items[i];
    output->items.push_back({name, {input.dtype, ResultShape(rank, i)}, encoding});
  }
  output->contributors.resize(world_size());
  std::iota(output->contributors.begin(), output->contributors.end(), 0);
  return output;
}

// A rank uses the previous rank's output unless a shape differs.
void StrictRound::OpenSinks() {
  std::shared_ptr<const RoundOutput> output = MakeOutput(0);
  for (int rank = 0; rank < world_size(); ++rank) {
    for (size_t i = 0; rank > 0 && i < output->items.size(); ++i) {
      if (ResultShape(rank, i) == output->items[i].tensor.shape) continue;
      output = MakeOutput(rank);
      break;
    }
    of(rank).sink->Open(output,
                        collective_.ResultBytes(of(rank), input_bytes_, rank, world_size()));
  }
}

void StrictRound::Deliver(const Batch& batch) {
  if (!std::exchange(sinks_open_, true)) OpenSinks();
  for (int rank = 0; rank < world_size(); ++rank) {
    const Contribution& contribution = of(rank);
    for (const SliceRouter& router : batch) {
      contribution.source->Release(router.slice());
      for (const SliceRouter::Piece& piece : router.pieces()) {
        if (piece.IsFor(rank)) contribution.sink->Commit(router.slice().item, piece.bytes);
      }
    }
    if (all_taken()) contribution.sink->Close();
  }
}

}  // namespace fanfold::server
