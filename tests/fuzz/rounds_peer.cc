#include <map>
#include <set>

#include "server/rpc/worker_stream.h"
#include "tests/fuzz/peer.h"
#include "tests/fuzz/target.h"

namespace fanfold::fuzz {
namespace {

class RoundsPeer final : public Peer {
 public:
  explicit RoundsPeer(Rig& rig)
      : rig_(rig),
        worker_(std::make_shared<server::WorkerStream>(
            rig.services(), server::StreamLanes::Events{[this] { woken_ = true; }})) {}

  void Send(const grpc::ByteBuffer& frame) override {
    v1::WorkerMessage message;
    if (message.ParseFromString(BytesOf(frame))) {
      for (const v1::Contribution& contribution : message.contributions()) {
        ++results_owed_[contribution.tag()];
        if (contribution.probe()) probe_tags_.insert(contribution.tag());
      }
      striped_ |= message.join().servers_size() > 1;
    }
    const absl::Status status = worker_->Take(frame, rig_.job_timer().now());
    if (!status.ok()) End(status);
  }

  void HalfClose() override {
    open_ = false;
    worker_->Leave();
  }

  void Cut() override { End(absl::CancelledError("the client has gone")); }

  bool Read() override {
    if (ended_) return false;
    const std::optional<absl::Status> ending = worker_->ending();
    if (!ending && !worker_->has_frame()) return woken_ = false;
    Require(woken_, "a stream with news or an ending is woken");
    ending ? End(*ending) : ReadMessage();
    return true;
  }

  bool open() const override { return open_; }

  bool CheckEnd() override {
    return joined_ && !failed_ && std::ranges::all_of(results_owed_, Paid);
  }

 private:
  static bool Paid(const std::pair<const uint64_t, int64_t>& debt) { return debt.second == 0; }

  void End(const absl::Status& status) {
    if (std::exchange(ended_, true)) return;
    open_ = false;
    if (!status.ok()) RequireKnownFailure(status.raw_code(), std::string(status.message()));
    Require(!status.ok() || striped_ || std::ranges::all_of(bytes_owed_, Paid),
            "a stream that ends well has sent its results whole");
    worker_->Abandon(status.ok() ? absl::CancelledError() : status);
  }

  void ReadMessage() {
    v1::JobMessage message;
    Require(message.ParseFromString(BytesOf(worker_->NextFrame())), "a worker can parse it");
    Require(message.has_joined() != std::exchange(joined_, true), "`joined` comes first, and once");
    for (const v1::RoundResult& result : message.results()) {
      Require(--results_owed_[result.tag()] >= 0, "a contribution is answered once", result.tag());
      if (result.code() != 0) RequireKnownFailure(result.code(), result.message());
      failed_ |= result.code() != 0;
      Require(std::ranges::is_sorted(result.contributors()), "contributors ascend");
      for (int i = 0; i < result.tensors_size(); ++i) {
        const v1::Tensor& tensor = result.tensors(i);
        const bool only_layout =
            server::IsTied({result.ties().data(), result.ties().size() + 0U}, i) ||
            probe_tags_.contains(result.tag());
        if (!striped_ && (tensor.chunked() || !only_layout))
          bytes_owed_[result.tag()] += ChunkedBytes(tensor);
      }
    }
    Require((bytes_owed_[message.chunk_tag()] -= std::ssize(message.chunk())) >= 0 || striped_,
            "a chunk follows the result that declares it");
    worker_->OnWritten();
  }

  Rig& rig_;
  const std::shared_ptr<server::WorkerStream> worker_;
  std::map<uint64_t, int64_t> results_owed_, bytes_owed_;  // By tag.
  std::set<uint64_t> probe_tags_;
  bool striped_ = false;  // With several servers, a result holds only some of its bytes.
  bool open_ = true, woken_ = false, joined_ = false, failed_ = false, ended_ = false;
};

}  // namespace

std::shared_ptr<Peer> MakeRoundsPeer(Rig& rig) { return std::make_shared<RoundsPeer>(rig); }

}  // namespace fanfold::fuzz
