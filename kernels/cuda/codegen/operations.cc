#include "kernels/cuda/codegen/operations.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "kernels/core/scalar.h"

namespace fanfold::kernels::cuda {
namespace {

// Returns a primitive's name in source, such as "Primitive::kFloorDiv".
std::string Enumerator(Primitive op) {
  std::string name = "Primitive::k";
  char previous = '_';
  for (char c : PrimitiveName(op)) {
    if (c != '_') name += previous == '_' ? absl::ascii_toupper(c) : c;
    previous = c;
  }
  return name;
}

int64_t ConstantWord(const Instruction& constant) {
  return VisitDType(constant.dtype, [&]<typename T>(T) {
    const T value = IsFloat(constant.dtype) ? Convert<T>(std::bit_cast<double>(constant.bits))
                                            : Convert<T>(constant.bits);
    int64_t word = 0;
    std::memcpy(&word, &value, sizeof(value));
    return word;
  });
}

}  // namespace

std::string OperationText(const FusedKernel& kernel, size_t index, LaunchWriter& out) {
  using base::Cat;
  const Instruction& instruction = kernel.code[index];
  const Primitive op = instruction.op;
  const std::string_view type = TypeName(instruction.dtype);
  std::vector<std::string> operands;
  for (int operand : instruction.operands) operands.push_back(Cat("v", operand));
  const std::string all = absl::StrJoin(operands, ", ");
  if (op == Primitive::kFloor || IsTranscendental(op))
    return Cat("std::", PrimitiveName(op), "(", all, ")");
  if (op == Primitive::kPow && IsFloat(instruction.dtype)) return Cat("RaiseTo(", all, ")");
  switch (op) {
    case Primitive::kConstant:
      out.Field(type, Cat("constant", index), {ConstantWord(instruction)});
      return Cat("constant", index);
    case Primitive::kCast:
      return Cat("Convert<", type, ">(", all, ")");
    case Primitive::kNeg:
    case Primitive::kAbs:
    case Primitive::kSqrt:
      return Cat("EvaluateUnary<", Enumerator(op), ">(", all, ")");
    case Primitive::kSelect:
      return Cat(operands[0], " != 0 ? ", operands[1], " : ", operands[2]);
    case Primitive::kAddN:
      return Cat("Convert<", type, ">(0.0 + ", absl::StrJoin(operands, " + "), ")");
    default:
      if (FailureOf(op, instruction.dtype).empty())
        return Cat("EvaluateBinary<", Enumerator(op), ">(", all, ")");
      return Cat("faults.Checked<", Enumerator(op), ">(", all, ", ", out.AddFault(instruction),
                 ")");
  }
}

std::string IotaText(const FusedKernel& kernel, size_t index, std::string_view distance,
                     LaunchWriter& out) {
  out.Field("int64_t", base::Cat("first", index), {kernel.inputs[kernel.code[index].input].offset});
  return base::Cat("first", index, " + (", distance, ")");
}

std::string AccumulatorType(Primitive reduction, DType dtype, int lanes) {
  Primitive combine = Primitive::kAdd;
  if (reduction == Primitive::kMax) combine = Primitive::kMaximum;
  if (reduction == Primitive::kMin) combine = Primitive::kMinimum;
  // Choosing an element rounds nothing, and most cards are 32 to 64 times slower in float64.
  const bool stays_narrow = combine != Primitive::kAdd && ComputeDType(dtype) == DType::kFloat32;
  return base::Cat("Accumulator<", Enumerator(combine), ", ",
                   TypeName(stays_narrow ? DType::kFloat32 : WideDType(dtype)), ", ", lanes, ">");
}

int64_t LargestIndex(const FusedKernel& kernel) {
  int64_t largest = ElementCount(kernel.extents);
  for (const Access& input : kernel.inputs)
    largest = std::max(largest, MaxOffset(kernel.extents, input.strides));
  for (const FusedKernel::Output& output : kernel.outputs) {
    if (!output.reduces())
      largest = std::max(largest, MaxOffset(kernel.extents, output.access.strides));
  }
  return largest;
}

}  // namespace fanfold::kernels::cuda
