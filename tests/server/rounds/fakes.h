// A transport that a test drives byte by byte, and a fixture with jobs, no threads and no real
// time.

#ifndef FANFOLD_TESTS_SERVER_ROUNDS_FAKES_H_
#define FANFOLD_TESTS_SERVER_ROUNDS_FAKES_H_

#include <gmock/gmock.h>

#include <cstring>
#include <deque>
#include <map>

#include "absl/memory/memory.h"
#include "server/rounds/jobs.h"
#include "tests/server/support/manual_threads.h"

namespace fanfold::server {

using Floats = std::vector<float>;
inline constexpr int64_t kStripeFloats = base::kStripeBytes / sizeof(float);

MATCHER_P2(Fails, code, text, "") {
  const std::optional<absl::Status>& status = arg;
  *result_listener << (status ? status->ToString() : "there is no status");
  return status && status->code() == code && status->message().find(text) != std::string::npos;
}

// Gives one float32 tensor. It asks for each stripe's destination before it writes there.
class FakeSource final : public SliceSource {
 public:
  explicit FakeSource(Floats values) : values_(std::move(values)) {}

  // Does nothing unless the job has opened the source.
  void Send(int64_t floats) {
    if (!opened()) return;
    for (const int64_t end = std::min(sent_ + floats * 4, size()); sent_ < end;) {
      const int64_t within = sent_ % base::kStripeBytes;
      if (within == 0) {
        const Slice stripe{.offset = sent_, .length = std::min(base::kStripeBytes, size() - sent_)};
        stripes_[sent_ / base::kStripeBytes] = receiver_.destination(stripe).value();
      }
      const Bytes& stripe = stripes_.at(sent_ / base::kStripeBytes);
      const int64_t count = std::min(end - sent_, stripe.size - within);
      std::memcpy(stripe.data.get() + within, reinterpret_cast<char*>(values_.data()) + sent_,
                  count);
      sent_ += count;
    }
    receiver_.on_progress();
  }
  void SendAll() { Send(size() / 4); }

  void Cut() {
    cut_ = true;
    receiver_.on_progress();
  }

  bool opened() const { return receiver_.destination != nullptr; }
  int64_t released_bytes = 0;

 private:
  int64_t size() const { return std::ssize(values_) * 4; }

  void Open(const Receiver& receiver) override { receiver_ = receiver; }
  int64_t ArrivedBytes(const Slice& next) const override {
    return std::clamp<int64_t>(sent_ - next.offset, 0, next.length);
  }
  Bytes Take(const Slice& slice) override {
    const int64_t index = slice.offset / base::kStripeBytes;
    Bytes bytes = stripes_.at(index).Subrange(slice.offset % base::kStripeBytes, slice.length);
    if (slice.ends_stripe) stripes_.erase(index);
    return bytes;
  }
  void Release(const Slice& slice) override { released_bytes += slice.length; }
  int64_t owed_bytes() const override { return size() - sent_; }
  bool IsCutOff(const Slice& next) const override { return cut_ && ArrivedBytes(next) == 0; }

  Floats values_;
  Receiver receiver_;
  std::map<int64_t, Bytes> stripes_;
  int64_t sent_ = 0;
  bool cut_ = false;
};

// Collects one float32 result, either by position or in the order of its pieces.
class FakeSink final : public SliceSink {
 public:
  // A sink is in place if it is given the size of its result.
  explicit FakeSink(std::optional<int64_t> floats = std::nullopt)
      : values(floats.value_or(0)), in_place_(floats.has_value()) {}

  Floats values;
  std::shared_ptr<const RoundOutput> output;
  int64_t announced_bytes = 0;
  int64_t room = std::numeric_limits<int64_t>::max();
  bool closed = false;

 private:
  bool in_place() const override { return in_place_; }
  int64_t room_bytes() const override { return room; }

  void Open(std::shared_ptr<const RoundOutput> given, int64_t bytes) override {
    output = std::move(given);
    announced_bytes = bytes;
  }
  void Write(const Slice& /*slice*/, int64_t offset, const Bytes& bytes) override {
    std::memcpy(&values.at(offset / 4), bytes.data.get(), bytes.size);
  }
  void Commit(size_t /*item*/, const Bytes& piece) override {
    if (in_place_) return;
    const auto* first = reinterpret_cast<const float*>(piece.data.get());
    values.insert(values.end(), first, first + piece.size / 4);
    room -= piece.size;
  }
  void Close() override { closed = true; }

  const bool in_place_;
};

struct FakeChannel final : WorkerChannel {
  void Welcome(int /*rank*/, uint64_t given) override { epoch = given; }
  void Refuse(uint64_t tag, absl::Status why) override { refusals[tag] = std::move(why); }
  void Warn(std::string warning) override { warnings.push_back(std::move(warning)); }
  void End(absl::Status status) override { ending = std::move(status); }
  void Flush() override {}
  int64_t unread_bytes() const override { return 0; }

  uint64_t epoch = 0;
  std::map<uint64_t, std::optional<absl::Status>> refusals;  // By tag.
  std::vector<std::string> warnings;
  std::optional<absl::Status> ending;
};

// One contribution of one tensor, with the two ends of its transport.
struct FakeCall {
  FakeCall(RoundKind kind, Floats values,
           std::shared_ptr<FakeSink> given = std::make_shared<FakeSink>())
      : contribution{.kind = kind}, sink(std::move(given)) {
    if (!values.empty()) contribution.items = {{"w", {DType::kFloat32, {std::ssize(values)}}}};
    contribution.source = source = std::make_shared<FakeSource>(std::move(values));
    contribution.sink = sink;
  }

  Contribution contribution;
  std::shared_ptr<FakeSource> source;
  std::shared_ptr<FakeSink> sink;
};

struct FakeWorker {
  // Gives the call the next tag, counting from 1.
  FakeCall Give(FakeCall call) {
    member.job->Contribute(member.id, ++last_tag, std::exchange(call.contribution, {}));
    return call;
  }
  void Lose() const { member.job->Lose(member.id, "was lost"); }
  int rank() const { return member.id.rank; }
  std::optional<absl::Status> last_refusal() const { return channel->refusals[last_tag]; }

  std::shared_ptr<FakeChannel> channel;
  Jobs::Membership member;
  uint64_t last_tag = 0;
};

class RoundsTest : public testing::Test {
 protected:
  ~RoundsTest() override {
    for (const FakeWorker& worker : workers_) worker.Lose();
  }

  // The job is always the same one.
  FakeWorker& Join(JoinParams params) {
    params.job.name = "job";
    const auto channel = std::make_shared<FakeChannel>();
    return workers_.emplace_back(FakeWorker{channel, jobs_.Join(params, channel).value()});
  }

  kernels::BufferPool pool_{256 << 20};
  Store store_{pool_};
  const ResidentMemory resident_memory_{pool_, nullptr};
  Metrics metrics_;

  // `jobs_` owns these two.
  ManualExecutor* const executor_ = new ManualExecutor;
  ManualTimer* const timer_ = new ManualTimer;
  Jobs jobs_{{pool_, store_, resident_memory_, /*checkpointer=*/nullptr, metrics_},
             absl::WrapUnique(executor_),
             absl::WrapUnique(timer_)};

 private:
  std::deque<FakeWorker> workers_;
};

// Small whole numbers, which differ by position and by seed, and add exactly.
inline Floats Pattern(int64_t size, int seed) {
  Floats values(size);
  for (int64_t i = 0; i < size; ++i) values[i] = static_cast<float>((i * (seed + 1)) % 1009 + seed);
  return values;
}

inline Floats Sum(Floats a, const Floats& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] += b[i];
  return a;
}

}  // namespace fanfold::server

#endif  // FANFOLD_TESTS_SERVER_ROUNDS_FAKES_H_
