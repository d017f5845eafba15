#include "client/load/workload.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "base/float16.h"
#include "base/shape.h"
#include "base/units.h"
#include "client/cpp/fail.h"

namespace fanfold::load {
namespace {

constexpr size_t kFewestCases = 2;
constexpr size_t kMostCases = 67;
constexpr size_t kBytesForCases = size_t{8} << 20;

template <typename T, typename Make>
void Generate(const Tensor& tensor, Make make) {
  std::generate_n(reinterpret_cast<T*>(tensor.bytes().data()), tensor.size(), make);
}

// Floats are odd multiples of 1/64 between -4 and 4. Integers are 1 to 3, so none is a zero
// divisor.
void FillRandomly(const Tensor& tensor, std::minstd_rand& random) {
  const auto real = [&] { return (static_cast<float>(random() % 256) - 127.5F) / 32; };
  const auto integer = [&] { return 1 + random() % 3; };
  switch (tensor.dtype()) {
    case DType::kFloat32:
      return Generate<float>(tensor, real);
    case DType::kFloat64:
      return Generate<double>(tensor, real);
    case DType::kFloat16:
      return Generate<base::Float16>(tensor, [&] { return base::Float16::From(real()); });
    case DType::kBFloat16:
      return Generate<base::BFloat16>(tensor, [&] { return base::BFloat16::From(real()); });
    case DType::kInt8:
    case DType::kUInt8:
      return Generate<uint8_t>(tensor, integer);
    case DType::kInt32:
      return Generate<int32_t>(tensor, integer);
    case DType::kInt64:
      return Generate<int64_t>(tensor, integer);
    case DType::kBool:
      return Generate<bool>(tensor, [&] { return random() % 2 == 0; });
  }
}

bool SameLayout(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() && a.size() == b.size();
}

bool SameBits(const Tensor& a, const Tensor& b) {
  if (!SameLayout(a, b)) return false;
  return a.size() == 0 || std::memcmp(a.bytes().data(), b.bytes().data(), a.bytes().size()) == 0;
}

// Info asks the first target, which may be down while the others serve.
int64_t MemoryLimit(Client& client) {
  try {
    return client.Info().limits.memory_limit_bytes;
  } catch (const Error& error) {
    if (error.code() != Code::kUnavailable) throw;
    return INT64_MAX;
  }
}

}  // namespace

Workload::Workload(WorkloadSpec spec, Client& client, bool shared_buffers)
    : spec_(std::move(spec)), client_(client) {
  if (spec_.program != nullptr) {
    AddSavedCase(shared_buffers);
    return;
  }
  for (const auto& [dtype, shape] : spec_.inputs) {
    bytes_ += internal::OrThrow(base::CheckedByteCount(dtype, shape));
  }
  if (const int64_t limit = MemoryLimit(client); bytes_ > limit) {
    internal::Fail(Code::kResourceExhausted, "the inputs take ", base::FormatBytes(bytes_),
                   ", and the server's --memory-limit is ", base::FormatBytes(limit));
  }
  std::minstd_rand random;
  while (cases_.size() < std::clamp(kBytesForCases / (bytes_ + 1), kFewestCases, kMostCases)) {
    Case& added = cases_.emplace_back();
    for (const auto& [dtype, shape] : spec_.inputs) {
      added.inputs.push_back(shared_buffers ? client.SharedEmpty(dtype, shape)
                                            : Tensor::Empty(dtype, shape));
      FillRandomly(added.inputs.back(), random);
    }
    if (spec_.reference != nullptr) {
      added.answer = spec_.reference(added.inputs);
    } else {
      for (const Tensor& output : Submit(cases_.size() - 1, {}).Get().outputs) {
        added.answer.push_back(output.Clone());
      }
    }
    if (cases_.size() > 1) continue;
    for (const Tensor& output : added.answer) bytes_ += output.bytes().size();
  }
}

void Workload::AddSavedCase(bool shared_buffers) {
  for (auto& [name, input] : spec_.saved_inputs) {
    const auto* tensor = input.get_if<Tensor>();
    if (tensor == nullptr) continue;
    bytes_ += tensor->bytes().size();
    if (!shared_buffers) continue;
    const Tensor shared = client_.SharedEmpty(tensor->dtype(), tensor->shape());
    std::ranges::copy(tensor->bytes(), shared.bytes().data());
    input = shared;
  }
  const Result first = Submit(0, {}).Get();
  updates_ = !first.updated.empty();
  Case& added = cases_.emplace_back();
  for (const Tensor& output : first.outputs) {
    added.answer.push_back(output.Clone());
    bytes_ += output.bytes().size();
  }
}

Future Workload::Submit(size_t number, const CallOptions& options) const {
  if (spec_.program != nullptr) return client_.Submit(*spec_.program, spec_.saved_inputs, options);
  const std::vector<Tensor>& inputs = cases_[number % cases_.size()].inputs;
  std::vector<Operand> operands(inputs.begin(), inputs.end());
  if (!spec_.grad) return client_.Submit(spec_.op, std::move(operands), spec_.attributes, options);
  std::optional<Operand> upstream;
  if (spec_.reference != nullptr) {
    upstream = std::move(operands.back());
    operands.pop_back();
  }
  return client_.SubmitGrad(spec_.op, std::move(operands), std::move(upstream), spec_.attributes,
                            options);
}

bool Workload::IsRight(size_t number, const Result& result) const {
  return std::ranges::equal(result.outputs, cases_[number % cases_.size()].answer,
                            updates_ ? SameLayout : SameBits);
}

}  // namespace fanfold::load
