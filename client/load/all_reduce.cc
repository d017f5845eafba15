#include "client/load/all_reduce.h"

#include <unistd.h>

#include <algorithm>
#include <deque>
#include <future>

#include "base/units.h"
#include "client/cpp/fail.h"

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

// Rank r gives base + r * slope. Both are small whole numbers, so every sum is exact in float32,
// and they change with the element and the round, so a misplaced or stale result shows.
float SumOfRanks(uint32_t element, uint32_t round, int ranks, int sum_of_ranks) {
  const uint32_t hash = (element + round * 40503U) * 2654435761U;
  const auto base = static_cast<int>(hash >> 22);
  const auto slope = static_cast<int>(hash >> 19 & 7) + 1;
  return static_cast<float>(ranks * base + sum_of_ranks * slope);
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
    const int rank = job_.rank();
    for (uint32_t round = next_round_; const Tensor& buffer : buffers) {
      const std::span<float> values = buffer.values<float>();
      for (size_t i = 0; i < values.size(); ++i) values[i] = SumOfRanks(i, round, 1, rank);
      ++round;
    }
    job_.Barrier();
    const auto start = steady_clock::now();
    level_.concurrency == 1 ? ReduceOneAtATime(buffers, measurement)
                            : ReduceOverlapped(buffers, measurement);
    measurement.seconds += std::chrono::duration<double>(steady_clock::now() - start).count();
    job_.Barrier();
    for (const Tensor& buffer : buffers)
      measurement.wrong += IsRight(buffer, next_round_++) ? 0 : 1;
  }

  void ReduceOneAtATime(std::span<const Tensor> buffers, Measurement& measurement) {
    for (const Tensor& buffer : buffers) {
      const auto start = steady_clock::now();
      job_.AllReduce(buffer, {.out = {buffer}});
      measurement.latency.Add(steady_clock::now() - start);
    }
  }

  void ReduceOverlapped(std::span<const Tensor> buffers, Measurement& measurement) {
    std::deque<std::pair<Future, steady_clock::time_point>> open;
    for (auto next = buffers.begin(); next != buffers.end() || !open.empty(); open.pop_front()) {
      for (; next != buffers.end() && std::ssize(open) < level_.concurrency; ++next) {
        const auto start = steady_clock::now();
        open.emplace_back(job_.SubmitAllReduce(*next, {.out = {*next}}), start);
      }
      open.front().first.Get();
      measurement.latency.Add(steady_clock::now() - open.front().second);
    }
  }

  bool IsRight(const Tensor& buffer, uint32_t round) const {
    const int ranks = spec_.world_size;
    const std::span<const float> values = buffer.values<float>();
    size_t right = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      right += values[i] == SumOfRanks(i, round, ranks, ranks * (ranks - 1) / 2) ? 1 : 0;
    }
    return right == values.size();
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
