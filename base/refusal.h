// Statuses that say which limit refused a request, so that no code has to read their text.

#ifndef FANFOLD_BASE_REFUSAL_H_
#define FANFOLD_BASE_REFUSAL_H_

#include <cstdint>

#include "base/status.h"

namespace fanfold::base {

// Why a request was refused. The order is that of the `reason` label of fanfold_refusals_total.
enum class Refusal : uint8_t { kMemory, kQueue, kSize, kDraining, kToken, kTicket };

// Returns `status` with `reason` as a payload, which Annotate keeps. It is never sent to a client.
absl::Status WithRefusal(absl::Status status, Refusal reason);

// The reason that WithRefusal attached. A refusal without one is for a fixed size limit.
Refusal RefusalOf(const absl::Status& status);

// RESOURCE_EXHAUSTED, for lack of host or device memory.
template <typename... Pieces>
absl::Status OutOfMemory(const Pieces&... pieces) {
  return WithRefusal(absl::ResourceExhaustedError(Cat(pieces...)), Refusal::kMemory);
}

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_REFUSAL_H_
