#include "kernels/core/node_status.h"

#include "absl/strings/cord.h"
#include "base/status.h"

namespace fanfold::kernels {

constexpr char kNodePayload[] = "fanfold/node";

absl::Status AtNode(const absl::Status& status, int node, std::string_view label) {
  if (status.ok()) return status;
  absl::Status annotated = base::Annotate(status, label);
  annotated.SetPayload(kNodePayload, absl::Cord(base::Cat(node)));
  return annotated;
}

std::optional<int> NodeOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kNodePayload);
  return payload ? std::optional(std::stoi(std::string(*payload))) : std::nullopt;
}

}  // namespace fanfold::kernels
