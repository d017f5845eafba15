// The attributes that ops take. A name has one type, whichever op takes it.

#ifndef FANFOLD_KERNELS_OPS_ATTRIBUTES_H_
#define FANFOLD_KERNELS_OPS_ATTRIBUTES_H_

#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/core/program.h"

namespace fanfold::kernels {

// The name that an op with the `known` attributes has for `given`. `axis` and `axes` stand for each
// other.
std::string_view AttributeName(std::span<const std::string_view> known, std::string_view given);

// Converts a user's attribute to its name's type: a Shape, int64_t, double, bool or lower-case
// string.
absl::StatusOr<Attribute> NormalizeAttribute(const Attribute& attribute);

// Whether the attribute is a setting, such as a learning rate. Those are read at each run, not
// compiled in.
bool IsSetting(const Attribute& attribute);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_OPS_ATTRIBUTES_H_
