#include "kernels/compiler/expression.h"

#include <algorithm>

#include "kernels/compiler/storage.h"

namespace fanfold::kernels {
namespace {

constexpr int64_t kNoAxis = -1;

// A term, and for each of its axes the kernel's axis that it runs along.
struct MappedTerm {
  TermId term;
  Shape axes;
};

// Maps the axes of `shape` whose size is not 1 to the kernel axes in `axes`, in order.
Shape AssignAxes(const Shape& shape, const Shape& axes) {
  Shape mapped;
  auto next = axes.begin();
  for (int64_t size : shape) {
    while (size != 1 && *next == kNoAxis) ++next;
    mapped.push_back(size == 1 ? kNoAxis : *next++);
  }
  return mapped;
}

MappedTerm MapDensely(const Graph& graph, TermId term) {
  Shape axes(graph[term].shape.size());
  for (size_t axis = 0; axis < axes.size(); ++axis) axes[axis] = axis;
  return {term, AssignAxes(graph[term].shape, axes)};
}

MappedTerm MapOperand(const Graph& graph, const MappedTerm& user, TermId operand) {
  const Term& term = graph[user.term];
  const Shape& shape = graph[operand].shape;
  if (term.op == Primitive::kReshape) return {operand, AssignAxes(shape, user.axes)};
  Shape axes(user.axes.end() - shape.size(), user.axes.end());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (term.op == Primitive::kTranspose) {
      axes[term.data[axis]] = user.axes[axis];
    } else if (shape[axis] == 1) {
      axes[axis] = kNoAxis;
    }
  }
  return {operand, axes};
}

Access AccessOf(const Graph& graph, const MappedTerm& mapped, size_t rank) {
  const Term& term = graph[mapped.term];
  const Shape dense = DenseStrides(term.shape);
  Access access{StorageOf(graph, mapped.term), term.dtype, Shape(rank)};
  for (size_t axis = 0; axis < dense.size(); ++axis) {
    if (term.shape[axis] != 1) access.strides[mapped.axes[axis]] = dense[axis];
  }
  return access;
}

// Returns the access to an opaque term's operand, with a stride for each of the operand's axes.
Access StridedOperand(const Graph& graph, TermId operand) {
  const size_t rank = graph[operand].shape.size();
  MappedTerm mapped{operand, Shape(rank)};
  for (size_t axis = 0; axis < rank; ++axis)
    mapped.axes[axis] = graph[operand].shape[axis] == 1 ? kNoAxis : axis;
  while (IsView(graph[mapped.term].op) && !RegroupsAxes(graph, mapped.term)) {
    mapped = MapOperand(graph, mapped, graph[mapped.term].operands[0]);
  }
  return AccessOf(graph, mapped, rank);
}

class ExpressionWriter {
 public:
  ExpressionWriter(const Graph& graph, const std::vector<bool>& stored, TermId root)
      : graph_(graph), stored_(stored), root_(root) {}

  Kernel Write() && {
    const Term& root = graph_[root_];
    const bool reduces = IsReduction(root.op);
    kernel_.extents = IterationShape(graph_, root_);
    const MappedTerm mapped = MapDensely(graph_, reduces ? root.operands[0] : root_);
    const int value = Emit(mapped);
    Access access = AccessOf(graph_, {root_, mapped.axes}, kernel_.extents.size());
    kernel_.outputs.push_back({std::move(access), value, reduces ? root.op : Primitive::kCast});
    origins_.push_back(root.origin);
    return {std::move(kernel_), std::move(origins_)};
  }

 private:
  // Emits the code for a term and returns its value. ChooseStored bounds the depth of the
  // recursion.
  int Emit(const MappedTerm& mapped) {
    const Term& term = graph_[mapped.term];
    Instruction instruction{term.op, term.dtype};
    const bool in_memory =
        (stored_[mapped.term] && mapped.term != root_) || RegroupsAxes(graph_, mapped.term);
    if (term.op == Primitive::kConstant && term.size() == 1) {
      instruction.bits = term.data[0];
    } else if (in_memory || term.op == Primitive::kIota) {
      Access access = AccessOf(graph_, mapped, kernel_.extents.size());
      if (in_memory) instruction.op = Primitive::kLoad;
      if (!in_memory) access.slot = Access::kNoSlot;
      instruction.input = Intern(kernel_, access);
    } else if (IsView(term.op)) {
      return Emit(MapOperand(graph_, mapped, term.operands[0]));
    } else {
      for (TermId operand : term.operands)
        instruction.operands.push_back(Emit(MapOperand(graph_, mapped, operand)));
      instruction.origin = term.origin;
      if (term.op == Primitive::kCheckIndex) instruction.bits = mapped.term;
      origins_.push_back(term.origin);
    }
    return Intern(kernel_, instruction);
  }

  const Graph& graph_;
  const std::vector<bool>& stored_;
  const TermId root_;
  FusedKernel kernel_;
  std::vector<int> origins_;
};

template <typename T, typename Equal>
int FindOrAppend(std::vector<T>& items, const T& item, Equal equal) {
  const auto index = std::ranges::find_if(items, equal) - items.begin();
  if (index == items.size()) items.push_back(item);
  return static_cast<int>(index);
}

}  // namespace

int Intern(FusedKernel& kernel, const Access& input) {
  return FindOrAppend(kernel.inputs, input, [&](const Access& other) {
    return other.slot == input.slot && other.strides == input.strides;
  });
}

int Intern(FusedKernel& kernel, const Instruction& instruction) {
  const auto fields = [](const Instruction& i) {
    return std::tie(i.op, i.dtype, i.input, i.bits, i.operands);
  };
  return FindOrAppend(kernel.code, instruction, [&](const Instruction& other) {
    return fields(other) == fields(instruction);
  });
}

Shape IterationShape(const Graph& graph, TermId term) {
  const Shape shape =
      Squeeze(graph[IsReduction(graph[term].op) ? graph[term].operands[0] : term].shape);
  return shape.empty() ? Shape{1} : shape;
}

Kernel KernelOf(const Graph& graph, const std::vector<bool>& stored, TermId id) {
  const Term& term = graph[id];
  if (!IsOpaque(term.op)) return ExpressionWriter(graph, stored, id).Write();
  const auto dense = [&](int i) { return StorageOf(graph, term.operands[i]); };
  const Term& first = graph[term.operands[0]];
  Kernel kernel{.origins = {term.origin}};
  if (term.op == Primitive::kMatmul) {
    kernel.work = MatmulKernel{{term.shape.begin(), term.shape.end() - 2},
                               term.shape.end()[-2],
                               term.shape.back(),
                               first.shape.back(),
                               StridedOperand(graph, term.operands[0]),
                               StridedOperand(graph, term.operands[1]),
                               id};
  } else if (term.op == Primitive::kGather) {
    kernel.work = GatherKernel{term.shape[0], term.shape[1] * ElementBytes(term.dtype), dense(0),
                               dense(1), id};
  } else {
    kernel.work = ScatterKernel{first.dtype,
                                term.dtype,
                                term.shape[0],
                                graph[term.operands[1]].size(),
                                term.shape[1],
                                StridedOperand(graph, term.operands[0]),
                                dense(1),
                                dense(2),
                                id};
  }
  return kernel;
}

}  // namespace fanfold::kernels
