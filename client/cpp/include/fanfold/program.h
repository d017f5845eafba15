// Building a graph of ops that the server runs as one request.
//
//   Program p;
//   Value x = p.Input("x"), b = p.Input("b");
//   Value loss = p.Op("mean", {p.Op("square", {p.Op("tanh", {x + b})})});
//   p.Output("loss", loss);
//   p.Output("db", p.Grad(loss, {b})[0]);

#ifndef FANFOLD_PROGRAM_H_
#define FANFOLD_PROGRAM_H_

#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "fanfold/operand.h"

namespace fanfold {

namespace internal {
struct Graph;
class ProgramState;
}  // namespace internal

// An input of a Program, or a result of one of its nodes.
class Value {
 public:
  // What the server calls it in messages and plans: an input's name, or such as "tanh:3". The text
  // lasts as long as the program.
  const std::string& name() const { return *name_; }

 private:
  friend class internal::ProgramState;
  Value(std::shared_ptr<internal::ProgramState> program, const std::string* name)
      : program_(std::move(program)), name_(name) {}

  std::shared_ptr<internal::ProgramState> program_;
  const std::string* name_;
};

// An operand of a node: a Value, or any Operand, which is then sent with each run.
class Argument {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Argument(Value value) : value_(std::move(value)) {}
  template <std::convertible_to<Operand> T>
  Argument(T constant) : value_(Operand(std::move(constant))) {}
  template <internal::Number T>
  Argument(std::initializer_list<T> list) : value_(Operand(list)) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend class internal::ProgramState;
  std::variant<Value, Operand> value_;
};

// Each adds a node to the program of its operands, at least one of which must be a Value.
Value operator+(const Argument& a, const Argument& b);
Value operator-(const Argument& a, const Argument& b);
Value operator*(const Argument& a, const Argument& b);
Value operator/(const Argument& a, const Argument& b);
Value operator-(const Value& a);

// Ops, attributes and shapes are checked by the server, when the program runs. Any number of
// threads may run a program at once, but none while another changes it. A change does not affect
// runs that were submitted before it.
class Program {
 public:
  Program();
  Program(Program&&) = default;
  Program& operator=(Program&&) = default;

  // A value that each run must give.
  Value Input(const std::string& name);

  // Adds a node. Op is for ops with one result, and MultiOp for any.
  Value Op(std::string op, const std::vector<Argument>& operands, Attributes attributes = {});
  std::vector<Value> MultiOp(std::string op, const std::vector<Argument>& operands,
                             Attributes attributes = {});

  // The gradient of `y` with respect to each of `xs`. `upstream` broadcasts to y's shape, and is
  // ones by default.
  std::vector<Value> Grad(const Value& y, const std::vector<Value>& xs,
                          const std::optional<Argument>& upstream = std::nullopt);

  // Makes `value` the next result of each run.
  void Output(const std::string& name, const Value& value);

  // Sets an attribute of the node that gave `value`. The server does not compile the program again
  // for a new optimizer setting, so this is how to follow a learning-rate schedule.
  void SetAttribute(const Value& value, Attribute attribute);

 private:
  friend class internal::ProgramState;
  std::shared_ptr<internal::ProgramState> state_;
};

}  // namespace fanfold

#endif  // FANFOLD_PROGRAM_H_
