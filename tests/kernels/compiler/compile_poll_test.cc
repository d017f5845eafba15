// A compile can be stopped in every pass, and knows its heap.

#include <gmock/gmock.h>
#include <malloc.h>

#include "base/status.h"
#include "kernels/compiler/compile.h"
#include "kernels/cpu/cpu_device.h"
#include "tests/kernels/support/request.h"

namespace fanfold::kernels::test {
namespace {

absl::StatusOr<std::shared_ptr<const Executable>> CompileAndPrepare(const Request& r,
                                                                    const CompilePoll& poll) {
  static const std::unique_ptr<Device> kDevice = MakeInlineCpuDevice();
  FANFOLD_ASSIGN_OR_RETURN(Plan plan, Compile(r.program, r.inputs, {.poll = poll}));
  return kDevice->Prepare(std::move(plan), poll);
}

Request HighOrderGradient(int order) {
  Request r;
  const Name x = r.Declared({8});
  Name y = r.Op("div", {r.Op("tanh", {r.Op("mul", {r.Op("exp", {x}), r.Op("sigmoid", {x})})}),
                        r.Op("sqrt", {x})});
  for (int i = 0; i < order; ++i) y = r.Grad(y, {x})[0];
  return r.Output({y});
}

// Layers of every kind of kernel, each with a weight that is updated.
Request Layers(int count) {
  Request r;
  const Name indices = r.Declared({24, 1}, kI32);
  Name y = r.Declared({24, 32});
  Names weights;
  for (int i = 0; i < count; ++i) {
    weights.push_back(r.Declared({32, 32}, kF32, Input::Kind::kResident));
    y = r.Op("log_softmax", {r.Op("gather_nd", {r.Op("matmul", {y, weights.back()}), indices})});
  }
  const Names gradients = r.Grad(y, weights);
  for (int i = 0; i < count; ++i) r.Op("apply_sgd", {weights[i], gradients[i]}, {{"lr", 0.1}});
  return r;
}

Request WideSum(int count, DType dtype) {
  Request r;
  Names xs;
  for (int i = 0; i < count; ++i) xs.push_back(r.Declared({2}, dtype));
  const Name sum = r.Op("square", {r.Op("add_n", xs)});
  return r.Output({sum}).Output(r.Grad(sum, xs));
}

// Each node is folded to a constant of the most elements.
Request FoldedChain(int count) {
  Request r;
  Name y = r.Op("broadcast_to", {r.Op("shape", {r.Declared({3, 5})})}, {{"shape", Shape(8, 2)}});
  for (int i = 0; i < count; ++i)
    y = r.Op("mul", {y, r.Op("add", {y, r.Op("shape", {r.Declared({i + 1})})})});
  return r.Output({y});
}

// Shapes too long to be inline, and tiles whose elements are gathered by tables.
Request ChainOfHighRank(int count) {
  Request r;
  const Name x = r.Declared(Shape(12, 2));
  Name y = x;
  for (int i = 0; i < count; ++i)
    y = r.Op(
        "mul",
        {r.Op("sum", {r.Op("transpose", {y})}, {{"axes", Shape{i % 12}}, {"keepdims", true}}), x});
  return r.Output({y});
}

int CountPolls(const Request& r) {
  int polls = 0;
  OrThrow(CompileAndPrepare(r, [&](int64_t) { return ++polls, absl::OkStatus(); }));
  return polls;
}

TEST(CompilePolls, AnyRefusalEndsTheCompileWithItsOwnStatus) {
  const absl::Status refusal = absl::AbortedError("enough");
  for (const Request& r : {HighOrderGradient(4), Layers(12), WideSum(700, kF32), WideSum(300, kI32),
                           FoldedChain(10)}) {
    const int polls = CountPolls(r);
    ASSERT_GT(polls, 10);
    for (int last = 1; last <= polls; last += 1 + last / 40) {
      int calls = 0;
      const auto poll = [&](int64_t) { return ++calls < last ? absl::OkStatus() : refusal; };
      ASSERT_EQ(CompileAndPrepare(r, poll).status(), refusal) << "at poll " << last;
      ASSERT_EQ(calls, last);
    }
  }
}

TEST(CompilePolls, WorkThatMakesNothingIsPolledToo) {
  // Each gradient node walks the whole chain, and finds no path.
  Request r;
  const Name unused = r.Declared({2});
  Name y = r.Declared({2});
  for (int i = 0; i < 2'000; ++i) y = r.Op("neg", {y});
  const int before = CountPolls(r);
  for (int i = 0; i < 100; ++i) r.Grad(y, {unused});
  EXPECT_GT(CountPolls(r) - before, 100 * 2'000 / 1'000);
}

int64_t HeapInUse() {
  const struct mallinfo2 info = mallinfo2();
  return static_cast<int64_t>(info.uordblks + info.hblkhd);
}

TEST(CompilePolls, EstimatesLieBetweenTheRealHeapAndThriceIt) {
  // Blocks that this thread has freed lately count as in use.
  constexpr int64_t kCached = 128 << 10;
  const int64_t before_probe = HeapInUse();
  const std::vector<char> probe(kCached);
  if (HeapInUse() < before_probe + kCached) GTEST_SKIP() << "a sanitizer has replaced malloc";
  const std::pair<const char*, Request> programs[] = {
      {"gradient", HighOrderGradient(7)}, {"layers", Layers(300)},
      {"wide", WideSum(20'000, kF32)},    {"wide integers", WideSum(20'000, kI32)},
      {"folded", FoldedChain(1'000)},     {"high rank", ChainOfHighRank(500)}};
  for (const auto& [name, r] : programs) {
    SCOPED_TRACE(name);
    const int64_t start = HeapInUse();
    int64_t polls = 0, most_real = 0, most_estimated = 0, worst_shortfall = 0;
    auto executable = OrThrow(CompileAndPrepare(r, [&](int64_t bytes) {
      most_estimated = std::max(most_estimated, bytes);
      if (++polls % 16 != 0) return absl::OkStatus();  // Measuring walks the allocator's lists.
      const int64_t real = HeapInUse() - start;
      most_real = std::max(most_real, real);
      worst_shortfall = std::max(worst_shortfall, real - bytes);
      return absl::OkStatus();
    }));
    EXPECT_LE(worst_shortfall, kCached);
    EXPECT_GT(most_real, 1 << 20);

    const int64_t estimated = executable->bytes, with_executable = HeapInUse();
    executable.reset();
    const int64_t real = with_executable - HeapInUse();
    EXPECT_GE(estimated, real);
    // The layers' machine code lies in pages of its own, which malloc does not see.
    if (std::string_view(name) == "layers") continue;
    EXPECT_LE(estimated, 3 * real + kCached);
    EXPECT_LE(most_estimated, 3 * most_real);
  }
}

}  // namespace
}  // namespace fanfold::kernels::test
