#include "kernels/compiler/fusion.h"

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "kernels/common/prune_outputs.h"
#include "kernels/compiler/expression.h"
#include "kernels/compiler/merge.h"

namespace fanfold::kernels {
namespace {

// Orders the stored terms so that those which can share a kernel are neighbours. They are sorted by
// how many reductions, slices and opaque kernels come before them, and then small before large,
// since a broadcast only grows.
absl::StatusOr<std::vector<TermId>> ScheduleTerms(const Graph& graph,
                                                  const std::vector<bool>& stored) {
  std::map<std::pair<int, int64_t>, std::vector<TermId>> groups;
  ScopedHeap temporaries(graph.meter());
  FANFOLD_RETURN_IF_ERROR(temporaries.Hold(graph.size() * sizeof(int)));
  std::vector<int> stages(graph.size());
  size_t count = 0;
  for (TermId id = 0; id < graph.size(); ++id) {
    FANFOLD_RETURN_IF_ERROR(graph.meter().Work(1 + std::ssize(graph[id].operands) / 16));
    for (TermId operand : graph[id].operands) {
      const bool waits =
          IsReduction(graph[operand].op) || IsOpaque(graph[operand].op) ||
          (IsOpaque(graph[id].op) && graph[id].op != Primitive::kConcat) ||
          (graph[id].op == Primitive::kSlice && graph[operand].op != Primitive::kLoad);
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

// Merges neighbouring axes that every access treats as one.
void MergeAxes(FusedKernel& kernel) {
  std::vector<Shape*> all;
  all.reserve(kernel.inputs.size() + kernel.outputs.size());
  for (Access& input : kernel.inputs) all.push_back(&input.strides);
  for (FusedKernel::Output& output : kernel.outputs) all.push_back(&output.access.strides);
  Shape& extents = kernel.extents;
  for (size_t axis = extents.size() - (IsRowKernel(kernel) ? 2 : 1); axis-- > 0;) {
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
  for (size_t k = kernels.size(); k-- > 0;) {
    Kernel& kernel = kernels[k];
    FANFOLD_RETURN_IF_ERROR(meter.Work(2 * StepsOf(kernel)));
    if (auto* fused = std::get_if<FusedKernel>(&kernel.work)) {
      const auto unneeded = [&](const FusedKernel::Output& output) {
        return !needed[output.access.slot];
      };
      if (std::erase_if(fused->outputs, unneeded) > 0)
        *fused = PruneOutputs(*fused, fused->outputs);
      MergeAxes(*fused);
      // A cached plan would otherwise keep the spare capacity for as long as it lives.
      fused->inputs.shrink_to_fit();
      fused->code.shrink_to_fit();
      fused->outputs.shrink_to_fit();
    }
    VisitSlots(kernel, [&](int slot, bool written) {
      if (!written) needed[slot] = true;
    });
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

// Takes kernels in order, and merges each fused one into an earlier kernel where it can.
class KernelList {
 public:
  KernelList(const Graph& graph, const Storage& storage, ScopedHeap& temporaries)
      : graph_(graph), storage_(storage), temporaries_(temporaries), writers_(graph.size(), -1) {}

  // Unless `merges`, the kernel stays as it is, and takes no later one either.
  absl::Status Add(Kernel kernel, bool merges) {
    CompileMeter& meter = graph_.meter();
    FANFOLD_RETURN_IF_ERROR(meter.Work(4 * StepsOf(kernel)));
    int index = static_cast<int>(kernels_.size());
    const auto* part = merges ? std::get_if<FusedKernel>(&kernel.work) : nullptr;
    if (part != nullptr) {
      const auto [found, first] = latest_.try_emplace(part->extents);
      if (first) {
        FANFOLD_RETURN_IF_ERROR(temporaries_.Hold(kHashEntryBytes<decltype(latest_)::value_type> +
                                                  HeapBytes(part->extents)));
      }
      Latest& latest = found->second;
      if (latest.with_rows != latest.any && TryMerge(latest.with_rows, kernel)) {
        index = latest.with_rows;
      } else if (TryMerge(latest.any, kernel)) {
        index = latest.any;
      } else {
        latest.any = index;
      }
      if (ReducesRows(*part, part->outputs[0])) latest.with_rows = index;
    }
    VisitSlots(kernel, [&](int slot, bool written) {
      if (written) writers_[slot] = std::max(writers_[slot], index);
    });
    if (index < kernels_.size()) return meter.status();
    FANFOLD_RETURN_IF_ERROR(meter.Hold(kVectorEntryBytes<Kernel> + HeapBytes(kernel)));
    kernels_.push_back(std::move(kernel));
    return absl::OkStatus();
  }

  std::vector<Kernel> Take() && { return std::move(kernels_); }

 private:
  // The last fused kernel over one shape, and the last that reduces its rows.
  struct Latest {
    int any = -1, with_rows = -1;
  };

  bool TryMerge(int index, const Kernel& part) {
    if (index < 0) return false;
    const int64_t before = HeapBytes(kernels_[index]);
    if (!Merge({graph_, storage_, writers_, index}, part, kernels_[index])) return false;
    graph_.meter().Hold(HeapBytes(kernels_[index]) - before).IgnoreError();
    return true;
  }

  const Graph& graph_;
  const Storage& storage_;
  ScopedHeap& temporaries_;
  std::vector<Kernel> kernels_;
  std::vector<int> writers_;
  absl::flat_hash_map<Shape, Latest> latest_;
};

// The copy of a table that a scatter then adds to stays a kernel of its own, so that a run which
// updates the table in place can skip it.
absl::Status AddPieces(const Graph& graph, const Storage& storage, TermId id, bool fuse,
                       KernelList& kernels) {
  absl::Status status;
  ForEachPiece(graph, graph[id], [&](TermId piece, int64_t offset) {
    const TermId source = StorageOf(graph, piece);
    if (!status.ok() || storage.homes[source].slot != source) return;
    const bool copies_table =
        graph[id].op == Primitive::kScatterAdd && graph[source].op == Primitive::kLoad;
    status = kernels.Add(KernelOfPiece(graph, storage, id, piece, offset), fuse && !copies_table);
  });
  return status;
}

}  // namespace

absl::StatusOr<std::vector<Kernel>> Fuse(const Graph& graph, std::span<const TermId> wanted,
                                         bool fuse) {
  ScopedHeap temporaries(graph.meter());
  // This covers `storage`, `order`, the list's writers and the flags.
  FANFOLD_RETURN_IF_ERROR(
      temporaries.Hold(graph.size() * (1 + 2 * sizeof(int) + sizeof(Storage::Home))));
  FANFOLD_ASSIGN_OR_RETURN(const Storage storage, ChooseStorage(graph, wanted, fuse));
  FANFOLD_ASSIGN_OR_RETURN(const std::vector<TermId> order, ScheduleTerms(graph, storage.stored));
  KernelList list(graph, storage, temporaries);
  for (TermId term : order) {
    if (IsAssembled(graph[term].op))
      FANFOLD_RETURN_IF_ERROR(AddPieces(graph, storage, term, fuse, list));
    if (graph[term].op != Primitive::kConcat)
      FANFOLD_RETURN_IF_ERROR(list.Add(KernelOf(graph, storage, term), fuse));
  }
  std::vector<Kernel> kernels = std::move(list).Take();
  std::vector<bool> needed(graph.size());
  for (TermId term : wanted) needed[term] = true;
  FANFOLD_RETURN_IF_ERROR(FinishKernels(kernels, std::move(needed), graph.meter()));
  return kernels;
}

}  // namespace fanfold::kernels
