#include "kernels/compiler/plan_key.h"

#include <cstring>

#include "absl/hash/hash.h"
#include "kernels/ops/attributes.h"
#include "kernels/ops/trace.h"

namespace fanfold::kernels {

// Every request writes a key, in dozens of small pieces. Unlike std::string's append, this is
// inlined.
[[gnu::always_inline]] inline void KeyWriter::AppendBytes(const void* bytes, size_t count) {
  if (size_ + count > buffer_.size()) Grow(size_ + count);
  std::memcpy(buffer_.data() + size_, bytes, count);
  size_ += count;
}

[[gnu::noinline]] void KeyWriter::Grow(size_t size) { buffer_.resize(2 * size); }

template <typename T>
void KeyWriter::Append(const T& item) {
  if constexpr (std::is_scalar_v<T>) {
    AppendBytes(&item, sizeof(item));
  } else {
    Append(static_cast<uint32_t>(item.size()));
    if constexpr (std::is_convertible_v<T, std::string_view>) {
      AppendBytes(item.data(), item.size());
    } else {
      for (const auto& element : item) Append(element);
    }
  }
}

void KeyWriter::Append(const Node& node) {
  Append(node.op);
  Append(node.inputs);
  Append(node.outputs);
  Append(node.attributes);
}

void KeyWriter::Append(const Attribute& attribute) {
  Append(attribute.name);
  Append(static_cast<int8_t>(IsSetting(attribute) ? -1 : attribute.value.index()));
  if (!IsSetting(attribute)) std::visit([&](const auto& value) { Append(value); }, attribute.value);
}

void KeyWriter::Append(const Input& input) {
  Append(input.name);
  Append(input.kind);
  Append(input.tensor.dtype);
  Append(input.tensor.shape);
  Append(input.resident_name);
}

ProgramKey::ProgramKey(const Program& program) {
  Append(program.nodes);
  Append(program.outputs);
  hash_ = absl::HashOf(bytes());
}

InputsKey::InputsKey(std::span<const Input> inputs) { Append(inputs); }

bool InputsKey::AddAssumptions(const Plan& plan, std::span<const Input> inputs) {
  for (int input : plan.folded_inputs) {
    const Tensor& tensor = inputs[input].tensor;
    Append(tensor.data ? std::string_view(reinterpret_cast<const char*>(tensor.data.get()),
                                          tensor.byte_count())
                       : "");
  }
  for (int input : plan.zero_tested_inputs) Append(IsPlainZero(inputs[input].tensor));
  return !plan.folded_inputs.empty() || !plan.zero_tested_inputs.empty();
}

}  // namespace fanfold::kernels
