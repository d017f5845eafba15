#include "kernels/compiler/compile.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/compiler/fusion.h"
#include "kernels/compiler/gradient.h"
#include "kernels/compiler/memory.h"
#include "kernels/compiler/structure.h"
#include "kernels/ops/attributes.h"

namespace fanfold::kernels {
namespace {

// Applies a program's nodes to a trace.
class Tracer {
 public:
  Tracer(const Structure& structure, Trace& trace)
      : structure_(structure),
        trace_(trace),
        differentiator_(trace),
        values_(structure.value_count),
        absent_(structure.value_count) {}

  void AddInputs(int count) {
    for (int i = 0; i < count; ++i) {
      values_[i] = trace_.AddInput(i, std::ranges::binary_search(structure_.shape_inputs, i));
    }
  }

  absl::Status AddNode(const Node& node, const Structure::Step& step) {
    Values operands;
    for (int value : step.operands)
      operands.push_back(value == Structure::kOmitted ? Value() : values_[value]);
    if (step.op == nullptr) {
      AddGradients(operands, step.first_result);
      return trace_.status();
    }
    std::vector<Attribute> attributes;
    for (const Attribute& given : node.attributes) {
      FANFOLD_ASSIGN_OR_RETURN(attributes.emplace_back(), NormalizeAttribute(given));
    }
    if (!step.operand_attribute.empty()) {
      const Value list = trace_.Typed(operands.back(), DType::kInt64);
      const std::optional<Shape> integers = trace_.graph().ConstantIntegers(list.term());
      if (!integers || !IsInteger(list.dtype()) || list.rank() > 1) {
        return base::Invalid("its last operand stands for ", step.operand_attribute,
                             ", so it must be a list of integers that is known at compile time");
      }
      attributes.push_back({std::string(step.operand_attribute), *integers});
      operands.pop_back();
    }
    std::ranges::copy(trace_.Apply(*step.op, std::move(operands), std::move(attributes)),
                      values_.begin() + step.first_result);
    return trace_.status();
  }

  // For a node that takes indices, the shapes that a bad one should be reported with.
  std::string IndexContext(const Structure::Step& step) {
    if (step.op == nullptr ||
        (step.op->kind != "sparse" && step.op->operands[0].role != Operand::Role::kIndex))
      return "";
    std::string context = " from";
    for (int operand : step.operands)
      context += " " + FormatShape(trace_.Uses(values_[operand])[0].shape());
    return base::Cat(context, " to ", FormatShape(values_[step.first_result].shape()));
  }

  // The term that holds a value in its own dtype; nothing for an absent gradient.
  std::optional<TermId> OutputTerm(int index) {
    if (absent_[index]) return std::nullopt;
    const Value value = trace_.Typed(values_[index]);
    return trace_.graph().Narrow(value.term(), value.dtype());
  }

 private:
  void AddGradients(const Values& operands, int first_result) {
    const Values xs(operands.begin() + 2, operands.end());
    const Values gradients = differentiator_.Gradients(operands[0], operands[1], xs);
    for (size_t i = 0; i < xs.size(); ++i) {
      absent_[first_result + i] = !gradients[i];
      const Value x = gradients[i] ? Value() : trace_.Typed(xs[i]);
      values_[first_result + i] = gradients[i] ? gradients[i] : BroadcastTo(x.Like(0), x.shape());
    }
  }

  const Structure& structure_;
  Trace& trace_;
  Differentiator differentiator_;
  std::vector<Value> values_;
  std::vector<bool> absent_;
};

// The term whose memory is a result's. A client may write to that memory during the run, so it is
// never a term that could also hold unchecked row numbers, or the bounds and strides of indices.
TermId ResultTerm(Graph& graph, TermId value) {
  const TermId stored = StorageOf(graph, value);
  const Term& term = graph[stored];
  if (term.op == Primitive::kLoad) return graph.Copy(stored);
  const bool constant = term.op == Primitive::kConstant || term.op == Primitive::kBroadcast;
  return constant && term.dtype == DType::kInt64 ? graph.Unshared(stored) : stored;
}

}  // namespace

absl::StatusOr<Plan> Compile(const Program& program, std::span<const Input> inputs,
                             CompileOptions options) {
  FANFOLD_ASSIGN_OR_RETURN(Structure structure, CheckStructure(program, inputs));
  Trace trace(inputs, options.optimize);
  Graph& graph = trace.graph();
  Tracer tracer(structure, trace);
  tracer.AddInputs(static_cast<int>(inputs.size()));
  for (int node : structure.order) {
    graph.set_origin(node);
    FANFOLD_RETURN_IF_ERROR(base::Annotate(
        tracer.AddNode(program.nodes[node], structure.steps[node]), structure.labels[node]));
    structure.labels[node] += tracer.IndexContext(structure.steps[node]);
  }
  graph.set_origin(-1);

  // Until AssignMemory, a slot's number is that of the term that it holds.
  Plan plan;
  std::vector<TermId> wanted;
  const auto want = [&](TermId term, int updated_input) {
    const TermId stored = ResultTerm(graph, term);
    wanted.push_back(stored);
    return Result{stored, graph[term].shape, updated_input};
  };
  for (int output : structure.outputs) {
    const std::optional<TermId> term = tracer.OutputTerm(output);
    plan.outputs.push_back(term ? want(*term, -1) : Result());
  }
  for (const Trace::Update& update : trace.updates())
    plan.updates.push_back(want(update.term, update.input));
  FANFOLD_RETURN_IF_ERROR(trace.status());

  plan.kernels = Fuse(graph, wanted, options.optimize);
  AssignMemory(graph, plan);
  plan.labels = std::move(structure.labels);
  plan.live = std::move(structure.live);
  plan.zero_tested_inputs = trace.zero_tested_inputs();
  for (int input : structure.shape_inputs) {
    if (CanFold(inputs[input].tensor)) plan.folded_inputs.push_back(input);
  }
  return plan;
}

}  // namespace fanfold::kernels
