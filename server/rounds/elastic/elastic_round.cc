#include "server/rounds/elastic/elastic_round.h"

#include <set>

#include "base/status.h"
#include "base/units.h"
#include "server/rounds/elastic/finite.h"
#include "server/rounds/elastic/ties.h"
#include "server/rounds/elastic/update.h"
#include "server/rounds/elastic/upload.h"

namespace fanfold::server {
namespace {

absl::Status ReduceInto(const Contribution& result, const std::map<int, Contribution>& given,
                        JobContext& context) {
  const std::vector<NamedTensor>& first = given.begin()->second.items;
  std::vector<ItemRun> runs;
  for (size_t i = 0; i < first.size(); ++i) AppendRuns(i, first[i], runs);
  return context.executor.ParallelFor(runs.size(), [&](size_t i) {
    const ItemRun& run = runs[i];
    const auto run_of = [&](const Contribution& contribution) {
      const NamedTensor& item = contribution.items[run.item];
      return item.encoding != nullptr ? item.EncodedFrom(run.first)
                                      : FlatView(item.tensor, run.first, run.count).data;
    };
    std::vector<Arithmetic::Term> terms;
    terms.reserve(given.size());
    for (const auto& [rank, contribution] : given)
      terms.push_back({run_of(contribution), contribution.weight});
    const NamedTensor &in = first[run.item], &out = result.items[run.item];
    if (in.encoding == nullptr) {
      return context.arithmetic.Reduce(result.op, in.tensor.dtype, run.count, std::move(terms),
                                       run_of(result), out.tensor.dtype);
    }
    // The mean of a step is not encoded.
    return Arithmetic::ReduceEncoded(
        result.op, in.encoding->format, run.count, terms, run_of(result),
        out.encoding == nullptr ? std::optional(out.tensor.dtype) : std::nullopt);
  });
}

}  // namespace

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

// A step frees the contributions before it makes the new weights and state.
int64_t ElasticRound::PeakBytes(const Contribution& first, const Weights::ResultPlan& plan,
                                int contributors) {
  return plan.reduced.byte_count() + std::max(first.byte_count() * contributors, plan.step_bytes);
}

absl::StatusOr<ElasticRound> ElasticRound::Open(int rank, const Contribution& first,
                                                const Weights::ResultPlan& plan, int contributors,
                                                JobContext& context) {
  kernels::BufferPool& pool = context.pool;
  FANFOLD_RETURN_IF_ERROR(base::Annotate(
      pool.CheckRoom(PeakBytes(first, plan, contributors)),
      base::Cat("a round of ", contributors, " times ", base::FormatBytes(first.byte_count()))));
  ElasticRound round;
  round.opened = context.timer.now();
  round.first_rank_ = rank;
  round.first_ = first.Outline();
  round.result_ = plan.reduced;
  FANFOLD_RETURN_IF_ERROR(AllocateItems(round.result_, pool));
  return round;
}

std::optional<int> ElasticRound::RankOf(Contributor worker) const {
  if (worker.worker_id == 0) {
    const bool counted = has(worker.rank) || std::ranges::count(contributors, worker.rank) > 0;
    return counted ? std::optional(worker.rank) : std::nullopt;
  }
  const auto found = ranks_.find(worker.worker_id);
  return found != ranks_.end() ? std::optional(found->second) : std::nullopt;
}

void ElasticRound::Add(Contributor from, Contribution&& whole) {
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
                                                                 const Weights& weights) {
  closed = true;
  for (const auto& [rank, contribution] : whole_) {
    contributors.push_back(rank);
    tags_[rank] = contribution.tag;
  }
  return [&context, weights, ranks = contributors, given = std::exchange(whole_, {}),
          result = std::exchange(result_, {})]() mutable -> absl::StatusOr<RoundOutput> {
    const Contribution reduced = std::move(result);
    FANFOLD_RETURN_IF_ERROR(ReduceInto(reduced, std::exchange(given, {}), context));

    RoundOutput output;
    if (reduced.kind == kStep) {
      FANFOLD_ASSIGN_OR_RETURN(output, weights.Step(reduced));
    } else {
      output.items = reduced.items;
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
