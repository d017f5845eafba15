// Computes both gradients of x * s, where s is broadcast, and checks them against float64.
//
//   fanfold-example-backward [TARGET]

#include <fanfold/client.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>

namespace {

using fanfold::Tensor;

constexpr int64_t kChannels = 1280;
constexpr int kRuns = 9;

// The server rounds each product to float32, and nothing else but the results.
constexpr double kTolerance = 1.2e-7;

Tensor Random(const fanfold::Shape& shape, std::minstd_rand& random) {
  Tensor tensor = Tensor::Empty(fanfold::DType::kFloat32, shape);
  std::uniform_real_distribution<float> uniform(-1, 1);
  for (float& value : tensor.values<float>()) value = uniform(random);
  return tensor;
}

// The largest error of dx = g * s and of ds = sum(g * x), each relative to the size of its terms.
double WorstError(std::span<float> x, std::span<float> s, std::span<float> g, std::span<float> dx,
                  std::span<float> ds) {
  double worst = 0;
  const auto check = [&](double value, double exact, double scale) {
    if (value == exact) return;
    worst = std::max(worst, std::isfinite(value) ? std::abs(value - exact) / scale : HUGE_VAL);
  };
  std::vector<double> sums(kChannels);
  std::vector<double> scales(kChannels);
  for (size_t i = 0; i < x.size(); ++i) {
    const size_t channel = i % kChannels;
    const double upstream = g[i];
    check(dx[i], upstream * s[channel], std::abs(upstream * s[channel]));
    sums[channel] += upstream * x[i];
    scales[channel] += std::abs(upstream * x[i]);
  }
  for (size_t channel = 0; channel < kChannels; ++channel) {
    check(ds[channel], sums[channel], scales[channel]);
  }
  return worst;
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc > 2 || (argc == 2 && argv[1][0] == '-')) {
    std::fprintf(stderr, "usage: %s [HOST:PORT | unix:PATH]\n", argv[0]);
    return 2;
  }
  fanfold::Client client(argc > 1 ? argv[1] : "127.0.0.1:50051");
  std::minstd_rand random;
  const Tensor x = Random({501, 1, 32, kChannels}, random);
  const Tensor s = Random({1, 1, 1, kChannels}, random);
  const Tensor g = Random(x.shape(), random);

  // The first run compiles the plan and faults in the buffers, and is not timed.
  fanfold::Result result = client.Grad("mul", {x, s}, g);
  std::vector<double> kernel_ms;
  std::vector<double> call_ms;
  for (int run = 0; run < kRuns; ++run) {
    using Milliseconds = std::chrono::duration<double, std::milli>;
    result = {};
    const auto start = std::chrono::steady_clock::now();
    result = client.Grad("mul", {x, s}, g);
    call_ms.push_back(Milliseconds(std::chrono::steady_clock::now() - start).count());
    kernel_ms.push_back(Milliseconds(result.kernel_time).count());
  }

  const Tensor& dx = result[0];
  const Tensor& ds = result[1];
  const double error = dx.shape() == x.shape() && ds.shape() == s.shape()
                           ? WorstError(x.values<float>(), s.values<float>(), g.values<float>(),
                                        dx.values<float>(), ds.values<float>())
                           : HUGE_VAL;
  const double megabytes = (3 * x.bytes().size() + 2 * s.bytes().size()) / 1e6;
  const fanfold::ServerInfo info = client.Info();
  std::printf("Both gradients of [501,1,32,1280] * [1,1,1,1280], in float32\n");
  std::printf("  instruction set  %s (%s)\n", info.instruction_set.c_str(), info.device.c_str());
  std::printf("  threads          %d\n", info.threads);
  std::printf("  kernel time      %.2f ms, %.1f GB/s over %.0f MB read and written\n",
              Median(kernel_ms), megabytes / Median(kernel_ms), megabytes);
  std::printf("  whole call       %.1f ms, with the transfer (medians of %d warm runs)\n",
              Median(call_ms), kRuns);
  std::printf("  against float64  %s: the largest relative error is %.1e\n",
              error <= kTolerance ? "correct" : "WRONG", error);
  return error <= kTolerance ? 0 : 1;
} catch (const fanfold::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
