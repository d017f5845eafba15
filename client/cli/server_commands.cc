// The subcommands whose results are reports.

#include <algorithm>
#include <iostream>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/shape.h"
#include "base/units.h"
#include "client/cli/inputs.h"
#include "client/cli/progress.h"
#include "client/cli/report.h"
#include "client/cli/values/convert.h"
#include "client/cpp/api/targets.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

int64_t BytesOf(const Resident& tensor) {
  return internal::OrThrow(base::CheckedByteCount(tensor.dtype, tensor.shape));
}

Json ToJson(const Resident& tensor) {
  return {{"name", tensor.name},
          {"dtype", DTypeName(tensor.dtype)},
          {"shape", tensor.shape},
          {"bytes", BytesOf(tensor)},
          {"version", tensor.version}};
}

// The name comes last, since it can be of any width, and is escaped, since it can be any text.
std::string Table(const std::vector<Resident>& tensors) {
  int width = 5;
  for (const Resident& t : tensors) width = std::max<int>(width, base::FormatShape(t.shape).size());
  constexpr auto kRow = "%-8s  %-*s  %10s  %20s  %s\n";
  std::string table = absl::StrFormat(kRow, "DTYPE", width, "SHAPE", "SIZE", "VERSION", "NAME");
  for (const Resident& t : tensors) {
    absl::StrAppendFormat(&table, kRow, std::string(DTypeName(t.dtype)), width,
                          base::FormatShape(t.shape), base::FormatBytes(BytesOf(t)),
                          base::Cat(t.version), absl::Utf8SafeCEscape(t.name));
  }
  return table;
}

std::string Describe(const ServerInfo& info) {
  std::string text;
  const auto row = [&](const std::string& label, const std::string& value) {
    absl::StrAppendFormat(&text, "%-17s %s\n", label, value);
  };
  row("version", info.version);
  row("device", info.device);
  row("instruction set", info.instruction_set);
  row("threads", base::Cat(info.threads));
  row("memory limit", base::FormatBytes(info.limits.memory_limit_bytes));
  row("max batch size", base::Cat(info.limits.max_batch_size));
  row("max queue size", base::Cat(info.limits.max_queue_size));
  row("path", info.why_no_lanes.empty()
                  ? info.path
                  : base::Cat(info.path, " (no lanes: ", info.why_no_lanes, ")"));
  row("features", absl::StrJoin(info.features, " "));
  row("dtypes", absl::StrJoin(info.dtypes, " "));
  std::map<std::string, std::vector<std::string>> kinds;
  for (const ServerInfo::Op& op : info.ops) kinds[op.kind].push_back(op.name);
  for (const auto& [kind, names] : kinds) row(kind + " ops", absl::StrJoin(names, " "));
  return text;
}

using PutResult = std::pair<Resident, bool>;

// Also tells the user if an existing tensor was kept.
Json ReportOfPut(const PutResult& result) {
  const auto& [tensor, stored] = result;
  if (!stored) std::cerr << "fanfold: " << base::Quote(tensor.name) << " exists, and is kept\n";
  Json json = ToJson(tensor);
  json["stored"] = stored;
  return json;
}

// The whole file is read first, so a damaged one stores nothing.
int PutAll(const Command& command) {
  if (!command.arguments.empty()) internal::FailInvalid("put --all takes one file, and no name");
  if (!command.call.if_version.empty()) internal::FailInvalid("put --all takes no --if-version");
  const Tensors tensors =
      ReadAll(command.subject, command.connection.client.name_space, command.dtype);
  Client client = command.connection.Connect();
  std::vector<Operand> values;
  values.reserve(tensors.items.size());
  for (const auto& [name, tensor] : tensors.items) values.emplace_back(tensor);
  const auto results = WithProgress(values, command.call, [&](const CallOptions& options) {
    if (command.if_absent) return client.PutAllIfAbsent(tensors, options);
    std::vector<PutResult> stored;
    for (const Resident& put : client.PutAll(tensors, options)) stored.emplace_back(put, true);
    return stored;
  });
  Json json = Json::array();
  std::vector<Resident> held;
  for (const PutResult& result : results) {
    json.push_back(ReportOfPut(result));
    held.push_back(result.first);
  }
  return Report(command, json, Table(held));
}

int PutZeros(const Command& command) {
  if (!command.arguments.empty()) internal::FailInvalid("put --zeros takes a name, and no value");
  const DType dtype = command.dtype.value_or(DType::kFloat32);
  Client client = command.connection.Connect();
  const PutResult result =
      command.if_absent
          ? client.PutZerosIfAbsent(command.subject, dtype, *command.zeros, command.call)
          : PutResult(client.PutZeros(command.subject, dtype, *command.zeros, command.call), true);
  return Report(command, ReportOfPut(result), Table({result.first}));
}

}  // namespace

int Put(const Command& command) {
  if (command.all) return PutAll(command);
  if (command.zeros) return PutZeros(command);
  if (command.arguments.size() != 1) {
    internal::FailInvalid("put takes a name and one value, or --all and a file");
  }
  Operand value =
      ReadOperand(command.arguments[0], command.connection.client.name_space, command.dtype);
  if (const auto* plain = value.get_if<Plain>()) value = Convert(*plain, DefaultDType(*plain));
  Client client = command.connection.Connect();
  const PutResult result = WithProgress({value}, command.call, [&](const CallOptions& options) {
    return command.if_absent ? client.PutIfAbsent(command.subject, value, options)
                             : PutResult(client.Put(command.subject, value, options), true);
  });
  return Report(command, ReportOfPut(result), Table({result.first}));
}

int List(const Command& command) {
  const std::vector<Resident> tensors = command.connection.Connect().List(command.call);
  Json json = Json::array();
  for (const Resident& tensor : tensors) json.push_back(ToJson(tensor));
  return Report(command, json, Table(tensors));
}

int Remove(const Command& command) {
  if (command.arguments.empty()) internal::FailInvalid("rm needs a name");
  Client client = command.connection.Connect();
  int status = 0;
  for (const std::string& name : command.arguments) {
    try {
      client.Delete(name, command.call);
    } catch (const Error& error) {
      // As with rm(1), a missing name does not stop the removal of those after it.
      if (error.code() != Code::kNotFound) throw;
      status = ReportError(error);
    }
  }
  if (status != 0) return status;
  return Report(command, {{"removed", command.arguments}}, "");
}

int Checkpoint(const Command& command) {
  const CheckpointInfo saved = command.connection.Connect().Checkpoint(command.call);
  return Report(command, {{"tensors", saved.tensors}, {"bytes", saved.bytes}},
                base::Cat("saved ", saved.tensors, saved.tensors == 1 ? " tensor, " : " tensors, ",
                          base::FormatBytes(saved.bytes), "\n"));
}

int Info(const Command& command) {
  const ServerInfo info = command.connection.Connect().Info(command.call);
  Json ops = Json::array();
  for (const ServerInfo::Op& op : info.ops) {
    ops.push_back({{"name", op.name},
                   {"kind", op.kind},
                   {"operands", op.operands},
                   {"attributes", op.attributes},
                   {"results", op.results}});
  }
  const Json limits = {{"max_message_bytes", info.limits.max_message_bytes},
                       {"memory_limit_bytes", info.limits.memory_limit_bytes},
                       {"max_rank", info.limits.max_rank},
                       {"max_nodes", info.limits.max_nodes},
                       {"max_name_bytes", info.limits.max_name_bytes},
                       {"max_batch_size", info.limits.max_batch_size},
                       {"max_queue_size", info.limits.max_queue_size}};
  const Json json = {{"version", info.version},
                     {"device", info.device},
                     {"instruction_set", info.instruction_set},
                     {"threads", info.threads},
                     {"path", info.path},
                     {"why_no_lanes", info.why_no_lanes},
                     {"features", info.features},
                     {"dtypes", info.dtypes},
                     {"limits", limits},
                     {"ops", ops}};
  return Report(command, json, Describe(info));
}

int Health(const Command& command) {
  // Options() would read the token file, which a health check does not need and may be unable to
  // read.
  const bool serving =
      internal::ClientWithoutInfo::Connect(command.connection.target, command.connection.client)
          .Health(command.call);
  const std::string status = serving ? "SERVING" : "NOT_SERVING";
  Report(command, {{"status", status}}, status + "\n");
  return serving ? 0 : 1;
}

}  // namespace fanfold::cli
