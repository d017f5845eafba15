// `fanfold-server --self-test`: the samples at a size that shows their speed, as a report.

#ifndef FANFOLD_SERVER_DEVICE_SELF_TEST_H_
#define FANFOLD_SERVER_DEVICE_SELF_TEST_H_

#include <ostream>

#include "kernels/core/device.h"

namespace fanfold::server {

// Writes the report in Markdown as it goes, and returns whether every sample was right. `card` may
// be the reason why there is none. The samples fit in the card's limit and in `host_bytes`.
bool SelfTest(const absl::StatusOr<std::unique_ptr<kernels::Device>>& card, kernels::Device& cpu,
              int64_t host_bytes, std::ostream& out);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_DEVICE_SELF_TEST_H_
