#include "fanfold/program.h"

#include <algorithm>

#include "client/cpp/api/program_state.h"
#include "client/cpp/fail.h"

namespace fanfold {
namespace internal {

std::shared_ptr<const Graph> ProgramState::Snapshot(const Program& program) {
  return program.state_->graph_;
}

ProgramState& ProgramState::Of(const std::vector<Argument>& operands) {
  for (const Argument& operand : operands) {
    if (const auto* value = std::get_if<Value>(&operand.value_)) return *value->program_;
  }
  FailInvalid("an operator needs a Value of a Program on one side; Client::Run takes tensors");
}

Program ProgramState::Load(Graph graph) {
  Program program;
  *program.state_->graph_ = std::move(graph);
  program.state_->Edit();
  return program;
}

Graph& ProgramState::Edit() {
  Graph& graph = Unshare();
  graph.identity = std::make_shared<char>();
  return graph;
}

void ProgramState::SetAttribute(const std::string& value, Attribute attribute) {
  Graph& graph = Unshare();
  const auto node = std::ranges::find_if(graph.nodes, [&](const Graph::Node& one) {
    return std::ranges::count(one.outputs, value) > 0;
  });
  if (node == graph.nodes.end())
    FailInvalid(base::Quote(value), " is an input, and has no attributes");
  const auto old = std::ranges::find(node->attributes, attribute.name, &Attribute::name);
  if (old == node->attributes.end()) {
    node->attributes.push_back(std::move(attribute));
    Edit();
  } else {
    *old = std::move(attribute);
    if (graph.varying.emplace(node - graph.nodes.begin(), old - node->attributes.begin()).second)
      Edit();
  }
}

Graph& ProgramState::Unshare() {
  if (graph_.use_count() > 1) graph_ = std::make_shared<Graph>(*graph_);
  return *graph_;
}

Value ProgramState::MakeValue(std::string name) {
  return {shared_from_this(), &names_.emplace_back(std::move(name))};
}

std::string ProgramState::NameOf(const Argument& argument) {
  if (const auto* value = std::get_if<Value>(&argument.value_)) {
    if (value->program_.get() != this) {
      FailInvalid("the value ", base::Quote(value->name()), " belongs to another program");
    }
    return value->name();
  }
  std::string name = base::Cat("constant:", next_number_++);
  Edit().constants.emplace_back(name, std::get<Operand>(argument.value_));
  return name;
}

std::vector<Value> ProgramState::AddNode(Graph::Node node, size_t results) {
  std::vector<Value> values;
  for (size_t i = 0; i < results; ++i) {
    node.outputs.push_back(base::Cat(node.op, ":", next_number_++));
    values.push_back(MakeValue(node.outputs.back()));
  }
  Edit().nodes.push_back(std::move(node));
  return values;
}

std::vector<Value> ProgramState::AddOp(std::string op, const std::vector<Argument>& operands,
                                       Attributes attributes) {
  const size_t results = ResultCount(op, attributes);
  Graph::Node node{.op = std::move(op), .attributes = std::move(attributes)};
  if (!operands.empty()) node.source = operands.front().source_;
  for (const Argument& operand : operands) node.inputs.push_back(NameOf(operand));
  return AddNode(std::move(node), results);
}

Value ApplyOperator(const char* op, const Argument& a, const Argument& b) {
  return ProgramState::Of({a, b}).AddOp(op, {a, b}, {}).front();
}

}  // namespace internal

Value operator+(const Argument& a, const Argument& b) {
  return internal::ApplyOperator("add", a, b);
}
Value operator-(const Argument& a, const Argument& b) {
  return internal::ApplyOperator("sub", a, b);
}
Value operator*(const Argument& a, const Argument& b) {
  return internal::ApplyOperator("mul", a, b);
}
Value operator/(const Argument& a, const Argument& b) {
  return internal::ApplyOperator("div", a, b);
}
Value operator-(const Value& a) {
  const std::vector<Argument> operands = {Argument(a, {})};
  return internal::ProgramState::Of(operands).AddOp("neg", operands, {}).front();
}

Program::Program() : state_(std::make_shared<internal::ProgramState>()) {}

Value Program::Input(const std::string& name) {
  if (name.empty()) internal::FailInvalid("an input needs a name");
  std::vector<std::string>& inputs = state_->Edit().inputs;
  const auto place = std::ranges::lower_bound(inputs, name);
  if (place != inputs.end() && *place == name) {
    internal::FailInvalid("the program already has an input ", base::Quote(name));
  }
  inputs.insert(place, name);
  return state_->MakeValue(name);
}

Value Program::Op(std::string op, const std::vector<Argument>& operands, Attributes attributes) {
  if (internal::ResultCount(op, attributes) != 1) {
    internal::FailInvalid(op, " has more than one result: add it with MultiOp");
  }
  return MultiOp(std::move(op), operands, std::move(attributes)).front();
}

std::vector<Value> Program::MultiOp(std::string op, const std::vector<Argument>& operands,
                                    Attributes attributes) {
  return state_->AddOp(std::move(op), operands, std::move(attributes));
}

std::vector<Value> Program::Grad(const Value& y, const std::vector<Value>& xs,
                                 const std::optional<Argument>& upstream,
                                 internal::SourceLine source) {
  if (xs.empty()) return {};
  internal::Graph::Node node{.op = "grad", .source = source};
  node.inputs = {state_->NameOf(y), upstream ? state_->NameOf(*upstream) : ""};
  for (const Value& x : xs) node.inputs.push_back(state_->NameOf(x));
  return state_->AddNode(std::move(node), xs.size());
}

void Program::Output(const std::string& name, const Value& value) {
  std::string value_name = state_->NameOf(value);
  internal::Graph& graph = state_->Edit();
  if (std::ranges::find(graph.output_names, name) != graph.output_names.end()) {
    internal::FailInvalid("the program already has an output ", base::Quote(name));
  }
  // A destination is given by the value's name, so each output needs a name of its own.
  if (std::ranges::find(graph.outputs, value_name) != graph.outputs.end()) {
    value_name = Op("stop_gradient", {value}).name();
  }
  graph.outputs.push_back(std::move(value_name));
  graph.output_names.push_back(name);
}

void Program::SetAttribute(const Value& value, Attribute attribute) {
  state_->SetAttribute(state_->NameOf(value), std::move(attribute));
}

}  // namespace fanfold
