// What tells cached plans apart. The program's part is separate, so that it can be made once for a
// program that runs many times.

#ifndef FANFOLD_KERNELS_COMPILER_PLAN_KEY_H_
#define FANFOLD_KERNELS_COMPILER_PLAN_KEY_H_

#include <span>
#include <string_view>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "kernels/core/plan.h"
#include "kernels/core/program.h"

namespace fanfold::kernels {

// Every list and string is preceded by its length, so different requests never write the same key.
class KeyWriter {
 public:
  std::string_view bytes() const { return {buffer_.data(), size_}; }

 protected:
  template <typename T>
  void Append(const T& item);
  void Append(const Node& node);
  void Append(const Attribute& attribute);
  void Append(const Input& input);

 private:
  static constexpr size_t kInlineBytes = 128;

  void AppendBytes(const void* bytes, size_t count);
  void Grow(size_t size);

  absl::InlinedVector<char, kInlineBytes> buffer_ =
      absl::InlinedVector<char, kInlineBytes>(kInlineBytes);
  size_t size_ = 0;
};

// A program, without the values of its settings.
class ProgramKey : public KeyWriter {
 public:
  explicit ProgramKey(const Program& program);

  size_t hash() const { return hash_; }

 private:
  size_t hash_;
};

// The names, dtypes and shapes of a run's inputs.
class InputsKey : public KeyWriter {
 public:
  explicit InputsKey(std::span<const Input> inputs);

  // Appends the values that the plan assumed. Returns whether there were any.
  bool AddAssumptions(const Plan& plan, std::span<const Input> inputs);
};

// A view of both parts.
struct PlanKey {
  static PlanKey Of(const ProgramKey& program, const InputsKey& inputs) {
    return {program.bytes(), program.hash(), inputs.bytes()};
  }

  bool operator==(const PlanKey&) const = default;

  template <typename State>
  friend State AbslHashValue(State state, const PlanKey& key) {
    return State::combine(std::move(state), key.program_hash, key.inputs);
  }

  std::string_view program;
  size_t program_hash;
  std::string_view inputs;
};

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_PLAN_KEY_H_
