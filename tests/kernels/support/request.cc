#include "tests/kernels/support/request.h"

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "kernels/compiler/compile.h"
#include "tests/kernels/support/device.h"

namespace fanfold::kernels::test {

Attribute DTypeAttribute(DType dtype) { return {"dtype", std::string(DTypeName(dtype))}; }

Name Request::Given(const Array& array, Input::Kind kind) {
  Name name = Declared(array.shape, array.dtype, kind);
  inputs.back().tensor = Encode(array);
  return name;
}

Name Request::Declared(const Shape& shape, DType dtype, Input::Kind kind) {
  Name name = base::Cat("i", inputs.size());
  inputs.push_back({name, {dtype, shape}, kind, kind == Input::Kind::kResident ? name : ""});
  return name;
}

Name Request::Op(const std::string& op, const Names& operands, Attributes attributes) {
  return OpWithResults(1, op, operands, std::move(attributes))[0];
}

Names Request::OpWithResults(int results, const std::string& op, const Names& operands,
                             Attributes attributes) {
  Names names = {base::Cat("n", program.nodes.size())};
  for (int i = 1; i < results; ++i) names.push_back(base::Cat(names[0], ".", i));
  program.nodes.push_back({op,
                           {operands.begin(), operands.end()},
                           {names.begin(), names.end()},
                           std::move(attributes)});
  return names;
}

Names Request::Grad(const Name& y, const Names& xs, const Name& upstream) {
  Names operands = {y, upstream};
  operands.insert(operands.end(), xs.begin(), xs.end());
  return OpWithResults(static_cast<int>(xs.size()), "grad", operands);
}

Request& Request::Output(const Names& names) {
  program.outputs.insert(program.outputs.end(), names.begin(), names.end());
  return *this;
}

std::ostream& operator<<(std::ostream& out, const Request& request) {
  for (const Input& input : request.inputs)
    out << "\n  " << input.name << " = " << Decode(input.tensor);
  for (const Node& node : request.program.nodes) {
    out << "\n  " << absl::StrJoin(node.outputs, ", ") << " = " << node.op << "("
        << absl::StrJoin(node.inputs, ", ") << ")";
    for (const Attribute& attribute : node.attributes) {
      out << " " << attribute.name << "=";
      std::visit(
          [&]<typename T>(const T& value) {
            if constexpr (std::is_same_v<T, Shape>) {
              out << FormatShape(value);
            } else {
              out << value;
            }
          },
          attribute.value);
    }
  }
  return out << "\n  return " << absl::StrJoin(request.program.outputs, ", ");
}

std::ostream& operator<<(std::ostream& out, const Outcome& outcome) {
  for (const std::optional<Array>& output : outcome.outputs)
    output ? out << "\n  " << *output : out << "\n  absent";
  for (const auto& [name, array] : outcome.updates) out << "\n  " << name << " := " << array;
  return out;
}

Outcome Execute(const Request& request, const RunOptions& options) {
  return OrThrow(TryRun(request, options));
}

std::shared_ptr<const Executable> Prepare(const Request& request) {
  return OrThrow(CompileFor(*MakeTestDevice(), request.program, request.inputs));
}

std::string StatusOf(const Request& request, const RunOptions& options) {
  return TryRun(request, options).status().ToString(absl::StatusToStringMode::kWithNoExtraData);
}

Request OneOp(const std::string& op, const Arrays& operands, Attributes attributes) {
  Request request;
  Names names;
  for (const Array& operand : operands) names.push_back(request.Given(operand));
  return request.Output({request.Op(op, names, std::move(attributes))});
}

Array Eval(const std::string& op, const Arrays& operands, Attributes attributes) {
  return Execute(OneOp(op, operands, std::move(attributes)))[0];
}

Outcome EvalGrad(const std::string& op, const Arrays& operands, const Array& upstream,
                 Attributes attributes) {
  Request request = OneOp(op, operands, std::move(attributes));
  const Node node = request.program.nodes[0];
  request.program.outputs.clear();
  return Execute(request.Output(request.Grad(
      node.outputs[0], {node.inputs.begin(), node.inputs.end()}, request.Given(upstream))));
}

}  // namespace fanfold::kernels::test
