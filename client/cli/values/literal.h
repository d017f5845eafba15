// Values as people type them on a command line. Each function throws Error for bad text.

#ifndef FANFOLD_CLIENT_CLI_VALUES_LITERAL_H_
#define FANFOLD_CLIENT_CLI_VALUES_LITERAL_H_

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "fanfold/operand.h"

namespace fanfold::cli {

using Number = std::variant<bool, int64_t, double>;

// Returns nothing if the word is not a number, true or false. Throws Error for one that is out of
// range.
std::optional<Number> ParseNumber(std::string_view word);

// Gathers the elements of a Plain, which are floats if any of them is.
class PlainBuilder {
 public:
  bool empty() const { return numbers_.empty(); }

  // Throws Error if true or false meets a number.
  void Add(Number number);

  Plain ToPlain(Shape shape) const;

 private:
  std::vector<Number> numbers_;
  // Which alternatives of Number have been seen.
  std::array<bool, std::variant_size_v<Number>> kinds_ = {};
};

// Whether the text is meant as a literal, well formed or not, rather than as a file's name.
bool LooksLikeLiteral(std::string_view text);

// A number (-3, 1e-3, nan, inf), true or false, or nested lists of them in brackets or parentheses.
// Commas or spaces separate the items, and a list of numbers may go without its brackets. Several
// lines of such lists are the rows of a matrix. The message of a failure does not quote the text.
Plain ParseLiteral(std::string_view text);

// A list of integers, as ParseLiteral reads it. One integer is a list of one, and "" is empty.
std::vector<int64_t> ParseIntegers(std::string_view text);

// A list of integers, a number or a flag if `value` reads as one, and otherwise text.
Attribute ParseAttribute(std::string name, std::string_view value);

// As above, from "NAME=VALUE".
Attribute ParseAttribute(std::string_view setting);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_VALUES_LITERAL_H_
