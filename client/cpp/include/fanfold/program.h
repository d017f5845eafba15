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

class Argument;
class Value;

namespace internal {
struct Graph;
class ProgramState;

// Where the user's code added a node, for that node's errors. As a default argument, Here() gives
// the line of the call.
struct SourceLine {
  static SourceLine Here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }

  const char* file = nullptr;
  int line = 0;
};

Value ApplyOperator(const char* op, const Argument& a, const Argument& b);
}  // namespace internal

// An input of a Program, or a result of one of its nodes.
class Value {
 public:
  // What the server calls it in messages and plans: an input's name, or such as "tanh:3". The text
  // lasts as long as the program.
  const std::string& name() const { return *name_; }

  // Each adds a node that gives a bool mask, as in x > 0.
  friend Value operator<(const Argument& a, const Argument& b) {
    return internal::ApplyOperator("less", a, b);
  }
  friend Value operator<=(const Argument& a, const Argument& b) {
    return internal::ApplyOperator("less_equal", a, b);
  }
  friend Value operator>(const Argument& a, const Argument& b) {
    return internal::ApplyOperator("greater", a, b);
  }
  friend Value operator>=(const Argument& a, const Argument& b) {
    return internal::ApplyOperator("greater_equal", a, b);
  }
  friend Value operator==(const Argument& a, const Argument& b) {
    return internal::ApplyOperator("equal", a, b);
  }
  friend Value operator!=(const Argument& a, const Argument& b) {
    return internal::ApplyOperator("not_equal", a, b);
  }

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
  Argument(Value value, internal::SourceLine source = internal::SourceLine::Here())
      : value_(std::move(value)), source_(source) {}
  template <std::convertible_to<Operand> T>
  Argument(T constant, internal::SourceLine source = internal::SourceLine::Here())
      : value_(Operand(std::move(constant))), source_(source) {}
  template <internal::Number T>
  Argument(std::initializer_list<T> list,
           internal::SourceLine source = internal::SourceLine::Here())
      : value_(Operand(list)), source_(source) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend class internal::ProgramState;
  std::variant<Value, Operand> value_;
  internal::SourceLine source_;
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
                          const std::optional<Argument>& upstream = std::nullopt,
                          internal::SourceLine source = internal::SourceLine::Here());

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
