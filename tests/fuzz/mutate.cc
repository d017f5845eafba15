#include "tests/fuzz/mutate.h"

#include <google/protobuf/text_format.h>

#include <cmath>

#include "kernels/ops/op.h"
#include "tests/fuzz/programs.h"

namespace fanfold::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

struct Parts {
  explicit Parts(Message& root) { Collect(root); }

  void Collect(Message& message) {
    messages.push_back(&message);
    const auto& access = *message.GetReflection();
    std::vector<const FieldDescriptor*> fields;
    access.ListFields(message, &fields);
    for (const FieldDescriptor* field : fields) {
      const bool list = field->is_repeated();
      for (int i = 0; i < (list ? access.FieldSize(message, field) : 1); ++i) {
        if (field->message_type() != nullptr) {
          Collect(list ? *access.MutableRepeatedMessage(&message, field, i)
                       : *access.MutableMessage(&message, field));
        } else if (field->type() == FieldDescriptor::TYPE_STRING) {
          words.push_back(list ? access.GetRepeatedString(message, field, i)
                               : access.GetString(message, field));
        }
      }
    }
  }

  std::vector<Message*> messages;
  std::vector<std::string> words = {""};
};

std::string PickWord(const FieldDescriptor& field, const Parts& parts, Dice& dice) {
  if (dice.OneIn(16)) {
    std::string word = dice.OneIn(8) ? std::string(1024, 'x') : dice.From(parts.words);
    dice.Scramble(word);
    return word;
  }
  const kernels::Op& op = kernels::AllOps()[dice.Below(kernels::AllOps().size())];
  const std::string& name = field.name();
  const std::string& owner = field.containing_type()->name();
  if (name == "region") return std::string(kRegionToken);
  if (name == "op" && owner == "Node") return std::string(op.name);
  if (name == "op") return dice.From({"sum", "mean", "min", "max"});
  if (name == "optimizer") return dice.From({"apply_sgd", "apply_adam"});
  if (name == "name" && owner == "Attribute" && !op.attributes.empty())
    return std::string(dice.From(op.attributes));
  if (name == "text" && dice.OneIn(3)) return dice.From({"relu6", "tanh", "none", "tensorflow"});
  if ((name == "dtype" || name == "text") && !dice.OneIn(8))
    return std::string(DTypeName(dice.From(kAllDTypes)));
  return dice.From(parts.words);
}

double PickNumber(Dice& dice) {
  return dice.OneIn(2) ? static_cast<double>(dice.Integer())
                       : dice.From<double>({0.5, -0.0, 1e-310, 1e-40, 1e300, INFINITY, NAN});
}

// Sets a field that is not a list, or appends to one that is.
void AddValue(Message& message, const FieldDescriptor* field, const Parts& parts, Parts& donor,
              Dice& dice) {
  using google::protobuf::Reflection;
  const Reflection& access = *message.GetReflection();
  const bool list = field->is_repeated();
  const auto put = [&](auto add, auto set, auto value) {
    (access.*(list ? add : set))(&message, field, value);
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return put(&Reflection::AddInt32, &Reflection::SetInt32, dice.Integer());
    case FieldDescriptor::CPPTYPE_INT64:
      return put(&Reflection::AddInt64, &Reflection::SetInt64, dice.Integer());
    case FieldDescriptor::CPPTYPE_UINT32:
      return put(&Reflection::AddUInt32, &Reflection::SetUInt32, dice.Integer());
    case FieldDescriptor::CPPTYPE_UINT64:
      return put(&Reflection::AddUInt64, &Reflection::SetUInt64, dice.Integer());
    case FieldDescriptor::CPPTYPE_FLOAT:
      return put(&Reflection::AddFloat, &Reflection::SetFloat, PickNumber(dice));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return put(&Reflection::AddDouble, &Reflection::SetDouble, PickNumber(dice));
    case FieldDescriptor::CPPTYPE_BOOL:
      return put(&Reflection::AddBool, &Reflection::SetBool, dice.OneIn(2));
    case FieldDescriptor::CPPTYPE_ENUM:
      return put(&Reflection::AddEnumValue, &Reflection::SetEnumValue,
                 dice.Below(field->enum_type()->value_count() + 1));
    case FieldDescriptor::CPPTYPE_STRING:
      return put(&Reflection::AddString, &Reflection::SetString, PickWord(*field, parts, dice));
    case FieldDescriptor::CPPTYPE_MESSAGE:
      break;
  }
  std::vector<Message*> alike = donor.messages;
  std::erase_if(alike,
                [&](Message* part) { return part->GetDescriptor() != field->message_type(); });
  Message& added =
      list ? *access.AddMessage(&message, field) : *access.MutableMessage(&message, field);
  if (!alike.empty()) added.CopyFrom(*dice.From(alike));
}

void MutateField(Message& message, const Parts& parts, Parts& donor, Dice& dice) {
  const auto& access = *message.GetReflection();
  const auto& type = *message.GetDescriptor();
  std::vector<const FieldDescriptor*> set;
  access.ListFields(message, &set);
  if (type.field_count() == 0) return;
  const FieldDescriptor* field =
      set.empty() || dice.OneIn(3) ? type.field(dice.Below(type.field_count())) : dice.From(set);
  if (dice.OneIn(16)) return access.ClearField(&message, field);
  if (!field->is_repeated()) return AddValue(message, field, parts, donor, dice);

  // An insertion, a removal, or both, which is a replacement.
  const int size = access.FieldSize(message, field);
  const int at = dice.Below(size + 1);
  const int choice = at == size ? 0 : dice.Below(4);
  if (choice > 0) {
    for (int i = at; i + 1 < size; ++i) access.SwapElements(&message, field, i, i + 1);
    access.RemoveLast(&message, field);
  }
  if (choice == 1) return;
  AddValue(message, field, parts, donor, dice);
  for (int i = access.FieldSize(message, field) - 1; i > at; --i)
    access.SwapElements(&message, field, i, i - 1);
}

// Gives a tensor as many elements as its shape has, if that is few.
void FitElements(v1::Tensor& tensor) {
  const auto count = base::CheckedElementCount({tensor.shape().data(), tensor.shape().size() + 0U});
  const auto dtype = base::ParseDType(tensor.dtype());
  if (!count.ok()) return;
  const int64_t bytes = *count * ElementBytes(dtype.value_or(DType::kInt64));
  if (tensor.has_shared()) tensor.mutable_shared()->set_length(bytes);
  if (*count > 64) return;
  if (tensor.has_raw()) tensor.mutable_raw()->resize(bytes, 1);
  const auto size =
      static_cast<int>(tensor.source_case() == v1::Tensor::SOURCE_NOT_SET ? *count : 0);
  if (!tensor.bools().empty()) tensor.mutable_bools()->Resize(size, true);
  if (!tensor.floats().empty()) tensor.mutable_floats()->Resize(size, 0.5);
  tensor.mutable_ints()->Resize(tensor.bools().empty() && tensor.floats().empty() ? size : 0, 1);
}

// Changes what must agree between tensors in all of them at once.
// NOLINTNEXTLINE(performance-unnecessary-value-param): the model is among those that change.
void MutateAlike(const v1::Tensor model, const Parts& parts, Dice& dice) {
  const std::string dtype(DTypeName(dice.From(kAllDTypes)));
  const int64_t from = model.shape().empty() || dice.OneIn(3) ? -1 : dice.From(model.shape());
  const int64_t to = dice.Integer();
  for (Message* part : parts.messages) {
    if (auto* attribute = dynamic_cast<v1::Attribute*>(part))
      std::ranges::replace(*attribute->mutable_ints(), from, to);
    auto* tensor = dynamic_cast<v1::Tensor*>(part);
    if (tensor == nullptr) continue;
    if (from < 0 && tensor->dtype() == model.dtype()) tensor->set_dtype(dtype);
    std::ranges::replace(*tensor->mutable_shape(), from, to);
    FitElements(*tensor);
  }
}

}  // namespace

void MutateMessage(Message& message, Message& other, Dice& dice) {
  const google::protobuf::LogSilencer silence;
  if (other.ByteSizeLong() == 0) other.CopyFrom(message);
  const Parts parts(message);
  Parts donor(other);
  Message& part = *dice.From(parts.messages);
  auto* request = dynamic_cast<v1::RunRequest*>(&part);
  auto* tensor = dynamic_cast<v1::Tensor*>(&part);
  if (request != nullptr && !dice.OneIn(4)) return AddNode(*request, dice);
  if (tensor != nullptr && dice.OneIn(3)) return MutateAlike(*tensor, parts, dice);
  MutateField(part, parts, donor, dice);
  if (tensor != nullptr && !dice.OneIn(8)) FitElements(*tensor);
}

std::string ToText(const Message& message) {
  google::protobuf::TextFormat::Printer printer;
  printer.SetUseShortRepeatedPrimitives(true);
  std::string text;
  printer.PrintToString(message, &text);
  return text;
}

bool FromText(std::string_view text, Message& message) {
  const google::protobuf::LogSilencer silence;
  return google::protobuf::TextFormat::ParseFromString(std::string(text), &message);
}

}  // namespace fanfold::fuzz
