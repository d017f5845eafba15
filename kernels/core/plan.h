// A compiled program: kernels over numbered slots of memory. It knows no device.

#ifndef FANFOLD_KERNELS_CORE_PLAN_H_
#define FANFOLD_KERNELS_CORE_PLAN_H_

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "fanfold/dtype.h"
#include "kernels/core/primitive.h"
#include "kernels/core/shape.h"

namespace fanfold::kernels {

// How a kernel addresses a slot: a stride in elements for each of the kernel's axes. A stride of 0
// broadcasts an input, or reduces into an output.
struct Access {
  static constexpr int kNoSlot = -1;  // The slot of kIota's access, which reads no memory.

  bool operator==(const Access&) const = default;

  int slot = 0;
  DType dtype = DType::kFloat32;
  Shape strides;       // None is negative.
  int64_t offset = 0;  // Of the first point, in elements.
};

// One value of a fused kernel's expression.
struct Instruction {
  // A leaf, an elementwise primitive, or a reduction. A reduction takes its operand along the
  // kernel's last axis, and every point of that row gets the result.
  Primitive op = Primitive::kLoad;
  DType dtype = DType::kFloat32;
  absl::InlinedVector<int, 4> operands;  // Earlier instructions.

  // For kLoad, the index of its input. For kIota, that of the access whose offset is its value.
  int input = 0;

  // For kConstant, an int64 or the bits of a double. For kCheckIndex, an index into
  // Plan::index_checks.
  int64_t bits = 0;

  int origin = 0;  // The program's node, for messages.
};

// An expression evaluated at every point of `extents`, with each input read once.
struct FusedKernel {
  struct Output {
    bool reduces() const { return IsReduction(store_op); }

    Access access;  // A reduction's is dense over the axes that it keeps, and has no offset.
    int value = 0;
    Primitive store_op = Primitive::kCast;  // A reduction, or kCast for a plain store.
  };

  // Never empty, and no extent is 0. Neighbouring axes that every access treats as one are merged,
  // except for the last two of a row kernel.
  Shape extents;

  std::vector<Access> inputs;
  std::vector<Instruction> code;
  std::vector<Output> outputs;
};

inline bool CanFail(const FusedKernel& kernel) {
  return std::ranges::any_of(kernel.code, [](const Instruction& instruction) {
    return !FailureOf(instruction.op, instruction.dtype).empty();
  });
}

// Whether the kernel uses the results of its own reductions along rows. Such a kernel has at least
// two axes and cannot fail, its rows are at most kMaxRowWidth long, and each of its outputs that
// reduces takes either the last axis or all the others.
inline bool IsRowKernel(const FusedKernel& kernel) {
  return std::ranges::any_of(kernel.code, IsReduction, &Instruction::op);
}
inline constexpr int64_t kMaxRowWidth = 1 << 17;

// The strides of a dense tensor that has one element for each row of `extents`.
inline Shape RowStrides(const Shape& extents) {
  Shape strides = DenseStrides({extents.begin(), extents.end() - 1});
  strides.push_back(0);
  return strides;
}

// The kernels below write a dense result, so its access has no strides.

// c[batch..., m, n] = a[batch..., m, k] b[batch..., k, n], in float32, float64 or int64. The
// operands may also be of one of the device's `matmul_halves`, and c is then of theirs or float32.
struct MatmulKernel {
  Shape batch;
  int64_t m = 0, n = 0, k = 0;
  Access a, b, c;
};

// out[i, :] = table[indices[i], :]. The int64 indices are in range, and in private memory.
struct GatherKernel {
  int64_t count = 0, row_bytes = 0;
  int table = 0, indices = 0;
  Access out;
};

// Adds updates[i, :] to out[indices[i], :], in order of i and in WideDType. An earlier kernel has
// filled `out`, and its other rows are not touched.
struct ScatterKernel {
  DType dtype = DType::kFloat32;  // Of the updates.
  int64_t rows = 0, count = 0, width = 0;
  int indices = 0, updates = 0;
  Access out;
};

// Running sums in WideDType, along the middle axis of x[outer, length, inner]. They start afresh in
// each chunk of that axis: from starts[outer, chunks, inner], or from 0 if there is no such slot.
struct ScanKernel {
  static constexpr int64_t kChunk = 1024;

  enum class Mode : uint8_t {
    kInclusive,
    kExclusive,
    kTotals,  // `out` has only each chunk's last sum, in the shape of `starts`.
  };

  int64_t chunks() const { return CeilDiv(length, kChunk); }

  DType dtype = DType::kFloat32;  // Of x: float32, float64, int32 or int64.
  int64_t outer = 0, length = 0, inner = 0;
  Mode mode = Mode::kInclusive;
  bool reverse = false;
  int x = 0, starts = Access::kNoSlot;
  Access out;
};

struct Kernel {
  std::variant<FusedKernel, MatmulKernel, GatherKernel, ScatterKernel, ScanKernel> work;
  std::vector<int> origins;  // The program's nodes that have work here, ascending.
};

// Calls visit(slot, written) for each slot that a Kernel or const Kernel touches, reads first. A
// scatter's `out` counts only as written.
template <typename AnyKernel, typename Visitor>
void VisitSlots(AnyKernel& kernel, Visitor visit) {
  if (auto* fused = std::get_if<FusedKernel>(&kernel.work)) {
    for (auto& input : fused->inputs) {
      if (input.slot != Access::kNoSlot) visit(input.slot, false);
    }
    for (auto& output : fused->outputs) visit(output.access.slot, true);
  } else if (auto* matmul = std::get_if<MatmulKernel>(&kernel.work)) {
    for (auto* slot : {&matmul->a.slot, &matmul->b.slot}) visit(*slot, false);
    visit(matmul->c.slot, true);
  } else if (auto* gather = std::get_if<GatherKernel>(&kernel.work)) {
    for (auto* slot : {&gather->table, &gather->indices}) visit(*slot, false);
    visit(gather->out.slot, true);
  } else if (auto* scatter = std::get_if<ScatterKernel>(&kernel.work)) {
    for (auto* slot : {&scatter->indices, &scatter->updates}) visit(*slot, false);
    visit(scatter->out.slot, true);
  } else if (auto* scan = std::get_if<ScanKernel>(&kernel.work)) {
    visit(scan->x, false);
    if (scan->starts != Access::kNoSlot) visit(scan->starts, false);
    visit(scan->out.slot, true);
  }
}

// Numbers that are converted, checked and written to a slot before the kernels run.
struct Argument {
  struct PlainInput {
    int input;
  };
  struct Setting {
    int attribute;  // An index into the attributes of the node `origin`.
    double lowest, highest;
    std::string requirement;  // Completes "NAME must be ".
  };

  std::variant<PlainInput, Setting, Shape> source;  // A Shape holds constants.
  DType dtype = DType::kFloat32;
  int origin = -1;
  int slot = 0;
};

struct Slot {
  enum class Kind : uint8_t { kInput, kResult, kWorkspace };

  int64_t bytes() const { return ElementCount(shape) * ElementBytes(dtype); }

  Kind kind = Kind::kWorkspace;
  DType dtype = DType::kFloat32;
  Shape shape;
  int64_t position = 0;  // An input's index, or an offset in the workspace.

  bool assembled = false;  // Whether several kernels may write to it.

  // For a result: the inputs whose memory it may exactly replace. Nothing reads those inputs
  // afterwards, and nothing can fail once the result has been written to.
  absl::InlinedVector<int, 4> may_overwrite;
};

struct Result {
  static constexpr int kAbsent = -1;

  int slot = kAbsent;  // Several results may share a slot.
  Shape shape;
  int updated_input = -1;
};

// What an error message needs to know about a kCheckIndex. The points of the kernel that holds the
// check are the elements of `shape`, in order.
struct IndexCheck {
  Shape shape;  // The indices' shape, with 1 along each axis where they are only broadcast.
  Shape sizes;  // The bounds, which apply to consecutive indices in turn.
};

struct Plan {
  std::vector<Slot> slots;
  std::vector<Argument> arguments;
  std::vector<Kernel> kernels;
  std::vector<Result> outputs;
  std::vector<Result> updates;
  int64_t workspace_bytes = 0;
  bool has_resident_inputs = false;

  // For each of the program's nodes: how messages name it, and whether anything depends on it.
  std::vector<std::string> labels;
  std::vector<bool> live;

  // What the plan assumed beyond dtypes and shapes: inputs whose elements served as shapes, and
  // plain numbers that were tested for zero.
  std::vector<int> folded_inputs;
  std::vector<int> zero_tested_inputs;

  std::vector<IndexCheck> index_checks;

  // The first kernel that may update a resident tensor in place. From this one on, nothing can
  // fail, and the work is in proportion to the updated tensors.
  int first_update_kernel = std::numeric_limits<int>::max();
};

// Byte counts saturate here, far past any limit, so that adding them cannot overflow.
inline constexpr int64_t kTooManyBytes = int64_t{1} << 61;
constexpr int64_t AddBytes(int64_t a, int64_t b) { return std::min(a + b, kTooManyBytes); }

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CORE_PLAN_H_
