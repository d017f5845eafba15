#include "kernels/core/invocation.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/core/node_status.h"
#include "kernels/core/numbers.h"

namespace fanfold::kernels {
namespace {

absl::Status StorePlain(const Tensor& plain, DType dtype, std::byte* out) {
  if (plain.dtype == DType::kFloat64)
    return StoreNumbers(plain.elements<const double>(), dtype, out);
  if (plain.dtype == DType::kInt64)
    return StoreNumbers(plain.elements<const int64_t>(), dtype, out);
  return StoreNumbers(plain.elements<const bool>(), dtype, out);
}

absl::Status StoreSetting(const Attribute& attribute, const Argument::Setting& setting,
                          std::byte* out) {
  const auto* integer = std::get_if<int64_t>(&attribute.value);
  const double number =
      integer != nullptr ? static_cast<double>(*integer) : std::get<double>(attribute.value);
  if (!(number >= setting.lowest && number <= setting.highest)) {
    return base::Invalid(attribute.name, " must be ", setting.requirement, ", not ", number);
  }
  return StoreNumbers({&number, 1}, DType::kFloat64, out);
}

absl::Status StoreArgument(const Argument& argument, const Program& program,
                           std::span<const Input> inputs, std::byte* out) {
  if (const auto* plain = std::get_if<Argument::PlainInput>(&argument.source)) {
    return StorePlain(inputs[plain->input].tensor, argument.dtype, out);
  }
  if (const auto* setting = std::get_if<Argument::Setting>(&argument.source)) {
    return StoreSetting(program.nodes[argument.origin].attributes[setting->attribute], *setting,
                        out);
  }
  return StoreNumbers(std::span<const int64_t>(std::get<Shape>(argument.source)), argument.dtype,
                      out);
}

// Returns the bytes of the arguments, which lie at the start of the workspace.
int64_t ArgumentBytes(const Plan& plan) {
  int64_t bytes = 0;
  for (const Argument& argument : plan.arguments) {
    const Slot& slot = plan.slots[argument.slot];
    if (slot.kind == Slot::Kind::kWorkspace) bytes = std::max(bytes, slot.position + slot.bytes());
  }
  return bytes;
}

}  // namespace

Invocation::Invocation(std::shared_ptr<const Executable> executable)
    : executable_(std::move(executable)), results_(plan().slots.size()), cost_(executable_->cost) {}

absl::Status Invocation::Bind(const Program& program, std::span<const Input> inputs,
                              BufferPool& pool) {
  const std::vector<Slot>& slots = plan().slots;
  if (shares_inputs_) TakeInputsForCopies(inputs);
  const auto needs_memory = [&](size_t i) {
    return slots[i].kind == Slot::Kind::kResult && !results_[i];
  };
  const bool on_device = executable_->in_device_memory;
  const int64_t private_bytes = on_device
                                    ? ArgumentBytes(plan())
                                    : AddBytes(plan().workspace_bytes, executable_->scratch_bytes);
  int64_t bytes = private_bytes;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (needs_memory(i)) bytes = AddBytes(bytes, slots[i].bytes());
  }
  FANFOLD_RETURN_IF_ERROR(base::Annotate(pool.CheckRoom(bytes), "the result"));

  if (private_bytes > 0) {
    FANFOLD_ASSIGN_OR_RETURN(workspace_, pool.Allocate(private_bytes));
  }
  if (!on_device) launch_.scratch = workspace_.get() + plan().workspace_bytes;
  launch_.slots.resize(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) {
    if (needs_memory(i)) {
      FANFOLD_ASSIGN_OR_RETURN(results_[i], pool.Allocate(slots[i].bytes()));
    }
    switch (slots[i].kind) {
      case Slot::Kind::kInput:
        launch_.slots[i] = inputs[slots[i].position].tensor.data.get();
        break;
      case Slot::Kind::kResult:
        launch_.slots[i] = results_[i].get();
        break;
      case Slot::Kind::kWorkspace:
        if (slots[i].position < private_bytes)
          launch_.slots[i] = workspace_.get() + slots[i].position;
        break;
    }
  }
  for (const Argument& argument : plan().arguments) {
    const absl::Status status =
        StoreArgument(argument, program, inputs, launch_.slots[argument.slot]);
    if (!status.ok())
      return argument.origin < 0 ? status
                                 : AtNode(status, argument.origin, plan().labels[argument.origin]);
  }
  for (const auto [from, to, cost] : executable_->optional_copies) {
    if (launch_.slots[from] == launch_.slots[to]) cost_ -= cost;
  }
  return on_device ? BindDeviceSlots(inputs, pool) : absl::OkStatus();
}

void Invocation::TakeInputsForCopies(std::span<const Input> inputs) {
  if (std::ranges::any_of(results_, [](const Buffer& placed) { return placed != nullptr; })) return;
  // An update never shares an input's memory, since a resident tensor must be in the server's own.
  absl::InlinedVector<bool, 16> is_update(plan().slots.size());
  for (const Result& update : plan().updates) is_update[update.slot] = true;
  for (const auto [from, to, cost] : executable_->optional_copies) {
    if (plan().slots[from].kind == Slot::Kind::kInput &&
        plan().slots[to].kind == Slot::Kind::kResult && !is_update[to] &&
        !plan().slots[to].assembled) {
      results_[to] = inputs[plan().slots[from].position].tensor.data;
    }
  }
}

absl::Status Invocation::BindDeviceSlots(std::span<const Input> inputs, BufferPool& pool) {
  const std::vector<Slot>& slots = plan().slots;
  launch_.device_slots.resize(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) {
    if (OnDevice(slots[i].kind == Slot::Kind::kInput ? inputs[slots[i].position].tensor.data
                                                     : results_[i]))
      launch_.device_slots[i] = std::exchange(launch_.slots[i], nullptr);
  }
  for (const Result& output : plan().outputs) {
    if (output.slot == Result::kAbsent || !OnDevice(results_[output.slot])) continue;
    copies_.resize(slots.size());
    FANFOLD_ASSIGN_OR_RETURN(copies_[output.slot], pool.Allocate(slots[output.slot].bytes()));
    launch_.slots[output.slot] = copies_[output.slot].get();
  }
  return absl::OkStatus();
}

int64_t InputAndResultBytes(const Plan& plan) {
  int64_t bytes = 0;
  for (const Slot& slot : plan.slots) {
    if (slot.kind != Slot::Kind::kWorkspace) bytes = AddBytes(bytes, slot.bytes());
  }
  return bytes;
}

int64_t PeakBytes(const Executable& executable) {
  const Plan& plan = executable.plan;
  int64_t bytes =
      AddBytes(InputAndResultBytes(plan), AddBytes(plan.workspace_bytes, executable.scratch_bytes));
  std::vector<bool> counted(plan.slots.size());
  for (const Result& update : plan.updates) {
    if (bytes == kTooManyBytes || counted[update.slot] || !MayUpdateInPlace(plan, update)) continue;
    counted[update.slot] = true;
    bytes -= plan.slots[update.slot].bytes();
  }
  return bytes;
}

}  // namespace fanfold::kernels
