// `fanfold help`, which needs no server.

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "client/cli/ops_page.h"
#include "client/cli/report.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

struct OpHelp {
  std::string name, kind, signature, dtypes, attributes, notes;
  std::vector<std::string> rules;  // The paragraphs under its table that bear on it.
};

std::string WithoutMarkup(absl::string_view text) {
  return absl::StrReplaceAll(absl::StripAsciiWhitespace(text), {{"`", ""}});
}

// `paragraphs` are those of the row's section.
OpHelp ReadRow(absl::string_view row, const std::string& kind,
               const std::vector<std::string>& paragraphs) {
  const std::vector<std::string> cells = absl::StrSplit(row, '|');
  const std::string signature = WithoutMarkup(cells[1]);
  OpHelp op{signature.substr(0, signature.find('(')),
            kind,
            signature,
            WithoutMarkup(cells[2]),
            WithoutMarkup(cells[3]),
            WithoutMarkup(cells[4])};
  std::vector<std::string> subjects = absl::StrSplit(op.attributes, ", ", absl::SkipEmpty());
  subjects.push_back(op.name);
  for (const std::string& paragraph : paragraphs) {
    const auto is_mentioned = [&](const std::string& name) {
      return absl::StrContains(paragraph, "`" + name + "`");
    };
    if (!paragraph.starts_with("<!--") && std::ranges::any_of(subjects, is_mentioned))
      op.rules.push_back(WithoutMarkup(paragraph));
  }
  return op;
}

std::vector<OpHelp> ReadOps() {
  std::vector<OpHelp> ops;
  for (const absl::string_view section :
       absl::StrSplit(absl::string_view(kOpsPage.data(), kOpsPage.size()), "\n#")) {
    const std::vector<std::string> paragraphs = absl::StrSplit(section, "\n\n");
    for (const std::string& table : paragraphs) {
      if (!table.starts_with("<!-- ")) continue;
      const std::string kind = table.substr(5, table.find(" ops -->") - 5);
      for (const absl::string_view row : absl::StrSplit(table, '\n')) {
        if (absl::StartsWith(row, "| `")) ops.push_back(ReadRow(row, kind, paragraphs));
      }
    }
  }
  return ops;
}

int ListOps(const Command& command, const std::vector<OpHelp>& ops) {
  std::string text = "`fanfold help OP` describes an op, and `fanfold --help` the commands.\n";
  Json json = Json::object();
  for (const OpHelp& op : ops) {
    if (!json.contains(op.kind)) absl::StrAppendFormat(&text, "\n%-10s", op.kind);
    json[op.kind].push_back(op.name);
    text += " " + op.name;
  }
  return Report(command, json, text + "\n");
}

}  // namespace

int Help(const Command& command) {
  const std::vector<OpHelp> ops = ReadOps();
  if (command.subject.empty()) return ListOps(command, ops);
  const auto op = std::ranges::find(ops, absl::AsciiStrToLower(command.subject), &OpHelp::name);
  if (op == ops.end())
    internal::FailInvalid("unknown op ", base::Quote(command.subject),
                          "; `fanfold help` lists them");
  std::string text =
      absl::StrFormat("%s\n  kind        %s\n  dtypes      %s\n  attributes  %s\n", op->signature,
                      op->kind, op->dtypes, op->attributes.empty() ? "none" : op->attributes);
  if (!op->notes.empty()) text += "\n" + op->notes + ".\n";
  for (const std::string& rule : op->rules) text += "\n" + rule + "\n";
  const Json json = {{"name", op->name},     {"signature", op->signature},   {"kind", op->kind},
                     {"dtypes", op->dtypes}, {"attributes", op->attributes}, {"notes", op->notes},
                     {"rules", op->rules}};
  return Report(command, json, text);
}

}  // namespace fanfold::cli
