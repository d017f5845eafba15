#include "base/refusal.h"

#include "absl/strings/cord.h"

namespace fanfold::base {
namespace {

// The payload under this key is one byte, the Refusal's value.
constexpr char kRefusalPayloadKey[] = "fanfold/Refusal";

}  // namespace

absl::Status WithRefusal(absl::Status status, Refusal reason) {
  status.SetPayload(kRefusalPayloadKey, absl::Cord(std::string(1, static_cast<char>(reason))));
  return status;
}

Refusal RefusalOf(const absl::Status& status) {
  const absl::optional<absl::Cord> payload = status.GetPayload(kRefusalPayloadKey);
  return payload ? static_cast<Refusal>((*payload)[0]) : Refusal::kSize;
}

}  // namespace fanfold::base
