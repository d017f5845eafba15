#include <map>

#include "server/rpc/codec/call_codec.h"
#include "server/rpc/outbox.h"
#include "tests/fuzz/peer.h"
#include "tests/fuzz/target.h"

namespace fanfold::fuzz {
namespace {

using server::Clock;

class RuntimePeer final : public Peer,
                          public server::Caller,
                          public std::enable_shared_from_this<RuntimePeer> {
 public:
  RuntimePeer(Rig& rig, bool streams) : runtime_(rig.runtime()) {
    is_stream = streams;
    usage = std::make_shared<server::ClientUsage>();
  }

  void Send(const grpc::ByteBuffer& frame) override {
    const server::Scheduler::DispatchScope dispatch(runtime_.scheduler());
    v1::StreamRequest message;
    wire::Chunk chunk;
    google::protobuf::MessageLite* parsed = &message;
    if (!is_stream) parsed = message.add_calls();
    if (!wire::ParseFrame(frame, *parsed, chunk).ok()) return Cut();
    for (const v1::Call& call : message.calls()) {
      ++replies_owed_[call.tag()];
      if (!server::AcceptCall(call, shared_from_this(), Clock::now(), DeadlineOf(call), inbox_)
               .ok())
        return Cut();
    }
    if (is_stream && chunk.size() > 0) inbox_.Receive(message.chunk_tag(), chunk);
    for (const uint64_t tag : message.cancel()) inbox_.Cancel(tag);
    open_ = is_stream;
  }

  void HalfClose() override {
    open_ = false;
    inbox_.EndUploads();
  }

  void Cut() override {
    open_ = false;
    cut_ = failed_ = true;
    outbox_.Clear();
    inbox_.StopAll(absl::CancelledError("the client has gone"));
  }

  void Expire() override { inbox_.Expire(Clock::now() + std::chrono::hours(2)); }

  bool Read() override {
    if (outbox_.empty()) return false;
    is_stream ? ReadStream() : ReadUnary();
    return true;
  }

  bool open() const override { return open_; }

  bool CheckEnd() override {
    Require(inbox_.empty(), "every request ends");
    Require(usage->held_bytes == 0, "a caller's share of the memory comes back",
            usage->held_bytes.load());
    for (const auto& [tag, count] : replies_owed_)
      Require(cut_ || count == 0, "every call is answered", "tag ", tag);
    for (const auto& [tag, bytes] : bytes_owed_)
      Require(cut_ || bytes == 0, "a reply's chunks add up", "tag ", tag);
    return !failed_;
  }

  void OnFinished(std::shared_ptr<server::Request> request) override {
    inbox_.Forget(request->origin().tag);
    if (!cut_) outbox_.Add(std::move(request));
  }

 private:
  // A timeout of 1 has passed at once, and any other passes at Expire.
  static Clock::time_point DeadlineOf(const v1::Call& call) {
    if (call.timeout_micros() <= 0) return Clock::time_point::max();
    return Clock::now() + std::chrono::hours(call.timeout_micros() == 1 ? 0 : 1);
  }

  void ReadUnary() {
    Require(--replies_owed_.begin()->second == 0, "a call is answered once");
    const absl::Status status = outbox_.TakeUnaryFrame().status();
    if (!status.ok()) RequireKnownFailure(status.raw_code(), std::string(status.message()));
    failed_ = !status.ok();
  }

  void ReadStream() {
    v1::StreamResponse message;
    Require(message.ParseFromString(BytesOf(outbox_.NextStreamFrame())), "a client can parse it");
    for (const v1::Reply& reply : message.replies()) {
      Require(--replies_owed_[reply.tag()] >= 0, "a call is answered once", "tag ", reply.tag());
      Require((reply.code() == 0) == (reply.response_case() != v1::Reply::RESPONSE_NOT_SET),
              "a reply has a response or a failure");
      if (reply.code() != 0) RequireKnownFailure(reply.code(), reply.message());
      failed_ |= reply.code() != 0;
      for (const v1::Tensor& output : reply.run().outputs())
        bytes_owed_[reply.tag()] += ChunkedBytes(output);
      if (reply.has_get()) bytes_owed_[reply.tag()] += ChunkedBytes(reply.get().tensor());
    }
    Require((bytes_owed_[message.chunk_tag()] -= std::ssize(message.chunk())) >= 0,
            "a chunk follows the reply that declares it");
  }

  server::Runtime& runtime_;
  server::Inbox inbox_{runtime_, Rig::metrics()};
  server::Outbox outbox_{Rig::metrics()};
  std::map<uint64_t, int64_t> replies_owed_, bytes_owed_;  // By tag.
  bool open_ = true, cut_ = false, failed_ = false;
};

}  // namespace

std::shared_ptr<Peer> MakeRuntimePeer(Rig& rig, bool is_stream) {
  return std::make_shared<RuntimePeer>(rig, is_stream);
}

}  // namespace fanfold::fuzz
