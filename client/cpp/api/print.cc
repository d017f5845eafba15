#include "client/cpp/api/print.h"

#include <array>
#include <charconv>
#include <cmath>
#include <cstring>
#include <ostream>

#include "base/shape.h"
#include "base/status.h"

namespace fanfold::internal {
namespace {

constexpr int64_t kMostShownInFull = 1000;
constexpr int64_t kShownAtEachEnd = 3;

template <typename Float>
std::string FormatFloat(Float value) {
  if (!std::isfinite(value)) return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";
  const bool fixed = value == 0 || (std::abs(value) >= 1e-4F && std::abs(value) < 1e15F);
  std::array<char, 64> digits;
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), value, format).ptr);
  if (fixed && text.find('.') == std::string::npos) text += ".0";
  return text;
}

class Printer {
 public:
  Printer(const Tensor& tensor, bool json)
      : tensor_(tensor), json_(json), abridged_(!json && tensor.size() > kMostShownInFull) {}

  std::string Print() && {
    // An empty tensor's other axes can be too long to spell out.
    if (tensor_.size() == 0) return "[]";
    PrintAxis(0, 0);
    return std::move(text_);
  }

 private:
  // `index` counts the sub-arrays at this depth.
  void PrintAxis(size_t axis, int64_t index) {
    const Shape& shape = tensor_.shape();
    if (axis == shape.size()) return PrintElement(index);
    const std::string separator = json_                      ? ","
                                  : axis + 1 == shape.size() ? ", "
                                                             : ",\n" + std::string(axis + 1, ' ');
    text_ += '[';
    for (int64_t i = 0; i < shape[axis]; ++i) {
      if (i > 0) text_ += separator;
      if (abridged_ && i == kShownAtEachEnd && shape[axis] > 2 * kShownAtEachEnd) {
        text_ += "..." + separator;
        i = shape[axis] - kShownAtEachEnd;
      }
      PrintAxis(axis + 1, index * shape[axis] + i);
    }
    text_ += ']';
  }

  void PrintElement(int64_t index) {
    const std::string element = FormatElement(tensor_, index);
    const bool word = element.ends_with("nan") || element.ends_with("inf");
    text_ += json_ && word ? base::Cat("\"", element, "\"") : element;
  }

  const Tensor& tensor_;
  const bool json_;
  const bool abridged_;
  std::string text_;
};

}  // namespace

std::string FormatElement(const Tensor& tensor, int64_t index) {
  const DType dtype = tensor.dtype();
  const std::byte* element = &tensor.bytes()[index * ElementBytes(dtype)];
  if (dtype == DType::kInt64) {
    int64_t integer = 0;
    std::memcpy(&integer, element, sizeof(integer));
    return std::to_string(integer);
  }
  const double value = Tensor::Wrap(dtype, {}, element).ToDoubles()[0];
  if (dtype == DType::kBool) return value != 0 ? "true" : "false";
  if (IsInteger(dtype)) return std::to_string(static_cast<int64_t>(value));
  return dtype == DType::kFloat64 ? FormatFloat(value) : FormatFloat(static_cast<float>(value));
}

std::string TensorToJson(const Tensor& tensor) {
  if (!tensor) return "null";
  return base::Cat(R"({"dtype":")", DTypeName(tensor.dtype()), R"(","shape":)",
                   base::FormatShape(tensor.shape()), R"(,"values":)",
                   Printer(tensor, true).Print(), "}");
}

}  // namespace fanfold::internal

std::ostream& fanfold::operator<<(std::ostream& out, const Tensor& tensor) {
  if (!tensor) return out << "no tensor";
  return out << DTypeName(tensor.dtype()) << ' ' << base::FormatShape(tensor.shape()) << '\n'
             << internal::Printer(tensor, false).Print();
}
