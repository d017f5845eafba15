// Tables of numbers as text: CSV and its kin, as spreadsheets, pandas and numpy.savetxt save them.

#ifndef FANFOLD_CLIENT_CLI_FORMATS_TABLE_H_
#define FANFOLD_CLIENT_CLI_FORMATS_TABLE_H_

#include "client/cli/formats/contents.h"

namespace fanfold::cli {

// Returns one entry of plain numbers. As with numpy.loadtxt, a single row or column has rank 1, and
// a single cell rank 0. docs/command-line.md lists the forms that are read.
FileContents ReadTable(std::string_view text);

// Writes a line for each row, with no header; a vector is a column. Throws Error past rank 2.
std::string FormatTable(const Tensor& tensor, char delimiter);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_FORMATS_TABLE_H_
