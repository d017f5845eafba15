#include "kernels/compiler/explain.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/units.h"
#include "kernels/core/invocation.h"

namespace fanfold::kernels {
namespace {

using base::Cat;

std::string Printable(const std::string& name) { return absl::Utf8SafeCEscape(name); }

std::string JoinNames(const std::vector<std::string>& names) {
  return absl::StrJoin(names, ", ",
                       [](std::string* out, const std::string& name) { *out += Printable(name); });
}

std::string DotLabel(const std::string& text) {
  return Cat(
      "label=\"",
      absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}, {"&", "&amp;"}}),
      "\"");
}

// Returns a description of each slot, such as "x float32[2,3]".
std::vector<std::string> DescribeSlots(const Plan& plan, const Program& program,
                                       std::span<const Input> inputs) {
  std::vector<std::string> names(plan.slots.size());
  // By slot: an output's shape, where that differs from the slot's.
  std::vector<const Shape*> shapes(plan.slots.size());
  for (const Argument& argument : plan.arguments) {
    std::string& name = names[argument.slot] = "constant";
    if (const auto* plain = std::get_if<Argument::PlainInput>(&argument.source))
      name = inputs[plain->input].name;
    if (const auto* setting = std::get_if<Argument::Setting>(&argument.source)) {
      name = program.nodes[argument.origin].attributes[setting->attribute].name;
    }
  }
  for (const Result& update : plan.updates)
    names[update.slot] = Cat("new ", inputs[update.updated_input].name);
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    if (plan.outputs[i].slot != Result::kAbsent) {
      names[plan.outputs[i].slot] = program.outputs[i];
      shapes[plan.outputs[i].slot] = &plan.outputs[i].shape;
    }
  }
  for (size_t i = 0; i < names.size(); ++i) {
    const Slot& slot = plan.slots[i];
    if (slot.kind == Slot::Kind::kInput) names[i] = inputs[slot.position].name;
    names[i] = Cat(names[i].empty() ? Cat("%", i) : Printable(names[i]), " ", DTypeName(slot.dtype),
                   FormatShape(shapes[i] != nullptr ? *shapes[i] : slot.shape));
  }
  return names;
}

Explanation::Kernel Outline(const FusedKernel& kernel) { return {"fused", kernel.extents}; }
Explanation::Kernel Outline(const ScanKernel& kernel) {
  return {"scan", {kernel.outer, kernel.length, kernel.inner}};
}
Explanation::Kernel Outline(const GatherKernel& kernel) { return {"gather", {kernel.count}}; }
Explanation::Kernel Outline(const ScatterKernel& kernel) {
  return {"scatter", {kernel.count, kernel.width}};
}
Explanation::Kernel Outline(const MatmulKernel& kernel) {
  Shape shape = kernel.batch;
  shape.insert(shape.end(), {kernel.m, kernel.n, kernel.k});
  return {"matmul", shape};
}

// For a slot that the kernel reduces into, returns a prefix such as "sum into ".
std::string ReductionPrefix(const Kernel& kernel, int slot) {
  if (const auto* fused = std::get_if<FusedKernel>(&kernel.work)) {
    for (const FusedKernel::Output& output : fused->outputs) {
      if (output.access.slot == slot && output.reduces())
        return Cat(PrimitiveName(output.store_op), " into ");
    }
  }
  return "";
}

// What a kernel's title adds about how it runs.
std::string Remark(const Plan& plan, const Kernel& kernel) {
  const auto* fused = std::get_if<FusedKernel>(&kernel.work);
  if (fused == nullptr) return "";
  if (IsRowKernel(*fused)) return ", row by row";
  if (fused->inputs.size() != 1 || fused->outputs.size() != 1 || fused->code.size() > 2 ||
      fused->code.back().op > Primitive::kCast || fused->inputs[0].slot == Access::kNoSlot)
    return "";
  const Access &from = fused->inputs[0], &to = fused->outputs[0].access;
  const Slot& source = plan.slots[from.slot];
  const bool copies_table = std::ranges::any_of(plan.updates, [&](const Result& update) {
    return update.slot == to.slot && source.kind == Slot::Kind::kInput &&
           source.position == update.updated_input && from.strides == to.strides;
  });
  return copies_table ? ", a copy that an update in place skips" : "";
}

}  // namespace

Explanation Explain(const Executable& executable, const Program& program,
                    std::span<const Input> inputs) {
  const Plan& plan = executable.plan;
  const std::vector<std::string> slots = DescribeSlots(plan, program, inputs);
  // The server holds an input that no kernel reads, too.
  int64_t unread_bytes = 0;
  std::vector<bool> is_read(inputs.size());
  for (const Slot& slot : plan.slots) {
    if (slot.kind == Slot::Kind::kInput) is_read[slot.position] = true;
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!is_read[i] && inputs[i].kind != Input::Kind::kPlain)
      unread_bytes = AddBytes(unread_bytes, inputs[i].tensor.byte_count());
  }
  Explanation result{.peak_bytes = AddBytes(PeakBytes(executable), unread_bytes)};
  const int64_t intermediate_bytes = AddBytes(plan.workspace_bytes, executable.scratch_bytes);
  result.text = Cat(plan.kernels.size(), plan.kernels.size() == 1 ? " kernel" : " kernels",
                    ", peak memory ", base::FormatBytes(result.peak_bytes), " (inputs and results ",
                    base::FormatBytes(result.peak_bytes - intermediate_bytes), ")\n");
  result.dot = "digraph plan {\n";
  for (size_t i = 0; i < slots.size(); ++i) {
    result.dot += Cat("  s", i, " [", DotLabel(slots[i]),
                      plan.slots[i].kind == Slot::Kind::kWorkspace ? ", style=dashed" : "", "];\n");
  }

  std::vector<bool> has_work(program.nodes.size());
  for (size_t k = 0; k < plan.kernels.size(); ++k) {
    const Kernel& kernel = plan.kernels[k];
    Explanation::Kernel outline =
        std::visit([](const auto& work) { return Outline(work); }, kernel.work);
    for (int node : kernel.origins) {
      has_work[node] = true;
      outline.nodes.push_back(program.nodes[node].outputs[0]);
    }
    std::vector<std::string> reads;
    std::vector<std::string> writes;
    VisitSlots(kernel, [&](int slot, bool written) {
      (written ? writes : reads).push_back(ReductionPrefix(kernel, slot) + slots[slot]);
      result.dot +=
          written ? Cat("  k", k, " -> s", slot, ";\n") : Cat("  s", slot, " -> k", k, ";\n");
    });
    outline.summary = Cat("reads ", reads.empty() ? "nothing" : absl::StrJoin(reads, ", "),
                          "; writes ", absl::StrJoin(writes, ", "));
    const std::string title =
        Cat(k + 1, ". ", outline.kind, " over ", FormatShape(outline.shape), Remark(plan, kernel));
    result.text +=
        Cat(title, "\n   nodes: ", JoinNames(outline.nodes), "\n   ", outline.summary, "\n");
    result.dot += Cat("  k", k, " [shape=box, ",
                      DotLabel(Cat(title, "\n", JoinNames(outline.nodes))), "];\n");
    result.kernels.push_back(std::move(outline));
  }

  for (size_t node = 0; node < program.nodes.size(); ++node) {
    if (!has_work[node])
      (plan.live[node] ? result.folded : result.dead).push_back(program.nodes[node].outputs[0]);
  }
  if (!result.folded.empty()) result.text += Cat("folded: ", JoinNames(result.folded), "\n");
  if (!result.dead.empty()) result.text += Cat("dead: ", JoinNames(result.dead), "\n");
  result.dot += "}\n";
  return result;
}

}  // namespace fanfold::kernels
