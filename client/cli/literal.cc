#include "client/cli/literal.h"

#include <array>
#include <cmath>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/shape.h"
#include "client/cli/scanner.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

constexpr std::string_view kItemEnds = ",[]() \t\r\n";

using Item = std::variant<bool, int64_t, double>;

std::optional<Item> ParseItem(std::string_view text) {
  const std::string word = absl::AsciiStrToLower(std::string(text));
  if (word == "true" || word == "false") return word == "true";
  if (int64_t integer = 0; absl::SimpleAtoi(word, &integer)) return integer;
  if (double number = 0; absl::SimpleAtod(word, &number)) return number;
  return std::nullopt;
}

bool OpensList(std::string_view text) { return text.find_first_of("[(") == 0; }

class LiteralParser {
 public:
  explicit LiteralParser(std::string_view text) : text_(text), scanner_(text) {}

  Plain Parse() {
    const std::string_view start = scanner_.Rest();
    Scanner probe(start);
    probe.TakeUntil(kItemEnds);
    if (OpensList(start) || probe.Rest().empty()) {
      ParseValue(0);
    } else {
      ParseList(0, "");
    }
    if (!scanner_.Rest().empty()) Refuse("unexpected ", base::Quote(scanner_.Rest()));
    if (kinds_[0] && (kinds_[1] || kinds_[2])) Refuse("it mixes true or false with numbers");
    if (kinds_[0]) return {shape_, ItemsAs<bool>()};
    if (kinds_[2]) return {shape_, ItemsAs<double>()};
    return {shape_, ItemsAs<int64_t>()};
  }

 private:
  void ParseValue(size_t depth) {
    if (scanner_.Take("[")) return ParseList(depth, "]");
    if (scanner_.Take("(")) return ParseList(depth, ")");
    const std::string_view word = scanner_.TakeUntil(kItemEnds);
    if (word.empty()) Refuse("a number is missing before ", base::Quote(scanner_.Rest()));
    const std::optional<Item> item = ParseItem(word);
    if (!item) Refuse(base::Quote(word), " is not a number");
    if (const auto* number = std::get_if<double>(&*item)) RequireInRange(word, *number);
    if (depth != shape_.size()) Refuse("it mixes numbers and lists");
    kinds_[item->index()] = true;
    items_.push_back(*item);
  }

  // Either mistake would otherwise pass as a float with another value.
  void RequireInRange(std::string_view word, double number) const {
    if (word.find_first_not_of("+-0123456789") == std::string_view::npos) {
      Refuse(word, " does not fit in int64; add .0 to make it a float");
    }
    if (std::isinf(number) && word.find_first_of("iI") == std::string_view::npos) {
      Refuse(word, " does not fit in float64");
    }
  }

  // An empty `closer` stands for the end of the text.
  void ParseList(size_t depth, std::string_view closer) {
    if (depth == base::kMaxRank) Refuse("its rank is over the limit of ", base::kMaxRank);
    if (depth == shape_.size()) {
      if (!items_.empty()) Refuse("it mixes numbers and lists");
      shape_.push_back(-1);
    }
    int64_t count = 0;
    for (; closer.empty() ? !scanner_.Rest().empty() : !scanner_.Take(closer); ++count) {
      if (scanner_.Rest().empty()) Refuse("a closing ", closer, " is missing");
      ParseValue(depth + 1);
      scanner_.Take(",");
    }
    if (shape_[depth] >= 0 && shape_[depth] != count) {
      Refuse("its rows have different lengths, ", shape_[depth], " and ", count);
    }
    shape_[depth] = count;
  }

  template <typename T>
  std::vector<T> ItemsAs() const {
    std::vector<T> values;
    for (const Item& item : items_) {
      values.push_back(std::visit([](auto value) { return static_cast<T>(value); }, item));
    }
    return values;
  }

  template <typename... Pieces>
  [[noreturn]] void Refuse(const Pieces&... pieces) const {
    internal::FailInvalid("cannot read ", base::Quote(text_), ": ", pieces...);
  }

  const std::string_view text_;
  Scanner scanner_;
  Shape shape_;
  std::vector<Item> items_;
  // Which alternatives of Item have been seen.
  std::array<bool, std::variant_size_v<Item>> kinds_ = {};
};

}  // namespace

bool LooksLikeLiteral(std::string_view text) {
  Scanner scanner(text);
  return OpensList(scanner.Rest()) || ParseItem(scanner.TakeUntil(kItemEnds));
}

Plain ParseLiteral(std::string_view text) { return LiteralParser(text).Parse(); }

std::vector<int64_t> ParseIntegers(std::string_view text) {
  if (Scanner(text).Rest().empty()) return {};
  Plain plain = ParseLiteral(text);
  auto* integers = std::get_if<std::vector<int64_t>>(&plain.values);
  if (integers == nullptr || plain.shape.size() > 1) {
    internal::FailInvalid(base::Quote(text), " is not a list of integers such as 2,3");
  }
  return std::move(*integers);
}

Attribute ParseAttribute(std::string name, std::string_view value) {
  if (const std::optional<Item> item = ParseItem(value)) {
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
