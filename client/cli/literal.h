// Values as people type them on a command line. Each function throws Error for bad text.

#ifndef FANFOLD_CLIENT_CLI_LITERAL_H_
#define FANFOLD_CLIENT_CLI_LITERAL_H_

#include <string>
#include <string_view>
#include <vector>

#include "fanfold/operand.h"

namespace fanfold::cli {

// Whether the text is meant as a literal, well formed or not, rather than as a file's name.
bool LooksLikeLiteral(std::string_view text);

// A number (-3, 1e-3, nan, inf), true or false, or nested lists of them in brackets or parentheses.
// Commas or spaces separate the items, and a list of numbers may go without its brackets.
Plain ParseLiteral(std::string_view text);

// A list of integers, as ParseLiteral reads it. One integer is a list of one, and "" is empty.
std::vector<int64_t> ParseIntegers(std::string_view text);

// A list of integers, a number or a flag if `value` reads as one, and otherwise text.
Attribute ParseAttribute(std::string name, std::string_view value);

// The same from "NAME=VALUE".
Attribute ParseAttribute(std::string_view setting);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_LITERAL_H_
