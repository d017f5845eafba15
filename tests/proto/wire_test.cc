// Frames and chunks, against protobuf's own parser and serializer.

#include <gmock/gmock.h>
#include <google/protobuf/util/message_differencer.h>

#include <random>

#include "fanfold/v1/runtime.pb.h"
#include "proto/wire/chunks.h"

namespace fanfold::wire {
namespace {

using google::protobuf::util::MessageDifferencer;
using v1::StreamRequest;

std::string RandomBytes(size_t size, std::mt19937& random) {
  std::string bytes(size, 0);
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

std::span<std::byte> BytesOf(std::string& text) { return std::as_writable_bytes(std::span(text)); }

// In slices of random lengths, some of them empty.
grpc::ByteBuffer Sliced(const std::string& bytes, std::mt19937& random) {
  std::vector<grpc::Slice> slices;
  const size_t longest = size_t{2} << random() % 10;
  for (size_t at = 0; at < bytes.size(); at += slices.back().size())
    slices.emplace_back(bytes.substr(at, random() % longest));
  return {slices.data(), slices.size()};
}

std::string Flattened(const grpc::ByteBuffer& frame) {
  grpc::Slice slice;
  EXPECT_TRUE(frame.DumpToSingleSlice(&slice).ok());
  return {slice.begin(), slice.end()};
}

// Fields in any order, any of them repeated, with some that the message does not know.
std::string RandomFields(std::mt19937& random) {
  std::string bytes;
  for (size_t fields = random() % 7; fields > 0; --fields) {
    StreamRequest part;
    const size_t kind = random() % 6;
    if (kind == 0) part.add_calls()->set_tag(random());
    if (kind == 1) part.add_cancel(random());
    if (kind == 2) part.set_chunk_tag(random());
    if (kind == 3) part.set_chunk(RandomBytes(random() % 300, random));
    if (kind == 4) part.GetReflection()->MutableUnknownFields(&part)->AddFixed32(15, random());
    if (kind == 5)
      part.GetReflection()->MutableUnknownFields(&part)->AddLengthDelimited(99, "z\1z");
    bytes += part.SerializeAsString();
  }
  return bytes;
}

// Whether the bytes are valid, on which the two parsers must agree too.
bool ExpectParsedAsProtobufDoes(const std::string& bytes, std::mt19937& random,
                                StreamRequest& actual, Chunk& chunk) {
  StreamRequest expected;
  const bool valid = expected.ParseFromString(bytes);
  const absl::Status status = ParseFrame(Sliced(bytes, random), actual, chunk);
  EXPECT_EQ(status.ToString(),
            valid ? "OK" : "INVALID_ARGUMENT: not a valid fanfold.v1.StreamRequest")
      << testing::PrintToString(bytes);
  if (!valid || !status.ok()) return false;
  EXPECT_EQ(actual.chunk(), "");
  std::string payload(chunk.size(), 0);
  const size_t first = random() % (payload.size() + 1);
  chunk.Read(BytesOf(payload).first(first));
  chunk.Read(BytesOf(payload).subspan(first));
  EXPECT_EQ(chunk.size(), 0);
  actual.set_chunk(payload);
  EXPECT_TRUE(MessageDifferencer::Equals(actual, expected)) << testing::PrintToString(bytes);
  return true;
}

TEST(ParseFrame, ReadsFieldsInAnyOrderAcrossAnySlices) {
  std::mt19937 random(1);
  StreamRequest message;
  Chunk chunk;
  for (int i = 0; i < 3000 && !HasFailure(); ++i)
    EXPECT_TRUE(ExpectParsedAsProtobufDoes(RandomFields(random), random, message, chunk));
}

TEST(ParseFrame, RefusesJustWhatProtobufRefuses) {
  const google::protobuf::LogSilencer quiet;
  std::mt19937 random(2);
  StreamRequest message;
  Chunk chunk;
  int refused = 0;
  for (int i = 0; i < 10'000 && !HasFailure(); ++i) {
    std::string bytes = RandomFields(random);
    if (bytes.empty()) continue;
    const size_t at = random() % std::min<size_t>(bytes.size(), i % 4 == 0 ? SIZE_MAX : 24);
    i % 4 == 0 ? bytes.resize(at) : void(bytes[at] = static_cast<char>(random()));
    refused += ExpectParsedAsProtobufDoes(bytes, random, message, chunk) ? 0 : 1;
  }
  EXPECT_GT(refused, 1000);
  for (const char* length : {"\xFF\xFF\xFF\xFF\x07", "\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\x01"})
    EXPECT_FALSE(
        ExpectParsedAsProtobufDoes(std::string("z") + length + "abc", random, message, chunk));
}

TEST(MakeFrame, WritesWhatProtobufWould) {
  std::mt19937 random(3);
  for (size_t size : {0, 1, 127, 128, 20'000}) {
    std::string payload = RandomBytes(size, random);
    StreamRequest message;
    if (size % 2 == 0) message.set_chunk_tag(size);
    const std::string bytes = Flattened(MakeFrame(message, BytesOf(payload)));
    message.set_chunk(payload);
    EXPECT_EQ(bytes, message.SerializeAsString());
  }
}

TEST(MakeFrame, HoldsTheOwnerUntilTheLastCopyGoes) {
  auto payload = std::make_shared<std::string>(1000, 'x');
  const std::weak_ptr<std::string> watcher = payload;
  grpc::ByteBuffer frame = MakeFrame(StreamRequest(), BytesOf(*payload), payload);
  grpc::ByteBuffer copy = frame;
  payload.reset();
  frame.Clear();
  EXPECT_FALSE(watcher.expired());
  copy.Clear();
  EXPECT_TRUE(watcher.expired());
}

TEST(Chunks, CarryTensorsOfAnySize) {
  std::mt19937 random(4);
  std::vector<std::string> sent;
  std::vector<std::string> received;
  for (size_t size :
       {size_t{0}, size_t{1}, kChunkBytes, size_t{0}, 2 * kChunkBytes + 3, size_t{0}}) {
    sent.push_back(RandomBytes(size, random));
    received.emplace_back(size, 0);
  }
  ChunkSender sender;
  base::ChunkReceiver receiver;
  for (std::string& tensor : sent) sender.Add(BytesOf(tensor), nullptr);
  for (std::string& tensor : received) receiver.Expect(BytesOf(tensor));
  std::vector<size_t> sizes;
  while (!sender.done()) {
    StreamRequest message;
    Chunk chunk;
    ASSERT_EQ(ParseFrame(sender.NextFrame(message), message, chunk), absl::OkStatus());
    sizes.push_back(chunk.size());
    ASSERT_EQ(receiver.Receive(chunk), absl::OkStatus());
  }
  EXPECT_THAT(sizes, testing::ElementsAre(1, kChunkBytes, kChunkBytes, kChunkBytes, 3));
  EXPECT_EQ(receiver.missing_bytes(), 0);
  EXPECT_TRUE(received == sent);
}

TEST(Chunks, MaySpanTensorsButNotRunPastTheLast) {
  std::string first(2, '.');
  std::string second(3, '.');
  base::ChunkReceiver receiver;
  receiver.Expect(BytesOf(first));
  receiver.Expect(BytesOf(second));
  const auto receive = [&](std::string payload) {
    StreamRequest message;
    Chunk chunk;
    EXPECT_EQ(ParseFrame(MakeFrame(message, BytesOf(payload)), message, chunk), absl::OkStatus());
    return receiver.Receive(chunk).ToString();
  };
  EXPECT_EQ(receive("abc"), "OK");
  EXPECT_EQ(receive("defg"),
            "INVALID_ARGUMENT: the chunks hold 2 bytes more than the shapes declare");
  EXPECT_EQ(first + second, "abc..");
  EXPECT_EQ(receiver.missing_bytes(), 2);
}

}  // namespace
}  // namespace fanfold::wire
