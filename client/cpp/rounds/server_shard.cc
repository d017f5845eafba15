#include "client/cpp/rounds/server_shard.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <numeric>

#include "base/compression/codec.h"
#include "base/copy.h"
#include "base/shape.h"
#include "base/units.h"
#include "client/cpp/calls/codec.h"
#include "client/cpp/calls/outputs.h"
#include "client/cpp/fail.h"
#include "proto/wire/transport.h"

namespace fanfold::internal {
namespace {

// An encoded tensor is encoded or decoded in runs of this many bytes, each as it leaves or arrives.
constexpr int64_t kRunBytes = base::kStripeStepBytes;
static_assert(kRunBytes % base::kPageBytes == 0);

int64_t BytesOnWire(const Round::Item& item) {
  if (!item.input) return std::ssize(item.output.bytes());
  if (item.compression == base::Compression::kNone) return std::ssize(item.input.bytes());
  return base::EncodedBytes(item.compression, item.input.size());
}

std::vector<base::TensorStripes> StripesOfItems(std::span<const Round::Item> items,
                                                const ShardTarget& target) {
  std::vector<base::TensorStripes> stripes;
  std::vector<int64_t> sizes;
  for (size_t i = 0; i < items.size(); ++i) {
    sizes.push_back(BytesOnWire(items[i]));
    if (i + 1 < items.size() && items[i + 1].part == items[i].part) continue;
    std::ranges::copy(
        base::StripesOf(std::exchange(sizes, {}), target.server, target.servers, items[i].part),
        std::back_inserter(stripes));
  }
  return stripes;
}

// Some whole pages of an encoded tensor.
struct EncodedRun {
  size_t encoded_bytes;
  int64_t first_element, elements;
};

std::vector<EncodedRun> RunsOf(const base::TensorStripes& stripes, base::Compression format,
                               int64_t elements) {
  std::vector<EncodedRun> runs;
  for (int64_t s = 0; s < stripes.count(); ++s) {
    for (int64_t done = 0; done < stripes.length(s); done += kRunBytes) {
      const int64_t bytes = std::min(kRunBytes, stripes.length(s) - done);
      const int64_t first = base::PaddedElements(format, stripes.offset(s) + done);
      runs.push_back({static_cast<size_t>(bytes), first,
                      std::min(base::PaddedElements(format, bytes), elements - first)});
    }
  }
  return runs;
}

// Null if there is no tensor.
std::byte* ElementAt(const Tensor& tensor, int64_t index) {
  return tensor ? tensor.bytes().data() + index * ElementBytes(tensor.dtype()) : nullptr;
}

void EncodeRun(const Round::Item& item, const EncodedRun& run, std::span<std::byte> out) {
  const auto floats = [&](const Tensor& tensor) {
    return reinterpret_cast<float*>(ElementAt(tensor, run.first_element));
  };
  base::Encode(item.compression, item.input.dtype(), ElementAt(item.input, run.first_element),
               run.elements, out.data(), {floats(item.remainder), floats(item.next_remainder)});
}

// Adds the stripes to the upload, or to `raw` unless that is null.
void WriteStripes(const Round::Item& item, const base::TensorStripes& stripes, Upload& upload,
                  std::string* raw) {
  if (item.compression != base::Compression::kNone) {
    for (const EncodedRun& run : RunsOf(stripes, item.compression, item.input.size())) {
      if (raw == nullptr) {
        upload.Add(run.encoded_bytes, std::bind_front(EncodeRun, std::cref(item), run));
      } else {
        raw->resize(raw->size() + run.encoded_bytes);
        EncodeRun(item, run, std::as_writable_bytes(std::span(*raw)).last(run.encoded_bytes));
      }
    }
    return;
  }
  const std::span<const std::byte> bytes = item.input.bytes();
  for (int64_t s = 0; s < stripes.count(); ++s) {
    const auto stripe = bytes.subspan(stripes.offset(s), stripes.length(s));
    if (raw == nullptr) {
      upload.Add(stripe, item.input.owner());
    } else {
      raw->append(reinterpret_cast<const char*>(stripe.data()), stripe.size());
    }
  }
}

// The held weight that an encoded tensor of a step's result is the difference from.
const Tensor& HeldWeightFor(const Round& round, const v1::Tensor& difference,
                            const Tensor& weight) {
  const Tensor* held = round.held_weights ? round.held_weights->Find(difference.name()) : nullptr;
  if (held == nullptr || held->dtype() != weight.dtype() || held->shape() != weight.shape() ||
      !IsFloat(weight.dtype()) || difference.compression() != round.header.compression()) {
    FailMalformed("a difference from weights that this worker does not hold");
  }
  return *held;
}

// The indices of a result's weights. Those that the caller gave deltas for come first, in the
// caller's order.
std::vector<int> OrderOfWeights(const v1::RoundResult& result,
                                const std::vector<Round::Item>& items) {
  std::vector<int> order(result.tensors_size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int index) {
    const std::string& name = result.tensors(index).name();
    const auto given = std::ranges::lower_bound(items, name, {}, &Round::Item::name);
    return given != items.end() && given->name == name ? given->position : items.size() + index;
  });
  return order;
}

}  // namespace

struct ServerShard::Piped {
  std::mutex mutex;
  Upload upload;
  // Null once the shard is gone.
  Download* download = nullptr;
  // Once the shard has its result, the rest of its upload's slots go as they are.
  bool answered = false;

  bool Fill(std::span<std::byte> slot) {
    const std::lock_guard lock(mutex);
    if (answered) return true;
    if (download == nullptr) return false;
    while (!slot.empty()) {
      const lanes::Piece piece = upload.TakePiece(slot.size());
      std::memcpy(slot.data(), piece.bytes.data(), piece.bytes.size());
      slot = slot.subspan(piece.bytes.size());
    }
    return true;
  }

  bool Take(std::span<std::byte> slot) {
    const std::lock_guard lock(mutex);
    base::ContiguousChunk chunk(slot);
    if (download != nullptr) download->Receive(chunk);
    return true;
  }
};

ServerShard::ServerShard(std::shared_ptr<Round> round, uint64_t tag, const ShardTarget& target)
    : round_(std::move(round)),
      tag_(tag),
      lanes_(*target.lanes),
      stripes_(StripesOfItems(round_->items, target)),
      result_stripes_(round_->parted ? StripesOfItems(round_->received, target) : stripes_),
      route_(round_->route) {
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
  if (route_ == Round::Route::kStream && round_->has_elements && !out.probe()) {
    WriteElements(target, out);
  }
  if (const size_t size = message.ByteSizeLong(); size > wire::kMaxMessageBytes) {
    Fail(Code::kResourceExhausted, "the names and shapes of ", stripes_.size(), " tensors take ",
         base::FormatBytes(size), ", and a message holds at most ",
         base::FormatBytes(wire::kMaxMessageBytes));
  }
  message_ = message.SerializeAsString();
}

ServerShard::~ServerShard() {
  if (!piped_) return;
  const std::lock_guard lock(piped_->mutex);
  piped_->upload.Stop();
  piped_->download = nullptr;
}

void ServerShard::WriteShapes(v1::Contribution& out) const {
  for (const Round::Item& item : round_->items) {
    v1::Tensor& tensor = *out.add_tensors();
    tensor.set_name(item.name);
    WriteHeader(item.input, tensor);
  }
  for (const Round::Item& item : round_->received) {
    v1::Tensor& tensor = *out.add_expected();
    tensor.set_name(item.name);
    WriteHeader(item.output, tensor);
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
    for (int i = 0; round_->has_elements && i < out.tensors_size(); ++i)
      write(round_->items[i].shared_input, *out.mutable_tensors(i));
    for (const Round::Item& item : round_->outputs())
      write(item.shared_output, *out.add_destinations());
    return true;
  } catch (const Error&) {
    for (v1::Tensor& tensor : *out.mutable_tensors()) tensor.clear_shared();
    out.clear_destinations();
    return false;
  }
}

void ServerShard::WriteElements(const ShardTarget& target, v1::Contribution& out) {
  int64_t total_bytes = 0;
  for (const base::TensorStripes& stripes : stripes_) total_bytes += stripes.bytes();
  const bool chunked = total_bytes > target.max_inline_bytes;

  for (int i = 0; i < out.tensors_size(); ++i) {
    v1::Tensor& tensor = *out.mutable_tensors(i);
    if (chunked) tensor.set_chunked(true);
    WriteStripes(round_->items[i], stripes_[i], upload_, chunked ? nullptr : tensor.mutable_raw());
  }
  if (StreamPipes* pipes =
          target.pipes_for ? target.pipes_for(upload_.remaining_bytes()) : nullptr) {
    pipes->WriteNames(out);
    piped_ = std::make_shared<Piped>();
    piped_->upload = std::exchange(upload_, {});
    piped_->download = &download_;
    pipe_upload_bytes_ = piped_->upload.remaining_bytes();
  }
  if (!lanes_.Carries(upload_.remaining_bytes())) return;
  if (point_to_point() && target.has_open_collective) return;
  const bool windowed = !target.elastic && kind() == v1::Contribution::KIND_ALL_REDUCE;
  lane_upload_ = lanes_.Send(tag_, std::exchange(upload_, {}), windowed);
  out.set_lane_tag(lane_upload_->lane_tag());
}

void ServerShard::StopUpload() {
  upload_.Stop();
  lane_upload_.reset();
  if (!piped_) return;
  const std::lock_guard lock(piped_->mutex);
  piped_->answered = true;
}

void ServerShard::StartPipeUpload(StreamPipes& pipes) {
  if (piped_) pipes.Send(pipe_upload_bytes_, std::bind_front(&Piped::Fill, piped_));
}

ShmPipe::OnSlot ServerShard::SlotTaker(size_t ring_bytes) {
  if (!piped_ || ring_bytes != download_.missing_bytes())
    FailMalformed("bytes that do not fit a shape");
  return std::bind_front(&Piped::Take, piped_);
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
  if (round_->header.probe()) {
    round_->probe_answer = result;
    return;
  }
  Result& filled = round_->call->result;
  filled.contributors = ToVector(result.contributors());
  // The round's two ranks are its sender and its receiver.
  if (kind() == v1::Contribution::KIND_RECV) filled.contributors = {round_->header.peer()};
  if (kind() == v1::Contribution::KIND_SEND) std::erase(filled.contributors, round_->header.peer());
  filled.step = result.step();
  if (result.has_counted_tag()) round_->counted_tag = result.counted_tag();
  round_->weights_version = result.weights_version();
  if (ReturnsWeights(kind())) {
    ReceiveWeights(result, memory);
  } else if (kind() != v1::Contribution::KIND_INIT) {
    ReceiveResults(result, memory);
  }
  const auto move_window = lane_upload_ ? lane_upload_->WindowMover() : nullptr;
  // A result that is whole already holds no upload back.
  if (move_window && download_.missing_bytes() == 0) move_window(INT64_MAX / 2);
  if (result.lane_tag() != 0) lanes_.Receive(tag_, result.lane_tag(), download_, move_window);
}

void ServerShard::Receive(wire::Chunk& chunk) {
  lead_bytes_ -= static_cast<int64_t>(chunk.size());
  download_.Receive(chunk);
  if (lane_upload_) lane_upload_->WindowMover()(static_cast<int64_t>(download_.arrived_bytes()));
}

void ServerShard::ReceiveResults(const v1::RoundResult& result, Memory& memory) {
  if (result.tensors_size() != result_stripes_.size()) FailMalformed("the wrong tensors");
  if (route_ == Round::Route::kPipe) return;
  for (int i = 0; i < result.tensors_size(); ++i) {
    const v1::Tensor& tensor = result.tensors(i);
    const Round::Item& item = round_->outputs()[i];
    if (tensor.compression() != static_cast<v1::Compression>(item.compression)) {
      FailMalformed("a tensor with the wrong compression");
    }
    if (item.compression == base::Compression::kNone) {
      ReceiveTensor(tensor, i);
    } else {
      ReceiveEncoded(tensor, stripes_[i], /*held=*/{}, item.output, memory);
    }
  }
}

void ServerShard::ReceiveEncoded(const v1::Tensor& tensor, const base::TensorStripes& stripes,
                                 const Tensor& held, const Tensor& output, Memory& memory) {
  const auto format = static_cast<base::Compression>(tensor.compression());
  if (tensor.chunked()) {
    encoded_.push_back(memory.Allocate(DType::kUInt8, {stripes.bytes()}));
  } else if (tensor.raw().size() != stripes.bytes()) {
    FailMalformed("bytes that do not fit a shape");
  }
  size_t offset = 0;
  for (const EncodedRun& run : RunsOf(stripes, format, output.size())) {
    const auto decode = [format, run, dtype = output.dtype(),
                         from = ElementAt(held, run.first_element),
                         out = ElementAt(output, run.first_element)](const std::byte* encoded) {
      if (from == nullptr) return base::Decode(format, encoded, run.elements, dtype, out);
      base::AddDifferences(format, encoded, run.elements, dtype, from, out);
    };
    if (tensor.chunked()) {
      const std::span<std::byte> place(ElementAt(encoded_.back(), offset), run.encoded_bytes);
      download_.Expect(place, std::bind_front(decode, place.data()));
    } else {
      decode(reinterpret_cast<const std::byte*>(tensor.raw().data()) + offset);
    }
    offset += run.encoded_bytes;
  }
}

void ServerShard::ReceiveTensor(const v1::Tensor& tensor, size_t index) {
  const Round::Item& item = round_->outputs()[index];
  const base::TensorStripes& stripes = result_stripes_[index];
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
      const size_t offset = row * (output.size() / round_->result_rows) + stripes.offset(s);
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

// A misfit fails only the call, so the weights still have to be received.
std::vector<Tensor> ServerShard::FittingOut(const v1::RoundResult& result,
                                            const std::vector<int>& order) {
  const std::vector<Tensor>& out = round_->weights_out;
  std::vector<Tensor> by_index(order.size());
  try {
    Outputs::Validate(out, order.size());
    for (size_t i = 0; i < out.size(); ++i) {
      const v1::Tensor& weight = result.tensors(order[i]);
      if (out[i])
        RequireFit(out[i], OrThrow(base::ParseDType(weight.dtype())), ToVector(weight.shape()));
      by_index[order[i]] = out[i];
    }
    return by_index;
  } catch (const Error& error) {
    error_.emplace(error.code(),
                   base::Cat("the weights of step ", result.step(), " do not fit: ", error.what()));
    return std::vector<Tensor>(order.size());
  }
}

void ServerShard::ReceiveWeights(const v1::RoundResult& result, Memory& memory) {
  const std::vector<int> order = OrderOfWeights(result, round_->items);
  std::vector<Tensor> weights = FittingOut(result, order);
  for (int i = 0; i < result.tensors_size(); ++i) {
    const v1::Tensor& tensor = result.tensors(i);
    Tensor& weight = weights[i];
    if (!weight)
      weight = memory.Allocate(OrThrow(base::ParseDType(tensor.dtype())), ToVector(tensor.shape()));
    if (tensor.compression() != v1::COMPRESSION_NONE) {
      const Tensor& held = HeldWeightFor(*round_, tensor, weight);
      const int64_t bytes =
          base::EncodedBytes(static_cast<base::Compression>(tensor.compression()), weight.size());
      ReceiveEncoded(tensor, {bytes, /*first=*/0, /*servers=*/1}, held, weight, memory);
    } else if (tensor.chunked()) {
      download_.Expect(weight.bytes());
    } else if (tensor.raw().size() == weight.bytes().size()) {
      tensor.raw().copy(reinterpret_cast<char*>(weight.bytes().data()), tensor.raw().size());
    } else {
      FailMalformed("bytes that do not fit a shape");
    }
  }
  Result& filled = round_->call->result;
  filled.names.clear();
  filled.outputs.clear();
  for (const int index : order) {
    const std::string& name = result.tensors(index).name();
    if (order.size() > 1 || !name.empty()) filled.names.push_back(name);
    filled.outputs.push_back(std::move(weights[index]));
  }
}

void ServerShard::RetireRegions() const {
  if (route_ != Round::Route::kRegions) return;
  for (const Round::Item& item : round_->outputs()) item.shared_output.region->Retire();
}

}  // namespace fanfold::internal
