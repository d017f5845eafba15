#include "server/rounds/elastic/elastic_round.h"

#include <set>

#include "base/status.h"
#include "base/units.h"
#include "server/rounds/elastic/merger.h"
#include "server/rounds/weights/ties.h"

namespace fanfold::server {

absl::Status CheckElasticContribution(const Contribution& contribution) {
  const RoundKind kind = contribution.kind;
  if (kind != kAllReduce && kind != kInit && kind != kLatest && kind != kStep)
    return base::Invalid(kind.name, " needs a strict job; join without min_workers");
  if (kind == kLatest && !contribution.items.empty())
    return base::Invalid("latest takes no tensors");
  if (kind == kInit && contribution.items.empty()) return base::Invalid("init needs a tensor");
  std::set<std::string_view> names;
  for (const NamedTensor& item : contribution.items) {
    if (!names.insert(item.name).second)
      return base::Invalid("two tensors are named ", base::Quote(item.name));
  }
  return absl::OkStatus();
}

absl::StatusOr<ElasticRound> ElasticRound::Open(const Contribution& first,
                                                const Footprint& footprint, JobContext& context) {
  ElasticRound round;
  round.opened = context.timer.now();
  round.footprint = footprint;
  round.first_ = first.Outline();
  if (first.kind == kStep) {
    FANFOLD_RETURN_IF_ERROR(footprint.CheckRoom(context.pool));
    return round;
  }
  round.result_ = round.first_;
  FANFOLD_RETURN_IF_ERROR(
      base::Annotate(AllocateItems(round.result_, context.pool),
                     base::Cat("a round of ", base::FormatBytes(first.byte_count()))));
  return round;
}

HoldLimits ElasticRound::hold_limits() const {
  // An all-reduce needs a little room to read spilled contributions into.
  constexpr int64_t kScratchBytes = 8 << 20;
  if (first_.kind != kStep) return {std::min(kScratchBytes, first_.byte_count())};
  const bool encoded = first_.compression != base::Compression::kNone;
  return {footprint.headroom(), encoded ? 0 : footprint.renewed};
}

int64_t ElasticRound::held_bytes() const {
  int64_t bytes = result_.byte_count();
  for (const auto& [rank, held] : whole_) bytes += held.file == nullptr ? first_.byte_count() : 0;
  return bytes;
}

std::optional<int> ElasticRound::RankOf(Contributor worker) const {
  if (worker.worker_id == 0) {
    const bool counted = has(worker.rank) || std::ranges::count(contributors, worker.rank) > 0;
    return counted ? std::optional(worker.rank) : std::nullopt;
  }
  const auto found = ranks_.find(worker.worker_id);
  return found != ranks_.end() ? std::optional(found->second) : std::nullopt;
}

void ElasticRound::Add(Contributor from, HeldContribution&& whole) {
  if (counts(from) || has(from.rank)) return;
  whole_.emplace(from.rank, std::move(whole));
  if (from.worker_id != 0) ranks_[from.worker_id] = from.rank;
}

std::optional<int> ElasticRound::MoveToCurrentRank(Contributor worker) {
  const std::optional<int> former = RankOf(worker);
  if (closed || !former || has(worker.rank)) return std::nullopt;
  whole_.emplace(worker.rank, std::move(whole_.extract(*former).mapped()));
  ranks_[worker.worker_id] = worker.rank;
  return former;
}

std::function<absl::StatusOr<RoundOutput>()> ElasticRound::Close(JobContext& context,
                                                                 Fragments& fragments) {
  using Outcome = JobReport::PastRound::Outcome;
  closed = true;
  closed_at = context.timer.now();
  first_arrival = Clock::time_point::max();
  for (const auto& [rank, held] : whole_) first_arrival = std::min(first_arrival, held.arrival);
  std::map<int, uint64_t> worker_ids;
  for (const auto& [worker_id, rank] : ranks_) worker_ids[rank] = worker_id;
  std::vector<Counted> counted;
  std::vector<HeldContribution> given;
  for (auto& [rank, held] : std::exchange(whole_, {})) {
    contributors.push_back(rank);
    tags_[rank] = held.contribution.tag;
    counted.push_back({rank, worker_ids[rank], held.contribution.tag});
    entries.push_back({rank, ClipScale(held) < 1 ? Outcome::kClipped : Outcome::kCounted,
                       held.arrival - first_arrival, held.norm});
    given.push_back(std::move(held));
  }
  return [&context, &fragments, ranks = contributors, counted = std::move(counted),
          outline = first_, given = std::move(given),
          result = std::exchange(result_, {})]() mutable -> absl::StatusOr<RoundOutput> {
    Merger merger(outline, std::move(given), context);
    RoundOutput output;
    if (outline.kind == kStep) {
      FANFOLD_ASSIGN_OR_RETURN(output, fragments.Step(outline, merger, counted));
    } else {
      FANFOLD_RETURN_IF_ERROR(merger.ReduceInto(result));
      output.items = std::move(result.items);
      output.ties = FindTies(output.items);
    }
    output.contributors = std::move(ranks);
    return output;
  };
}

std::shared_ptr<const RoundOutput> ElasticRound::OutputFor(
    Contributor worker, uint64_t held_version, std::shared_ptr<const RoundOutput> output) const {
  if (first_.compression == base::Compression::kNone) return output;
  auto own = std::make_shared<RoundOutput>(*output);
  std::vector<NamedTensor> differences = std::exchange(own->differences, {});
  if (held_version != 0 && held_version == output->start_version)
    own->items = std::move(differences);
  if (const std::optional<int> rank = RankOf(worker)) own->counted_tag = tags_.at(*rank);
  return own;
}

}  // namespace fanfold::server
