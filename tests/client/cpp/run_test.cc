#include "tests/client/cpp/helpers.h"

namespace fanfold::test {
namespace {

FANFOLD_OVER_EACH_PATH(Running);

TEST_P(Running, BroadcastsAndTakesAttributes) {
  const Tensor x = Floats({2, 2}, {1, -2, 3, -4});
  const Result result = client_.Run("add", {x, Floats({2}, {10, 1})}, {{"activation", "relu"}});
  EXPECT_THAT(result[0].shape(), ElementsAre(2, 2));
  EXPECT_THAT(Values(result), ElementsAre(11, 0, 13, 0));
  EXPECT_GE(result.batch_size, 1);
  EXPECT_GT(result.kernel_time.count(), 0);

  const Tensor sums = client_.Run("sum", {x}, {{"axes", {-1}}, {"keepdims", true}});
  EXPECT_THAT(sums.shape(), ElementsAre(2, 1));
  EXPECT_THAT(Values(sums), ElementsAre(-1, -1));
  EXPECT_THAT(Values(client_.Run("sum", {x}, {{"axes", {}}})), ElementsAre(1, -2, 3, -4));
}

TEST_P(Running, PlainNumbersTakeTheOtherOperandsDType) {
  const Tensor bytes({2}, std::vector<int8_t>{1, 2});
  const Tensor sum = client_.Run("add", {bytes, {10, 20}});
  EXPECT_THAT(sum.values<int8_t>(), ElementsAre(11, 22));
  EXPECT_THAT(Values(client_.Run("mul", {Ramp(3), 0.5})), ElementsAre(0, 0.5, 1));
  EXPECT_THAT(Values(client_.Run("where", {{true, false}, bytes, -1})), ElementsAre(1, -1));
  EXPECT_FAILS(client_.Run("add", {bytes, 300}), kInvalidArgument, "int8");
}

TEST_P(Running, GivesBothResultsOfAnOpThatHasTwo) {
  const Result axes = client_.Run("broadcast_gradient_args", {{2, 1, 5}, {3, 1}});
  EXPECT_THAT(axes[0].values<int64_t>(), ElementsAre(1));
  EXPECT_THAT(axes[1].values<int64_t>(), ElementsAre(0, 2));
  EXPECT_FAILS(Values(axes), kInvalidArgument, "2 outputs");
}

TEST_P(Running, CarriesEveryDTypeScalarsAndEmptyTensors) {
  for (const DType dtype : kAllDTypes) {
    const Tensor there = client_.Run("cast", {Floats({3}, {1, 0, 1})}, {{"dtype", dtype}});
    EXPECT_EQ(there.dtype(), dtype);
    EXPECT_THAT(Values(there), ElementsAre(1, 0, 1));
    EXPECT_THAT(Values(client_.Run("cast", {there}, {{"dtype", "float64"}})), ElementsAre(1, 0, 1));
  }
  const Tensor empty = Tensor::Empty(DType::kFloat32, {0, 3});
  EXPECT_THAT(client_.Run("add", {empty, Floats({}, {1})})[0].shape(), ElementsAre(0, 3));
  EXPECT_THAT(Values(client_.Run("sum", {empty})), ElementsAre(0));
}

TEST_P(Running, GivesAGradientForEachOperandThatHasOne) {
  const Tensor x = Floats({2, 2}, {1, 2, 3, 4});
  const Result both = client_.Grad("mul", {x, Floats({2}, {10, 20})}, Floats({2, 1}, {1, 2}));
  EXPECT_THAT(Values(both[0]), ElementsAre(10, 20, 20, 40));
  EXPECT_THAT(Values(both[1]), ElementsAre(7, 10));

  const Result masked = client_.SubmitGrad("where", {{true, false}, x, x}).Get();
  EXPECT_FALSE(masked[0]);
  EXPECT_THAT(Values(masked[1]), ElementsAre(1, 0, 1, 0));
}

TEST_P(Running, MovesTensorsOnEitherSideOfEachChunkBoundary) {
  for (const int64_t size : {16383L, 16384L, 262143L, 262144L, 262145L, kLarge}) {
    EXPECT_TRUE(IsRamp(client_.Run("add", {Ramp(size), Ramp(size, 5)}), size, 5, 2)) << size;
  }
}

TEST_P(Running, SendsMemoryThatItDoesNotOwn) {
  const Tensor storage = Ramp(kLarge);
  const Tensor borrowed = Tensor::Wrap(DType::kFloat32, {kLarge}, storage.bytes().data());
  EXPECT_TRUE(IsRamp(client_.Run("add", {borrowed, 1}), kLarge, 1));
}

TEST_P(Running, SendsSmallTensorsThatTogetherPassTheMessageLimit) {
  const std::vector<Operand> terms(300, Ramp(16000));
  EXPECT_TRUE(IsRamp(client_.Run("add_n", terms), 16000, 0, 300));
}

TEST_P(Running, ResultsKeepTheirElementsAfterLaterCallsAndTheClient) {
  std::vector<Tensor> results(4);
  {
    Client client(TargetOf(SharedServer()));
    for (int i = 0; i < 4; ++i) results[i] = client.Run("add", {Ramp(kLarge), i});
  }
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(IsRamp(results[i], kLarge, i));
}

TEST_P(Running, WritesToOutEvenWhereItIsAnInput) {
  for (const int64_t size : {4L, kLarge}) {
    const Tensor x = Ramp(size);
    const Tensor y = client_.Run("add", {x, 3}, {}, {.out = {x}});
    EXPECT_EQ(y.bytes().data(), x.bytes().data());
    EXPECT_TRUE(IsRamp(x, size, 3));
  }
  const Tensor ds = Tensor::Zeros(DType::kFloat32, {});
  client_.Grad("mul", {Ramp(4), Floats({}, {2})}, std::nullopt, {}, {.out = {Tensor(), ds}});
  EXPECT_THAT(Values(ds), ElementsAre(6));
}

TEST_P(Running, RefusesAnOutThatDoesNotMatch) {
  const Tensor x = Ramp(kLarge);
  const Tensor few = Ramp(3);
  EXPECT_FAILS(client_.Run("neg", {x}, {}, {.out = {few}}), kInvalidArgument, "[3]");
  EXPECT_FAILS(client_.Run("neg", {x}, {}, {.out = {x, few}}), kInvalidArgument, "1 results");
  EXPECT_FAILS(client_.Grad("mul", {x, x}, x, {}, {.out = {x, x}}), kInvalidArgument, "overlap");
  const CallOptions for_the_mask = {.out = {few, Tensor(), Tensor()}};
  EXPECT_FAILS(client_.Grad("where", {true, x, x}, x, {}, for_the_mask), kInvalidArgument, "dx0");
  EXPECT_TRUE(IsRamp(few, 3, 0));
  EXPECT_TRUE(IsRamp(client_.Run("neg", {x}), kLarge, 0, -1));
}

TEST_P(Running, ABadRequestFailsAloneAndNamesItsCause) {
  const Future bystander = client_.Submit("add", {Ramp(kLarge), 1});
  EXPECT_FAILS(client_.Run("frobnicate", {1}), kInvalidArgument, "frobnicate");
  EXPECT_FAILS(client_.Run("add", {Ramp(kLarge), Ramp(3)}), kInvalidArgument, "[3]");
  EXPECT_FAILS(client_.Run("neg", {1}, {{"colour", "red"}}), kInvalidArgument, "colour");
  EXPECT_FAILS(client_.Run("neg", {Tensor()}), kInvalidArgument, "no tensor");
  EXPECT_FAILS(client_.Run("caf\xE9", {1}), kInvalidArgument, "UTF-8");
  EXPECT_FAILS(client_.Run("neg", {Resident{"\xED\xA0\x80"}}), kInvalidArgument, "UTF-8");
  EXPECT_FAILS(client_.Run("neg", {std::vector<double>(2'200'000)}), kResourceExhausted, "16 MiB");
  EXPECT_TRUE(IsRamp(bystander.Get(), kLarge, 1));
}

TEST_P(Running, AnUploadOverTheMemoryLimitIsCutShortAndTheStreamGoesOn) {
  const ServerProcess small_server({"--memory-limit=32MiB", Flags()[0]});
  Client client(TargetOf(small_server));
  const Tensor huge = Tensor::Empty(DType::kFloat32, {64 << 20});
  EXPECT_FAILS(client.Run("neg", {huge}), kResourceExhausted, "--memory-limit");
  EXPECT_TRUE(IsRamp(client.Run("add", {Ramp(kLarge), 1}), kLarge, 1));
}

TEST_P(Running, ReportsOnTheServer) {
  const ServerInfo info = client_.Info();
  EXPECT_GT(info.threads, 0);
  EXPECT_GT(info.limits.memory_limit_bytes, 0);
  EXPECT_THAT(info.dtypes, testing::Contains("bfloat16"));
  EXPECT_THAT(info.ops, testing::Contains(testing::Field(&ServerInfo::Op::name, "sum_to")));
  EXPECT_TRUE(client_.Health());
}

}  // namespace
}  // namespace fanfold::test
