#include "kernels/ops/attributes.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace fanfold::kernels {
namespace {

enum class AttributeType : uint8_t { kList, kInteger, kNumber, kFlag, kText };

AttributeType TypeOfAttribute(std::string_view name) {
  const auto among = [&](std::initializer_list<std::string_view> names) {
    return std::find(names.begin(), names.end(), name) != names.end();
  };
  if (among({"shape", "axes", "perm", "multiples", "sizes", "starts", "stops", "steps"}))
    return AttributeType::kList;
  if (among({"axis", "depth", "num_segments", "num"})) return AttributeType::kInteger;
  if (among({"lr", "momentum", "beta1", "beta2", "epsilon", "weight_decay", "rate"}))
    return AttributeType::kNumber;
  if (among(
          {"keepdims", "transpose_a", "transpose_b", "nesterov", "exclusive", "reverse", "clamp"}))
    return AttributeType::kFlag;
  return AttributeType::kText;
}

std::optional<int64_t> AsInteger(const Attribute::Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return *integer;
  if (const auto* list = std::get_if<Shape>(&value); list != nullptr && list->size() == 1)
    return list->front();
  const auto* number = std::get_if<double>(&value);
  if (number == nullptr || *number != std::trunc(*number) || std::fabs(*number) > 0x1p53)
    return std::nullopt;
  return static_cast<int64_t>(*number);
}

}  // namespace

std::string_view AttributeName(std::span<const std::string_view> known, std::string_view given) {
  const std::string_view other = given == "axis" ? "axes" : (given == "axes" ? "axis" : given);
  return std::ranges::count(known, other) > 0 ? other : given;
}

absl::StatusOr<Attribute> NormalizeAttribute(const Attribute& attribute) {
  const auto& [name, value] = attribute;
  if (const auto* flag = std::get_if<bool>(&value); flag != nullptr && name == "approximate")
    return Attribute{name, std::string(*flag ? "tanh" : "none")};
  const std::optional<int64_t> integer = AsInteger(value);
  const auto must_be = [&](const char* what) {
    return base::Invalid("attribute ", attribute.name, " must be ", what);
  };
  switch (TypeOfAttribute(name)) {
    case AttributeType::kList:
      if (integer) return Attribute{name, Shape{*integer}};
      if (std::holds_alternative<Shape>(value)) return attribute;
      return must_be("a list of integers");
    case AttributeType::kInteger:
      if (integer) return Attribute{name, *integer};
      return must_be("an integer");
    case AttributeType::kNumber:
      if (IsSetting(attribute)) return attribute;
      return must_be("a number");
    case AttributeType::kFlag:
      if (std::holds_alternative<bool>(value)) return attribute;
      if (integer && *integer >= 0 && *integer <= 1) return Attribute{name, *integer == 1};
      return must_be("true or false");
    case AttributeType::kText:
      break;
  }
  if (const auto* text = std::get_if<std::string>(&value))
    return Attribute{name, absl::AsciiStrToLower(*text)};
  return must_be("text");
}

bool IsSetting(const Attribute& attribute) {
  return (std::holds_alternative<double>(attribute.value) ||
          std::holds_alternative<int64_t>(attribute.value)) &&
         TypeOfAttribute(attribute.name) == AttributeType::kNumber;
}

}  // namespace fanfold::kernels
