#include "tests/fuzz/programs.h"

#include "base/status.h"
#include "kernels/ops/op.h"

namespace fanfold::fuzz {
namespace {

using kernels::Op;
using Role = kernels::Operand::Role;

v1::Tensor Listed(std::string_view name, const std::string& dtype, const kernels::Shape& shape,
                  int64_t first, int64_t period) {
  v1::Tensor tensor;
  tensor.set_name(std::string(name));
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Add(shape.begin(), shape.end());
  for (int64_t i = 0; i < kernels::ElementCount(shape); ++i) tensor.add_ints(first + i % period);
  return tensor;
}

v1::Tensor ExampleOperand(const Op& op, const kernels::Operand& operand) {
  const std::string_view name = operand.name.substr(0, operand.name.find_first_of("?."));
  if (name == "step") return Listed(name, "int64", {}, 0, 1);
  if (name == "seed" || name == "bounds") return Listed(name, "int64", {}, 3, 1);
  if (name == "labels") return Listed(name, "int32", {2}, 0, 2);
  if (operand.role == Role::kCondition || op.domain == kernels::Domain::kBools)
    return Listed(name, "bool", {2, 2}, 0, 2);
  if (operand.role == Role::kIndex) return Listed(name, "int32", {2, 2}, 0, 2);
  if (operand.role == Role::kShape) return Listed(name, "int64", {2}, 1, 2);
  if (operand.role == Role::kFill) return Listed(name, "", {}, 1, 1);
  return Listed(name, "float32", name == "updates" ? kernels::Shape{2} : kernels::Shape{2, 2}, 1,
                3);
}

// A value that suits the example operands.
void SetExample(std::string_view name, v1::Attribute& attribute) {
  attribute.set_name(std::string(name));
  const auto list = [&](std::initializer_list<int64_t> ints) {
    attribute.mutable_ints()->Add(ints.begin(), ints.end());
  };
  if (name == "shape" || name == "multiples") return list({2, 2});
  if (name == "perm") return list({1, 0});
  if (name == "sizes") return list({1, 1});
  if (name == "stops" || name == "steps" || name == "num") return attribute.set_integer(2);
  if (name == "approximate") return attribute.set_text("tanh");
  if (name == "depth" || name == "num_segments") return attribute.set_integer(3);
  if (name == "dtype") return attribute.set_text("float32");
  if (name == "activation") return attribute.set_text("relu");
  if (name == "convention") return attribute.set_text("pytorch");
  if (name == "lr" || name == "momentum" || name == "epsilon") return attribute.set_number(0.5);
  attribute.set_integer(0);
}

v1::Node& NewNode(v1::Program& program, std::string_view op, int results) {
  v1::Node& node = *program.add_nodes();
  node.set_op(std::string(op));
  for (int i = 0; i < results; ++i) {
    node.add_outputs(base::Cat(i == 0 ? "y" : "z", program.nodes_size()));
    program.add_outputs(node.outputs(i));
  }
  return node;
}

v1::RunRequest ExampleRequest(const Op& op) {
  v1::RunRequest request;
  v1::Node& node = NewNode(*request.mutable_program(), op.name, op.results > 0 ? op.results : 2);
  for (const kernels::Operand& operand : op.operands) {
    v1::Tensor& input = *request.add_inputs() = ExampleOperand(op, operand);
    if (op.kind == "update" && input.name() != "x" && input.name() != "g") {
      input.clear_ints();
      input.set_resident(input.name());
    }
    node.add_inputs(input.name());
  }
  // No axis of the example operands could be squeezed.
  if (op.name == "squeeze") return request;
  for (const std::string_view name : op.attributes) SetExample(name, *node.add_attributes());
  return request;
}

}  // namespace

std::vector<v1::RunRequest> ExampleRequests() {
  std::vector<v1::RunRequest> requests;
  for (const Op& op : kernels::AllOps()) {
    v1::RunRequest request = requests.emplace_back(ExampleRequest(op));
    if (op.derivative == nullptr) continue;
    v1::Node& grad =
        NewNode(*request.mutable_program(), "grad", std::min(2, request.inputs_size()));
    grad.add_inputs("y1");
    grad.add_inputs("");
    for (int i = 0; i < grad.outputs_size(); ++i) grad.add_inputs(request.inputs(i).name());
    requests.push_back(request);
  }
  return requests;
}

std::vector<v1::Tensor> ResidentsOfExamples() {
  std::vector<v1::Tensor> tensors;
  const Op& adam = *kernels::FindOp("apply_adam");
  for (const kernels::Operand& operand : adam.operands)
    tensors.push_back(ExampleOperand(adam, operand));
  return tensors;
}

void AddNode(v1::RunRequest& request, Dice& dice) {
  v1::Program& program = *request.mutable_program();
  std::vector<std::string> values;
  for (const v1::Tensor& input : request.inputs()) values.push_back(input.name());
  for (const v1::Node& node : program.nodes())
    values.insert(values.end(), node.outputs().begin(), node.outputs().end());
  if (values.empty()) return;
  const auto value = [&] { return dice.OneIn(2) ? values.back() : dice.From(values); };
  if (!dice.OneIn(3)) program.clear_outputs();

  const Op& op = kernels::AllOps()[dice.Below(kernels::AllOps().size())];
  if (dice.OneIn(8)) {
    v1::Node& grad = NewNode(program, "grad", 1);
    for (const std::string& name : {value(), dice.OneIn(3) ? value() : "", dice.From(values)})
      grad.add_inputs(name);
    return;
  }
  v1::Node& node = NewNode(program, op.name, op.results > 0 ? op.results : 2);
  for (const kernels::Operand& operand : op.operands) {
    if (dice.OneIn(operand.role == Role::kData ? 8 : 2)) {
      v1::Tensor& input = *request.add_inputs() = ExampleOperand(op, operand);
      input.set_name(base::Cat("i", request.inputs_size()));
      node.add_inputs(input.name());
    } else {
      node.add_inputs(value());
    }
  }
  for (const std::string_view name : op.attributes) {
    if (!dice.OneIn(4)) SetExample(name, *node.add_attributes());
  }
}

}  // namespace fanfold::fuzz
