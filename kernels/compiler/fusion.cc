#include "kernels/compiler/fusion.h"

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "kernels/compiler/expression.h"

namespace fanfold::kernels {
namespace {

constexpr size_t kMaxInstructions = 128;
constexpr size_t kMaxOutputs = 24;

// Orders the stored terms so that those which can share a kernel are neighbours. They are sorted by
// how many reductions and opaque kernels come before them, and then small before large, since a
// broadcast only grows.
absl::StatusOr<std::vector<TermId>> ScheduleTerms(const Graph& graph,
                                                  const std::vector<bool>& stored) {
  std::map<std::pair<int, int64_t>, std::vector<TermId>> groups;
  ScopedHeap temporaries(graph.meter());
  FANFOLD_RETURN_IF_ERROR(temporaries.Hold(graph.size() * sizeof(int)));
  std::vector<int> stages(graph.size());
  size_t count = 0;
  for (TermId id = 0; id < graph.size(); ++id) {
    FANFOLD_RETURN_IF_ERROR(graph.meter().Work());
    for (TermId operand : graph[id].operands) {
      const bool waits =
          IsReduction(graph[operand].op) || IsOpaque(graph[operand].op) || IsOpaque(graph[id].op);
      stages[id] = std::max(stages[id], stages[operand] + (waits ? 1 : 0));
    }
    if (!stored[id] || IsInputOrConstant(graph[id])) continue;
    std::vector<TermId>& group = groups[{stages[id], ElementCount(IterationShape(graph, id))}];
    FANFOLD_RETURN_IF_ERROR(temporaries.Hold(
        kVectorEntryBytes<TermId> +
        (group.empty() ? kTreeEntryBytes<decltype(groups)::value_type> + BlockBytes(1) : 0)));
    group.push_back(id);
    ++count;
  }
  std::vector<TermId> order;
  order.reserve(count);
  for (const auto& [key, group] : groups) {
    FANFOLD_RETURN_IF_ERROR(graph.meter().Work());
    order.insert(order.end(), group.begin(), group.end());
  }
  return order;
}

// The CompileMeter steps that a walk over a kernel's inputs and outputs takes.
int64_t StepsOf(const Kernel& kernel) {
  const auto* fused = std::get_if<FusedKernel>(&kernel.work);
  return 1 + (fused != nullptr ? std::ssize(fused->code) * std::ssize(fused->extents) / 4 : 0);
}

// Returns the value in `kernel` that already holds, at each point, what `input` would read there.
std::optional<int> ForwardedValue(const FusedKernel& kernel, const Access& input) {
  for (const FusedKernel::Output& output : kernel.outputs) {
    if (output.access.slot == input.slot && !output.reduces() &&
        output.access.strides == input.strides)
      return output.value;
  }
  return std::nullopt;
}

void MergeInto(FusedKernel& kernel, const FusedKernel& part) {
  std::vector<int> values;
  for (Instruction instruction : part.code) {
    std::optional<int> forwarded;
    if (instruction.op == Primitive::kLoad || instruction.op == Primitive::kIota) {
      const Access& input = part.inputs[instruction.input];
      forwarded = ForwardedValue(kernel, input);
      if (!forwarded) instruction.input = Intern(kernel, input);
    }
    for (int& operand : instruction.operands) operand = values[operand];
    values.push_back(forwarded ? *forwarded : Intern(kernel, instruction));
  }
  kernel.outputs.push_back(part.outputs[0]);
  kernel.outputs.back().value = values[part.outputs[0].value];
}

// Merges neighbouring axes that every access treats as one.
void MergeAxes(FusedKernel& kernel) {
  std::vector<Shape*> all;
  all.reserve(kernel.inputs.size() + kernel.outputs.size());
  for (Access& input : kernel.inputs) all.push_back(&input.strides);
  for (FusedKernel::Output& output : kernel.outputs) all.push_back(&output.access.strides);
  Shape& extents = kernel.extents;
  for (size_t axis = extents.size() - 1; axis-- > 0;) {
    if (!std::ranges::all_of(all, [&](Shape* strides) {
          return (*strides)[axis] == (*strides)[axis + 1] * extents[axis + 1];
        }))
      continue;
    extents[axis + 1] *= extents[axis];
    extents.erase(extents.begin() + axis);
    for (Shape* strides : all) strides->erase(strides->begin() + axis);
  }
}

// Drops the stores that no other kernel or result needs, and merges each kernel's axes.
absl::Status FinishKernels(std::vector<Kernel>& kernels, std::vector<bool> needed,
                           CompileMeter& meter) {
  for (Kernel& kernel : kernels) {
    FANFOLD_RETURN_IF_ERROR(meter.Work(StepsOf(kernel)));
    VisitSlots(kernel, [&](int slot, bool written) {
      if (!written) needed[slot] = true;
    });
  }
  for (Kernel& kernel : kernels) {
    FANFOLD_RETURN_IF_ERROR(meter.Work(StepsOf(kernel)));
    if (auto* fused = std::get_if<FusedKernel>(&kernel.work)) {
      std::erase_if(fused->outputs,
                    [&](const FusedKernel::Output& output) { return !needed[output.access.slot]; });
      MergeAxes(*fused);
      // A cached plan would otherwise keep the spare capacity for as long as it lives.
      fused->inputs.shrink_to_fit();
      fused->code.shrink_to_fit();
      fused->outputs.shrink_to_fit();
    }
    std::erase(kernel.origins, -1);
    std::ranges::sort(kernel.origins);
    kernel.origins.erase(std::unique(kernel.origins.begin(), kernel.origins.end()),
                         kernel.origins.end());
    kernel.origins.shrink_to_fit();
  }
  std::erase_if(kernels, [](const Kernel& kernel) {
    const auto* fused = std::get_if<FusedKernel>(&kernel.work);
    return fused != nullptr && fused->outputs.empty();
  });
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Kernel>> Fuse(const Graph& graph, std::span<const TermId> wanted,
                                         bool fuse) {
  CompileMeter& meter = graph.meter();
  ScopedHeap temporaries(meter);
  // This covers `order`, `writer` and the flags.
  FANFOLD_RETURN_IF_ERROR(temporaries.Hold(graph.size() * (1 + 2 * sizeof(int))));
  FANFOLD_ASSIGN_OR_RETURN(const std::vector<bool> stored, ChooseStored(graph, wanted, fuse));
  FANFOLD_ASSIGN_OR_RETURN(const std::vector<TermId> order, ScheduleTerms(graph, stored));
  std::vector<Kernel> kernels;
  std::vector<int> writer(graph.size(), -1);
  absl::flat_hash_map<Shape, int> latest;  // The last fused kernel over each shape.

  const auto can_merge = [&](int index, const FusedKernel& part) {
    const auto& kernel = std::get<FusedKernel>(kernels[index].work);
    return kernel.code.size() + part.code.size() <= kMaxInstructions &&
           kernel.outputs.size() < kMaxOutputs &&
           std::ranges::all_of(part.inputs, [&](const Access& input) {
             return input.slot == Access::kNoSlot || writer[input.slot] < index ||
                    ForwardedValue(kernel, input);
           });
  };
  for (TermId term : order) {
    Kernel kernel = KernelOf(graph, stored, term);
    FANFOLD_RETURN_IF_ERROR(meter.Work(4 * StepsOf(kernel)));
    writer[term] = static_cast<int>(kernels.size());
    if (const auto* part = std::get_if<FusedKernel>(&kernel.work); part != nullptr && fuse) {
      const auto [target, first] = latest.try_emplace(part->extents, writer[term]);
      if (first) {
        FANFOLD_RETURN_IF_ERROR(temporaries.Hold(kHashEntryBytes<decltype(latest)::value_type> +
                                                 HeapBytes(part->extents)));
      } else if (can_merge(target->second, *part)) {
        Kernel& merged = kernels[writer[term] = target->second];
        const int64_t before = HeapBytes(merged);
        MergeInto(std::get<FusedKernel>(merged.work), *part);
        merged.origins.insert(merged.origins.end(), kernel.origins.begin(), kernel.origins.end());
        FANFOLD_RETURN_IF_ERROR(meter.Hold(HeapBytes(merged) - before));
        continue;
      }
      target->second = writer[term];
    }
    FANFOLD_RETURN_IF_ERROR(meter.Hold(kVectorEntryBytes<Kernel> + HeapBytes(kernel)));
    kernels.push_back(std::move(kernel));
  }

  std::vector<bool> needed(graph.size());
  for (TermId term : wanted) needed[term] = true;
  FANFOLD_RETURN_IF_ERROR(FinishKernels(kernels, std::move(needed), meter));
  return kernels;
}

}  // namespace fanfold::kernels
