// Sizes and durations as people type and read them.

#ifndef FANFOLD_BASE_UNITS_H_
#define FANFOLD_BASE_UNITS_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace fanfold::base {

// Parses "4096", "1.5GiB", "2Gi" or "512 MB", in any letter case. A bare "2G" is refused, since
// Docker reads it as GiB and Kubernetes as GB.
absl::StatusOr<int64_t> ParseBytes(const std::string& text);

// Parses "250us", "5s" or "1m30s". It cannot be negative, and only 0 may lack a unit.
absl::StatusOr<absl::Duration> ParseDuration(const std::string& text);

// Formats a size as "1.5 GiB".
std::string FormatBytes(int64_t bytes);

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_UNITS_H_
