#include "client/cli/values/literal.h"

#include <cmath>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/shape.h"
#include "client/cli/values/context.h"
#include "client/cli/values/scanner.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

using internal::FailInvalid;

constexpr std::string_view kItemEnds = ",[]() \t\r\n";

std::optional<Number> ParseItem(std::string_view text) {
  const std::string word = absl::AsciiStrToLower(std::string(text));
  if (word == "true" || word == "false") return word == "true";
  if (int64_t integer = 0; absl::SimpleAtoi(word, &integer)) return integer;
  if (double number = 0; absl::SimpleAtod(word, &number)) return number;
  return std::nullopt;
}

bool OpensList(std::string_view text) { return text.find_first_of("[(") == 0; }

template <typename T>
std::vector<T> NumbersAs(const std::vector<Number>& numbers) {
  std::vector<T> values;
  values.reserve(numbers.size());
  for (const Number& number : numbers) {
    values.push_back(std::visit([](auto value) { return static_cast<T>(value); }, number));
  }
  return values;
}

class LiteralParser {
 public:
  explicit LiteralParser(std::string_view text) : scanner_(text) {}

  Plain Parse() {
    if (OpensList(scanner_.Rest())) {
      ParseValue(0);
      if (!scanner_.Rest().empty()) FailInvalid("unexpected ", base::Quote(scanner_.Rest()));
    } else {
      ParseLines();
    }
    return numbers_.ToPlain(shape_);
  }

 private:
  // Without brackets, one line or one column is a list, and one item a scalar.
  void ParseLines() {
    const bool scalar = scanner_.Rest().find(',') == std::string_view::npos;
    shape_ = {0, -1};
    for (Scanner lines = scanner_; !lines.Rest().empty() || shape_[0] == 0; ++shape_[0]) {
      scanner_ = Scanner(lines.TakeUntil("\r\n"));
      if (scanner_.Rest().empty()) FailInvalid("a number is missing");
      ParseList(1, "");
    }
    std::erase(shape_, 1);
    if (shape_.empty() && !scalar) shape_ = {1};
  }

  void ParseValue(size_t depth) {
    if (scanner_.Take("[")) return ParseList(depth, "]");
    if (scanner_.Take("(")) return ParseList(depth, ")");
    const std::string_view word = scanner_.TakeUntil(kItemEnds);
    if (word.empty()) FailInvalid("a number is missing before ", base::Quote(scanner_.Rest()));
    const std::optional<Number> number = ParseNumber(word);
    if (!number) FailInvalid(base::Quote(word), " is not a number");
    if (depth != shape_.size()) FailInvalid("it mixes numbers and lists");
    numbers_.Add(*number);
  }

  // An empty `closer` stands for the end of the line.
  void ParseList(size_t depth, std::string_view closer) {
    if (depth == base::kMaxRank) FailInvalid("its rank is over the limit of ", base::kMaxRank);
    if (depth == shape_.size()) {
      if (!numbers_.empty()) FailInvalid("it mixes numbers and lists");
      shape_.resize(depth + 1, -1);
    }
    int64_t count = 0;
    for (; closer.empty() ? !scanner_.Rest().empty() : !scanner_.Take(closer); ++count) {
      if (scanner_.Rest().empty()) FailInvalid("a closing ", closer, " is missing");
      ParseValue(depth + 1);
      scanner_.Take(",");
    }
    if (shape_[depth] >= 0 && shape_[depth] != count) {
      FailInvalid("its rows have different lengths, ", shape_[depth], " and ", count);
    }
    shape_[depth] = count;
  }

  Scanner scanner_;
  Shape shape_;
  PlainBuilder numbers_;
};

}  // namespace

std::optional<Number> ParseNumber(std::string_view word) {
  const std::optional<Number> number = ParseItem(word);
  if (!number || !std::holds_alternative<double>(*number)) return number;
  // Either mistake would otherwise pass as a float with another value.
  if (word.find_first_not_of("+-0123456789") == std::string_view::npos) {
    FailInvalid(word, " does not fit in int64; add .0 to make it a float");
  }
  if (std::isinf(std::get<double>(*number)) && word.find_first_of("iI") == std::string_view::npos) {
    FailInvalid(word, " does not fit in float64");
  }
  return number;
}

void PlainBuilder::Add(Number number) {
  kinds_[number.index()] = true;
  if (kinds_[0] && (kinds_[1] || kinds_[2])) FailInvalid("it mixes true or false with numbers");
  numbers_.push_back(number);
}

Plain PlainBuilder::ToPlain(Shape shape) const {
  if (kinds_[0]) return {std::move(shape), NumbersAs<bool>(numbers_)};
  if (kinds_[2]) return {std::move(shape), NumbersAs<double>(numbers_)};
  return {std::move(shape), NumbersAs<int64_t>(numbers_)};
}

bool LooksLikeLiteral(std::string_view text) {
  Scanner scanner(text);
  return OpensList(scanner.Rest()) || ParseItem(scanner.TakeUntil(kItemEnds));
}

Plain ParseLiteral(std::string_view text) { return LiteralParser(text).Parse(); }

std::vector<int64_t> ParseIntegers(std::string_view text) {
  if (Scanner(text).Rest().empty()) return {};
  Plain plain = InContext("cannot read " + base::Quote(text), [&] { return ParseLiteral(text); });
  auto* integers = std::get_if<std::vector<int64_t>>(&plain.values);
  if (integers == nullptr || plain.shape.size() > 1) {
    internal::FailInvalid(base::Quote(text), " is not a list of integers such as 2,3");
  }
  return std::move(*integers);
}

Attribute ParseAttribute(std::string name, std::string_view value) {
  if (const std::optional<Number> item = ParseItem(value)) {
    return std::visit([&](auto number) { return Attribute(std::move(name), number); }, *item);
  }
  if (value.empty() || LooksLikeLiteral(value)) return {std::move(name), ParseIntegers(value)};
  return {std::move(name), std::string(value)};
}

Attribute ParseAttribute(std::string_view setting) {
  const size_t equals = setting.find('=');
  if (equals == std::string_view::npos) {
    internal::FailInvalid("the attribute ", base::Quote(setting), " is not NAME=VALUE");
  }
  return ParseAttribute(std::string(setting.substr(0, equals)), setting.substr(equals + 1));
}

}  // namespace fanfold::cli
