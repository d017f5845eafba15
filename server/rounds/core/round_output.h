// What a round gives back. RoundResult in rounds.proto gives the meanings.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_ROUND_OUTPUT_H_
#define FANFOLD_SERVER_ROUNDS_CORE_ROUND_OUTPUT_H_

#include <string>
#include <vector>

#include "base/shape.h"
#include "base/status.h"
#include "kernels/core/tensor.h"

namespace fanfold::server {

struct NamedTensor {
  // Such as "float32[2,3] 'bias'".
  std::string Describe() const {
    return base::Cat(DTypeName(tensor.dtype), base::FormatShape(tensor.shape),
                     name.empty() ? "" : " " + base::Quote(name));
  }

  std::string name;
  kernels::Tensor tensor;
};

// Ranks that get the same result use one RoundOutput.
struct RoundOutput {
  int64_t byte_count() const {
    int64_t bytes = 0;
    for (const NamedTensor& item : items) bytes += item.tensor.byte_count();
    return bytes;
  }

  // An elastic round's tensors have their data. A strict round's have none, since their bytes go
  // to the sinks slice by slice.
  std::vector<NamedTensor> items;
  std::vector<int> contributors;
  uint64_t step = 0;
  std::string warning;  // For the worker's user, unless it is empty.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_ROUND_OUTPUT_H_
