// What an entry of the op table is made of.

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
    kState,      // As kData, or float32 beside 16-bit data.
    kCondition,  // Bool.
    kIndex,      // Any integer dtype.
    kShape,      // Integers that are known at compile time.
    kConverted,  // A plain number arrives at full precision, for the formula to convert.
    kFill,       // A plain number takes the `dtype` attribute.
  };

  // NOLINTNEXTLINE(google-explicit-constructor): the table lists most operands by name alone.
  Operand(const char* name, Role role = Role::kData) : name(name), role(role) {}

  // A last operand is optional if this ends in "?", and repeats if in "...".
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

  // The gradient for operand `i`, given the result `y` and its gradient `g`, written in ops so that
  // it can be differentiated again. It may have any shape that the operand broadcasts to, and is
  // summed down to the operand's. An op without one is differentiated through its formula, where
  // primitives have no gradient.
  Value (*derivative)(const OpCall& call, Value g, Value y, int i) = nullptr;

  int results = 1;
  std::string_view kind;  // Its row of the table.
};

// Every op, in the order of the manual.
std::span<const Op> AllOps();

// In any letter case; null if there is none.
const Op* FindOp(std::string_view name);

// The rows, each in the file of its name.
std::vector<Op> ShapeOps();
std::vector<Op> BinaryOps();
std::vector<Op> MaskOps();
std::vector<Op> UnaryOps();
std::vector<Op> ReductionOps();
std::vector<Op> TrainingOps();
std::vector<Op> SparseOps();
std::vector<Op> UpdateOps();

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_OPS_OP_H_
