#include "client/cpp/api/shapes.h"

#include <mutex>
#include <unordered_map>
#include <utility>

#include "absl/hash/hash.h"

namespace fanfold::internal {

std::shared_ptr<const Shape> ShareShape(Shape shape) {
  struct Table {
    std::mutex mutex;
    std::unordered_map<Shape, std::shared_ptr<const Shape>, absl::Hash<Shape>> newer, older;
  };
  // Never destroyed, since a static object's destructor may make a tensor.
  static Table& table = *new Table;
  const std::lock_guard lock(table.mutex);
  if (const auto found = table.newer.find(shape); found != table.newer.end()) return found->second;
  if (table.newer.size() == kKeptShapes) table.older = std::exchange(table.newer, {});
  auto shared = std::make_shared<const Shape>(shape);
  table.newer.emplace(std::move(shape), shared);
  return shared;
}

}  // namespace fanfold::internal
