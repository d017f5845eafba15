// `fanfold export`, which writes an elastic job's weights under the model's own names.

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "base/fragments.h"
#include "client/cli/outputs.h"
#include "client/cli/report.h"
#include "client/cli/values/context.h"
#include "client/cpp/api/targets.h"

namespace fanfold::cli {
namespace {

struct ExportedFragment {
  std::string target;
  // The position of its server in the workers' list, and the list's length.
  int server = 0, servers = 1;
  int64_t step = 0;
  std::vector<NamedTensor> weights;
};

// One program reads the step and the weights, so that they belong together while the job runs.
ExportedFragment FetchFragment(Client& client, const std::vector<Resident>& residents,
                               const std::string& prefix, const CallOptions& options) {
  const std::string weights_prefix = base::Cat(prefix, base::kWeightsPrefix);
  ExportedFragment fragment;
  Program program;
  Inputs inputs;
  const auto read = [&](const std::string& resident) {
    const std::string name = base::Cat("x", inputs.size());
    program.Output(name, program.Input(name));
    inputs.emplace(name, Resident{resident});
  };
  for (const Resident& resident : residents) {
    if (!resident.name.starts_with(weights_prefix)) continue;
    read(resident.name);
    fragment.weights.push_back({resident.name.substr(weights_prefix.size())});
  }
  read(base::Cat(prefix, base::kStepName));
  const Result result = client.Run(program, std::move(inputs), options);
  for (size_t i = 0; i < fragment.weights.size(); ++i) fragment.weights[i].tensor = result[i];
  fragment.step = result.outputs.back().values<int64_t>()[0];
  return fragment;
}

// No server knows of another's fragments, so one that has lost its state looks like one that never
// had any. Only a gap in their numbers tells the two apart.
void CheckWhole(const std::map<std::string, ExportedFragment>& fragments, size_t targets,
                const std::string& path) {
  int servers = 1;
  std::set<int> seen;
  std::set<int64_t> numbers;
  for (const auto& [name, fragment] : fragments) {
    servers = std::max(servers, fragment.servers);
    seen.insert(fragment.server);
    if (int64_t number = 0; absl::SimpleAtoi(name, &number)) numbers.insert(number);
  }
  if (std::cmp_less(targets, servers)) {
    internal::Fail(Code::kFailedPrecondition, "the job's fragments are spread over ", servers,
                   " servers, and --target names ", targets);
  }
  for (int server = 0; server < servers; ++server) {
    if (seen.contains(server)) continue;
    const std::string lack = base::Cat("server ", server + 1, " of the workers' ", servers,
                                       " has no fragment of the job");
    if (numbers.size() == fragments.size() && server < *numbers.rbegin()) {
      internal::Fail(Code::kDataLoss, lack, ", not even fragment ", server,
                     "; check --target, and that server's --state-dir");
    }
    Note(path, lack + ", so if it ever had one, the model is not whole");
  }
}

std::map<std::string, ExportedFragment> FetchJob(const Command& command, const std::string& job) {
  const std::vector<std::string> targets = internal::SplitTargets(command.connection.target);
  std::map<std::string, ExportedFragment> fragments;
  for (const std::string& target : targets) {
    Client client(target, command.connection.Options());
    const std::vector<JobInfo> jobs =
        client.ListJobs({.idle = true, .timeout = command.call.timeout});
    const auto found = std::ranges::find(jobs, job, &JobInfo::name);
    if (found == jobs.end()) continue;
    const std::vector<Resident> residents = client.List(command.call);
    for (const auto& [name, step] : found->steps) {
      if (fragments.contains(name)) {
        internal::Fail(Code::kFailedPrecondition, "both ", fragments[name].target, " and ", target,
                       " have weights for ",
                       name.empty() ? "the job" : "fragment " + base::Quote(name),
                       "; name only the job's own servers");
      }
      const std::string prefix = base::NamePrefix(job, name);
      ExportedFragment& fragment = fragments[name] =
          FetchFragment(client, residents, prefix, command.call);
      fragment.target = target;
      if (name.empty()) continue;
      const std::vector<double> position =
          client.Get(base::Cat(prefix, base::kPositionName), command.call).ToDoubles();
      fragment.server = static_cast<int>(position.at(0));
      fragment.servers = static_cast<int>(position.at(1));
    }
  }
  if (fragments.empty())
    internal::Fail(Code::kNotFound, "no job called ", base::Quote(job), " has weights");
  CheckWhole(fragments, targets.size(), command.outputs[0]);
  return fragments;
}

// A lone tensor has no name of its own, and two fragments may use the same one.
std::vector<NamedTensor> NameWeights(const std::map<std::string, ExportedFragment>& fragments,
                                     const std::string& path) {
  std::map<std::string, int> uses;
  for (const auto& [name, fragment] : fragments) {
    for (const NamedTensor& weight : fragment.weights) ++uses[weight.name];
  }
  const auto shared = std::ranges::find_if(
      uses, [](const auto& use) { return !use.first.empty() && use.second > 1; });
  if (shared != uses.end()) {
    Note(path, base::Cat("several fragments have a weight called ", base::Quote(shared->first),
                         ", so each name is FRAGMENT/NAME"));
  }
  std::vector<NamedTensor> named;
  for (const auto& [fragment_name, fragment] : fragments) {
    const bool prefixed = shared != uses.end() && !fragment_name.empty();
    for (const auto& [name, tensor] : fragment.weights) {
      const std::string lone = fragment_name.empty() ? "weights" : fragment_name;
      named.push_back({name.empty() ? lone
                       : prefixed   ? base::Cat(fragment_name, "/", name)
                                    : name,
                       tensor});
    }
  }
  return named;
}

}  // namespace

int Export(const Command& command) {
  if (command.arguments.size() != 1) internal::FailInvalid("export takes the name of one job");
  if (command.outputs.size() != 1 || !TakesSeveral(command.outputs[0])) {
    internal::FailInvalid("export needs one -o, with a .safetensors, .npz or .json file");
  }
  const std::string& path = command.outputs[0];
  CheckWritable(command.outputs);
  const auto fragments = FetchJob(command, command.arguments[0]);
  const std::vector<NamedTensor> weights = NameWeights(fragments, path);
  SaveAll({{path, weights}});
  if (path == "-") return 0;
  std::map<std::string, int64_t> steps;
  std::set<int64_t> sorted;
  for (const auto& [name, fragment] : fragments) sorted.insert(steps[name] = fragment.step);
  const int64_t first = *sorted.begin(), last = *sorted.rbegin();
  return Report(command, {{"tensors", weights.size()}, {"steps", steps}},
                base::Cat(weights.size(), weights.size() == 1 ? " tensor" : " tensors",
                          ", at step ", first, first == last ? "" : base::Cat(" to ", last), "\n"));
}

}  // namespace fanfold::cli
