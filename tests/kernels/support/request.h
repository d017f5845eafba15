// Writing programs, and running them so that a stray or missing write shows.

#ifndef FANFOLD_TESTS_KERNELS_SUPPORT_REQUEST_H_
#define FANFOLD_TESTS_KERNELS_SUPPORT_REQUEST_H_

#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/core/device.h"
#include "kernels/core/program.h"
#include "tests/kernels/support/array.h"

namespace fanfold::kernels::test {

using Attributes = std::vector<Attribute>;
using Name = std::string;
using Names = std::vector<Name>;

Attribute DTypeAttribute(DType dtype);

// Inputs are named i0, i1, ... and nodes n0, n1, ...
struct Request {
  Name Given(const Array& array, Input::Kind kind = Input::Kind::kTensor);
  Name Resident(const Array& array) { return Given(array, Input::Kind::kResident); }

  // A float64, int64 or bool array that takes its dtype from where it is used.
  Name Plain(const Array& array) { return Given(array, Input::Kind::kPlain); }

  // An input with no elements, for a program that is only compiled.
  Name Declared(const Shape& shape, DType dtype = kF32, Input::Kind kind = Input::Kind::kTensor);

  Name Op(const std::string& op, const Names& operands, Attributes attributes = {});
  Names OpWithResults(int results, const std::string& op, const Names& operands,
                      Attributes attributes = {});
  Names Grad(const Name& y, const Names& xs, const Name& upstream = "");
  Request& Output(const Names& names);

  Program program;
  std::vector<Input> inputs;
};

std::ostream& operator<<(std::ostream& out, const Request& request);

struct RunOptions {
  bool optimize = true;
  int threads = 2;

  // Every input and result starts this many elements past a cache line.
  int misalignment = 1;

  // Instead, each ends where an unreadable page begins.
  bool before_guard_page = false;

  // Results take the memory of inputs wherever the plan allows it.
  bool in_place = false;

  // No result is placed, so that an output may be an input's memory. Inputs are read-only.
  bool share_inputs = false;

  // The run is the last of a submitted batch of this many, if not 1. The others have zeroed inputs.
  int batch = 1;

  // If not the device under test.
  std::shared_ptr<Device> device;
};

struct Outcome {
  bool operator==(const Outcome&) const = default;
  const Array& operator[](size_t i) const { return outputs.at(i).value(); }

  std::vector<std::optional<Array>> outputs;  // Nothing for an absent gradient.
  std::map<Name, Array> updates;
};

std::ostream& operator<<(std::ostream& out, const Outcome& outcome);

// Results and workspace start poisoned. Throws if a kernel wrote outside them, or if an input that
// lent no memory has changed.
absl::StatusOr<Outcome> TryRun(const Request& request, const RunOptions& options = {});

// These throw where the request fails.
Outcome Execute(const Request& request, const RunOptions& options = {});
std::shared_ptr<const Executable> Prepare(const Request& request);

// The status as text, such as "INVALID_ARGUMENT: ..." or "OK".
std::string StatusOf(const Request& request, const RunOptions& options = {});

// A program of one op on tensors; its result; and its gradient for each operand.
Request OneOp(const std::string& op, const Arrays& operands, Attributes attributes = {});
Array Eval(const std::string& op, const Arrays& operands, Attributes attributes = {});
Outcome EvalGrad(const std::string& op, const Arrays& operands, const Array& upstream,
                 Attributes attributes = {});

template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

}  // namespace fanfold::kernels::test

#endif  // FANFOLD_TESTS_KERNELS_SUPPORT_REQUEST_H_
