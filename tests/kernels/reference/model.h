// For each op: how to draw a valid use of it, and a naive account of what it must give.

#ifndef FANFOLD_TESTS_KERNELS_REFERENCE_MODEL_H_
#define FANFOLD_TESTS_KERNELS_REFERENCE_MODEL_H_

#include <functional>
#include <string>
#include <vector>

#include "tests/kernels/support/property.h"

namespace fanfold::kernels::test {

// The kind of case that is wanted.
struct Draw {
  Shape AnyShape() const { return PickShape(budget); }
  Array Data(const Shape& shape) const { return PickArray(dtype, shape, style); }

  // As Data, but with no floats so wild that the order of a sum would matter.
  Array Addends(const Shape& shape) const {
    return PickArray(dtype, shape,
                     IsFloat(dtype) && style == Style::kWild ? Style::kCoarse : style);
  }

  DType dtype;
  Style style;
  int64_t budget;
};

struct OpCase {
  Arrays operands;
  Attributes attributes;

  // The results, from any operands of these dtypes and shapes. For an update, they are the new
  // values of the `resident` operands, in order.
  std::function<Arrays(const Arrays&)> reference;

  Tolerance tolerance;
  std::vector<int> resident;
  std::vector<Tolerance> update_tolerances;  // For each of `resident`, if they have their own.
  int results = 1;
};

enum class Takes : uint8_t { kAll, kNumbers, kFloats, kIntegers, kBools };

struct OpModel {
  bool Accepts(DType dtype) const;

  std::string name;
  Takes takes;
  std::function<OpCase(const Draw&)> draw;

  // Whether its float operands have gradients.
  bool differentiable = true;
};

const std::vector<OpModel>& AllModels();

// Adds the case's inputs and node, and gives the node's results.
Names AddCase(Request& request, const std::string& op, const OpCase& use);

Shape Joined(Shape front, std::span<const int64_t> back);
Shape ShapeOfRank(const Draw& draw, size_t least);

// Indices with `limits` repeating along the last axis.
Array PickIndices(const Shape& shape, const Shape& limits, DType dtype = kI64);

// An axis of the first operand. The attributes name it, unless it is the op's `usual` one.
int PickAxis(OpCase& use, int64_t usual = -1);

// References that tests also use directly. `kept` has 1 on each reduced axis; `op` is sum, mean,
// max or min.
Array ReferenceReduce(const std::string& op, const Array& x, const Shape& kept);
Array ReferenceBroadcast(const Array& x, const Shape& shape);
Array ReferenceTranspose(const Array& x, const Shape& permutation);
Array ReferenceMatmul(const Array& a, const Array& b);
Array ReferenceCast(const Array& x, DType dtype);

// `function` of the operands' elements, broadcast together.
using ElementFunction = std::function<Number(const Number* elements)>;
Array ReferenceMap(const Arrays& operands, DType dtype, const ElementFunction& function);

// Exact for floats, and wrapping for integers.
Number Plus(DType dtype, Number a, Number b);
Number Times(DType dtype, Number a, Number b);

Shape ReferenceBroadcastShape(const Shape& a, const Shape& b);

// The models, each in the file of its name.
std::vector<OpModel> ElementwiseModels();
std::vector<OpModel> ShapeModels();
std::vector<OpModel> LayoutModels();
std::vector<OpModel> ReductionModels();
std::vector<OpModel> TrainingModels();
std::vector<OpModel> RowModels();
std::vector<OpModel> UpdateModels();

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_REFERENCE_MODEL_H_
