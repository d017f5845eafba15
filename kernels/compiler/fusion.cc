#include "kernels/compiler/fusion.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "kernels/compiler/expression.h"

namespace fanfold::kernels {
namespace {

constexpr size_t kMostInstructions = 128;
constexpr size_t kMostOutputs = 24;

// An order in which terms that can share a kernel are neighbours: by how many reductions and opaque
// kernels come before them, and then small before large, since a broadcast only grows.
std::vector<TermId> ScheduleTerms(const Graph& graph, const std::vector<bool>& stored) {
  std::vector<int> stages(graph.size());
  std::vector<std::tuple<int, int64_t, TermId>> keyed;
  for (TermId id = 0; id < graph.size(); ++id) {
    for (TermId operand : graph[id].operands) {
      const bool waits =
          IsReduction(graph[operand].op) || IsOpaque(graph[operand].op) || IsOpaque(graph[id].op);
      stages[id] = std::max(stages[id], stages[operand] + (waits ? 1 : 0));
    }
    if (stored[id] && !IsGiven(graph[id]))
      keyed.emplace_back(stages[id], ElementCount(IterationShape(graph, id)), id);
  }
  std::ranges::sort(keyed);
  std::vector<TermId> order;
  order.reserve(keyed.size());
  for (const auto& key : keyed) order.push_back(std::get<2>(key));
  return order;
}

// The value in `kernel` that holds, at each point, just what `input` would read there.
std::optional<int> ForwardedValue(const FusedKernel& kernel, const Access& input) {
  for (const FusedKernel::Output& output : kernel.outputs) {
    if (output.access.slot == input.slot && !output.reduces() &&
        output.access.strides == input.strides)
      return output.value;
  }
  return std::nullopt;
}

void Absorb(FusedKernel& kernel, const FusedKernel& part) {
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

// Drops the stores that only their own kernel had a use for.
void Finish(std::vector<Kernel>& kernels, std::vector<bool> needed) {
  for (Kernel& kernel : kernels) {
    VisitSlots(kernel, [&](int slot, bool written) {
      if (!written) needed[slot] = true;
    });
  }
  for (Kernel& kernel : kernels) {
    if (auto* fused = std::get_if<FusedKernel>(&kernel.work)) {
      std::erase_if(fused->outputs,
                    [&](const FusedKernel::Output& output) { return !needed[output.access.slot]; });
      MergeAxes(*fused);
    }
    std::erase(kernel.origins, -1);
    std::ranges::sort(kernel.origins);
    kernel.origins.erase(std::unique(kernel.origins.begin(), kernel.origins.end()),
                         kernel.origins.end());
  }
  std::erase_if(kernels, [](const Kernel& kernel) {
    const auto* fused = std::get_if<FusedKernel>(&kernel.work);
    return fused != nullptr && fused->outputs.empty();
  });
}

}  // namespace

std::vector<Kernel> Fuse(const Graph& graph, std::span<const TermId> wanted, bool fuse) {
  const std::vector<bool> stored = ChooseStored(graph, wanted, fuse);
  std::vector<Kernel> kernels;
  std::vector<int> writer(graph.size(), -1);
  absl::flat_hash_map<Shape, int> latest;  // The last fused kernel over each shape.

  const auto can_absorb = [&](int index, const FusedKernel& part) {
    const auto& kernel = std::get<FusedKernel>(kernels[index].work);
    return kernel.code.size() + part.code.size() <= kMostInstructions &&
           kernel.outputs.size() < kMostOutputs &&
           std::ranges::all_of(part.inputs, [&](const Access& input) {
             return input.slot == Access::kNoSlot || writer[input.slot] < index ||
                    ForwardedValue(kernel, input);
           });
  };
  for (TermId term : ScheduleTerms(graph, stored)) {
    Kernel kernel = KernelOf(graph, stored, term);
    writer[term] = static_cast<int>(kernels.size());
    if (const auto* part = std::get_if<FusedKernel>(&kernel.work); part != nullptr && fuse) {
      const auto [host, first] = latest.try_emplace(part->extents, writer[term]);
      if (!first && can_absorb(host->second, *part)) {
        Kernel& joined = kernels[writer[term] = host->second];
        Absorb(std::get<FusedKernel>(joined.work), *part);
        joined.origins.insert(joined.origins.end(), kernel.origins.begin(), kernel.origins.end());
        continue;
      }
      host->second = writer[term];
    }
    kernels.push_back(std::move(kernel));
  }

  std::vector<bool> needed(graph.size());
  for (TermId term : wanted) needed[term] = true;
  Finish(kernels, std::move(needed));
  return kernels;
}

}  // namespace fanfold::kernels
