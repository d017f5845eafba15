// The workers of a job, in one process.

#ifndef FANFOLD_TESTS_CLIENT_CPP_RANKS_H_
#define FANFOLD_TESTS_CLIENT_CPP_RANKS_H_

#include <algorithm>
#include <cstring>
#include <functional>
#include <future>
#include <random>
#include <string>
#include <vector>

#include "tests/client/cpp/helpers.h"

namespace fanfold::test {

// Calls `body` with 0 to count - 1, all at once, and passes on what it throws.
inline void OnThreads(int count, const std::function<void(int)>& body) {
  std::vector<std::future<void>> running(count);
  for (int i = 0; i < count; ++i) running[i] = std::async(std::launch::async, body, i);
  for (std::future<void>& each : running) each.get();
}

// A client and a Job for each rank.
struct Ranks {
  // Rank r connects to targets[r].
  explicit Ranks(const std::vector<std::string>& targets, JobOptions options = {}) {
    static int count = 0;
    name = "job " + std::to_string(++count);
    if (options.world_size == 0) options.world_size = static_cast<int>(targets.size());
    options.timeout = std::min<std::chrono::nanoseconds>(options.timeout, seconds(60));
    for (const std::string& target : targets) {
      options.rank = static_cast<int>(jobs.size());
      jobs.push_back(clients.emplace_back(target).Join(name, options));
    }
  }
  Ranks(const std::string& target, int count, const JobOptions& options = {})
      : Ranks(std::vector(count, target), options) {}

  // Calls `body` with each Job and its rank, all at once.
  void Together(const std::function<void(Job&, int)>& body) {
    OnThreads(static_cast<int>(jobs.size()), [&](int rank) { body(jobs[rank], rank); });
  }

  Job& operator[](int rank) { return jobs[rank]; }

  std::string name;
  std::vector<Client> clients;
  std::vector<Job> jobs;
};

// Float32 values whose sums need rounding.
inline Tensor Noise(int64_t size, int seed) {
  std::minstd_rand random(seed + 1);
  Tensor tensor = Tensor::Empty(DType::kFloat32, {size});
  float* values = tensor.values<float>().data();
  for (int64_t i = 0; i < size; ++i) values[i] = static_cast<float>(random()) / 7e6F - 150;
  return tensor;
}

// The sum of Noise(size, rank) over the ranks, in float64 and rounded once.
inline Tensor SumOfNoise(int64_t size, int ranks) {
  std::vector<double> sum(size);
  for (int rank = 0; rank < ranks; ++rank) {
    const Tensor part = Noise(size, rank);
    const float* values = part.values<float>().data();
    for (double& total : sum) total += *values++;
  }
  return Floats({size}, {sum.begin(), sum.end()});
}

inline ::testing::AssertionResult SameBits(const Tensor& actual, const Tensor& expected) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) {
    return ::testing::AssertionFailure() << "another dtype or shape";
  }
  const std::span<const std::byte> bytes = actual.bytes();
  if (bytes.empty() || std::memcmp(bytes.data(), expected.bytes().data(), bytes.size()) == 0) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure()
         << "byte " << std::ranges::mismatch(bytes, expected.bytes()).in1 - bytes.begin();
}

// Polls for a state of the server's that announces itself in no other way.
inline JobInfo AwaitJob(Client& client, const std::string& name,
                        const std::function<bool(const JobInfo&)>& condition) {
  for (const auto end = std::chrono::steady_clock::now() + seconds(60);
       std::chrono::steady_clock::now() < end;) {
    for (const JobInfo& job : client.Jobs()) {
      if (job.name == name && condition(job)) return job;
    }
  }
  throw std::runtime_error("the job never reached the state");
}

}  // namespace fanfold::test

#endif  // FANFOLD_TESTS_CLIENT_CPP_RANKS_H_
