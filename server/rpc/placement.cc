#include "server/rpc/placement.h"

#include <algorithm>
#include <cstring>

#include "base/status.h"

namespace fanfold::server {
namespace {

// Each is compared with every other.
constexpr size_t kMostDestinations = 1024;

bool Overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  const std::less<> before;
  return a.data() != nullptr && b.data() != nullptr && !a.empty() && !b.empty() &&
         before(a.data(), b.data() + b.size()) && before(b.data(), a.data() + a.size());
}

bool MayOverwrite(const kernels::Slot& slot, int input) {
  return std::ranges::count(slot.may_overwrite, input) > 0;
}

// Whether kernels can write there while the inputs are still being read.
bool IsSafeTarget(std::span<const std::byte> target, const kernels::Slot& slot,
                  std::span<const kernels::Input> inputs) {
  for (int i = 0; i < inputs.size(); ++i) {
    const std::span<const std::byte> input = inputs[i].tensor.bytes();
    if (Overlap(target, input) && (target.data() != input.data() || !MayOverwrite(slot, i)))
      return false;
  }
  return true;
}

}  // namespace

absl::Status Placement::Decode(const v1::RunRequest& request,
                               std::span<const kernels::Input> inputs, Services& services) {
  reads_regions_ = std::ranges::any_of(request.inputs(), &v1::Tensor::has_shared);
  if (request.has_output_space()) {
    FANFOLD_RETURN_IF_ERROR(space_.Open(request.output_space(), services));
    for (const kernels::Input& input : inputs) {
      if (Overlap(space_.bytes(), input.tensor.bytes()))
        return base::Invalid("output_space overlaps input ", base::Quote(input.name));
    }
  }
  if (request.destinations_size() > kMostDestinations) {
    return absl::ResourceExhaustedError(
        base::Cat("a request may have at most ", kMostDestinations, " destinations"));
  }
  for (const v1::Tensor& given : request.destinations()) {
    const auto decode = [&]() -> absl::Status {
      Outgoing destination{given.name()};
      FANFOLD_ASSIGN_OR_RETURN(destination.tensor, DescribeTensor(given));
      if (given.has_shared()) {
        FANFOLD_RETURN_IF_ERROR(ReceiveTensor(given, destination.tensor, nullptr, services));
        destination.shared = {given.shared().region(), given.shared().offset(),
                              destination.tensor.data};
      }
      if (Overlap(destination.tensor.bytes(), space_.bytes()))
        return base::Invalid("overlaps output_space");
      for (const Outgoing& other : destinations_) {
        if (other.name == given.name()) return base::Invalid("is given twice");
        if (Overlap(destination.tensor.bytes(), other.tensor.bytes()))
          return base::Invalid("overlaps destination ", base::Quote(other.name));
      }
      destinations_.push_back(std::move(destination));
      return absl::OkStatus();
    };
    if (const absl::Status status = decode(); !status.ok())
      return base::Annotate(status, "destination " + base::Quote(given.name()));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Outgoing>> Placement::PlaceOutputs(
    const kernels::Program& program, std::span<const kernels::Input> inputs,
    kernels::Invocation& invocation) {
  for (const Outgoing& destination : destinations_) {
    if (std::ranges::find(program.outputs, destination.name) == program.outputs.end()) {
      return base::Invalid("destination ", base::Quote(destination.name),
                           " is not an output of the program");
    }
  }
  const kernels::Plan& plan = invocation.plan();
  std::vector<Outgoing> outputs(plan.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const kernels::Result& result = plan.outputs[i];
    Outgoing& output = outputs[i];
    output.name = program.outputs[i];
    output.absent = result.slot == kernels::Result::kAbsent;
    const auto destination = std::ranges::find(destinations_, output.name, &Outgoing::name);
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
  // What becomes resident must be the server's own, and so must a constant, which may be an index.
  std::vector<bool> private_slots;
  if (std::ranges::any_of(outputs,
                          [](const Outgoing& output) { return output.shared.has_value(); })) {
    private_slots.resize(plan.slots.size());
    for (const kernels::Result& update : plan.updates) private_slots[update.slot] = true;
    for (const kernels::Argument& argument : plan.arguments) private_slots[argument.slot] = true;
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const int slot = plan.outputs[i].slot;
    const std::optional<Outgoing::Shared>& shared = outputs[i].shared;
    if (!shared || invocation.placed(slot) || private_slots[slot]) continue;
    const std::span<const std::byte> target(shared->memory.get(), plan.slots[slot].bytes());
    // Decode has checked that no input lies in the output space.
    if (Overlap(target, space_.bytes()) || IsSafeTarget(target, plan.slots[slot], inputs))
      invocation.Place(slot, shared->memory);
  }
  // A client may refill its region once it has the reply, which comes before the reply's chunks.
  if (!reads_regions_) invocation.ShareInputs();
  return outputs;
}

void Placement::Deliver(const kernels::Invocation& invocation, std::span<Outgoing> outputs,
                        Metrics& metrics) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    Outgoing& output = outputs[i];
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
        !MayOverwrite(invocation.plan().slots[update.slot], update.updated_input))
      continue;
    // Pairs with the release by which the last reader let go.
    std::atomic_thread_fence(std::memory_order_acquire);
    invocation.Place(update.slot, memory);
    any = true;
  }
  return any;
}

absl::Status KeepUpdatesOnDevice(const Residence& residence, kernels::Invocation& invocation) {
  const kernels::Plan& plan = invocation.plan();
  for (const kernels::Result& update : plan.updates) {
    const kernels::Tensor tensor{plan.slots[update.slot].dtype, update.shape};
    if (invocation.placed(update.slot) || !residence.BelongsOnDevice(tensor) ||
        std::ranges::count(plan.arguments, update.slot, &kernels::Argument::slot) > 0)
      continue;
    FANFOLD_ASSIGN_OR_RETURN(kernels::Buffer memory, residence.Allocate(tensor));
    invocation.Place(update.slot, std::move(memory));
  }
  return absl::OkStatus();
}

}  // namespace fanfold::server
