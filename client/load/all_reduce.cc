#include "client/load/all_reduce.h"

#include <unistd.h>

#include <algorithm>
#include <deque>
#include <future>

#include "base/units.h"
#include "client/cpp/fail.h"
#include "client/load/sums.h"

namespace fanfold::load {
namespace {

using std::chrono::steady_clock;

// Filling and checking a buffer take about as long as reducing it, and on one host would slow the
// other ranks. So rounds run in batches, and all ranks do that work between them.
constexpr int64_t kBatchBytes = int64_t{32} << 20;
constexpr int64_t kMostRoundsInBatch = 256;

int64_t BatchSize(const AllReduceSpec& spec, const LoadLevel& level) {
  return std::max(std::clamp<int64_t>(kBatchBytes / spec.bytes, 1, kMostRoundsInBatch),
                  level.concurrency);
}

class Rank {
 public:
  Rank(Client& client, const AllReduceSpec& spec, const LoadLevel& level, int rank)
      : spec_(spec), level_(level), job_(client.Join(spec.job, OptionsFor(spec, level, rank))) {
    const Shape shape = {spec.bytes / static_cast<int64_t>(sizeof(float))};
    while (std::ssize(buffers_) < BatchSize(spec, level)) {
      buffers_.push_back(spec.shared_buffers ? client.SharedEmpty(DType::kFloat32, shape)
                                             : Tensor::Empty(DType::kFloat32, shape));
    }
  }

  void Run(Measurement& measurement) {
    job_.Barrier();
    for (const auto end = steady_clock::now() + level_.warmup;
         AllRanksContinue(steady_clock::now() < end);) {
      Measurement warmup;
      RunBatch(buffers_, warmup);
      measurement.wrong += warmup.wrong;
    }
    const auto end = steady_clock::now() + level_.duration;
    int64_t left = spec_.rounds.value_or(INT64_MAX);
    do {
      const int64_t count = std::min(left, std::ssize(buffers_));
      RunBatch(std::span(buffers_).first(count), measurement);
      left -= count;
    } while (AllRanksContinue(spec_.rounds ? left > 0 : steady_clock::now() < end));
  }

 private:
  static JobOptions OptionsFor(const AllReduceSpec& spec, const LoadLevel& level, int rank) {
    JobOptions options{.rank = rank, .world_size = spec.world_size};
    options.timeout = level.call.timeout.value_or(options.timeout);
    return options;
  }

  // The ranks vote on whether to go on, since their clocks differ and they must stop at the same
  // round.
  bool AllRanksContinue(bool more) {
    const Tensor vote({}, std::vector<int32_t>{more ? 1 : 0});
    return job_.AllReduce(vote, {.op = "min"})[0].values<int32_t>()[0] != 0;
  }

  void RunBatch(std::span<const Tensor> buffers, Measurement& measurement) {
    for (uint32_t round = next_round_; const Tensor& buffer : buffers) {
      FillContribution(buffer.values<float>(), round++, job_.rank());
    }
    job_.Barrier();
    const auto start = steady_clock::now();
    level_.concurrency == 1 ? ReduceOneAtATime(buffers, measurement)
                            : ReduceOverlapped(buffers, measurement);
    measurement.seconds += std::chrono::duration<double>(steady_clock::now() - start).count();
    job_.Barrier();
    for (const Tensor& buffer : buffers) {
      const bool right = IsRightSum(buffer.values<const float>(), next_round_++, spec_.world_size,
                                    spec_.compression);
      measurement.wrong += right ? 0 : 1;
    }
  }

  void ReduceOneAtATime(std::span<const Tensor> buffers, Measurement& measurement) {
    for (const Tensor& buffer : buffers) {
      const auto start = steady_clock::now();
      job_.AllReduce(buffer, InPlace(buffer));
      measurement.latency.Add(steady_clock::now() - start);
    }
  }

  void ReduceOverlapped(std::span<const Tensor> buffers, Measurement& measurement) {
    std::deque<std::pair<Future, steady_clock::time_point>> open;
    for (auto next = buffers.begin(); next != buffers.end() || !open.empty(); open.pop_front()) {
      for (; next != buffers.end() && std::ssize(open) < level_.concurrency; ++next) {
        const auto start = steady_clock::now();
        open.emplace_back(job_.SubmitAllReduce(*next, InPlace(*next)), start);
      }
      open.front().first.Get();
      measurement.latency.Add(steady_clock::now() - open.front().second);
    }
  }

  // Rounds that share a feedback key take turns, so those that are in flight together have their
  // own.
  ReduceOptions InPlace(const Tensor& buffer) const {
    if (spec_.compression == base::Compression::kNone) return {.out = {buffer}};
    return {.out = {buffer},
            .compress = std::string(base::CompressionName(spec_.compression)),
            .feedback = base::Cat((&buffer - buffers_.data()) % level_.concurrency)};
  }

  const AllReduceSpec& spec_;
  const LoadLevel& level_;
  Job job_;
  std::vector<Tensor> buffers_;
  uint32_t next_round_ = 0;
};

Measurement MeasureRank(Client& client, const AllReduceSpec& spec, const LoadLevel& level,
                        int rank) {
  Measurement measurement;
  try {
    Rank(client, spec, level, rank).Run(measurement);
  } catch (const Error& error) {
    measurement.failed = 1;
    measurement.first_failure = base::Cat(CodeName(error.code()), ": ", error.what());
    measurement.server_lost = true;
  }
  return measurement;
}

}  // namespace

Measurement MeasureAllReduce(std::span<Client> clients, const AllReduceSpec& spec,
                             const LoadLevel& level) {
  const int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const int64_t buffers = std::ssize(clients) * BatchSize(spec, level);
  if (spec.bytes > memory / buffers) {
    internal::Fail(Code::kResourceExhausted, buffers, " buffers of ", base::FormatBytes(spec.bytes),
                   " do not fit in this host's ", base::FormatBytes(memory), " of memory");
  }
  std::vector<std::future<Measurement>> others;
  for (int rank = 1; rank < std::ssize(clients); ++rank) {
    others.push_back(std::async(std::launch::async, MeasureRank, std::ref(clients[rank]),
                                std::cref(spec), std::cref(level), rank));
  }
  Measurement measurement = MeasureRank(clients[0], spec, level, spec.rank.value_or(0));
  for (std::future<Measurement>& other : others) {
    const Measurement theirs = other.get();
    if (measurement.failed == 0) measurement.first_failure = theirs.first_failure;
    measurement.wrong += theirs.wrong;
    measurement.failed += theirs.failed;
    measurement.server_lost |= theirs.server_lost;
  }
  return measurement;
}

}  // namespace fanfold::load
