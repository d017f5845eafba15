// The op table, and the form of its entries. The entries themselves are in table/.

#ifndef FANFOLD_KERNELS_OPS_OP_H_
#define FANFOLD_KERNELS_OPS_OP_H_

#include <span>
#include <string_view>
#include <vector>

#include "kernels/ops/value.h"

namespace fanfold::kernels {

class OpCall;

struct Operand {
  enum class Role : uint8_t {
    kData,       // All of an op's data operands share one dtype, which plain numbers take.
    kState,      // Like kData, but it may be float32 beside 16-bit data.
    kCondition,  // Bool.
    kIndex,      // Any integer dtype.
    kShape,      // Integers that are known at compile time.
    kConverted,  // A plain number arrives at full precision, for the formula to convert.
    kFill,       // A plain number takes the `dtype` attribute.
  };

  // NOLINTNEXTLINE(google-explicit-constructor): the table lists most operands by name alone.
  Operand(const char* name, Role role = Role::kData) : name(name), role(role) {}

  // The last operand is optional if its name ends in "?", and may repeat if it ends in "...".
  std::string_view name;
  Role role;
};

// The dtypes that an op's data operands may have.
enum class Domain : uint8_t { kAny, kNumbers, kFloats, kBools };

struct Op {
  std::string_view name;
  std::vector<Operand> operands;
  Domain domain = Domain::kAny;
  std::vector<std::string_view> attributes;

  // Checks what is particular to the op, and writes its result in primitives or in other ops.
  Value (*formula)(OpCall& call) = nullptr;

  // Returns the gradient for operand `i`, given the result `y` and its gradient `g`. It is written
  // in ops, so that it can be differentiated again. The gradient may have any shape that the
  // operand broadcasts to, and is then summed down to the operand's. An op without a derivative is
  // differentiated through its formula, in which bare primitives have no gradient.
  Value (*derivative)(const OpCall& call, Value g, Value y, int i) = nullptr;

  int results = 1;        // Or 0 if the node's attributes decide.
  std::string_view kind;  // The group of the table that it is in, such as "sparse".
};

// Every op, in the order of the manual.
std::span<const Op> AllOps();

// Finds an op by name, in any letter case. Returns null if there is none.
const Op* FindOp(std::string_view name);

// The groups of the table. Each is in the file of its name, in table/.
std::vector<Op> ShapeOps();
std::vector<Op> LayoutOps();
std::vector<Op> BinaryOps();
std::vector<Op> MaskOps();
std::vector<Op> UnaryOps();
std::vector<Op> ReductionOps();
std::vector<Op> TrainingOps();
std::vector<Op> RowOps();
std::vector<Op> SparseOps();
std::vector<Op> RandomOps();
std::vector<Op> UpdateOps();

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_OPS_OP_H_
