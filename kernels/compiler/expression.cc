#include "kernels/compiler/expression.h"

#include <algorithm>

namespace fanfold::kernels {
namespace {

constexpr int64_t kNoAxis = -1;

// The coordinate along one axis of a term is `start`, plus `step` times that along a kernel's axis.
struct AxisMap {
  int64_t axis = kNoAxis;
  int64_t start = 0, step = 1;
};

struct MappedTerm {
  TermId term;
  absl::InlinedVector<AxisMap, 4> axes;
};

// Each axis whose size is not 1 runs along the kernel's next axis.
MappedTerm MapDensely(const Graph& graph, TermId term) {
  MappedTerm mapped{term};
  int64_t next = 0;
  for (int64_t size : graph[term].shape) mapped.axes.push_back({size == 1 ? kNoAxis : next++});
  return mapped;
}

MappedTerm MapOperand(const Graph& graph, const MappedTerm& user, TermId operand) {
  const Term& term = graph[user.term];
  const Shape& shape = graph[operand].shape;
  MappedTerm mapped{operand};
  mapped.axes.resize(shape.size());
  size_t next = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (term.op == Primitive::kTranspose) {
      mapped.axes[term.data[axis]] = user.axes[axis];
    } else if (shape[axis] == 1) {
      continue;
    } else if (term.op == Primitive::kReshape) {
      while (term.shape[next] == 1) ++next;
      mapped.axes[axis] = user.axes[next++];
    } else if (term.op == Primitive::kSlice) {
      const AxisMap& outer = user.axes[axis];
      const int64_t step = term.data[shape.size() + axis];
      mapped.axes[axis] = {outer.axis, term.data[axis] + step * outer.start, step * outer.step};
    } else {
      mapped.axes[axis] = user.axes[user.axes.size() - shape.size() + axis];
    }
  }
  return mapped;
}

Access AccessOf(const Graph& graph, const MappedTerm& mapped, size_t rank) {
  const Term& term = graph[mapped.term];
  const Shape dense = DenseStrides(term.shape);
  Access access{StorageOf(graph, mapped.term), term.dtype, Shape(rank)};
  for (size_t i = 0; i < dense.size(); ++i) {
    const auto [axis, start, step] = mapped.axes[i];
    access.offset += start * dense[i];
    if (term.shape[i] != 1 && axis != kNoAxis) access.strides[axis] = step * dense[i];
  }
  return access;
}

// Returns the access to a matrix product's operand, with a stride for each of the operand's axes.
Access StridedOperand(const Graph& graph, TermId operand) {
  const Shape& shape = graph[operand].shape;
  MappedTerm mapped{operand};
  for (int64_t axis = 0; axis < shape.size(); ++axis)
    mapped.axes.push_back({shape[axis] == 1 ? kNoAxis : axis});
  while (IsView(graph[mapped.term].op) && !RegroupsAxes(graph, mapped.term)) {
    mapped = MapOperand(graph, mapped, graph[mapped.term].operands[0]);
  }
  return AccessOf(graph, mapped, shape.size());
}

Shape WithoutUnitAxes(const Shape& shape) {
  const Shape squeezed = Squeeze(shape);
  return squeezed.empty() ? Shape{1} : squeezed;
}

// Writes a kernel that stores `root`, or one piece of it.
class ExpressionWriter {
 public:
  ExpressionWriter(const Graph& graph, const Storage& storage, TermId root)
      : graph_(graph), storage_(storage), root_(root), origins_{graph[root].origin} {}

  Kernel Write() && {
    const Term& root = graph_[root_];
    const TermId source = IsReduction(root.op) ? root.operands[0] : root_;
    return Finish(source, Emit(Start(source)), 0);
  }

  Kernel WritePiece(TermId piece, int64_t offset) && {
    int value = Emit(Start(piece));
    // A device takes a cast of a load for a copy, which it may be able to skip.
    if (kernel_.code[value].op == Primitive::kLoad)
      value = Intern(kernel_, Instruction{Primitive::kCast, graph_[piece].dtype, {value}});
    return Finish(piece, value, offset);
  }

 private:
  MappedTerm Start(TermId source) {
    kernel_.extents = WithoutUnitAxes(graph_[source].shape);
    return MapDensely(graph_, source);
  }

  // `source` has the root's rank, and its points are the kernel's.
  Kernel Finish(TermId source, int value, int64_t offset) {
    const Primitive op = graph_[root_].op;
    Access access =
        AccessOf(graph_, {root_, MapDensely(graph_, source).axes}, kernel_.extents.size());
    access.slot = storage_.homes[root_].slot;
    access.offset = storage_.homes[root_].offset + offset;
    kernel_.outputs.push_back({std::move(access), value, IsReduction(op) ? op : Primitive::kCast});
    return {std::move(kernel_), std::move(origins_)};
  }

  // Emits the code for a term and returns its value. ChooseStorage bounds the depth of the
  // recursion.
  int Emit(const MappedTerm& mapped) {
    const Term& term = graph_[mapped.term];
    Instruction instruction{term.op, term.dtype};
    const bool in_memory =
        (storage_.stored[mapped.term] && mapped.term != root_) || RegroupsAxes(graph_, mapped.term);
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
  const Storage& storage_;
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
  return FindOrAppend(kernel.inputs, input, [&](const Access& other) { return other == input; });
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
  return WithoutUnitAxes(graph[IsReduction(graph[term].op) ? graph[term].operands[0] : term].shape);
}

Kernel KernelOfPiece(const Graph& graph, const Storage& storage, TermId term, TermId piece,
                     int64_t offset) {
  return ExpressionWriter(graph, storage, term).WritePiece(piece, offset);
}

Kernel KernelOf(const Graph& graph, const Storage& storage, TermId id) {
  const Term& term = graph[id];
  if (!IsOpaque(term.op)) return ExpressionWriter(graph, storage, id).Write();
  const auto dense = [&](int i) { return StorageOf(graph, term.operands[i]); };
  const Term& first = graph[term.operands[0]];
  const Access out{storage.homes[id].slot, term.dtype, {}, storage.homes[id].offset};
  Kernel kernel{.origins = {term.origin}};
  if (term.op == Primitive::kMatmul) {
    kernel.work = MatmulKernel{{term.shape.begin(), term.shape.end() - 2},
                               term.shape.end()[-2],
                               term.shape.back(),
                               first.shape.back(),
                               StridedOperand(graph, term.operands[0]),
                               StridedOperand(graph, term.operands[1]),
                               out};
  } else if (term.op == Primitive::kGather) {
    kernel.work = GatherKernel{term.shape[0], term.shape[1] * ElementBytes(term.dtype), dense(0),
                               dense(1), out};
  } else if (term.op == Primitive::kScan) {
    kernel.work = ScanKernel{first.dtype,
                             first.shape[0],
                             first.shape[1],
                             first.shape[2],
                             static_cast<ScanKernel::Mode>(term.data[0]),
                             term.data[1] != 0,
                             dense(0),
                             term.operands.size() > 1 ? dense(1) : Access::kNoSlot,
                             out};
  } else {
    const Term& updates = graph[term.operands[2]];
    kernel.work = ScatterKernel{
        updates.dtype, term.shape[0], updates.shape[0], term.shape[1], dense(1), dense(2), out};
  }
  return kernel;
}

}  // namespace fanfold::kernels
