// The arguments and results of each call of the Runtime service, as plain structs. runtime.proto
// gives the meanings of their fields.

#ifndef FANFOLD_SERVER_RUNTIME_CALLS_H_
#define FANFOLD_SERVER_RUNTIME_CALLS_H_

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/compiler/explain.h"
#include "server/scheduler/scheduler.h"
#include "server/store/store.h"

namespace fanfold::server {

// Arguments are unchecked views of the message that carried them. They are valid only during
// Request::Accept, so a request copies what it keeps.

// Part of a shared-memory region that a client has registered.
struct RegionRange {
  const std::string* region = nullptr;  // The region's token.
  uint64_t offset = 0, length = 0;
};

// A tensor as the client gave it.
struct TensorArg {
  // Where the elements are. kList also stands for a tensor that gives no elements.
  enum class Source : uint8_t { kList, kRaw, kChunked, kShared, kResident, kInvalid };

  size_t listed_count() const { return floats.size() + ints.size() + bools.size(); }
  bool has_elements() const { return source != Source::kList || listed_count() > 0; }

  std::string_view name;
  std::string_view dtype;  // Empty for plain numbers, which take their dtype from their use.
  std::span<const int64_t> shape;
  Source source = Source::kList;
  std::span<const double> floats;
  std::span<const int64_t> ints;
  std::span<const bool> bools;
  std::span<const std::byte> raw;
  std::string_view resident;
  RegionRange shared;
};

// The call fails unless the resident tensor `name` is at `version`.
struct VersionGuard {
  std::string_view name;
  uint64_t version = 0;
};
using VersionGuards = std::vector<VersionGuard>;

// For Run and Explain.
struct RunArgs {
  // How results are encoded. kAsInputs gives typed lists if every input is one, and else raw bytes.
  enum class Encoding : uint8_t { kAsInputs, kRaw, kList };

  // Destinations are compared in pairs, so their number is limited.
  static constexpr int kMaxDestinations = 1024;

  std::string_view name_space;
  kernels::Program program;
  size_t program_message_bytes = 0;  // Its size on the wire, which stands for its strings' memory.
  bool keep_program = false;
  std::string_view kept_program;
  std::vector<std::pair<size_t, kernels::Attribute>>
      changes;                               // Each with the position of its node.
  absl::InlinedVector<TensorArg, 3> inputs;  // Every request clears this space, so it is small.
  std::vector<TensorArg> destinations;
  std::optional<RegionRange> output_space;
  VersionGuards guards;
  Encoding encoding = Encoding::kRaw;
};

struct PutArgs {
  std::string_view name_space;
  TensorArg tensor;
  bool if_absent = false;
  VersionGuards guards;
  bool zeros = false;
};

struct GetArgs {
  std::string_view name_space, name;
  bool as_list = false;
  std::optional<RegionRange> output_space;
};

struct DeleteArgs {
  std::string_view name_space, name;
  VersionGuards guards;
};

struct ListArgs {
  std::string_view name_space, after;
};

// Checkpoint and Info take no arguments, and so have std::monostate.
using CallArgs = std::variant<std::monostate, RunArgs, PutArgs, GetArgs, DeleteArgs, ListArgs>;

// Results may point into their request or its runtime, so they must not outlive the request.

// Memory in a client's region, with the token and offset by which the client finds it.
struct RegionBuffer {
  std::string region;
  uint64_t offset = 0;
  kernels::Buffer memory;
};

// A tensor for the client. Its elements are in `shared` if that is set, and else in `tensor.data`.
struct OutputTensor {
  std::string name;
  bool absent = false;  // True for a gradient that does not exist.
  kernels::Tensor tensor;
  std::optional<RegionBuffer> shared;
};

// A resident tensor's name, dtype, shape and version, without its data.
struct ResidentInfo {
  std::string_view name;
  const Resident* resident = nullptr;
};

struct RunResult {
  std::vector<OutputTensor> outputs;
  bool as_lists = false;
  std::vector<ResidentInfo> updated;
  Scheduler::Timing timing;
  std::string kept_program;
};

struct ExplainResult {
  std::unique_ptr<kernels::Explanation> explanation;
};

struct PutResult {
  ResidentInfo info;
  bool stored = false;
};

struct GetResult {
  OutputTensor tensor;
  bool as_list = false;
  uint64_t version = 0;
};

struct DeleteResult {};

struct ListResult {
  std::vector<std::pair<std::string, Resident>> tensors;
  bool more = false;
};

struct CheckpointResult {
  int64_t tensors = 0, bytes = 0;
};

// What Info reports of this server's configuration.
struct ServerInfo {
  kernels::Device::Description device;
  int64_t memory_limit_bytes = 0;
  Scheduler::Limits limits;
  bool shares_memory = false;
  bool has_checkpoints = false;
  bool has_lanes = false;
};

using CallResult = std::variant<RunResult, ExplainResult, PutResult, GetResult, DeleteResult,
                                ListResult, CheckpointResult, ServerInfo>;

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RUNTIME_CALLS_H_
