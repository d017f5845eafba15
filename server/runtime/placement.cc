#include "server/runtime/placement.h"

#include <algorithm>
#include <cstring>

#include "base/message_sizes.h"
#include "base/status.h"
#include "server/runtime/tensor_input.h"

namespace fanfold::server {
namespace {

bool Overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  const std::less<> before;
  return a.data() != nullptr && b.data() != nullptr && !a.empty() && !b.empty() &&
         before(a.data(), b.data() + b.size()) && before(b.data(), a.data() + a.size());
}

// Whether kernels can write to `target` while the inputs are still being read.
bool IsSafeTarget(std::span<const std::byte> target, const kernels::Slot& slot,
                  std::span<const kernels::Input> inputs) {
  for (int i = 0; i < inputs.size(); ++i) {
    const std::span<const std::byte> input = inputs[i].tensor.bytes();
    if (Overlap(target, input) &&
        (target.data() != input.data() || std::ranges::count(slot.may_overwrite, i) == 0))
      return false;
  }
  return true;
}

}  // namespace

absl::Status OutputSpace::Open(const RegionRange& range, const Regions& regions) {
  absl::StatusOr<kernels::Buffer> memory = regions.Find(*range.region, range.offset, range.length);
  FANFOLD_RETURN_IF_ERROR(base::Annotate(memory.status(), "output_space"));
  start_ = {*range.region, range.offset, *std::move(memory)};
  length_ = range.length;
  return absl::OkStatus();
}

std::optional<RegionBuffer> OutputSpace::Take(int64_t bytes) {
  const size_t begin = kernels::RoundUp(start_.offset + used_, 64) - start_.offset;
  if (bytes < base::kSmallestChunked || begin + bytes > length_) return std::nullopt;
  used_ = begin + bytes;
  return RegionBuffer{
      start_.region, start_.offset + begin, {start_.memory, start_.memory.get() + begin}};
}

absl::Status Placement::Open(const RunArgs& args, std::span<const kernels::Input> inputs,
                             const Regions& regions) {
  reads_regions_ =
      std::ranges::count(args.inputs, TensorArg::Source::kShared, &TensorArg::source) > 0;
  if (args.output_space) {
    FANFOLD_RETURN_IF_ERROR(space_.Open(*args.output_space, regions));
    for (const kernels::Input& input : inputs) {
      if (Overlap(space_.bytes(), input.tensor.bytes()))
        return base::Invalid("output_space overlaps input ", base::Quote(input.name));
    }
  }
  if (args.destinations.size() > RunArgs::kMaxDestinations) {
    return absl::ResourceExhaustedError(
        base::Cat("a request may have at most ", RunArgs::kMaxDestinations, " destinations"));
  }
  for (const TensorArg& given : args.destinations) {
    if (const absl::Status status = AddDestination(given, regions); !status.ok())
      return base::Annotate(status, "destination " + base::Quote(given.name));
  }
  return absl::OkStatus();
}

// A destination that is not shared only states the dtype and shape that the result must have.
absl::Status Placement::AddDestination(const TensorArg& given, const Regions& regions) {
  OutputTensor destination{std::string(given.name)};
  FANFOLD_ASSIGN_OR_RETURN(destination.tensor, DescribeTensor(given));
  if (given.source == TensorArg::Source::kShared) {
    FANFOLD_RETURN_IF_ERROR(FindSharedTensor(given.shared, destination.tensor, regions));
    destination.shared = {*given.shared.region, given.shared.offset, destination.tensor.data};
  }
  if (Overlap(destination.tensor.bytes(), space_.bytes()))
    return base::Invalid("overlaps output_space");
  for (const OutputTensor& other : destinations_) {
    if (other.name == given.name) return base::Invalid("is given twice");
    if (Overlap(destination.tensor.bytes(), other.tensor.bytes()))
      return base::Invalid("overlaps destination ", base::Quote(other.name));
  }
  destinations_.push_back(std::move(destination));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<OutputTensor>> Placement::PlaceOutputs(
    const kernels::Program& program, std::span<const kernels::Input> inputs,
    kernels::Invocation& invocation) {
  for (const OutputTensor& destination : destinations_) {
    if (std::ranges::find(program.outputs, destination.name) == program.outputs.end()) {
      return base::Invalid("destination ", base::Quote(destination.name),
                           " is not an output of the program");
    }
  }
  const kernels::Plan& plan = invocation.plan();
  std::vector<OutputTensor> outputs(plan.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const kernels::Result& result = plan.outputs[i];
    OutputTensor& output = outputs[i];
    output.name = program.outputs[i];
    output.absent = result.slot == kernels::Result::kAbsent;
    const auto destination = std::ranges::find(destinations_, output.name, &OutputTensor::name);
    if (output.absent) {
      if (destination != destinations_.end())
        return base::Invalid("destination ", base::Quote(output.name),
                             " is for a gradient that does not exist");
      continue;
    }
    const kernels::Slot& slot = plan.slots[result.slot];
    output.tensor = {slot.dtype, result.shape};
    if (destination != destinations_.end()) {
      if (destination->tensor.dtype != slot.dtype || destination->tensor.shape != result.shape) {
        return base::Invalid("out: destination ", base::Quote(output.name), " is ",
                             DTypeName(destination->tensor.dtype),
                             base::FormatShape(destination->tensor.shape), ", but the result is ",
                             DTypeName(slot.dtype), base::FormatShape(result.shape));
      }
      output.shared = destination->shared;
    }
    if (!output.shared) output.shared = space_.Take(slot.bytes());
  }
  // A client can write to its region at any time. So an update, which becomes resident, and an
  // argument, which may serve as an index, stay in the server's memory.
  std::vector<bool> private_slots;
  if (std::ranges::any_of(outputs,
                          [](const OutputTensor& output) { return output.shared.has_value(); })) {
    private_slots.resize(plan.slots.size());
    for (const kernels::Result& update : plan.updates) private_slots[update.slot] = true;
    for (const kernels::Argument& argument : plan.arguments) private_slots[argument.slot] = true;
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const int slot = plan.outputs[i].slot;
    const std::optional<RegionBuffer>& shared = outputs[i].shared;
    if (!shared || invocation.placed(slot) || private_slots[slot]) continue;
    const std::span<const std::byte> target(shared->memory.get(), plan.slots[slot].bytes());
    // Open has checked that no input lies in the output space.
    if (Overlap(target, space_.bytes()) || IsSafeTarget(target, plan.slots[slot], inputs))
      invocation.Place(slot, shared->memory);
  }
  // An output must not alias an input in a region: the client may reuse the region once it has the
  // reply, which is sent before the output's chunks.
  if (!reads_regions_) invocation.ShareInputs();
  return outputs;
}

void Placement::Deliver(const kernels::Invocation& invocation, std::span<OutputTensor> outputs,
                        Metrics& metrics) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    OutputTensor& output = outputs[i];
    if (output.absent) continue;
    output.tensor.data = invocation.tensor(invocation.plan().outputs[i]).data;
    if (!output.shared) continue;
    if (output.shared->memory != output.tensor.data)
      std::memcpy(output.shared->memory.get(), output.tensor.data.get(),
                  output.tensor.byte_count());
    metrics.CountBytes(Traffic::kSharedOut, output.tensor.byte_count());
    output.tensor.data.reset();
  }
}

bool PlaceUpdates(std::span<const kernels::Input> inputs, kernels::Invocation& invocation) {
  bool any = false;
  for (const kernels::Result& update : invocation.plan().updates) {
    const kernels::Buffer& memory = inputs[update.updated_input].tensor.data;
    if (invocation.placed(update.slot) || memory.use_count() != 2 ||
        !kernels::MayUpdateInPlace(invocation.plan(), update))
      continue;
    // Pairs with the release in the shared_ptr that the last reader destroyed.
    std::atomic_thread_fence(std::memory_order_acquire);
    invocation.Place(update.slot, memory);
    any = true;
  }
  return any;
}

absl::Status KeepUpdatesOnDevice(const ResidentMemory& resident_memory,
                                 kernels::Invocation& invocation) {
  const kernels::Plan& plan = invocation.plan();
  for (const kernels::Result& update : plan.updates) {
    const kernels::Tensor tensor{plan.slots[update.slot].dtype, update.shape};
    if (invocation.placed(update.slot) || !resident_memory.BelongsOnDevice(tensor) ||
        std::ranges::count(plan.arguments, update.slot, &kernels::Argument::slot) > 0)
      continue;
    FANFOLD_ASSIGN_OR_RETURN(kernels::Buffer memory, resident_memory.Allocate(tensor));
    invocation.Place(update.slot, std::move(memory));
  }
  return absl::OkStatus();
}

}  // namespace fanfold::server
