#include "client/cpp/rounds/server_shard.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/copy.h"
#include "base/shape.h"
#include "base/units.h"
#include "client/cpp/calls/codec.h"
#include "client/cpp/fail.h"
#include "proto/wire/transport.h"

namespace fanfold::internal {

ServerShard::ServerShard(std::shared_ptr<Round> round, uint64_t tag, const ShardTarget& target)
    : round_(std::move(round)), tag_(tag), route_(round_->route) {
  std::vector<int64_t> sizes;
  sizes.reserve(round_->items.size());
  for (const Round::Item& item : round_->items) sizes.push_back(std::ssize(item.input.bytes()));
  stripes_ = base::StripesOf(sizes, target.server, target.servers);

  alignas(8) std::array<char, 4096> first_block;
  google::protobuf::Arena arena(first_block.data(), first_block.size());
  auto& message = *google::protobuf::Arena::CreateMessage<v1::WorkerMessage>(&arena);
  v1::Contribution& out = *message.add_contributions();
  out = round_->header;
  out.set_tag(tag);
  out.set_timeout_micros(MicrosUntil(round_->deadline));
  WriteShapes(out);
  if (route_ == Round::Route::kRegions && !WriteSharedRanges(target.regions, out)) {
    route_ = Round::Route::kStream;
  }
  if (route_ == Round::Route::kStream && round_->has_elements) {
    WriteElements(target.max_inline_bytes, out);
  }
  if (const size_t size = message.ByteSizeLong(); size > wire::kMaxMessageBytes) {
    Fail(Code::kResourceExhausted, "the names and shapes of ", sizes.size(), " tensors take ",
         base::FormatBytes(size), ", and a message holds at most ",
         base::FormatBytes(wire::kMaxMessageBytes));
  }
  message_ = message.SerializeAsString();
}

void ServerShard::WriteShapes(v1::Contribution& out) const {
  for (const Round::Item& item : round_->items) {
    v1::Tensor& tensor = *out.add_tensors();
    tensor.set_name(item.name);
    WriteHeader(item.input, tensor);
  }
}

// Returns false, and leaves `out` as it was, if the server cannot map the regions. Shared memory
// only saves time, so the bytes can then use the stream.
bool ServerShard::WriteSharedRanges(const std::shared_ptr<RegionSocket>& regions,
                                    v1::Contribution& out) const {
  if (regions == nullptr) return false;
  const auto write = [&](const Round::SharedBytes& shared, v1::Tensor& tensor) {
    WriteRange({shared.region, shared.region->Token(regions)}, shared.bytes,
               *tensor.mutable_shared());
  };
  try {
    for (int i = 0; i < out.tensors_size(); ++i) {
      const Round::Item& item = round_->items[i];
      if (round_->has_elements) write(item.shared_input, *out.mutable_tensors(i));
      write(item.shared_output, *out.add_destinations());
    }
    return true;
  } catch (const Error&) {
    for (v1::Tensor& tensor : *out.mutable_tensors()) tensor.clear_shared();
    out.clear_destinations();
    return false;
  }
}

void ServerShard::WriteElements(int64_t max_inline_bytes, v1::Contribution& out) {
  int64_t total_bytes = 0;
  for (const base::TensorStripes& stripes : stripes_) total_bytes += stripes.bytes();
  const bool chunked = total_bytes > max_inline_bytes;

  for (int i = 0; i < out.tensors_size(); ++i) {
    const Tensor& input = round_->items[i].input;
    const std::span<const std::byte> bytes = input.bytes();
    v1::Tensor& tensor = *out.mutable_tensors(i);
    if (chunked) {
      tensor.set_chunked(true);
    } else {
      tensor.set_raw("");
    }
    for (int64_t s = 0; s < stripes_[i].count(); ++s) {
      const auto stripe = bytes.subspan(stripes_[i].offset(s), stripes_[i].length(s));
      if (chunked) {
        upload_.Add(stripe, input.owner());
      } else {
        tensor.mutable_raw()->append(reinterpret_cast<const char*>(stripe.data()), stripe.size());
      }
    }
  }
}

void ServerShard::TakeChunk(size_t size, std::vector<grpc::Slice>& message) {
  lead_bytes_ += static_cast<int64_t>(size);
  upload_.TakeChunk(tag_, size, message);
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
  if (kind() == v1::Contribution::KIND_INIT) return;
  if (kind() == v1::Contribution::KIND_LATEST || kind() == v1::Contribution::KIND_STEP) {
    return ReceiveWeights(result, memory);
  }
  if (result.tensors_size() != stripes_.size()) FailMalformed("the wrong tensors");
  if (route_ == Round::Route::kPipe) return;
  for (int i = 0; i < result.tensors_size(); ++i) ReceiveTensor(result.tensors(i), i);
}

void ServerShard::Receive(wire::Chunk& chunk) {
  lead_bytes_ -= static_cast<int64_t>(chunk.size());
  if (!download_.Receive(chunk).ok()) FailMalformed("bytes that do not fit a shape");
}

void ServerShard::ReceiveTensor(const v1::Tensor& tensor, size_t index) {
  const Round::Item& item = round_->items[index];
  const base::TensorStripes& stripes = stripes_[index];
  const std::span<std::byte> output = item.output.bytes();
  const bool shared = route_ == Round::Route::kRegions;
  if (shared && item.shared_output.bytes.data() == output.data()) return;
  if (!shared && !tensor.chunked() &&
      tensor.raw().size() != stripes.bytes() * round_->result_rows) {
    FailMalformed("bytes that do not fit a shape");
  }
  const char* raw = tensor.raw().data();
  for (int64_t s = 0; s < stripes.count(); ++s) {
    for (int row = 0; row < round_->result_rows; ++row) {
      const size_t offset = row * item.input.bytes().size() + stripes.offset(s);
      const std::span<std::byte> place = output.subspan(offset, stripes.length(s));
      if (shared) {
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

// The weights that the caller gave deltas for come first, in the caller's order.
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

void ServerShard::RetireRegions() const {
  if (route_ != Round::Route::kRegions) return;
  for (const Round::Item& item : round_->items) item.shared_output.region->Retire();
}

}  // namespace fanfold::internal
