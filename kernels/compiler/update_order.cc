#include "kernels/compiler/update_order.h"

#include <algorithm>

#include "base/status.h"

namespace fanfold::kernels {
namespace {

// Besides the updates, the tail's kernels may visit this many points for each updated element.
constexpr int64_t kPointsPerUpdated = 2;

enum class Relation : uint8_t { kNone, kUpdates, kDependsOnUpdate };

// `targets` has, for each term, the input that it is the new value of, or -1.
bool ReadsWhatItUpdates(const Graph& graph, const FusedKernel& kernel,
                        const std::vector<int>& targets) {
  return std::ranges::any_of(kernel.outputs, [&](const FusedKernel::Output& output) {
    const int target = targets[output.access.slot];
    return target >= 0 && !output.reduces() &&
           std::ranges::any_of(kernel.inputs, [&](const Access& input) {
             return input.slot != Access::kNoSlot && graph[input.slot].op == Primitive::kLoad &&
                    graph[input.slot].data[0] == target;
           });
  });
}

absl::StatusOr<std::vector<Relation>> FindRelations(const Graph& graph, const Plan& plan) {
  std::vector<int> targets(graph.size(), -1);
  for (const Result& update : plan.updates) targets[update.slot] = update.updated_input;
  std::vector<bool> follows_update(graph.size());
  std::vector<Relation> relations(plan.kernels.size());
  for (size_t k = 0; k < relations.size(); ++k) {
    FANFOLD_RETURN_IF_ERROR(graph.meter().Work(4));
    const auto* fused = std::get_if<FusedKernel>(&plan.kernels[k].work);
    Relation& relation = relations[k];
    if (fused != nullptr && ReadsWhatItUpdates(graph, *fused, targets))
      relation = Relation::kUpdates;
    const bool adds_to_result = std::holds_alternative<ScatterKernel>(plan.kernels[k].work);
    VisitSlots(plan.kernels[k], [&](int slot, bool written) {
      if ((!written || adds_to_result) && follows_update[slot] && relation == Relation::kNone)
        relation = Relation::kDependsOnUpdate;
      if (written && relation != Relation::kNone) follows_update[slot] = true;
    });
  }
  return relations;
}

}  // namespace

absl::StatusOr<int> MoveUpdatesLast(const Graph& graph, Plan& plan) {
  std::vector<Kernel>& kernels = plan.kernels;
  if (plan.updates.empty()) return static_cast<int>(kernels.size());
  ScopedHeap temporaries(graph.meter());
  FANFOLD_RETURN_IF_ERROR(
      temporaries.Hold(graph.size() * (1 + sizeof(int)) + kernels.size() * (2 + sizeof(Kernel))));
  FANFOLD_ASSIGN_OR_RETURN(const std::vector<Relation> relations, FindRelations(graph, plan));
  int64_t spare_points = 0;
  for (const Result& update : plan.updates)
    spare_points = AddBytes(spare_points, kPointsPerUpdated * ElementCount(update.shape));

  // Go backwards, since a kernel may move only if every kernel that reads its results moves too.
  std::vector<bool> moves(kernels.size());
  std::vector<bool> read_ahead_of_tail(graph.size());
  for (size_t k = kernels.size(); k-- > 0;) {
    FANFOLD_RETURN_IF_ERROR(graph.meter().Work(4));
    const auto* fused = std::get_if<FusedKernel>(&kernels[k].work);
    const auto* scatter = std::get_if<ScatterKernel>(&kernels[k].work);
    if (relations[k] != Relation::kNone &&
        (scatter != nullptr || (fused != nullptr && !CanFail(*fused)))) {
      int64_t points =
          scatter != nullptr ? scatter->count * scatter->width : ElementCount(fused->extents);
      // An update's kernel has a point for each element that it stores.
      if (relations[k] == Relation::kUpdates) points = 0;
      moves[k] = points <= spare_points;
      VisitSlots(kernels[k], [&](int slot, bool written) {
        if (written && read_ahead_of_tail[slot]) moves[k] = false;
      });
      if (moves[k]) spare_points -= points;
    }
    VisitSlots(kernels[k], [&](int slot, bool written) {
      if ((!written || scatter != nullptr) && !moves[k]) read_ahead_of_tail[slot] = true;
    });
  }

  std::vector<Kernel> ordered;
  ordered.reserve(kernels.size());
  for (const bool tail : {false, true}) {
    for (size_t k = 0; k < kernels.size(); ++k) {
      FANFOLD_RETURN_IF_ERROR(graph.meter().Work());
      if (moves[k] == tail) ordered.push_back(std::move(kernels[k]));
    }
  }
  kernels = std::move(ordered);
  return static_cast<int>(std::count(moves.begin(), moves.end(), false));
}

}  // namespace fanfold::kernels
