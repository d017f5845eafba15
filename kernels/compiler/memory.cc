#include "kernels/compiler/memory.h"

#include <algorithm>
#include <map>

#include "base/status.h"
#include "kernels/compiler/update_order.h"
#include "kernels/core/buffer_pool.h"

namespace fanfold::kernels {
namespace {

// The CompileMeter steps that a walk over a kernel's slots takes. A kernel seldom has more than 50.
constexpr int64_t kStepsPerKernel = 4;

absl::Status NumberSlots(const Graph& graph, Plan& plan) {
  CompileMeter& meter = graph.meter();
  ScopedHeap temporaries(meter);
  FANFOLD_RETURN_IF_ERROR(temporaries.Hold(graph.size() * sizeof(int)));
  std::vector<int> slots(graph.size(), -1);
  const auto slot_of = [&](TermId id) {
    if (slots[id] >= 0) return slots[id];
    slots[id] = static_cast<int>(plan.slots.size());
    const Term& term = graph[id];
    const size_t arguments = plan.arguments.size();
    Slot& slot = plan.slots.emplace_back(Slot{Slot::Kind::kWorkspace, term.dtype, term.shape});
    slot.assembled = IsAssembled(term.op);
    if (term.op == Primitive::kLoad && term.data[0] >= 0) {
      slot.kind = Slot::Kind::kInput;
      slot.position = term.data[0];
    } else if (term.op == Primitive::kLoad) {
      plan.arguments.push_back(graph.arguments()[-1 - term.data[0]]);
      plan.arguments.back().slot = slots[id];
    } else if (term.op == Primitive::kConstant && !IsFloat(term.dtype)) {
      plan.arguments.push_back({term.data, term.dtype, term.origin, slots[id]});
    }
    int64_t bytes = kVectorEntryBytes<Slot> + HeapBytes(slot);
    if (plan.arguments.size() > arguments)
      bytes += kVectorEntryBytes<Argument> + HeapBytes(plan.arguments.back());
    meter.Hold(bytes).IgnoreError();
    return slots[id];
  };
  for (auto* results : {&plan.outputs, &plan.updates}) {
    for (Result& result : *results) {
      FANFOLD_RETURN_IF_ERROR(meter.Work());
      if (result.slot == Result::kAbsent) continue;
      result.slot = slot_of(result.slot);
      plan.slots[result.slot].kind = Slot::Kind::kResult;
    }
  }
  for (Kernel& kernel : plan.kernels) {
    FANFOLD_RETURN_IF_ERROR(meter.Work(kStepsPerKernel));
    VisitSlots(kernel, [&](int& slot, bool /*written*/) { slot = slot_of(slot); });
  }
  // An argument that no kernel reads still gets a slot, so that each run checks it.
  for (TermId id = 0; id < graph.size(); ++id) {
    FANFOLD_RETURN_IF_ERROR(meter.Work());
    if (graph[id].op == Primitive::kLoad && graph[id].data[0] < 0) slot_of(id);
  }
  return absl::OkStatus();
}

// Places each slot in the best-fitting block that earlier kernels have freed, or else at the end.
absl::Status LayOutWorkspace(Plan& plan, const std::vector<int>& last_use, CompileMeter& meter) {
  std::multimap<int64_t, int64_t> free;  // Size to offset.
  ScopedHeap temporaries(meter);
  const auto padded = [](const Slot& slot) {
    return RoundUp(slot.bytes(), BufferPool::kAlignment);
  };
  const auto place = [&](Slot& slot) {
    if (slot.kind != Slot::Kind::kWorkspace) return;
    const auto fit = free.lower_bound(padded(slot));
    if (fit == free.end()) {
      slot.position =
          std::exchange(plan.workspace_bytes, AddBytes(plan.workspace_bytes, padded(slot)));
      return;
    }
    const auto [size, offset] = *fit;
    free.erase(fit);
    slot.position = offset;
    if (size > padded(slot)) free.emplace(size - padded(slot), offset + padded(slot));
  };
  for (const Argument& argument : plan.arguments) place(plan.slots[argument.slot]);
  std::vector<bool> placed(plan.slots.size()), freed(plan.slots.size());
  for (int k = 0; k < plan.kernels.size(); ++k) {
    const int64_t blocks = std::ssize(free);
    VisitSlots(plan.kernels[k], [&](int slot, bool written) {
      if (!written || placed[slot]) return;
      placed[slot] = true;
      place(plan.slots[slot]);
    });
    VisitSlots(plan.kernels[k], [&](int index, bool /*written*/) {
      const Slot& slot = plan.slots[index];
      if (slot.kind != Slot::Kind::kWorkspace || last_use[index] != k || freed[index]) return;
      freed[index] = true;
      free.emplace(padded(slot), slot.position);
    });
    FANFOLD_RETURN_IF_ERROR(temporaries.Hold((std::ssize(free) - blocks) *
                                             kTreeEntryBytes<decltype(free)::value_type>));
    FANFOLD_RETURN_IF_ERROR(meter.Work(kStepsPerKernel));
  }
  return absl::OkStatus();
}

// Whether the kernel reads `slot` only at the point that `output` writes, and no later than that.
bool ReadsBeforeWriting(const FusedKernel& kernel, int slot, const FusedKernel::Output& output) {
  const auto loads_slot = [&](int value) {
    return kernel.code[value].op == Primitive::kLoad &&
           kernel.inputs[kernel.code[value].input].slot == slot;
  };
  return std::ranges::none_of(
             kernel.inputs,
             [&](const Access& input) {
               return input.slot == slot &&
                      (input.strides != output.access.strides || input.offset != 0);
             }) &&
         std::ranges::none_of(kernel.outputs, loads_slot, &FusedKernel::Output::value) &&
         std::none_of(kernel.code.begin() + output.value + 1, kernel.code.end(),
                      [&](const Instruction& later) {
                        return std::ranges::any_of(later.operands, loads_slot);
                      });
}

// Fills in Slot::may_overwrite. Only the kernels from `tail` on may update resident tensors in
// place.
absl::Status FindOverwrites(Plan& plan, const std::vector<int>& last_use, int tail,
                            CompileMeter& meter) {
  std::vector<bool> is_update(plan.slots.size());
  for (const Result& update : plan.updates) is_update[update.slot] = true;
  for (int k = static_cast<int>(plan.kernels.size()) - 1; k >= 0; --k) {
    FANFOLD_RETURN_IF_ERROR(meter.Work(kStepsPerKernel));
    const auto* kernel = std::get_if<FusedKernel>(&plan.kernels[k].work);
    if (kernel == nullptr) continue;
    if (CanFail(*kernel)) break;
    if (IsRowKernel(*kernel)) continue;  // It reads each row several times.
    for (const FusedKernel::Output& output : kernel->outputs) {
      Slot& result = plan.slots[output.access.slot];
      const bool updates = is_update[output.access.slot];
      const bool whole =
          !output.reduces() && ElementCount(kernel->extents) == ElementCount(result.shape);
      if (result.kind != Slot::Kind::kResult || !whole || (updates && k < tail)) continue;
      for (const Access& input : kernel->inputs) {
        if (input.slot == Access::kNoSlot) continue;
        const Slot& source = plan.slots[input.slot];
        if (source.kind == Slot::Kind::kInput && source.bytes() == result.bytes() &&
            ElementBytes(source.dtype) == ElementBytes(result.dtype) && last_use[input.slot] == k &&
            ReadsBeforeWriting(*kernel, input.slot, output)) {
          result.may_overwrite.push_back(static_cast<int>(source.position));
          if (updates) plan.first_update_kernel = k;
        }
      }
      FANFOLD_RETURN_IF_ERROR(meter.Hold(HeapBytes(result.may_overwrite)));
      FANFOLD_RETURN_IF_ERROR(meter.Work(std::ssize(kernel->inputs)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status AssignMemory(const Graph& graph, Plan& plan) {
  CompileMeter& meter = graph.meter();
  FANFOLD_ASSIGN_OR_RETURN(const int tail, MoveUpdatesLast(graph, plan));
  FANFOLD_RETURN_IF_ERROR(NumberSlots(graph, plan));
  ScopedHeap temporaries(meter);
  FANFOLD_RETURN_IF_ERROR(temporaries.Hold(plan.slots.size() * (1 + sizeof(int))));
  std::vector<int> last_use(plan.slots.size(), -1);
  for (int k = 0; k < plan.kernels.size(); ++k) {
    FANFOLD_RETURN_IF_ERROR(meter.Work(kStepsPerKernel));
    VisitSlots(plan.kernels[k], [&](int slot, bool /*written*/) { last_use[slot] = k; });
  }
  FANFOLD_RETURN_IF_ERROR(LayOutWorkspace(plan, last_use, meter));
  return FindOverwrites(plan, last_use, tail, meter);
}

}  // namespace fanfold::kernels
