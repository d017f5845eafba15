#include "server/rounds/elastic/elastic_members.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/status.h"

namespace fanfold::server {

absl::StatusOr<int> ElasticMembers::ChooseRank(const JoinParams& params) {
  const auto fenced = [&](std::string_view why, int rank) {
    return Failure(absl::StatusCode::kFailedPrecondition, base::Cat(why, " rank ", rank));
  };
  // A worker that lost its stream before it heard of its new rank must not be given a second one.
  const std::optional<int> former = LastRankOf(params.worker_id);
  std::optional<int> wanted = params.rank ? params.rank : former;
  // A first join fences the rank's holder, unless any rank will do.
  if (params.rank && members_[*wanted].worker_id != params.worker_id &&
      (params.rejoin ? members_[*wanted].seen
                     : params.any_rank && members_[*wanted].channel != nullptr)) {
    if (!params.any_rank) return fenced("another worker has taken", *wanted);
    wanted = former;
  }
  FANFOLD_ASSIGN_OR_RETURN(const int rank, wanted ? *wanted : FreeRank());
  Drop(rank, fenced("another worker has taken", rank));
  if (former == rank) return rank;
  records_[rank] = {};
  if (former) {
    Drop(*former, fenced("this worker has joined again as", rank));
    members_[*former].worker_id = 0;
  }
  return rank;
}

// No two ranks have the same worker.
std::optional<int> ElasticMembers::LastRankOf(uint64_t worker_id) const {
  const auto found = std::ranges::find(members_, worker_id, &Member::worker_id);
  if (worker_id == 0 || found == members_.end()) return std::nullopt;
  return static_cast<int>(found - members_.begin());
}

// Prefers a rank with no contribution in an open round, since a round counts each rank once.
absl::StatusOr<int> ElasticMembers::FreeRank() const {
  std::optional<int> lowest;
  for (int rank = 0; rank < config_.world_size; ++rank) {
    if (members_[rank].channel != nullptr) continue;
    if (!InOpenRound(rank)) return rank;
    if (!lowest) lowest = rank;
  }
  if (lowest) return *lowest;
  return Failure(absl::StatusCode::kResourceExhausted,
                 base::Cat("all ", config_.world_size, " ranks of its world_size are taken"));
}

void ElasticMembers::OnLost(int rank, const std::string& how) {
  const absl::Status why =
      Failure(absl::StatusCode::kAborted, base::Cat(NameWorker(rank), " ", how));
  Log(why);
  Drop(rank, why);
}

int ElasticMembers::Connected() const {
  return config_.world_size -
         static_cast<int>(std::ranges::count(members_, nullptr, &Member::channel));
}

void ElasticMembers::Warn(int rank, std::string_view text) {
  const absl::Status warning =
      Failure(absl::StatusCode::kUnknown, base::Cat(NameWorker(rank), " ", text));
  Log(warning);
  Channel(rank).Warn(std::string(warning.message()));
}

void ElasticMembers::CheckCompressionSuits(int rank, const Contribution& contribution) {
  const base::Compression format = contribution.compression;
  const bool coarse = format == base::Compression::kInt8 || format == base::Compression::kInt4;
  if (!coarse || contribution.optimizer.op != "apply_adam") return;
  if (std::exchange(records_[rank].warned_of_compression, true)) return;
  Warn(rank, base::Cat("steps with Adam and ", base::CompressionName(format),
                       ". Adam magnifies the rounding of small deltas, so the weights can end far "
                       "from those of uncompressed steps; use SGD, or compress to bfloat16"));
}

void ElasticMembers::RecordWhetherCounted(int rank, const RoundId& round, bool counted) {
  constexpr int kMissesToWarn = 3;
  Record& record = records_[rank];
  if (record.warned_of_misses || std::exchange(record.last_result, round) == round) return;
  record.misses = counted ? 0 : record.misses + 1;
  if (record.misses < kMissesToWarn) return;
  record.warned_of_misses = true;
  Warn(rank, base::Cat("came too late to count in any of its last ", kMissesToWarn,
                       " rounds. straggler_wait is ",
                       absl::FormatDuration(absl::FromChrono(config_.straggler_wait)),
                       "; raise it, on every worker, above the time by which this one lags"));
}

void ElasticMembers::CountRefusal(int rank) {
  history_->RecordRefusal(rank);
  metrics().CountRefusedContribution();
}

void ElasticMembers::RecordRefusal(int rank, const RoundId& round, const absl::Status& why) {
  CountRefusal(rank);
  records_[rank].refused = round;
  records_[rank].refusal = base::Cat(NameWorker(rank), " was refused: ", why.message());
  Log(Failure(why.code(), records_[rank].refusal));
}

void ElasticMembers::RecordRetry(int rank, const RoundId& round) {
  if (records_[rank].refused == round) records_[rank].refused.reset();
}

bool ElasticMembers::IsAwaited(int rank, const RoundId& round) const {
  return members_[rank].channel != nullptr && records_[rank].refused != round;
}

std::string ElasticMembers::DescribeRefusal(const RoundId& round) const {
  const auto found = std::ranges::find(records_, std::optional(round), &Record::refused);
  return found != records_.end() ? found->refusal : "";
}

void ElasticMembers::RecordRound(const RoundId& id, const ElasticRound& round) {
  using Outcome = JobReport::PastRound::Outcome;
  JobReport::PastRound past{id.kind,     id.fragment,          id.key,
                            absl::Now(), now() - round.opened, round.entries};
  for (int rank = 0; rank < config_.world_size; ++rank) {
    if (std::ranges::binary_search(round.contributors, rank)) continue;
    if (records_[rank].refused == id) {
      past.entries.push_back({rank, Outcome::kRefused});
    } else if (members_[rank].channel != nullptr) {
      past.entries.push_back({rank, Outcome::kLate});
    }
  }
  history_->RecordRound(std::move(past));
}

}  // namespace fanfold::server
