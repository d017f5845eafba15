// Compressed rounds, against a scalar rendering of the quantized formats of compression.proto.

#include <cmath>

#include "tests/client/cpp/ranks.h"

namespace fanfold::test {
namespace {

// One page and a part of a block, which travel inside their message.
constexpr int64_t kInline = 17'001;

// One worker's encoder, with its remainder.
class Quantizer {
 public:
  explicit Quantizer(const std::string& format)
      : block_(format == "int8" ? 256 : 64), largest_code_(format == "int8" ? 127 : 7) {}

  // The values that the server gets for `tensor`.
  Tensor operator()(const Tensor& tensor) {
    const size_t size = tensor.size();
    remainder_.resize(size);
    const float* x = tensor.values<float>().data();
    float* r = remainder_.data();
    Tensor result = Tensor::Empty(DType::kFloat32, tensor.shape());
    float* values = result.values<float>().data();
    for (size_t begin = 0; begin < size; begin += block_) {
      const size_t end = std::min(begin + block_, size);
      float peak = 0;
      for (size_t i = begin; i < end; ++i) peak = fmaxf(peak, fabsf(x[i]));
      const float scale = peak / largest_code_;
      for (size_t i = begin; i < end; ++i) {
        const float fed = x[i] + fminf(fmaxf(r[i], -scale), scale);
        // A code is an integer, so it has no negative zero.
        const int code = fminf(fmaxf(rintf(fed / scale), -largest_code_), largest_code_);
        values[i] = static_cast<float>(code) * scale;
        r[i] += x[i] - values[i];
      }
    }
    return result;
  }

 private:
  size_t block_;
  float largest_code_;
  std::vector<float> remainder_;
};

// The result of an all-reduce to which the server got these values.
Tensor SumOf(const std::string& format, const std::vector<Tensor>& parts) {
  std::vector<double> sum(parts[0].size());
  for (const Tensor& part : parts) {
    const float* values = part.values<float>().data();
    for (double& total : sum) total += *values++;
  }
  return Quantizer(format)(Floats(parts[0].shape(), {sum.begin(), sum.end()}));
}

Tensor Int4Alone(const Tensor& sent) { return SumOf("int4", {sent}); }

FANFOLD_OVER_EACH_PATH(Compressed);

TEST_P(Compressed, RoundsInFlightTogetherAreFedAsIfOneAfterTheOther) {
  const ServerProcess second(Flags());
  const std::string one = TargetOf(SharedServer());
  // With int8, the large tensor has a stripe on each of two servers.
  for (const auto& [format, size, targets, min_workers] :
       {std::tuple("int8", 1'100'003, one + "," + TargetOf(second), 0),
        std::tuple("int4", 500'001, one, 2), std::tuple("int8", int{kInline}, one, 0)}) {
    const JobOptions options = {.min_workers = min_workers};
    Ranks ranks(targets, 2, options);
    const std::vector<Tensor> given = {Noise(size, 0), Noise(size, 1)};
    std::vector<Future> futures;
    for (uint64_t round = 0; round < 2; ++round) {
      for (const int rank : {0, 1}) {
        const Tensor x = given[rank].Clone();
        futures.push_back(ranks[rank].SubmitAllReduce(
            x, {.key = min_workers > 0 ? std::optional(round) : std::nullopt,
                .out = {x},
                .compress = format}));
      }
    }
    std::vector quantizers(2, Quantizer(format));
    for (size_t i = 0; i < futures.size(); i += 2) {
      const Tensor sum = SumOf(format, {quantizers[0](given[0]), quantizers[1](given[1])});
      EXPECT_TRUE(SameBits(futures[i].Get(), sum)) << format << " " << size << " " << i;
      EXPECT_TRUE(SameBits(futures[i + 1].Get(), sum)) << format << " " << size << " " << i;
    }
  }
}

TEST_P(Compressed, SmallTensorsAndIntegersTravelAsTheyAre) {
  Ranks ranks(TargetOf(SharedServer()), 2);
  ranks.Together([](Job& job, int rank) {
    // Multiples of 64 up to 8,128 are exact in bfloat16, and so are their doubles.
    std::vector<double> wide(kLarge);
    for (size_t i = 0; i < wide.size(); ++i) wide[i] = 64.0 * (i % 128) + 1e-9;
    const Result sums =
        job.AllReduce({{"small", Noise(1023, rank)},
                       {"wide", Tensor({kLarge}, wide)},
                       {"counts", Tensor({2000}, std::vector<int32_t>(2000, 1001))}},
                      {.compress = "bfloat16"});
    EXPECT_TRUE(SameBits(sums["small"], SumOfNoise(1023, 2)));
    EXPECT_TRUE(SameBits(sums["counts"], Tensor({2000}, std::vector<int32_t>(2000, 2002))));
    EXPECT_EQ(sums["wide"].values<double>()[kLarge - 1], 128.0 * ((kLarge - 1) % 128));
  });
}

TEST_P(Compressed, AStepGivesTheJobsWeightsWhateverTheCallerDoesToTheLast) {
  Ranks ranks(TargetOf(SharedServer()), 2, {.min_workers = 2});
  ranks[0].Init({{"w", Noise(kLarge, 9)}, {"b", Noise(kInline, 8)}, {"var", Ramp(2000)}});
  Client observer(TargetOf(SharedServer()));
  ranks.Together([&](Job& job, int rank) {
    const Tensors deltas = {
        {"w", Noise(kLarge, rank)}, {"b", Noise(kInline, rank)}, {"var", Ramp(2000, 1)}};
    for (uint64_t key = 0; key < 3; ++key) {
      const Result next =
          job.Step(deltas, key, Sgd{.lr = 0.5}, {.average = {"var"}, .compress = "int8"});
      EXPECT_TRUE(IsRamp(next["var"], 2000, -1.0F - key, -1.0F * key));
      for (const std::string& name : next.names) {
        EXPECT_TRUE(SameBits(next[name], observer.Get(ranks.name + "/weights/" + name))) << name;
        std::ranges::fill(next[name].values<float>(), NAN);
      }
    }
  });
  // Half a step is 157 / 254. With feedback, the three steps together lose `lr` times that on the
  // way up, and only the last difference loses as much on the way down.
  const std::vector<double> start = Values(Noise(kInline, 8));
  const std::vector<double> sum = Values(SumOfNoise(kInline, 2));
  const std::vector<double> end = Values(ranks[0].Latest()["b"]);
  for (int64_t i = 0; i < kInline; ++i) ASSERT_NEAR(end[i], start[i] - 0.75 * sum[i], 0.63) << i;
}

TEST(Feedback, IsKeptByKeyAndShapeUnlessTheCallOptsOutOrHasNoWeight) {
  Ranks ranks(CommonServer().tcp(), 1);
  const Tensor x = Noise(2000, 0);
  Quantizer by_default("int4"), by_key("int4");
  const Tensor unfed = Int4Alone(by_default(x));
  const auto reduce = [&](const Tensor& given, ReduceOptions options) {
    options.compress = "int4";
    return ranks[0].AllReduce(given, std::move(options))[0].Reshape({2000});
  };
  EXPECT_TRUE(SameBits(reduce(x, {}), unfed));
  EXPECT_TRUE(SameBits(reduce(x, {.feedback = "other"}), Int4Alone(by_key(x))));
  EXPECT_TRUE(SameBits(reduce(x.Reshape({2, 1000}), {}), unfed));
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(SameBits(reduce(x, {.feedback = std::nullopt}), unfed));
  reduce(Noise(2000, 1), {.weight = 0});
  const Tensor fed = Int4Alone(by_default(x));
  EXPECT_FALSE(SameBits(fed, unfed));
  EXPECT_TRUE(SameBits(reduce(x, {}), fed));

  // The default key was used last, so of these two it alone outlasts 1,023 others.
  for (int i = 0; i < 1023; ++i) reduce(x, {.feedback = std::to_string(i)});
  EXPECT_TRUE(SameBits(reduce(x, {}), Int4Alone(by_default(x))));
  EXPECT_TRUE(SameBits(reduce(x, {.feedback = "other"}), unfed));
}

TEST(Feedback, ChangesOnlyWhenTheContributionIsCounted) {
  ServerProcess server;
  Ranks ranks(server.tcp(), 2, {.min_workers = 1});
  const Tensor x = Noise(2000, 0);
  Quantizer quantizer("int4");
  const auto submit = [&](int rank, uint64_t key) {
    return ranks[rank].SubmitAllReduce(x, {.key = key, .compress = "int4"});
  };
  const Tensor first = Int4Alone(quantizer(x));
  for (int repeat = 0; repeat < 2; ++repeat) EXPECT_TRUE(SameBits(submit(0, 0).Get(), first));
  submit(1, 1).Get();
  EXPECT_THAT(submit(0, 1).Get().contributors, ElementsAre(1));

  // The first is sent twice, and the two behind it wait for its remainder.
  ranks[1].Leave();
  server.Pause();
  const Future resent = submit(0, 2), cancelled = submit(0, 3), last = submit(0, 4);
  cancelled.Cancel();
  EXPECT_FAILS(cancelled.Get(), kCancelled, "cancelled");
  server.Restart();
  EXPECT_TRUE(SameBits(resent.Get(), Int4Alone(quantizer(x))));
  EXPECT_TRUE(SameBits(last.Get(), Int4Alone(quantizer(x))));
}

TEST(Feedback, ARoundThatWaitsForItsRemainderFailsWithItsStrictJob) {
  Ranks ranks(CommonServer().tcp(), 2);
  const Future first = ranks[0].SubmitAllReduce(Ramp(2000), {.compress = "int8"});
  const Future second = ranks[0].SubmitAllReduce(Ramp(2000), {.compress = "int8"});
  const Future third = ranks[0].SubmitBarrier();
  EXPECT_FAILS(ranks[1].AllReduce(Ramp(2000), {.compress = "int3"}), kInvalidArgument,
               "int8, int4, bfloat16 or float16, not \"int3\"");
  for (const Future& future : {first, second, third}) EXPECT_FAILS(future.Get(), kAborted, "int3");
}

}  // namespace
}  // namespace fanfold::test
