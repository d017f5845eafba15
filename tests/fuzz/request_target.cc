// The request decoder reads any bytes as protobuf would, wherever gRPC's slices end, and whatever
// they ask for is answered. An input is one StreamRequest as it travels.

#include "proto/wire/frame.h"
#include "tests/fuzz/calls.h"
#include "tests/fuzz/mutate.h"
#include "tests/fuzz/peer.h"

namespace fanfold::fuzz {
namespace {

void CompareWithProtobuf(const grpc::ByteBuffer& frame) {
  v1::StreamRequest expected, found;
  wire::Chunk chunk;
  const bool parsed = wire::ParseFrame(frame, found, chunk).ok();
  std::string bytes(parsed ? chunk.size() : 0, '\0');
  chunk.Read(std::as_writable_bytes(std::span(bytes)));
  if (!expected.ParseFromString(BytesOf(frame))) return;
  found.set_chunk(bytes);
  Require(parsed && found.SerializeAsString() == expected.SerializeAsString(),
          "a frame reads as protobuf reads it", ToText(expected), "is not\n", ToText(found));
}

bool Answer(Rig& rig, const grpc::ByteBuffer& frame, bool is_stream) {
  const std::shared_ptr<Peer> peer = MakeRuntimePeer(rig, is_stream);
  peer->Send(frame);
  if (peer->open()) peer->HalfClose();
  Settle(rig, {&peer, 1});
  return peer->CheckEnd();
}

bool RunRequestBytes(std::string_view input) {
  const google::protobuf::LogSilencer silence;
  Rig rig;
  const grpc::ByteBuffer frame = rig.Frame(std::string(input));
  CompareWithProtobuf(frame);
  const bool served = Answer(rig, frame, /*is_stream=*/true);
  v1::StreamRequest message;
  if (message.ParseFromString(std::string(input)) && !message.calls().empty())
    Answer(rig, rig.Frame(message.calls().rbegin()->SerializeAsString()), /*is_stream=*/false);
  return served;
}

std::vector<std::string> RequestSeeds() {
  std::vector<std::string> seeds;
  for (const v1::StreamRequest& message : ExampleMessages())
    seeds.push_back(message.SerializeAsString());
  return seeds;
}

void MutateRequest(std::string& input, std::string_view other, Dice& dice) {
  const google::protobuf::LogSilencer silence;
  v1::StreamRequest message, donor;
  if (dice.OneIn(4) || !message.ParseFromString(input)) return dice.Scramble(input);
  if (!donor.ParseFromString(std::string(other))) donor.Clear();
  MutateMessage(message, donor, dice);
  input = message.SerializeAsString();
}

}  // namespace

const Target kRequestTarget = {"request", RunRequestBytes, RequestSeeds, MutateRequest};

}  // namespace fanfold::fuzz
