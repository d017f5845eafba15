#include "kernels/cuda/codegen/row_printer.h"

#include <algorithm>
#include <bit>
#include <map>

#include "kernels/cuda/codegen/operations.h"

namespace fanfold::kernels::cuda {
namespace {

using base::Cat;

// A thread takes about this many points of a row, unless the row already has a whole block.
constexpr int64_t kPointsPerThread = 8;

// The row is swept once for each level. A value's level is the number of reductions that it comes
// after. In the source, total3 is the result of accumulator 3, in that accumulator's type.
class RowPrinter {
 public:
  RowPrinter(const FusedKernel& kernel, Lowering& lowering)
      : kernel_(kernel), out_(lowering, "rows.h", LargestIndex(kernel)) {}

  void Print() {
    const int64_t width = kernel_.extents.back(), rows = ElementCount(kernel_.extents) / width;
    const auto depth = static_cast<int64_t>(
        std::bit_floor<uint64_t>(std::clamp<int64_t>(width / kPointsPerThread, 1, kBlockThreads)));
    out_.Index("rows", rows);
    out_.Index("width", width);
    out_.Axis("depth", depth);
    out_.Line(
        "__forceinline__ void Row(Index row, bool busy, const ThreadPosition& position) const {");
    PrintRowStarts();
    for (size_t i = 0; i < kernel_.code.size(); ++i) Describe(i);
    for (const FusedKernel::Output& output : kernel_.outputs) {
      if (output.reduces()) Total(output.store_op, output.value);
    }
    for (int level = 0; level <= std::ranges::max(values_, {}, &Value::level).level; ++level) {
      for (size_t i = 0; i < values_.size(); ++i) {
        if (!values_[i].varies && values_[i].level == level) PrintValue(i, "  ");
      }
      PrintSweep(level);
    }
    for (size_t i = 0; i < kernel_.outputs.size(); ++i) {
      const FusedKernel::Output& output = kernel_.outputs[i];
      if (!output.reduces()) continue;
      out_.Line("  if (busy && position.depth_index == 0) out", i, "[out", i,
                "_start] = ", Rounded(output.store_op, output.value, output.access.dtype), ";");
    }
    out_.Line("}");
    out_.Finish("Rows", CeilDiv(rows, kBlockThreads / depth));
  }

 private:
  struct Value {
    int level = 0;
    bool varies = false;  // Along the row.
    std::string text;
  };

  void PrintRowStarts() {
    const size_t last = kernel_.extents.size() - 1;
    for (size_t axis = last; axis-- > 1;) {
      out_.Axis(Cat("axis", axis), kernel_.extents[axis]);
      out_.Line("  const Index i", axis, " = axis", axis, ".PopCoordinate(row);");
    }
    out_.Line("  const Index i0 = row;");
    const auto add = [&](const std::string& name, std::string_view qualifier,
                         const Access& access) {
      if (access.slot != Access::kNoSlot)
        out_.Pointer(Cat(qualifier, TypeName(access.dtype)), name, access);
      std::string start = "0";
      for (size_t axis = 0; axis < last; ++axis) {
        out_.Index(Cat(name, "_stride", axis), access.strides[axis]);
        start += Cat(" + i", axis, " * ", name, "_stride", axis);
      }
      out_.Line("  const Index ", name, "_start = ", start, ";");
      if (access.strides[last] > 1) out_.Index(Cat(name, "_step"), access.strides[last]);
    };
    for (size_t i = 0; i < kernel_.inputs.size(); ++i)
      add(Cat("in", i), "const ", kernel_.inputs[i]);
    for (size_t i = 0; i < kernel_.outputs.size(); ++i)
      add(Cat("out", i), "", kernel_.outputs[i].access);
  }

  // The offset of point j of the row.
  static std::string OffsetText(const std::string& name, const Access& access) {
    const int64_t step = access.strides.back();
    return Cat(name, "_start", step == 0 ? "" : " + j", step > 1 ? Cat(" * ", name, "_step") : "");
  }

  // Returns the number of a value's accumulator. A sum and a mean share one.
  int Total(Primitive reduction, int value) {
    const std::pair key(reduction == Primitive::kMean ? Primitive::kSum : reduction, value);
    return totals_.try_emplace(key, totals_.size()).first->second;
  }

  std::string Rounded(Primitive reduction, int value, DType dtype) {
    return Cat("Convert<", TypeName(dtype), ">(total", Total(reduction, value),
               reduction == Primitive::kMean ? " / width)" : ")");
  }

  void Describe(size_t index) {
    const Instruction& instruction = kernel_.code[index];
    Value value;
    for (int operand : instruction.operands) {
      value.level = std::max(value.level, values_[operand].level);
      value.varies = value.varies || values_[operand].varies;
    }
    if (IsReduction(instruction.op)) {
      value = {value.level + 1, false,
               Rounded(instruction.op, instruction.operands[0], instruction.dtype)};
    } else if (instruction.op == Primitive::kLoad || instruction.op == Primitive::kIota) {
      const Access& input = kernel_.inputs[instruction.input];
      const std::string name = Cat("in", instruction.input), offset = OffsetText(name, input);
      value.varies = input.strides.back() != 0;
      value.text = instruction.op == Primitive::kLoad ? Cat(name, "[", offset, "]")
                                                      : IotaText(kernel_, index, offset, out_);
    } else {
      value.text = OperationText(kernel_, index, out_);
    }
    values_.push_back(std::move(value));
  }

  void PrintValue(size_t index, std::string_view indent) {
    out_.Line(indent, "const ", TypeName(kernel_.code[index].dtype), " v", index, " = ",
              values_[index].text, ";");
  }

  void PrintSweep(int level) {
    std::vector<bool> needed(values_.size());
    std::string body, shares;
    for (const auto& [key, number] : totals_) {
      const auto [reduction, value] = key;
      if (values_[value].level != level) continue;
      needed[value] = true;
      out_.Line("  ", AccumulatorType(reduction, kernel_.code[value].dtype, 1), " sum", number,
                ";");
      body += Cat("\n      sum", number, ".Add(0, v", value, ");");
      shares += Cat("\n    const auto total", number, " = sum", number, ".ShareRow(position);");
    }
    for (size_t i = 0; i < kernel_.outputs.size(); ++i) {
      const FusedKernel::Output& output = kernel_.outputs[i];
      if (output.reduces() || values_[output.value].level != level) continue;
      needed[output.value] = true;
      body += Cat("\n      out", i, "[", OffsetText(Cat("out", i), output.access), "] = v",
                  output.value, ";");
    }
    if (body.empty()) return;
    for (size_t i = values_.size(); i-- > 0;) {
      if (!needed[i] || !values_[i].varies) continue;
      for (int operand : kernel_.code[i].operands) needed[operand] = true;
    }
    out_.Line("#pragma unroll 2");
    out_.Line("  for (Index j = position.depth_index; busy && j < width; j += position.depth) {");
    for (size_t i = 0; i < values_.size(); ++i) {
      if (needed[i] && values_[i].varies) PrintValue(i, "    ");
    }
    out_.Line(body);
    out_.Line("  }", shares);
  }

  const FusedKernel& kernel_;
  LaunchWriter out_;
  std::vector<Value> values_;
  std::map<std::pair<Primitive, int>, int> totals_;  // By reduction and value.
};

}  // namespace

void PrintRows(const FusedKernel& kernel, Lowering& lowering) {
  RowPrinter(kernel, lowering).Print();
}

}  // namespace fanfold::kernels::cuda
