// What names an elastic round, and a worker in one.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_ROUND_ID_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_ROUND_ID_H_

#include <compare>
#include <string>

#include "server/rounds/core/contribution.h"

namespace fanfold::server {

struct RoundId {
  auto operator<=>(const RoundId&) const =
      default;  // NOLINT(modernize-use-nullptr): a false alarm.

  RoundKind kind;
  std::string fragment;
  uint64_t key = 0;
};

// A worker, under the rank that it holds now. One whose id is 0 is known only by that rank.
struct Contributor {
  int rank = 0;
  uint64_t worker_id = 0;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_ROUND_ID_H_
