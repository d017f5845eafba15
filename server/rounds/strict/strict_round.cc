#include "server/rounds/strict/strict_round.h"

#include <algorithm>

#include "base/status.h"

namespace fanfold::server {

StrictRound::StrictRound(const Collective& collective, std::vector<int> ranks, uint64_t key,
                         const JobConfig& config, JobContext& context)
    : collective_(collective),
      config_(config),
      context_(context),
      key_(key),
      opened_(context.timer.now()),
      roster_(collective, std::move(ranks)) {}

absl::Status StrictRound::Add(Contribution contribution, std::function<void()> on_progress) {
  const std::shared_ptr<SliceSource> source = contribution.source;
  FANFOLD_RETURN_IF_ERROR(roster_.Add(std::move(contribution)));
  const auto allocate = [&pool = context_.pool](const Slice& stripe) -> absl::StatusOr<Bytes> {
    FANFOLD_ASSIGN_OR_RETURN(kernels::Buffer memory, pool.Allocate(stripe.length));
    return Bytes{std::move(memory), stripe.length};
  };
  source->Open({allocate, std::move(on_progress)});
  return absl::OkStatus();
}

void StrictRound::Start() {
  progress_.resize(roster_.ranks().size());
  for (const int rank : roster_.ranks()) {
    const Contribution& own = roster_.of(rank);
    const auto& [given, received] = own.parts;
    for (size_t i = 0; i < given.size(); ++i)
      parts_[given[i]].givers.push_back({&own, i * own.GivenPart(i).size()});
    for (size_t i = 0; i < received.size(); ++i)
      parts_[received[i]].receivers.push_back({&own, i * own.ExpectedPart(i).size()});
  }
  for (auto& [number, part] : parts_) {
    const auto& [giver, first_item] = part.givers.front();
    std::vector<base::TensorStripes> stripes = config_.StripesOf(
        std::span(giver->items).subspan(first_item, giver->GivenPart(0).size()), number);
    const int64_t result_bytes = TotalBytes(stripes) * collective_.result_rows(config_.world_size);
    if (result_bytes == 0) continue;
    part.cursor = SliceCursor(std::move(stripes));
    ++unfinished_parts_;
    for (const PartEnds::End& end : part.givers) ProgressOf(end).to_give.push_back(&part);
    for (const PartEnds::End& end : part.receivers) {
      ProgressOf(end).to_receive.push_back(&part);
      ProgressOf(end).uncommitted_bytes += result_bytes;
    }
  }
  for (RankProgress& progress : progress_) {
    std::ranges::reverse(progress.to_give);
    std::ranges::reverse(progress.to_receive);
  }
}

StrictRound::RankProgress& StrictRound::ProgressOf(const PartEnds::End& end) {
  return progress_[roster_.IndexOf(end.contribution->rank)];
}

const PartEnds::End& StrictRound::GiverIn(const Part& part, int rank) const {
  return part.givers.size() == 1 ? part.givers[0] : part.givers[roster_.IndexOf(rank)];
}

int64_t StrictRound::ReadyBytes(const Part& part, const PartEnds::End& giver) const {
  const Slice next = giver.Own(part.cursor.Peek());
  const int64_t arrived = giver.contribution->source->ArrivedBytes(next);
  return arrived == next.length ? arrived : arrived - arrived % collective_.slice_step_bytes();
}

bool StrictRound::WaitsFor(int rank) const {
  if (!started()) return false;
  const std::vector<Part*>& to_give = progress_[roster_.IndexOf(rank)].to_give;
  if (!to_give.empty() && ReadyBytes(*to_give.back(), GiverIn(*to_give.back(), rank)) == 0)
    return true;
  SliceSink& sink = *roster_.of(rank).sink;
  return sink.room_bytes() <= 0 || sink.holds_pieces();
}

bool StrictRound::IsCutOff(int rank) const {
  if (!started()) return false;
  const Contribution& own = roster_.of(rank);
  const std::vector<Part*>& to_give = progress_[roster_.IndexOf(rank)].to_give;
  if (own.sink->IsCutOff()) return true;
  if (to_give.empty()) return false;
  const Part& part = *to_give.back();
  return own.source->IsCutOff(GiverIn(part, rank).Own(part.cursor.Peek()));
}

StrictRound::Batch StrictRound::TakeBatch(int64_t max_bytes) {
  started() ? DrainSinks() : Start();
  for (RankProgress& progress : progress_) progress.promised_bytes = 0;
  Batch batch;
  // Each pass takes a slice of every part that can move, so that they all advance together.
  for (int64_t taken = 0, before = -1; before < taken && taken < max_bytes;) {
    before = taken;
    for (size_t i = 0; i < progress_.size() && taken < max_bytes; ++i) {
      if (progress_[i].to_give.empty()) continue;
      Part& part = *progress_[i].to_give.back();
      if (part.givers[0].contribution->rank == roster_.ranks()[i]) taken += TakeSlice(part, batch);
    }
  }
  return batch;
}

int64_t StrictRound::TakeSlice(Part& part, Batch& batch) {
  int64_t length = base::kStripeBytes;
  for (const PartEnds::End& giver : part.givers) {
    if (ProgressOf(giver).to_give.back() != &part) return 0;
    length = std::min(length, ReadyBytes(part, giver));
    if (length == 0) return 0;
  }
  for (const PartEnds::End& receiver : part.receivers) {
    const RankProgress& progress = ProgressOf(receiver);
    if (progress.to_receive.back() != &part ||
        progress.promised_bytes >= receiver.contribution->sink->room_bytes())
      return 0;
  }
  batch.emplace_back(part.cursor.Take(length), part, context_);
  for (const PartEnds::End& receiver : part.receivers)
    ProgressOf(receiver).promised_bytes += length * collective_.result_rows(config_.world_size);
  if (part.cursor.done()) {
    for (const PartEnds::End& giver : part.givers) ProgressOf(giver).to_give.pop_back();
    for (const PartEnds::End& receiver : part.receivers) ProgressOf(receiver).to_receive.pop_back();
    --unfinished_parts_;
  }
  return length * std::ssize(part.givers);
}

absl::Status StrictRound::Route(SliceRouter& router) const {
  absl::Status status = collective_.Route(router);
  router.DropInputs();
  return status;
}

// Without parts, every rank has the same output.
void StrictRound::OpenSinks() {
  if (std::exchange(sinks_open_, true)) return;
  std::shared_ptr<const RoundOutput> output;
  for (size_t i = 0; i < progress_.size(); ++i) {
    const Contribution& own = roster_.of(roster_.ranks()[i]);
    if (output == nullptr || collective_.has_parts()) {
      output = std::make_shared<const RoundOutput>(
          RoundOutput{collective_.Results(own, config_.world_size), roster_.ranks()});
    }
    own.sink->Open(output, progress_[i].uncommitted_bytes);
  }
}

void StrictRound::Deliver(const Batch& batch) {
  OpenSinks();
  for (const SliceRouter& router : batch) {
    for (const PartEnds::End& giver : router.ends().givers)
      giver.contribution->source->Release(router.SliceOf(giver));
    for (const PartEnds::End& receiver : router.ends().receivers) {
      RankProgress& progress = ProgressOf(receiver);
      const size_t item = router.SliceOf(receiver).item;
      for (const Bytes& piece : router.pieces()) {
        progress.uncommitted_bytes -= piece.size;
        if (progress.uncommitted_bytes == 0) {
          progress.last_piece = {item, piece};
        } else {
          receiver.contribution->sink->Commit(item, piece);
        }
      }
    }
  }
}

void StrictRound::DrainSinks() {
  for (const int rank : roster_.ranks()) roster_.of(rank).sink->Drain();
}

bool StrictRound::Finish() {
  if (!all_taken()) return false;
  OpenSinks();
  for (size_t i = 0; i < progress_.size(); ++i) {
    if (const auto last = std::exchange(progress_[i].last_piece, std::nullopt))
      roster_.of(roster_.ranks()[i]).sink->Commit(last->first, last->second);
  }
  DrainSinks();
  const auto holds_pieces = [this](int rank) { return roster_.of(rank).sink->holds_pieces(); };
  if (std::ranges::any_of(roster_.ranks(), holds_pieces)) return false;
  for (const int rank : roster_.ranks()) roster_.of(rank).sink->Close();
  return true;
}

}  // namespace fanfold::server
