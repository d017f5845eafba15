#include "client/cpp/rounds/round.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/copy.h"
#include "base/stripes.h"
#include "client/cpp/calls/codec.h"
#include "client/cpp/calls/outputs.h"
#include "client/cpp/calls/utf8.h"
#include "client/cpp/fail.h"
#include "client/cpp/rounds/parted_call.h"
#include "proto/wire/chunks.h"

namespace fanfold::internal {
namespace {

using Item = Round::Item;

std::string NameOf(const Item& item) {
  return item.name.empty() ? "the tensor" : base::Quote(item.name);
}

std::vector<Item> SortedItems(RoundRequest& request, const std::vector<Tensor>& out) {
  std::vector<Item> items;
  items.reserve(request.tensors.size());
  for (auto& [name, tensor] : request.tensors) {
    RequireUtf8(name, "the name");
    const size_t position = items.size();
    items.push_back(
        {std::move(name), position, std::move(tensor), out.empty() ? Tensor() : out[position]});
    if (!items.back().input) FailInvalid(NameOf(items.back()), " is a Tensor() with no value");
  }
  std::ranges::sort(items, {}, &Item::name);
  const auto twin = std::ranges::adjacent_find(items, {}, &Item::name);
  if (twin != items.end()) FailInvalid("two tensors have the name ", base::Quote(twin->name));
  return items;
}

void ChooseCompression(Round& round, const std::string& name) {
  const std::optional<base::Compression> format = base::ParseCompression(name);
  if (!format) {
    FailInvalid("compress must be int8, int4, bfloat16 or float16, not ", base::Quote(name));
  }
  round.header.set_compression(static_cast<v1::Compression>(*format));
  const std::set<std::string_view> average(round.header.average().begin(),
                                           round.header.average().end());
  for (Item& item : round.items) {
    if (average.contains(item.name)) continue;
    item.compression = base::CompressionFor(*format, item.input.dtype(), item.input.size());
  }
}

Shape ResultShape(const Round& round, const Item& item) {
  Shape shape = item.input.shape();
  if (round.header.kind() == v1::Contribution::KIND_ALL_GATHER) {
    shape.insert(shape.begin(), round.result_rows);
  }
  return shape;
}

// Copies each input that overlaps an output, since results arrive while inputs are still being
// sent. An input that is exactly its own output needs no copy, unless it may be sent again.
void SeparateInputs(Round& round, const std::vector<Tensor>& out, bool elastic, Memory& memory) {
  const Outputs outputs(out);
  for (Item& item : round.items) {
    const bool in_place = item.input.bytes().data() == item.output.bytes().data();
    if ((in_place && round.result_rows == 1 && !elastic) || !outputs.Overlap(item.input)) continue;
    item.input = memory.Copy(item.input);
  }
}

// The weights may outnumber the deltas, and have other dtypes. So the rest of the checks wait for
// the result.
void PrepareWeightsOut(Round& round, Memory& memory) {
  const std::vector<Tensor>& out = round.weights_out;
  Outputs::Validate(out, std::max(out.size(), round.items.size()));
  for (const Item& item : round.items) {
    if (const Tensor& place = out[item.position])
      RequireFit(place, place.dtype(), item.input.shape());
  }
  SeparateInputs(round, out, /*elastic=*/true, memory);
}

// Gives every tensor a place in shared memory, or returns false if there is no room. An ordinary
// input is staged where its result will be, so that the server has half as much memory to touch.
bool PlaceInSharedMemory(Round& round, Memory& memory) {
  struct Wanted {
    Round::SharedBytes* place;
    size_t offset, size;
  };
  std::vector<Wanted> wanted;
  size_t total = 0;
  const auto stage = [&](Round::SharedBytes& place, size_t size) {
    wanted.push_back({&place, total, size});
    total += AlignedSize(size);
  };
  const bool same_sizes = !round.parted && round.result_rows == 1;
  for (Item& item : round.items) {
    item.shared_input = {memory.RegionOf(item.input), item.input.bytes()};
    if (!item.shared_input.region && !same_sizes)
      stage(item.shared_input, item.input.bytes().size());
  }
  for (Item& item : round.outputs()) {
    item.shared_output = {memory.RegionOf(item.output), item.output.bytes()};
    const size_t size = (round.parted ? item.output : item.input).bytes().size();
    if (!item.shared_output.region) stage(item.shared_output, size * round.result_rows);
  }
  const auto region = wanted.empty() ? nullptr : memory.regions().Take(std::max<size_t>(total, 1));
  if (!wanted.empty() && region == nullptr) return false;
  for (const auto& [place, offset, size] : wanted) {
    *place = {region, region->bytes().subspan(offset, size)};
  }
  for (Item& item : round.items) {
    if (!item.shared_input.region) item.shared_input = item.shared_output;
    const std::span<const std::byte> bytes = item.input.bytes();
    if (round.has_elements && bytes.data() != item.shared_input.bytes.data()) {
      base::CopyPiece(bytes, item.shared_input.bytes.data(), round.result_bytes);
    }
  }
  return true;
}

size_t InputBytes(const Round& round) {
  size_t bytes = 0;
  for (const Item& item : round.items) bytes += item.input.bytes().size();
  return bytes;
}

// Whether the server's policy asks for the pipes. A tensor that already lies in shared memory is
// better used where it is.
bool SuitsPipe(const Round& round, const v1::SendPolicy& policy, Memory& memory) {
  const auto is_large = [&](size_t bytes, const std::vector<Item>& items) {
    return bytes >= std::max<size_t>(policy.min_pipe_bytes(),
                                     policy.min_pipe_bytes_per_tensor() * items.size());
  };
  const auto is_shared = [&](const Item& item) {
    return memory.RegionOf(item.input) || memory.RegionOf(item.output);
  };
  return (is_large(round.result_bytes, round.outputs()) ||
          is_large(InputBytes(round), round.items)) &&
         std::ranges::none_of(round.items, is_shared) &&
         std::ranges::none_of(round.received, is_shared);
}

// Names the pipes in the round's header, or returns false if they cannot be had. Only an all-reduce
// can leave its results in the first.
bool UsePipe(Round& round, PipeCopier& pipe) {
  const std::vector<std::string> tokens =
      pipe.Open(round.header.kind() == v1::Contribution::KIND_ALL_REDUCE ? 1 : 2);
  if (!tokens.empty()) round.header.set_ring(tokens[0]);
  if (tokens.size() > 1) round.header.set_result_ring(tokens[1]);
  return !tokens.empty();
}

// Also prepares what the route needs. A result with no `out` can stay where it was staged, which
// takes one copy to the pipe's two. So such a round uses the pipe only if there is no room to
// stage.
Round::Route ChooseRoute(Round& round, const Round::Context& context, Memory& memory) {
  if (!context.shares_memory || context.elastic || round.compressed()) return Round::Route::kStream;
  const bool suits_pipe = context.pipe != nullptr && SuitsPipe(round, context.pipe_policy, memory);
  const auto has_out = [](const Item& item) { return static_cast<bool>(item.output); };
  if (suits_pipe && std::ranges::all_of(round.outputs(), has_out) &&
      UsePipe(round, *context.pipe)) {
    return Round::Route::kPipe;
  }
  if (std::max(round.result_bytes, InputBytes(round)) >= wire::kSmallestChunked &&
      PlaceInSharedMemory(round, memory)) {
    return Round::Route::kRegions;
  }
  return suits_pipe && UsePipe(round, *context.pipe) ? Round::Route::kPipe : Round::Route::kStream;
}

}  // namespace

Round::Round(RoundRequest request, const Context& context, Memory& memory)
    : header(std::move(request.header)) {
  const v1::Contribution::Kind kind = header.kind();
  RequireUtf8(header.op(), "the op");
  for (const auto& setting : header.optimizer_settings())
    RequireUtf8(setting.text(), "the setting");
  for (const std::string& name : header.average()) RequireUtf8(name, "the name in average");
  if (request.timeout && request.timeout->count() < 0) FailInvalid("a round's timeout is negative");
  const bool has_parts = kind >= v1::Contribution::KIND_REDUCE;
  if (has_parts && context.elastic)
    FailInvalid("this call is not for an elastic job, whose ranks come and go");
  if ((kind == v1::Contribution::KIND_ALL_REDUCE || has_parts) &&
      request.has_key != context.elastic) {
    FailInvalid(context.elastic ? "an all-reduce in an elastic job needs a key"
                                : "a key is for elastic jobs; strict rounds match by call order");
  }
  if (has_parts) {
    if (!request.compress.empty()) FailInvalid("only an all-reduce or a step can be compressed");
    std::vector<Item> tensors = SortedItems(request, {});
    parted = std::make_shared<PartedCall>(header, std::move(request), std::move(tensors),
                                          context.rank, context.world_size);
    items = parted->Given(memory);
    parted->needs_probe() ? header.set_probe(true) : TakeAnswer(context, memory);
    return;
  }
  if (ReturnsWeights(kind)) weights_out = std::exchange(request.out, {});
  Outputs::Validate(request.out, request.tensors.size());
  items = SortedItems(request, request.out);
  if (!weights_out.empty()) PrepareWeightsOut(*this, memory);
  if (!request.compress.empty()) {
    ChooseCompression(*this, request.compress);
    if (header.op() != "min" && header.op() != "max") feedback = std::move(request.feedback);
  }
  if (kind == v1::Contribution::KIND_INIT || kind == v1::Contribution::KIND_STEP) return;
  has_elements = kind != v1::Contribution::KIND_BROADCAST || header.root() == context.rank;
  result_rows = kind == v1::Contribution::KIND_ALL_GATHER ? context.world_size : 1;

  for (const Item& item : items) {
    result_bytes += item.input.bytes().size() * result_rows;
    if (item.output) RequireFit(item.output, item.input.dtype(), ResultShape(*this, item));
  }
  if (has_elements) SeparateInputs(*this, request.out, context.elastic, memory);
  route = ChooseRoute(*this, context, memory);

  Result& result = call->result;
  result.outputs.resize(items.size());
  const bool named = items.size() != 1 || !items[0].name.empty();
  if (named) result.names.resize(items.size());
  for (Item& item : items) {
    if (!item.output) {
      const auto& [region, bytes] = item.shared_output;
      const DType dtype = item.input.dtype();
      item.output = route == Route::kRegions
                        ? Tensor::Wrap(dtype, ResultShape(*this, item), bytes.data(), region)
                        : memory.Allocate(dtype, ResultShape(*this, item));
    }
    result.outputs[item.position] = item.output;
    if (named) result.names[item.position] = item.name;
  }
}

void Round::TakeAnswer(const Context& context, Memory& memory) {
  const bool probed = header.probe();
  header.clear_probe();
  if (point_to_point()) {
    header.set_match(probe_answer.match());
    header.set_peer(probe_answer.peer());
  }
  received = parted->Plan(probed ? &probe_answer : nullptr, memory, call->result);
  for (const Item& item : received) result_bytes += item.output.bytes().size();
  route = ChooseRoute(*this, context, memory);
}

std::vector<std::string> Round::NeededFeatures() const {
  std::vector<std::string> features;
  if (compressed()) features.emplace_back("compression");
  if (!header.fragment().empty()) features.emplace_back("fragments");
  if (header.has_clip_norm()) features.emplace_back("clip_norm");
  if (!header.merge().empty()) features.emplace_back("median");
  if (parted) {
    const std::string& kind = v1::Contribution::Kind_Name(header.kind());
    features.push_back(absl::AsciiStrToLower(kind.substr(kind.find('_') + 1)));
  }
  for (const char* op : {"product", "and", "or", "xor"}) {
    if (absl::EqualsIgnoreCase(header.op(), op)) features.emplace_back(op);
  }
  return features;
}

// An all-gather's result comes stripe by stripe, and within a stripe rank by rank.
PipeCopier::Copies Round::PipeCopies() const {
  PipeCopier::Copies copies{.in_place = header.result_ring().empty()};
  for (size_t i = 0; has_elements && i < items.size(); ++i)
    copies.sources.push_back(items[i].input.bytes());
  for (const Item& item : outputs()) {
    const std::span<std::byte> bytes = item.output.bytes();
    const size_t row_bytes = bytes.size() / result_rows;
    for (size_t start = 0; start < row_bytes; start += base::kStripeBytes) {
      const size_t size = std::min<size_t>(base::kStripeBytes, row_bytes - start);
      for (int row = 0; row < result_rows; ++row)
        copies.destinations.push_back(bytes.subspan(row * row_bytes + start, size));
    }
  }
  return copies;
}

}  // namespace fanfold::internal
