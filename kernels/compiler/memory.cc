#include "kernels/compiler/memory.h"

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "kernels/core/buffer_pool.h"

namespace fanfold::kernels {
namespace {

void NumberSlots(const Graph& graph, Plan& plan) {
  absl::flat_hash_map<TermId, int> slots;
  const auto slot_of = [&](TermId id) {
    const auto [found, added] = slots.try_emplace(id, plan.slots.size());
    if (!added) return found->second;
    const Term& term = graph[id];
    Slot& slot = plan.slots.emplace_back(Slot{Slot::Kind::kWorkspace, term.dtype, term.shape});
    if (term.op == Primitive::kLoad && term.data[0] >= 0) {
      slot.kind = Slot::Kind::kInput;
      slot.position = term.data[0];
    } else if (term.op == Primitive::kLoad) {
      plan.arguments.push_back(graph.arguments()[-1 - term.data[0]]);
      plan.arguments.back().slot = found->second;
    } else if (term.op == Primitive::kConstant && !IsFloat(term.dtype)) {
      plan.arguments.push_back({term.data, term.dtype, term.origin, found->second});
    }
    return found->second;
  };
  for (auto* results : {&plan.outputs, &plan.updates}) {
    for (Result& result : *results) {
      if (result.slot == Result::kAbsent) continue;
      result.slot = slot_of(result.slot);
      plan.slots[result.slot].kind = Slot::Kind::kResult;
    }
  }
  for (Kernel& kernel : plan.kernels) {
    VisitSlots(kernel, [&](int& slot, bool /*written*/) { slot = slot_of(slot); });
  }
  // An argument that no kernel reads is checked all the same.
  for (TermId id = 0; id < graph.size(); ++id) {
    if (graph[id].op == Primitive::kLoad && graph[id].data[0] < 0) slot_of(id);
  }
}

// Best fit among the blocks that earlier kernels have finished with.
void LayOutWorkspace(Plan& plan, const std::vector<int>& last_use) {
  std::multimap<int64_t, int64_t> free;  // Size to offset.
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
  std::vector<bool> freed(plan.slots.size());
  for (int k = 0; k < plan.kernels.size(); ++k) {
    VisitSlots(plan.kernels[k], [&](int slot, bool written) {
      if (written) place(plan.slots[slot]);
    });
    VisitSlots(plan.kernels[k], [&](int index, bool /*written*/) {
      const Slot& slot = plan.slots[index];
      if (slot.kind != Slot::Kind::kWorkspace || last_use[index] != k || freed[index]) return;
      freed[index] = true;
      free.emplace(padded(slot), slot.position);
    });
  }
}

// Whether the kernel reads `slot` only at the point that `output` writes, and no later than that.
bool ReadsBeforeWriting(const FusedKernel& kernel, int slot, const FusedKernel::Output& output) {
  const auto loads_slot = [&](int value) {
    return kernel.code[value].op == Primitive::kLoad &&
           kernel.inputs[kernel.code[value].input].slot == slot;
  };
  return std::ranges::none_of(kernel.inputs,
                              [&](const Access& input) {
                                return input.slot == slot && input.strides != output.access.strides;
                              }) &&
         std::ranges::none_of(kernel.outputs, loads_slot, &FusedKernel::Output::value) &&
         std::none_of(kernel.code.begin() + output.value + 1, kernel.code.end(),
                      [&](const Instruction& later) {
                        return std::ranges::any_of(later.operands, loads_slot);
                      });
}

void FindOverwrites(Plan& plan, const std::vector<int>& last_use) {
  for (int k = static_cast<int>(plan.kernels.size()) - 1; k >= 0; --k) {
    const auto* kernel = std::get_if<FusedKernel>(&plan.kernels[k].work);
    if (kernel == nullptr) continue;
    if (std::ranges::any_of(kernel->code,
                            [](const Instruction& i) { return !FailureOf(i.op, i.dtype).empty(); }))
      return;
    for (const FusedKernel::Output& output : kernel->outputs) {
      Slot& result = plan.slots[output.access.slot];
      if (result.kind != Slot::Kind::kResult || output.reduces()) continue;
      for (const Access& input : kernel->inputs) {
        if (input.slot == Access::kNoSlot) continue;
        const Slot& source = plan.slots[input.slot];
        if (source.kind == Slot::Kind::kInput && source.bytes() == result.bytes() &&
            last_use[input.slot] == k && ReadsBeforeWriting(*kernel, input.slot, output)) {
          result.may_overwrite.push_back(static_cast<int>(source.position));
        }
      }
    }
  }
}

}  // namespace

void AssignMemory(const Graph& graph, Plan& plan) {
  NumberSlots(graph, plan);
  std::vector<int> last_use(plan.slots.size(), -1);
  for (int k = 0; k < plan.kernels.size(); ++k) {
    VisitSlots(plan.kernels[k], [&](int slot, bool /*written*/) { last_use[slot] = k; });
  }
  LayOutWorkspace(plan, last_use);
  FindOverwrites(plan, last_use);
}

}  // namespace fanfold::kernels
