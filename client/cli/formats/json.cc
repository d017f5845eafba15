#include "client/cli/formats/json.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/shape.h"
#include "client/cli/values/convert.h"
#include "client/cpp/api/print.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

using nlohmann::json;

bool IsInt64(const json& value) {
  return value.is_number_integer() && (!value.is_number_unsigned() || value.get<int64_t>() >= 0);
}

void AppendElement(const json& value, std::vector<int64_t>& out) {
  if (!value.is_boolean() && !IsInt64(value)) {
    internal::FailInvalid("its value number ", out.size(), " is not an integer that int64 holds");
  }
  out.push_back(value.is_boolean() ? int64_t{value.get<bool>()} : value.get<int64_t>());
}

void AppendElement(const json& value, std::vector<double>& out) {
  if (value.is_number()) return out.push_back(value.get<double>());
  const std::string word = value.is_string() ? value.get<std::string>() : "";
  if (word != "nan" && word != "inf" && word != "-inf") {
    internal::FailInvalid("its value number ", out.size(), " is not a number");
  }
  out.push_back(word == "nan" ? NAN : word == "inf" ? INFINITY : -INFINITY);
}

// Memory grows with the values that are there, and not with the shape that is claimed.
template <typename T>
void AppendValues(const json& values, const Shape& shape, size_t axis, std::vector<T>& out) {
  if (axis == shape.size()) return AppendElement(values, out);
  if (!values.is_array() || values.size() != shape[axis]) {
    internal::FailInvalid("its values do not have the shape ", base::FormatShape(shape));
  }
  for (const json& value : values) AppendValues(value, shape, axis + 1, out);
}

Tensor TensorFromJson(const json& object) {
  const auto has = [&](const char* key) { return object.contains(key); };
  if (!has("dtype") || !has("shape") || !has("values") || !object["dtype"].is_string() ||
      !object["shape"].is_array()) {
    internal::FailInvalid(R"(a tensor in JSON is a list, or has "dtype", "shape" and "values")");
  }
  const DType dtype = internal::OrThrow(base::ParseDType(object["dtype"].get<std::string>()));
  Plain plain;
  for (const json& size : object["shape"]) {
    if (!IsInt64(size)) internal::FailInvalid("its shape is not a list of integers");
    plain.shape.push_back(size.get<int64_t>());
  }
  const bool empty = internal::OrThrow(base::CheckedElementCount(plain.shape)) == 0;
  const json& values = object["values"];
  if (empty && values.is_array() && values.empty()) return Tensor::Empty(dtype, plain.shape);
  if (IsFloat(dtype)) {
    AppendValues(values, plain.shape, 0, plain.values.emplace<std::vector<double>>());
  } else {
    AppendValues(values, plain.shape, 0, plain.values.emplace<std::vector<int64_t>>());
  }
  return Convert(plain, dtype);
}

}  // namespace

FileContents ReadJson(std::string_view text) {
  std::shared_ptr<const json> document;
  try {
    document = std::make_shared<const json>(json::parse(text));
  } catch (const json::exception& error) {
    internal::FailInvalid("it is not valid JSON: ", base::Quote(error.what()));
  }
  FileContents contents;
  const auto add = [&](size_t position, const json& object) {
    contents.entries.push_back(
        {std::to_string(position), [document, &object] { return TensorFromJson(object); }});
  };
  const auto outputs = document->find("outputs");
  if (outputs == document->end() || !outputs->is_array()) {
    add(0, *document);
    return contents;
  }
  for (size_t i = 0; i < outputs->size(); ++i) {
    if (!(*outputs)[i].is_null()) add(i, (*outputs)[i]);
  }
  return contents;
}

std::vector<Bytes> WriteJson(const std::vector<NamedTensor>& tensors) {
  std::string text = R"({"outputs":[)";
  for (const NamedTensor& each : tensors) {
    absl::StrAppend(&text, &each == tensors.data() ? "" : ",", internal::TensorToJson(each.tensor));
  }
  text += "]}\n";
  return {Bytes::Of(std::move(text))};
}

}  // namespace fanfold::cli
