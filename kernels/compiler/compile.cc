#include "kernels/compiler/compile.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/compiler/fusion.h"
#include "kernels/compiler/gradient.h"
#include "kernels/compiler/memory.h"
#include "kernels/compiler/structure.h"
#include "kernels/core/node_status.h"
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

  absl::Status AddInputs(int count) {
    for (int i = 0; i < count && trace_.status().ok(); ++i) {
      values_[i] = trace_.AddInput(i, std::ranges::binary_search(structure_.shape_inputs, i));
    }
    return trace_.status();
  }

  absl::Status AddNode(const Node& node, const Structure::CheckedNode& checked) {
    // This covers the lists of operands, gradients and terms that a node builds along the way.
    ScopedHeap temporaries(trace_.graph().meter());
    FANFOLD_RETURN_IF_ERROR(temporaries.Hold(checked.operands.size() * 4 * sizeof(Value)));
    Values operands;
    operands.reserve(checked.operands.size());
    for (int value : checked.operands)
      operands.push_back(value == Structure::kOmitted ? Value() : values_[value]);
    if (checked.op == nullptr) {
      AddGradients(operands, checked.first_result);
      return trace_.status();
    }
    std::vector<Attribute> attributes;
    for (const Attribute& given : node.attributes) {
      FANFOLD_ASSIGN_OR_RETURN(
          attributes.emplace_back(),
          NormalizeAttribute(
              {std::string(AttributeName(checked.op->attributes, given.name)), given.value}));
    }
    if (!checked.operand_attribute.empty()) {
      const Value list = trace_.Typed(operands.back(), DType::kInt64);
      const std::optional<Shape> integers = trace_.graph().ConstantIntegers(list.term());
      if (!integers || !IsInteger(list.dtype()) || list.rank() > 1) {
        return base::Invalid("its last operand stands for ", checked.operand_attribute,
                             ", so it must be a list of integers that is known at compile time");
      }
      attributes.push_back({std::string(checked.operand_attribute), *integers});
      operands.pop_back();
    }
    std::ranges::copy(trace_.Apply(*checked.op, std::move(operands), std::move(attributes),
                                   static_cast<int>(node.outputs.size())),
                      values_.begin() + checked.first_result);
    return trace_.status();
  }

  // For a node that takes indices, returns the shapes to mention when an index is bad.
  std::string IndexContext(const Structure::CheckedNode& checked) {
    if (!checked.index_rank || checked.op->kind == "update" || checked.op->kind == "random")
      return "";
    std::string context = " from";
    for (int operand : checked.operands)
      context += " " + FormatShape(trace_.Uses(values_[operand])[0].shape());
    return base::Cat(context, " to ", FormatShape(values_[checked.first_result].shape()));
  }

  std::optional<int> IndexRank(const Structure::CheckedNode& checked) const {
    if (checked.op == nullptr) return std::nullopt;
    const auto& operands = checked.op->operands;
    const auto indices = std::ranges::find(operands, Operand::Role::kIndex, &Operand::role);
    if (indices == operands.end()) return std::nullopt;
    return trace_.Uses(values_[checked.operands[indices - operands.begin()]])[0].rank();
  }

  // Returns the term that holds a value in its own dtype, or nothing for an absent gradient.
  std::optional<TermId> OutputTerm(int index) {
    if (absent_[index]) return std::nullopt;
    const Value value = trace_.Typed(values_[index]);
    return trace_.graph().Narrow(value.term(), value.dtype());
  }

 private:
  void AddGradients(const Values& operands, int first_result) {
    const Values xs(operands.begin() + 2, operands.end());
    const Values gradients = differentiator_.Gradients(operands[0], operands[1], xs);
    for (size_t i = 0; i < xs.size() && trace_.status().ok(); ++i) {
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

// Returns the term whose memory holds a result. A client may write to that memory during the run,
// so the term is never one that could also hold unchecked row numbers, or the bounds and strides of
// indices.
TermId ResultTerm(Graph& graph, TermId value) {
  const TermId stored = StorageOf(graph, value);
  const Term& term = graph[stored];
  if (term.op == Primitive::kLoad) return graph.Copy(stored);
  const bool constant = term.op == Primitive::kConstant || term.op == Primitive::kBroadcast;
  return constant && term.dtype == DType::kInt64 ? graph.Unshared(stored) : stored;
}

// Writes the graph and the plan's results, whose slots are term numbers for now. The trace is as
// large as the graph and no later pass reads it, so it is freed on return.
absl::Status TraceProgram(const Program& program, std::span<const Input> inputs,
                          Structure& structure, Graph& graph, Plan& plan) {
  CompileMeter& meter = graph.meter();
  ScopedHeap temporaries(meter);
  FANFOLD_RETURN_IF_ERROR(temporaries.Hold(structure.value_count * (1 + sizeof(Value))));
  Trace trace(inputs, graph);
  Tracer tracer(structure, trace);
  FANFOLD_RETURN_IF_ERROR(tracer.AddInputs(static_cast<int>(inputs.size())));
  for (int node : structure.order) {
    graph.set_origin(node);
    std::string& label = structure.labels[node];
    FANFOLD_RETURN_IF_ERROR(
        AtNode(tracer.AddNode(program.nodes[node], structure.nodes[node]), node, label));
    structure.nodes[node].index_rank = tracer.IndexRank(structure.nodes[node]);
    const int64_t before = HeapBytes(label);
    label += tracer.IndexContext(structure.nodes[node]);
    FANFOLD_RETURN_IF_ERROR(meter.Hold(HeapBytes(label) - before));
  }
  graph.set_origin(-1);

  const auto add_result = [&](std::vector<Result>& results, std::optional<TermId> term,
                              int updated_input) {
    results.push_back(term ? Result{ResultTerm(graph, *term), graph[*term].shape, updated_input}
                           : Result());
    return meter.Hold(kVectorEntryBytes<Result> + kVectorEntryBytes<TermId> +
                      HeapBytes(results.back()));
  };
  for (int output : structure.outputs)
    FANFOLD_RETURN_IF_ERROR(add_result(plan.outputs, tracer.OutputTerm(output), -1));
  for (const Trace::Update& update : trace.updates())
    FANFOLD_RETURN_IF_ERROR(add_result(plan.updates, update.term, update.input));
  plan.zero_tested_inputs = trace.zero_tested_inputs();
  FANFOLD_RETURN_IF_ERROR(meter.Hold(HeapBytes(plan.zero_tested_inputs)));
  return trace.status();
}

// Adds an entry to Plan::index_checks for each kCheckIndex, and replaces the term number in its
// `bits` with the entry's index.
absl::Status DescribeIndexChecks(const Structure& structure, const Graph& graph, Plan& plan) {
  for (Kernel& kernel : plan.kernels) {
    FANFOLD_RETURN_IF_ERROR(graph.meter().Work());
    auto* fused = std::get_if<FusedKernel>(&kernel.work);
    if (fused == nullptr) continue;
    for (Instruction& instruction : fused->code) {
      if (instruction.op != Primitive::kCheckIndex) continue;
      const Term& term = graph[static_cast<TermId>(instruction.bits)];
      // The term lacks leading axes that are only broadcast, and has the last axis of 1 that
      // segment_sum adds to its ids.
      const size_t rank = structure.nodes[term.origin].index_rank.value_or(term.shape.size());
      IndexCheck check{PadToRank(term.shape, std::max(rank, term.shape.size())),
                       graph[term.operands[1]].data};
      check.shape.resize(rank);
      FANFOLD_RETURN_IF_ERROR(graph.meter().Hold(kVectorEntryBytes<IndexCheck> + HeapBytes(check)));
      instruction.bits = std::ssize(plan.index_checks);
      plan.index_checks.push_back(std::move(check));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Plan> RunPasses(const Program& program, std::span<const Input> inputs,
                               const CompileOptions& options, CompileMeter& meter) {
  FANFOLD_RETURN_IF_ERROR(meter.Poll());
  FANFOLD_ASSIGN_OR_RETURN(Structure structure, CheckStructure(program, inputs, meter));
  Graph graph(options.optimize, meter, options.matmul_halves);
  Plan plan;
  FANFOLD_RETURN_IF_ERROR(TraceProgram(program, inputs, structure, graph, plan));

  std::vector<TermId> wanted;
  for (const auto* results : {&plan.outputs, &plan.updates}) {
    for (const Result& result : *results) {
      if (result.slot != Result::kAbsent) wanted.push_back(result.slot);
    }
  }
  FANFOLD_RETURN_IF_ERROR(graph.RoundInsideProducts(wanted));
  FANFOLD_ASSIGN_OR_RETURN(plan.kernels, Fuse(graph, wanted, options.optimize));
  FANFOLD_RETURN_IF_ERROR(DescribeIndexChecks(structure, graph, plan));
  FANFOLD_RETURN_IF_ERROR(AssignMemory(graph, plan));
  plan.has_resident_inputs = std::ranges::count(inputs, Input::Kind::kResident, &Input::kind) > 0;
  plan.labels = std::move(structure.labels);
  plan.live = std::move(structure.live);
  for (int input : structure.shape_inputs) {
    if (CanFold(inputs[input].tensor)) plan.folded_inputs.push_back(input);
  }
  return plan;
}

}  // namespace

absl::StatusOr<Plan> Compile(const Program& program, std::span<const Input> inputs,
                             const CompileOptions& options) {
  CompileMeter meter(options.poll);
  absl::StatusOr<Plan> plan = RunPasses(program, inputs, options, meter);
  // If the poll ended the compile, return its status without the node names that passes add.
  FANFOLD_RETURN_IF_ERROR(meter.status());
  return plan;
}

absl::StatusOr<std::shared_ptr<const Executable>> CompileFor(const Device& device,
                                                             const Program& program,
                                                             std::span<const Input> inputs,
                                                             CompileOptions options) {
  options.matmul_halves = device.Describe().matmul_halves;
  FANFOLD_ASSIGN_OR_RETURN(Plan plan, Compile(program, inputs, options));
  return device.Prepare(std::move(plan), options.poll);
}

}  // namespace fanfold::kernels
