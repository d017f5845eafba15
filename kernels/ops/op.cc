#include "kernels/ops/op.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"

namespace fanfold::kernels {

std::span<const Op> AllOps() {
  static const std::vector<Op> kOps = [] {
    std::vector<Op> ops;
    for (auto [kind, group] : {std::pair{"shape", &ShapeOps},
                               {"layout", &LayoutOps},
                               {"binary", &BinaryOps},
                               {"mask", &MaskOps},
                               {"unary", &UnaryOps},
                               {"reduction", &ReductionOps},
                               {"training", &TrainingOps},
                               {"row", &RowOps},
                               {"sparse", &SparseOps},
                               {"random", &RandomOps},
                               {"update", &UpdateOps}}) {
      for (Op& op : group()) {
        op.kind = kind;
        ops.push_back(std::move(op));
      }
    }
    return ops;
  }();
  return kOps;
}

const Op* FindOp(std::string_view name) {
  static const auto kByName = [] {
    absl::flat_hash_map<std::string, const Op*> by_name;
    for (const Op& op : AllOps()) by_name.emplace(op.name, &op);
    return by_name;
  }();
  const auto found = kByName.find(absl::AsciiStrToLower({name.data(), name.size()}));
  return found == kByName.end() ? nullptr : found->second;
}

}  // namespace fanfold::kernels
