#include "server/rounds/elastic_round.h"

#include "base/status.h"
#include "base/units.h"

namespace fanfold::server {
namespace {

absl::Status ReduceInto(const Contribution& result, const std::map<int, Contribution>& given,
                        Workshop& workshop) {
  const std::vector<ItemRun> runs = CutIntoRuns(result.items);
  return workshop.Spread(runs.size(), [&](size_t i) {
    const auto run_of = [&](const Contribution& contribution) {
      return Bytes{contribution.items[runs[i].item].tensor.data}.Part(runs[i].offset, 0).data;
    };
    std::vector<Arithmetic::Term> terms;
    terms.reserve(given.size());
    for (const auto& [rank, contribution] : given)
      terms.push_back({run_of(contribution), contribution.weight});
    return workshop.arithmetic.Reduce(result.op, result.items[runs[i].item].tensor.dtype,
                                      runs[i].count, std::move(terms), run_of(result));
  });
}

}  // namespace

absl::Status AllocateItems(Contribution& contribution, kernels::BufferPool& pool) {
  int64_t bytes = 0;
  for (const Contribution::Item& item : contribution.items)
    bytes += item.tensor.data ? 0 : item.tensor.byte_count();
  FANFOLD_RETURN_IF_ERROR(pool.CheckRoom(bytes));
  for (Contribution::Item& item : contribution.items) {
    if (item.tensor.data != nullptr) continue;
    FANFOLD_ASSIGN_OR_RETURN(item.tensor.data, pool.Allocate(item.tensor.byte_count()));
  }
  return absl::OkStatus();
}

// A step frees the contributions before it makes the new weights and state.
int64_t ElasticRound::PeakBytes(const Contribution& first, int contributors) {
  const int made = first.kind == RoundKind::kStep ? Weights::TensorsPerWeight(first.optimizer) : 0;
  return first.byte_count() * (1 + std::max(contributors, made));
}

absl::StatusOr<ElasticRound> ElasticRound::Open(int rank, const Contribution& first,
                                                int contributors, kernels::BufferPool& pool) {
  FANFOLD_RETURN_IF_ERROR(base::Annotate(
      pool.CheckRoom(PeakBytes(first, contributors)),
      base::Cat("a round of ", contributors, " times ", base::FormatBytes(first.byte_count()))));
  ElasticRound round;
  round.first_rank_ = rank;
  round.result_ = first.Outline();
  FANFOLD_RETURN_IF_ERROR(AllocateItems(round.result_, pool));
  return round;
}

std::function<absl::StatusOr<Outcome>()> ElasticRound::Close(Workshop& workshop,
                                                             const Weights& weights) {
  closed = true;
  for (const auto& [rank, contribution] : whole_) contributors.push_back(rank);
  return [&workshop, weights, ranks = contributors, given = std::exchange(whole_, {}),
          result = std::exchange(result_, result_.Outline())]() mutable -> absl::StatusOr<Outcome> {
    const Contribution reduced = std::move(result);
    FANFOLD_RETURN_IF_ERROR(ReduceInto(reduced, std::exchange(given, {}), workshop));

    Outcome outcome;
    if (reduced.kind == RoundKind::kStep) {
      FANFOLD_ASSIGN_OR_RETURN(outcome, weights.Step(reduced));
    } else {
      for (const Contribution::Item& item : reduced.items) outcome.AddWhole(item.name, item.tensor);
    }
    outcome.contributors = std::move(ranks);
    return outcome;
  };
}

}  // namespace fanfold::server
