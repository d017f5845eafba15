#include "server/runtime/runtime.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <map>

#include "base/refusal.h"
#include "kernels/cpu/cpu_device.h"
#include "server/runtime/inbox.h"

namespace fanfold::server {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr std::array<int64_t, 1> kPairShape = {2};
constexpr std::array<float, 2> kPair = {1, 2};

TensorArg RawPair(std::string_view name) {
  return {.name = name,
          .dtype = "float32",
          .shape = kPairShape,
          .source = TensorArg::Source::kRaw,
          .raw = std::as_bytes(std::span(kPair))};
}

TensorArg ChunkedPair(std::string_view name) {
  return {
      .name = name, .dtype = "float32", .shape = kPairShape, .source = TensorArg::Source::kChunked};
}

TensorArg ResidentInput(std::string_view name) {
  return {.name = name, .source = TensorArg::Source::kResident, .resident = name};
}

// Computes y = op(a, b).
RunArgs BinaryOp(const std::string& op, const TensorArg& a, const TensorArg& b) {
  RunArgs args{.inputs = {a, b}};
  args.program.nodes.push_back({op, {std::string(a.name), std::string(b.name)}, {"y"}});
  args.program.outputs = {"y"};
  return args;
}

std::vector<float> FloatsOf(const OutputTensor& output) {
  const std::span<float> elements = output.tensor.elements<float>();
  return {elements.begin(), elements.end()};
}

class MemoryChunk final : public base::ReceivedChunk {
 public:
  explicit MemoryChunk(std::span<const std::byte> bytes) : bytes_(bytes) {}
  size_t size() const override { return bytes_.size(); }

 private:
  std::span<const std::byte> Take(size_t most) override {
    const std::span<const std::byte> piece = bytes_.first(std::min(most, bytes_.size()));
    bytes_ = bytes_.subspan(piece.size());
    return piece;
  }

  std::span<const std::byte> bytes_;
};

// A stream's client of a runtime that has no threads, so each test decides when compiles run.
class RuntimeTest : public testing::Test, public Caller {
 protected:
  static constexpr int kQueueSize = 3;
  static constexpr int64_t kMemoryLimit = 8 << 20;

  RuntimeTest() {
    is_stream = true;
    usage = std::make_shared<ClientUsage>();
  }

  void TearDown() override {
    inbox_.StopAll(absl::CancelledError("the test has ended"));
    RunCompiles();
    finished_.clear();
    EXPECT_EQ(usage->held_bytes, 0);
    EXPECT_EQ(runtime_.scheduler().depth(), 0);
  }

  // Returns the call's tag.
  uint64_t Send(Method method, CallArgs args,
                Clock::time_point deadline = Clock::time_point::max()) {
    const std::shared_ptr<Caller> unowned(std::shared_ptr<Caller>(), this);
    const auto decode = [&](CallArgs& out) {
      out = std::move(args);
      return absl::OkStatus();
    };
    EXPECT_TRUE(inbox_.Accept({unowned, method, ++last_tag_, Clock::now(), deadline}, decode).ok());
    return last_tag_;
  }

  void OnFinished(std::shared_ptr<Request> request) override {
    const uint64_t tag = request->origin().tag;
    inbox_.Forget(tag);
    finished_[tag] = std::move(request);
  }

  void RunCompiles() {
    while (runtime_.RunOne()) {
    }
  }

  const absl::Status& StatusOf(uint64_t tag) const { return finished_.at(tag)->status(); }

  template <typename Result>
  Result ResultOf(uint64_t tag) {
    if (!StatusOf(tag).ok()) throw std::runtime_error(StatusOf(tag).ToString());
    return std::get<Result>(finished_.at(tag)->TakeResult());
  }

  kernels::BufferPool pool_{kMemoryLimit};
  const std::unique_ptr<kernels::Device> device_ = kernels::MakeInlineCpuDevice();
  Store store_{pool_};
  const ResidentMemory resident_memory_{pool_, nullptr};
  const Regions regions_{pool_};
  Metrics metrics_;
  Runtime runtime_{
      {pool_, *device_, store_, resident_memory_, regions_, /*checkpointer=*/nullptr, metrics_},
      {.limits = {.max_queue_size = kQueueSize}, .background_threads = 0}};
  Inbox inbox_{runtime_, metrics_};
  std::map<uint64_t, std::shared_ptr<Request>> finished_;
  uint64_t last_tag_ = 0;
};

TEST_F(RuntimeTest, AProgramIsCompiledOnceAndThenRunsInline) {
  const uint64_t first = Send(Method::kRun, BinaryOp("add", RawPair("a"), RawPair("b")));
  EXPECT_THAT(finished_, IsEmpty());
  RunCompiles();
  EXPECT_THAT(FloatsOf(ResultOf<RunResult>(first).outputs.at(0)), ElementsAre(2, 4));

  const uint64_t second = Send(Method::kRun, BinaryOp("add", RawPair("a"), RawPair("b")));
  EXPECT_THAT(FloatsOf(ResultOf<RunResult>(second).outputs.at(0)), ElementsAre(2, 4));
}

TEST_F(RuntimeTest, RequestsInOneScopeShareABatch) {
  const RunArgs args = BinaryOp("mul", RawPair("a"), RawPair("b"));
  Send(Method::kRun, args);
  RunCompiles();
  {
    const Scheduler::DispatchScope dispatch(runtime_.scheduler());
    Send(Method::kRun, args);
    Send(Method::kRun, args);
  }
  EXPECT_EQ(ResultOf<RunResult>(last_tag_).timing.batch_size, 2);
}

TEST_F(RuntimeTest, AnUpdateIsCommittedWithANewVersion) {
  const uint64_t put = Send(Method::kPut, PutArgs{.tensor = RawPair("w")});
  const uint64_t old_version = ResultOf<PutResult>(put).info.resident->version;
  RunArgs update = BinaryOp("assign_add", ResidentInput("w"), RawPair("delta"));
  const uint64_t run = Send(Method::kRun, update);
  const uint64_t get = Send(Method::kGet, GetArgs{.name = "w"});
  RunCompiles();

  const auto got = ResultOf<GetResult>(get);
  EXPECT_THAT(FloatsOf(got.tensor), ElementsAre(2, 4));
  EXPECT_GT(got.version, old_version);
  EXPECT_EQ(ResultOf<RunResult>(run).updated.at(0).resident->version, got.version);

  update.guards = {{"w", old_version}};
  EXPECT_TRUE(absl::IsFailedPrecondition(StatusOf(Send(Method::kRun, update))));
}

TEST_F(RuntimeTest, OnlyRequestsForTheSameNameWaitForAnUpload) {
  const uint64_t put = Send(Method::kPut, PutArgs{.tensor = ChunkedPair("w")});
  const uint64_t same = Send(Method::kGet, GetArgs{.name = "w"});
  const uint64_t other = Send(Method::kGet, GetArgs{.name = "v"});
  EXPECT_TRUE(absl::IsNotFound(StatusOf(other)));
  EXPECT_FALSE(finished_.contains(same));

  MemoryChunk chunk(std::as_bytes(std::span(kPair)));
  inbox_.Receive(put, chunk);
  EXPECT_THAT(FloatsOf(ResultOf<GetResult>(same).tensor), ElementsAre(1, 2));
}

TEST_F(RuntimeTest, AnExpiredUploadStoresNothing) {
  const Clock::time_point deadline = Clock::now() + std::chrono::hours(1);
  const uint64_t put = Send(Method::kPut, PutArgs{.tensor = ChunkedPair("w")}, deadline);
  EXPECT_EQ(inbox_.Expire(Clock::now()), deadline);
  inbox_.Expire(deadline);
  EXPECT_TRUE(absl::IsDeadlineExceeded(StatusOf(put)));
  EXPECT_EQ(store_.totals().tensors, 0);
}

TEST_F(RuntimeTest, AFullQueueRefusesWithItsReasonAndStillLists) {
  for (int i = 0; i < kQueueSize; ++i) Send(Method::kPut, PutArgs{.tensor = ChunkedPair("w")});
  const absl::Status& refused = StatusOf(Send(Method::kGet, GetArgs{.name = "v"}));
  EXPECT_TRUE(absl::IsResourceExhausted(refused));
  EXPECT_EQ(base::RefusalOf(refused), Refusal::kQueue);
  EXPECT_TRUE(StatusOf(Send(Method::kList, ListArgs())).ok());
}

TEST_F(RuntimeTest, AnInputOverTheBudgetIsRefusedForMemory) {
  const std::array<int64_t, 1> shape = {kMemoryLimit};
  TensorArg large = ChunkedPair("a");
  large.shape = shape;
  const absl::Status& refused = StatusOf(Send(Method::kRun, BinaryOp("add", large, RawPair("b"))));
  EXPECT_THAT(std::string(refused.message()), HasSubstr("input \"a\""));
  EXPECT_EQ(base::RefusalOf(refused), Refusal::kMemory);
}

TEST_F(RuntimeTest, DrainingRefusesNewRequestsAndFinishesAdmittedOnes) {
  const uint64_t admitted = Send(Method::kRun, BinaryOp("add", RawPair("a"), RawPair("b")));
  runtime_.Drain();
  EXPECT_TRUE(absl::IsUnavailable(StatusOf(Send(Method::kInfo, {}))));
  RunCompiles();
  EXPECT_TRUE(StatusOf(admitted).ok());
}

}  // namespace
}  // namespace fanfold::server
