// Usage: fanfold-op-list [--check] docs/ops.md
//
// Rewrites the table under each "<!-- KIND ops -->" line from the op table, and keeps each op's
// notes. With --check it changes nothing, and fails if the page is out of date.

#include <algorithm>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>
#include <string>

#include "kernels/ops/op.h"

namespace fanfold::kernels {
namespace {

using Notes = std::map<std::string, std::string, std::less<>>;  // Each with its closing bar.

std::string_view DTypesOf(const Op& op) {
  const bool only_integers = std::ranges::all_of(op.operands, [](const Operand& operand) {
    return operand.role == Operand::Role::kIndex || operand.role == Operand::Role::kShape;
  });
  constexpr std::array<std::string_view, 4> kDomains = {"any", "numbers", "floats", "bool"};
  return only_integers ? "integers" : kDomains[static_cast<size_t>(op.domain)];
}

void WriteTable(std::string_view kind, const Notes& notes, std::ostream& out) {
  out << "| Op | Dtypes | Attributes | Notes |\n|---|---|---|---|\n";
  for (const Op& op : AllOps()) {
    if (op.kind != kind) continue;
    out << "| `" << op.name << '(';
    for (const Operand& operand : op.operands)
      out << (&operand == op.operands.data() ? "" : ", ") << operand.name;
    out << ")` | " << DTypesOf(op) << " |";
    for (const std::string_view& attribute : op.attributes)
      out << (&attribute == op.attributes.data() ? " `" : ", `") << attribute << '`';
    const auto note = notes.find(op.name);
    out << " |" << (note == notes.end() ? " |" : note->second) << '\n';
  }
}

Notes ReadTable(std::istream& page) {
  Notes notes;
  for (std::string row; page.peek() == '|' && std::getline(page, row);) {
    if (!row.starts_with("| `")) continue;
    size_t bar = 0;
    for (int column = 0; column < 3; ++column) bar = row.find('|', bar + 1);
    notes[row.substr(3, row.find('(') - 3)] = row.substr(bar + 1);
  }
  return notes;
}

std::string Regenerate(const std::string& text) {
  std::istringstream page(text);
  std::ostringstream out;
  for (std::string line; std::getline(page, line);) {
    out << line << '\n';
    if (line.starts_with("<!-- ") && line.ends_with(" ops -->"))
      WriteTable(line.substr(5, line.find(" ops") - 5), ReadTable(page), out);
  }
  return out.str();
}

int ListOps(const char* path, bool check) {
  std::ostringstream before;
  before << std::ifstream(path).rdbuf();
  const std::string after = Regenerate(before.str());
  for (const Op& op : AllOps()) {
    if (after.find("| `" + std::string(op.name) + "(") != std::string::npos) continue;
    std::cerr << path << " has no table for the " << op.kind << " ops\n";
    return 1;
  }
  if (!check) return (std::ofstream(path) << after << std::flush) ? 0 : 1;
  if (after == before.str()) return 0;
  std::cerr << "the op list is out of date; run: build/bin/fanfold-op-list " << path << '\n';
  return 1;
}

}  // namespace
}  // namespace fanfold::kernels

int main(int argc, char** argv) {
  const bool check = argc == 3 && std::string_view(argv[1]) == "--check";
  if (argc == 2 || check) return fanfold::kernels::ListOps(argv[argc - 1], check);
  std::cerr << "usage: fanfold-op-list [--check] docs/ops.md\n";
  return 2;
}
