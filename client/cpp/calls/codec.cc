#include "client/cpp/calls/codec.h"

#include "base/shape.h"
#include "client/cpp/fail.h"

namespace fanfold::internal {

void WriteAttribute(const Attribute& attribute, v1::Attribute& out) {
  out.set_name(attribute.name);
  const auto* value = &attribute.value;
  if (const auto* integer = std::get_if<int64_t>(value)) out.set_integer(*integer);
  if (const auto* number = std::get_if<double>(value)) out.set_number(*number);
  if (const auto* flag = std::get_if<bool>(value)) out.set_flag(*flag);
  if (const auto* text = std::get_if<std::string>(value)) out.set_text(*text);
  if (const auto* list = std::get_if<Shape>(value)) {
    out.mutable_ints()->Add(list->begin(), list->end());
  }
}

void WriteHeader(const Tensor& tensor, v1::Tensor& out) {
  out.mutable_dtype()->assign(DTypeName(tensor.dtype()));
  out.mutable_shape()->Add(tensor.shape().begin(), tensor.shape().end());
}

void WriteRange(const AttachedRegion& region, std::span<const std::byte> bytes,
                v1::SharedRange& out) {
  out.set_region(region.token);
  out.set_offset(bytes.data() - region.memory->bytes().data());
  out.set_length(bytes.size());
}

Resident DecodeResident(const v1::TensorInfo& info) {
  return {info.name(), OrThrow(base::ParseDType(info.dtype())), ToVector(info.shape()),
          info.version()};
}

}  // namespace fanfold::internal
