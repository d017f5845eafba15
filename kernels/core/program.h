// What a request asks for, before any of it is checked. program.proto gives the meanings.

#ifndef FANFOLD_KERNELS_CORE_PROGRAM_H_
#define FANFOLD_KERNELS_CORE_PROGRAM_H_

#include <string>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/core/tensor.h"

namespace fanfold::kernels {

inline constexpr int kMaxNodes = 65536;

// If a shape depends on an integer tensor of up to this many elements, the compiler folds that
// tensor into a constant.
inline constexpr int64_t kMaxFoldedElements = 256;

// Whether the compiler may read the tensor's elements. The answer does not depend on `data`.
inline bool CanFold(const Tensor& tensor) {
  return IsInteger(tensor.dtype) && tensor.size() <= kMaxFoldedElements;
}

struct Attribute {
  using Value = std::variant<Shape, int64_t, double, bool, std::string>;
  std::string name;
  Value value;
};

struct Node {
  std::string op;
  absl::InlinedVector<std::string, 2> inputs;
  absl::InlinedVector<std::string, 1> outputs;
  std::vector<Attribute> attributes;
};

struct Program {
  std::vector<Node> nodes;
  absl::InlinedVector<std::string, 1> outputs;
};

struct Input {
  enum class Kind : uint8_t {
    kTensor,

    // A number with no dtype yet, held as float64, int64 or bool. Each use gives it a dtype.
    kPlain,

    kResident,  // A resident tensor, which the program may update.
  };

  std::string name;
  Tensor tensor;  // Compiling reads the data only of inputs that serve as shapes.
  Kind kind = Kind::kTensor;
  std::string resident_name;
};

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CORE_PROGRAM_H_
