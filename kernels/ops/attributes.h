// The attributes that ops take. A name has one type, whichever op takes it.

#ifndef FANFOLD_KERNELS_OPS_ATTRIBUTES_H_
#define FANFOLD_KERNELS_OPS_ATTRIBUTES_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/core/program.h"

namespace fanfold::kernels {

// Converts a user's attribute to its name's type: a Shape, int64_t, double, bool or lower-case
// string.
absl::StatusOr<Attribute> NormalizeAttribute(const Attribute& attribute);

// Whether the attribute is an optimizer setting. Those are read at each run, not compiled in.
bool IsSetting(const Attribute& attribute);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_OPS_ATTRIBUTES_H_
