#include "kernels/compiler/structure.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "base/status.h"
#include "kernels/core/node_status.h"
#include "kernels/ops/attributes.h"

namespace fanfold::kernels {
namespace {

using base::Invalid;
using base::Quote;

std::string LabelOf(const Node& node, size_t index) {
  const Op* op = FindOp(node.op);
  const std::string name = node.outputs.empty() ? base::Cat(index) : Quote(node.outputs[0]);
  if (absl::EqualsIgnoreCase(node.op, "grad")) return base::Cat("node ", name, " (grad)");
  return op == nullptr ? base::Cat("node ", name) : base::Cat("node ", name, " (", op->name, ")");
}

absl::Status CheckAttributeNames(const Node& node, std::span<const std::string_view> known) {
  for (auto attribute = node.attributes.begin(); attribute != node.attributes.end(); ++attribute) {
    const auto name_of = [&](const Attribute& given) { return AttributeName(known, given.name); };
    if (std::ranges::find(known, name_of(*attribute)) == known.end()) {
      std::string names;
      for (std::string_view name : known) names += base::Cat(names.empty() ? "" : ", ", name);
      return Invalid("unknown attribute ", Quote(attribute->name), "; it takes ",
                     names.empty() ? "none" : names);
    }
    if (std::ranges::find(node.attributes.begin(), attribute, name_of(*attribute), name_of) !=
        attribute) {
      return Invalid("attribute ", attribute->name, " is given twice");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSignature(const Node& node, Structure::CheckedNode& checked) {
  if (absl::EqualsIgnoreCase(node.op, "grad")) {
    if (node.inputs.size() < 3 || node.outputs.size() != node.inputs.size() - 2) {
      return Invalid("takes the inputs (y, upstream, x...), and names one output for each x");
    }
    return CheckAttributeNames(node, {});
  }
  checked.op = FindOp(node.op);
  if (checked.op == nullptr)
    return Invalid("unknown op ", Quote(node.op), "; `fanfold info` lists the ops");
  const Op& op = *checked.op;
  if (op.results == 0 && node.outputs.empty()) return Invalid("names no result");
  if (op.results != 0 && node.outputs.size() != op.results) {
    return Invalid("has ", op.results, " result(s), but names ", node.outputs.size());
  }
  for (std::string_view name : op.attributes) {
    if ((name == "shape" || name == "axes") && node.inputs.size() == op.operands.size() + 1) {
      if (std::ranges::any_of(node.attributes, [&](const Attribute& given) {
            return AttributeName(op.attributes, given.name) == name;
          })) {
        return Invalid(
            name,
            " is given both as an attribute and as an operand; a list is one value, such as 3,2");
      }
      checked.operand_attribute = name;
    }
  }
  return CheckAttributeNames(node, op.attributes);
}

// Sorts the nodes topologically. The depth-first search keeps its own stack, since a program may be
// one long chain.
absl::Status SortNodes(const std::vector<int>& producers, Structure& structure,
                       CompileMeter& meter) {
  enum class Visit : uint8_t { kNew, kOpen, kDone };
  std::vector<Visit> visits(structure.nodes.size(), Visit::kNew);
  std::vector<std::pair<int, size_t>> stack;  // A node, and its next operand.
  const auto enter = [&](int node) {
    if (visits[node] != Visit::kNew) return;
    visits[node] = Visit::kOpen;
    stack.emplace_back(node, 0);
  };
  for (int start = 0; start < visits.size(); ++start) {
    for (enter(start); !stack.empty();) {
      FANFOLD_RETURN_IF_ERROR(meter.Work());
      const int node = stack.back().first;
      const auto& operands = structure.nodes[node].operands;
      if (stack.back().second == operands.size()) {
        visits[node] = Visit::kDone;
        structure.order.push_back(node);
        stack.pop_back();
        continue;
      }
      const int value = operands[stack.back().second++];
      if (value == Structure::kOmitted || producers[value] < 0) continue;
      if (visits[producers[value]] == Visit::kOpen) {
        return Invalid(structure.labels[node], ": is part of a cycle, through ",
                       structure.labels[producers[value]]);
      }
      enter(producers[value]);
    }
  }
  return absl::OkStatus();
}

absl::Status FindLiveNodesAndShapeInputs(const Program& program, size_t input_count,
                                         Structure& structure, CompileMeter& meter) {
  std::vector<bool> used(structure.value_count);
  std::vector<bool> is_shape(structure.value_count);
  for (int output : structure.outputs) used[output] = true;
  structure.live.resize(structure.nodes.size());
  for (auto node = structure.order.rbegin(); node != structure.order.rend(); ++node) {
    const Structure::CheckedNode& checked = structure.nodes[*node];
    FANFOLD_RETURN_IF_ERROR(meter.Work(1 + std::ssize(checked.operands) / 16));
    const auto any_result = [&](const std::vector<bool>& flags) {
      const auto first = flags.begin() + checked.first_result;
      return std::count(first, first + program.nodes[*node].outputs.size(), true) > 0;
    };
    const bool live = any_result(used) || (checked.op != nullptr && checked.op->kind == "update");
    const bool from_shapes = checked.op != nullptr && !checked.op->operands.empty() &&
                             (checked.op->operands[0].role == Operand::Role::kShape ||
                              (any_result(is_shape) && checked.op->name != "shape"));
    structure.live[*node] = live;
    for (int value : checked.operands) {
      if (value == Structure::kOmitted) continue;
      if (live) used[value] = true;
      if (from_shapes) is_shape[value] = true;
    }
    if (!checked.operand_attribute.empty()) is_shape[checked.operands.back()] = true;
  }
  for (int input = 0; input < input_count; ++input) {
    if (is_shape[input]) structure.shape_inputs.push_back(input);
  }
  return meter.Hold(HeapBytes(structure.shape_inputs));
}

}  // namespace

absl::Status TooManyNodes(const Node& first_extra, size_t count) {
  return absl::ResourceExhaustedError(base::Cat(LabelOf(first_extra, kMaxNodes),
                                                ": the program has ", count,
                                                " nodes, over the limit of ", kMaxNodes));
}

absl::StatusOr<Structure> CheckStructure(const Program& program, std::span<const Input> inputs,
                                         CompileMeter& meter) {
  if (program.nodes.size() > kMaxNodes)
    return TooManyNodes(program.nodes[kMaxNodes], program.nodes.size());
  Structure structure;
  absl::flat_hash_map<std::string_view, int> values;
  std::vector<int> producers;
  int64_t value_count = std::ssize(inputs);
  for (const Node& node : program.nodes) value_count += std::ssize(node.outputs);
  const int64_t nodes = std::ssize(program.nodes);
  ScopedHeap temporaries(meter);
  FANFOLD_RETURN_IF_ERROR(
      temporaries.Hold(value_count * kHashEntryBytes<decltype(values)::value_type> +
                       nodes * kVectorEntryBytes<std::pair<int, size_t>>));
  FANFOLD_RETURN_IF_ERROR(meter.Hold(nodes *
                                     (sizeof(Structure::CheckedNode) + sizeof(std::string) +
                                      kVectorEntryBytes<int>)+std::ssize(program.outputs) *
                                     kVectorEntryBytes<int>));
  values.reserve(value_count);
  producers.reserve(value_count);
  structure.labels.reserve(nodes);
  const auto define = [&](const std::string& name, int producer) {
    FANFOLD_RETURN_IF_ERROR(meter.Work(1 + std::ssize(name) / 1024));
    if (name.empty()) return Invalid("a value has no name");
    if (!values.try_emplace(name, producers.size()).second)
      return Invalid(Quote(name), " is defined twice");
    producers.push_back(producer);
    return absl::OkStatus();
  };
  for (const Input& input : inputs)
    FANFOLD_RETURN_IF_ERROR(base::Annotate(define(input.name, -1), "inputs"));

  structure.nodes.resize(program.nodes.size());
  for (int i = 0; i < program.nodes.size(); ++i) {
    structure.labels.push_back(LabelOf(program.nodes[i], i));
    structure.nodes[i].first_result = static_cast<int>(producers.size());
    absl::Status status = CheckSignature(program.nodes[i], structure.nodes[i]);
    status.Update(meter.Hold(HeapBytes(structure.labels[i])));
    for (const std::string& name : program.nodes[i].outputs) {
      if (status.ok()) status = define(name, i);
    }
    FANFOLD_RETURN_IF_ERROR(AtNode(status, i, structure.labels[i]));
  }
  structure.value_count = static_cast<int>(producers.size());

  const auto undefined = [](std::string_view user, const std::string& name) {
    return Invalid(user, ": ", Quote(name),
                   " is missing: it is neither a given input nor a node's output");
  };
  for (int i = 0; i < program.nodes.size(); ++i) {
    Structure::CheckedNode& checked = structure.nodes[i];
    for (const std::string& name : program.nodes[i].inputs) {
      FANFOLD_RETURN_IF_ERROR(meter.Hold(kVectorEntryBytes<int>));
      const bool omitted = name.empty() && checked.op == nullptr && checked.operands.size() == 1;
      if (!omitted && !values.contains(name)) return undefined(structure.labels[i], name);
      checked.operands.push_back(omitted ? Structure::kOmitted : values[name]);
    }
  }
  for (const std::string& name : program.outputs) {
    FANFOLD_RETURN_IF_ERROR(meter.Work());
    if (!values.contains(name)) return undefined("outputs", name);
    structure.outputs.push_back(values[name]);
  }
  FANFOLD_RETURN_IF_ERROR(SortNodes(producers, structure, meter));
  FANFOLD_RETURN_IF_ERROR(FindLiveNodesAndShapeInputs(program, inputs.size(), structure, meter));
  return structure;
}

}  // namespace fanfold::kernels
