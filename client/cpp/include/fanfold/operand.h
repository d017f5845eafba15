// What an op is given: operands and attributes. Both convert implicitly, so that a call reads
//   client.Run("sum", {x}, {{"axes", {0, -1}}, {"keepdims", true}});

#ifndef FANFOLD_OPERAND_H_
#define FANFOLD_OPERAND_H_

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "fanfold/tensor.h"

namespace fanfold {

// A tensor that the server keeps. As an operand only the name counts, so Resident{"w"} will do,
// and it means whatever that name holds when the request runs.
struct Resident {
  // A handle goes wherever a name does, as in client.Get(w).
  operator const std::string&() const { return name; }  // NOLINT(google-explicit-constructor)

  std::string name;
  DType dtype = DType::kFloat32;
  Shape shape = {};
  uint64_t version = 0;
};

// Numbers with no dtype of their own, row-major. They take the dtype of an op's other operands.
// If no operand has a dtype, they are float32, int64 or bool.
struct Plain {
  Shape shape;
  std::variant<std::vector<double>, std::vector<int64_t>, std::vector<bool>> values;
};

namespace internal {
template <typename T>
concept Number = std::is_arithmetic_v<T>;

template <Number T>
using Widened = std::conditional_t<std::same_as<T, bool>, bool,
                                   std::conditional_t<std::integral<T>, int64_t, double>>;
}  // namespace internal

// NOLINTBEGIN(google-explicit-constructor)

class Operand {
 public:
  Operand(Tensor tensor) : value_(std::move(tensor)) {}
  Operand(Resident resident) : value_(std::move(resident)) {}
  Operand(Plain plain) : value_(std::move(plain)) {}

  template <internal::Number T>
  Operand(T number) : value_(MakePlain({}, &number, &number + 1)) {}
  template <internal::Number T>
  Operand(const std::vector<T>& list)
      : value_(MakePlain({std::ssize(list)}, list.begin(), list.end())) {}
  template <internal::Number T>
  Operand(std::initializer_list<T> list) : Operand(std::vector<T>(list)) {}

  // The operand as a Tensor, Resident or Plain, or null if it is one of the others.
  template <typename Kind>
  const Kind* get_if() const {
    return std::get_if<Kind>(&value_);
  }

 private:
  template <typename Iterator>
  static Plain MakePlain(Shape shape, Iterator begin, Iterator end) {
    using Wide = internal::Widened<std::iter_value_t<Iterator>>;
    return {std::move(shape), std::vector<Wide>(begin, end)};
  }

  std::variant<Tensor, Resident, Plain> value_;
};

// NOLINTEND(google-explicit-constructor)

struct Attribute {
  template <internal::Number T>
  Attribute(std::string key, T number)
      : name(std::move(key)), value(static_cast<internal::Widened<T>>(number)) {}
  Attribute(std::string key, std::string text) : name(std::move(key)), value(std::move(text)) {}
  Attribute(std::string key, DType dtype)
      : name(std::move(key)), value(std::string(DTypeName(dtype))) {}
  Attribute(std::string key, std::vector<int64_t> list)
      : name(std::move(key)), value(std::move(list)) {}
  Attribute(std::string key, std::initializer_list<int64_t> list)
      : name(std::move(key)), value(std::vector<int64_t>(list)) {}

  std::string name;
  std::variant<int64_t, double, bool, std::string, std::vector<int64_t>> value;
};

using Attributes = std::vector<Attribute>;

}  // namespace fanfold

#endif  // FANFOLD_OPERAND_H_
