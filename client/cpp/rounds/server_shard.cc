#include "client/cpp/rounds/server_shard.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "base/copy.h"
#include "base/shape.h"
#include "base/units.h"
#include "client/cpp/calls/codec.h"
#include "client/cpp/fail.h"
#include "proto/wire/transport.h"

namespace fanfold::internal {
namespace {

// A worker's connections share its link unevenly, and a server can only go at the pace of its
// slowest rank. Whatever one connection gains on the others leaves the downloads idle, and comes
// back as a tail at the end, so each is held close to its results.
constexpr int kMostChunksAhead = 4;

// Results lag the upload by a chunk, which adds that fraction to the time on a network, while large
// chunks take a fifth less CPU time. So a chunk is about 4% of what the server gets, in whole
// steps.
int64_t ChunkBytesFor(const std::vector<base::TensorStripes>& tensors) {
  int64_t bytes = 0;
  for (const base::TensorStripes& stripes : tensors) bytes += stripes.bytes();
  return std::clamp<int64_t>(std::bit_floor<uint64_t>(bytes / 24), base::kStripeStepBytes,
                             base::kStripeBytes);
}

}  // namespace

ServerShard::ServerShard(std::shared_ptr<Round> round, uint64_t tag, const ShardTarget& way)
    : round_(std::move(round)), tag_(tag), probe_(way.probe) {
  std::vector<int64_t> sizes;
  sizes.reserve(round_->items.size());
  for (const Round::Item& item : round_->items) sizes.push_back(std::ssize(item.input.bytes()));
  stripes_ = base::StripesOf(sizes, way.server, way.servers);

  alignas(8) std::array<char, 4096> first_block;
  google::protobuf::Arena arena(first_block.data(), first_block.size());
  auto& message = *google::protobuf::Arena::CreateMessage<v1::WorkerMessage>(&arena);
  v1::Contribution& out = *message.add_contributions();
  if (probe_) {
    out.set_kind(v1::Contribution::KIND_LATEST);
  } else {
    out = round_->header;
    shared_ = round_->shared && way.regions && WriteSharedTensors(way.regions, out);
    const int64_t chunk_bytes = ChunkBytesFor(stripes_);
    if (!shared_) WriteTensors(chunk_bytes, out);
    if (way.servers > 1 && out.kind() == v1::Contribution::KIND_ALL_REDUCE) {
      max_lead_ = kMostChunksAhead * chunk_bytes;
    }
  }
  out.set_tag(tag);
  out.set_timeout_micros(MicrosUntil(round_->deadline));
  if (const size_t size = message.ByteSizeLong(); size > wire::kMaxMessageBytes) {
    Fail(Code::kResourceExhausted, "the names and shapes of ", sizes.size(), " tensors take ",
         base::FormatBytes(size), ", and a message holds at most ",
         base::FormatBytes(wire::kMaxMessageBytes));
  }
  message_ = message.SerializeAsString();
}

// Shared memory is only ever a faster way, so where the server refuses it the bytes use the stream.
bool ServerShard::WriteSharedTensors(const std::shared_ptr<RegionSocket>& regions,
                                     v1::Contribution& out) const {
  const auto write = [&](const Round::Slot& slot, v1::Tensor& tensor) {
    WriteRange({slot.region, slot.region->Token(regions)}, slot.bytes, *tensor.mutable_shared());
  };
  try {
    for (const Round::Item& item : round_->items) {
      v1::Tensor& tensor = *out.add_tensors();
      tensor.set_name(item.name);
      WriteHeader(item.input, tensor);
      if (round_->has_elements) write(item.shared_input, tensor);
      write(item.shared_output, *out.add_destinations());
    }
    return true;
  } catch (const Error&) {
    out.clear_tensors();
    out.clear_destinations();
    return false;
  }
}

void ServerShard::WriteTensors(int64_t chunk_bytes, v1::Contribution& out) {
  size_t inline_bytes = 0;
  for (size_t i = 0; i < stripes_.size(); ++i) {
    const Round::Item& item = round_->items[i];
    const base::TensorStripes& stripes = stripes_[i];
    v1::Tensor& tensor = *out.add_tensors();
    tensor.set_name(item.name);
    WriteHeader(item.input, tensor);
    if (!round_->has_elements) continue;

    // So few bytes are at most one stripe.
    const size_t size = stripes.bytes();
    if (size < wire::kSmallestChunked && inline_bytes + size < wire::kChunkBytes) {
      inline_bytes += size;
      const std::byte* data = item.input.bytes().data() + (size > 0 ? stripes.offset(0) : 0);
      tensor.mutable_raw()->append(reinterpret_cast<const char*>(data), size);
      continue;
    }
    tensor.set_chunked(true);
    for (int64_t s = 0; s < stripes.count(); ++s) {
      for (int64_t done = 0; done < stripes.length(s); done += chunk_bytes) {
        const int64_t length = std::min(chunk_bytes, stripes.length(s) - done);
        upload_.push_back(
            {item.input.bytes().subspan(stripes.offset(s) + done, length), &item.input});
      }
    }
  }
}

grpc::ByteBuffer ServerShard::NextChunk() {
  const auto [bytes, tensor] = upload_[next_++];
  lead_ += std::ssize(bytes);
  v1::WorkerMessage message;
  message.set_chunk_tag(tag_);
  if (tensor->owner()) return wire::MakeFrame(message, bytes, tensor->owner());
  // gRPC may hold a chunk after its round has failed, so it is never given memory with no owner.
  const auto copy = std::make_shared<std::vector<std::byte>>(bytes.begin(), bytes.end());
  return wire::MakeFrame(message, *copy, copy);
}

void ServerShard::Receive(const v1::RoundResult& result, Memory& memory) {
  if (std::exchange(answered_, true)) FailMalformed("two results for one round");
  if (result.code() != 0) {
    error_.emplace(CodeFromWire(result.code()), result.message());
    return;
  }
  Result& filled = round_->call->result;
  filled.contributors = ToVector(result.contributors());
  filled.step = result.step();
  const v1::Contribution::Kind kind = round_->header.kind();
  if (kind == v1::Contribution::KIND_INIT) return;
  if (kind == v1::Contribution::KIND_LATEST || kind == v1::Contribution::KIND_STEP) {
    return ReceiveWeights(result, memory);
  }
  if (result.tensors_size() != stripes_.size()) FailMalformed("the wrong tensors");
  for (int i = 0; i < result.tensors_size(); ++i) ReceiveTensor(result.tensors(i), i);
}

void ServerShard::Receive(wire::Chunk& chunk) {
  lead_ -= static_cast<int64_t>(chunk.size());
  if (!download_.Receive(chunk).ok()) FailMalformed("bytes that do not fit a shape");
}

void ServerShard::ReceiveTensor(const v1::Tensor& tensor, size_t index) {
  const Round::Item& item = round_->items[index];
  const base::TensorStripes& stripes = stripes_[index];
  const std::span<std::byte> output = item.output.bytes();
  if (shared_ && item.shared_output.bytes.data() == output.data()) return;
  if (!shared_ && !tensor.chunked() && tensor.raw().size() != stripes.bytes() * round_->copies) {
    FailMalformed("bytes that do not fit a shape");
  }
  const char* raw = tensor.raw().data();
  for (int64_t s = 0; s < stripes.count(); ++s) {
    for (int copy = 0; copy < round_->copies; ++copy) {
      const size_t offset = copy * item.input.bytes().size() + stripes.offset(s);
      const std::span<std::byte> place = output.subspan(offset, stripes.length(s));
      if (shared_) {
        base::CopyPiece(item.shared_output.bytes.subspan(offset, place.size()), place.data(),
                        round_->result_bytes);
      } else if (tensor.chunked()) {
        download_.Expect(place);
      } else {
        std::memcpy(place.data(), std::exchange(raw, raw + place.size()), place.size());
      }
    }
  }
}

// Those that the caller named come first, in its order.
void ServerShard::ReceiveWeights(const v1::RoundResult& result, Memory& memory) {
  const std::vector<Round::Item>& items = round_->items;
  std::vector<Round::Item> weights;
  for (const v1::Tensor& tensor : result.tensors()) {
    const Tensor weight =
        memory.Allocate(OrThrow(base::ParseDType(tensor.dtype())), ToVector(tensor.shape()));
    if (tensor.chunked()) {
      download_.Expect(weight.bytes());
    } else if (tensor.raw().size() == weight.bytes().size()) {
      tensor.raw().copy(reinterpret_cast<char*>(weight.bytes().data()), tensor.raw().size());
    } else {
      FailMalformed("bytes that do not fit a shape");
    }
    const auto given = std::ranges::lower_bound(items, tensor.name(), {}, &Round::Item::name);
    const bool named = given != items.end() && given->name == tensor.name();
    weights.push_back({.name = tensor.name(),
                       .position = named ? given->position : items.size() + weights.size(),
                       .output = weight});
  }
  std::ranges::sort(weights, {}, &Round::Item::position);
  Result& filled = round_->call->result;
  filled.names.clear();
  filled.outputs.clear();
  for (Round::Item& weight : weights) {
    if (weights.size() > 1 || !weight.name.empty()) filled.names.push_back(std::move(weight.name));
    filled.outputs.push_back(std::move(weight.output));
  }
}

void ServerShard::Retire() const {
  if (!shared_) return;
  for (const Round::Item& item : round_->items) item.shared_output.region->Retire();
}

}  // namespace fanfold::internal
