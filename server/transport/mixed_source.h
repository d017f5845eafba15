// A contribution whose tensors travel in more than one way.

#ifndef FANFOLD_SERVER_TRANSPORT_MIXED_SOURCE_H_
#define FANFOLD_SERVER_TRANSPORT_MIXED_SOURCE_H_

#include <memory>
#include <vector>

#include "server/rounds/core/slice_source.h"

namespace fanfold::server {

// `by_item` has the source of each tensor, and several tensors may have the same. If all do, that
// source itself is returned.
std::shared_ptr<SliceSource> CombineSources(std::vector<std::shared_ptr<SliceSource>> by_item);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_MIXED_SOURCE_H_
