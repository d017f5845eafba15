#include "client/load/saved_program.h"

#include <filesystem>
#include <fstream>
#include <system_error>

#include "base/shape.h"
#include "client/cpp/api/program_state.h"
#include "client/cpp/calls/codec.h"
#include "client/cpp/fail.h"

namespace fanfold::load {
namespace {

using internal::ToVector;

Attribute ReadAttribute(const v1::Attribute& saved) {
  if (saved.has_integer()) return {saved.name(), saved.integer()};
  if (saved.has_number()) return {saved.name(), saved.number()};
  if (saved.has_flag()) return {saved.name(), saved.flag()};
  if (saved.has_text()) return {saved.name(), saved.text()};
  return {saved.name(), ToVector(saved.ints())};
}

Operand ReadInput(const v1::Tensor& saved, const std::string& path) {
  if (saved.has_resident()) return Resident{saved.resident()};
  const Shape shape = ToVector(saved.shape());
  if (saved.dtype().empty()) {
    if (!saved.floats().empty()) return Plain{shape, ToVector(saved.floats())};
    if (!saved.bools().empty()) return Plain{shape, ToVector(saved.bools())};
    return Plain{shape, ToVector(saved.ints())};
  }
  const DType dtype = internal::OrThrow(base::ParseDType(saved.dtype()));
  if (internal::OrThrow(base::CheckedByteCount(dtype, shape)) != saved.raw().size()) {
    internal::FailInvalid(base::Quote(path), ": the raw bytes of input ", base::Quote(saved.name()),
                          " do not fit its shape ", base::FormatShape(shape));
  }
  return Tensor::Wrap(dtype, shape, saved.raw().data()).Clone();
}

}  // namespace

WorkloadSpec SavedWorkload(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file)
    internal::FailInvalid("cannot read ", base::Quote(path), ": ",
                          std::generic_category().message(errno));
  v1::RunRequest saved;
  if (!saved.ParseFromIstream(&file) || !saved.has_program())
    internal::FailInvalid(base::Quote(path),
                          " is not a saved program; Python's Program.save writes one");

  internal::Graph graph{.outputs = ToVector(saved.program().outputs())};
  for (const v1::Node& node : saved.program().nodes()) {
    graph.nodes.push_back({node.op(), ToVector(node.inputs()), ToVector(node.outputs())});
    for (const v1::Attribute& attribute : node.attributes())
      graph.nodes.back().attributes.push_back(ReadAttribute(attribute));
  }
  WorkloadSpec spec{.name = std::filesystem::path(path).stem(), .name_space = saved.name_space()};
  for (const v1::Tensor& input : saved.inputs())
    spec.saved_inputs.emplace(input.name(), ReadInput(input, path));
  for (const auto& [name, input] : spec.saved_inputs) graph.inputs.push_back(name);
  spec.program = std::make_shared<Program>(internal::ProgramState::Load(std::move(graph)));
  return spec;
}

}  // namespace fanfold::load
