#include "server/rounds/weights/names.h"

#include <utility>

#include "base/status.h"
#include "kernels/core/device_memory.h"

namespace fanfold::server {
namespace {

// Takes an escaped name and its slash off the front. The result is empty if there is none.
std::string TakeEscaped(std::string_view& text) {
  const size_t slash = text.find('/');
  if (slash == std::string_view::npos) return "";
  const std::string_view escaped = std::exchange(text, text.substr(slash + 1)).substr(0, slash);
  std::string name = base::UnescapeName(escaped);
  return base::EscapeName(name) == escaped ? name : "";
}

}  // namespace

std::optional<JobTensorName> ParseJobTensorName(std::string_view resident_name) {
  std::string_view rest = resident_name;
  JobTensorName parsed{TakeEscaped(rest)};
  const bool named = rest.starts_with(kFragmentsPrefix);
  if (named) {
    rest.remove_prefix(kFragmentsPrefix.size());
    parsed.fragment = TakeEscaped(rest);
  }
  const bool known = rest == kStepName || (named && rest == kPositionName) ||
                     rest.starts_with(kWeightsPrefix) || rest.starts_with(kOptimizerPrefix);
  if (!known || parsed.job.empty() || (named && parsed.fragment.empty())) return std::nullopt;
  parsed.rest = rest;
  return parsed;
}

std::map<std::string, std::map<std::string, uint64_t>> FindSteps(const Store& store,
                                                                 const std::string& name_space) {
  std::map<std::string, std::map<std::string, uint64_t>> steps;
  for (const auto& [name, resident] : store.Select({name_space, ""}, base::Cat("/", kStepName))) {
    const std::optional<JobTensorName> parsed = ParseJobTensorName(name);
    const kernels::Tensor& step = resident.tensor;
    if (!parsed || parsed->rest != kStepName || step.dtype != DType::kInt64 ||
        !step.shape.empty() || kernels::OnDevice(step.data))
      continue;
    // A user's own counter may be called "train/step".
    const Key weights{name_space,
                      name.substr(0, name.size() - kStepName.size()).append(kWeightsPrefix)};
    if (store.HasAny(weights)) steps[parsed->job][parsed->fragment] = step.elements<uint64_t>()[0];
  }
  return steps;
}

std::string NameFragment(std::string_view fragment) {
  return fragment.empty() ? "the unnamed fragment" : "fragment " + base::Quote(fragment);
}

}  // namespace fanfold::server
