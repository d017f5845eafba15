// The cells of a table, as spreadsheets of any locale show numbers.

#ifndef FANFOLD_CLIENT_CLI_FORMATS_CELL_H_
#define FANFOLD_CLIENT_CLI_FORMATS_CELL_H_

#include <optional>
#include <string_view>

#include "client/cli/values/literal.h"

namespace fanfold::cli {

// What a cell means under each decimal mark. The other mark, a space or an apostrophe may then
// separate thousands. So 1,234 has two meanings, 1,5 and 1.5 have one, and text has none.
struct CellReadings {
  bool any() const { return with_point || with_comma; }

  std::optional<Number> with_point;
  std::optional<Number> with_comma;
};

// Throws Error as ParseNumber does.
CellReadings ReadCell(std::string_view cell);

// Whether the cell is a tool's way to say that it has no value, such as NA or #DIV/0!.
bool MarksMissingValue(std::string_view cell);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_FORMATS_CELL_H_
