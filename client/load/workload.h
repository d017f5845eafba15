// The requests that fanfold-load sends, with the answers that they must get.

#ifndef FANFOLD_CLIENT_LOAD_WORKLOAD_H_
#define FANFOLD_CLIENT_LOAD_WORKLOAD_H_

#include <cstddef>
#include <string>
#include <vector>

#include "fanfold/client.h"

namespace fanfold::load {

struct WorkloadSpec {
  struct Input {
    DType dtype;
    Shape shape;
  };

  std::string name;
  std::string op;
  // For a gradient, the upstream is ones unless there is a reference; then it is the last input.
  std::vector<Input> inputs;
  Attributes attributes;
  bool grad = false;
  // Computes the right answer in the client. Without it, the answer is what the server gives to a
  // lone request.
  std::vector<Tensor> (*reference)(const std::vector<Tensor>& inputs) = nullptr;

  // In place of the op: a saved program, its inputs, and the namespace of its resident tensors.
  std::shared_ptr<const Program> program = nullptr;
  Inputs saved_inputs = {};
  std::string name_space = {};
};

// For an unknown name, throws an Error that lists the known ones.
WorkloadSpec NamedWorkload(const std::string& name);

// A line for each named workload.
std::string DescribeWorkloads();

// Requests with the same shapes and different elements, so that an answer which reaches the wrong
// request is seen to be wrong. A saved program has only its saved inputs. If it updates resident
// tensors, its answers change from run to run, so only their dtypes and shapes are checked.
class Workload {
 public:
  // With `shared_buffers` the inputs lie in the client's shared memory. Throws Error if a request
  // that has no reference fails.
  Workload(WorkloadSpec spec, Client& client, bool shared_buffers);

  // `number` chooses the request.
  Future Submit(size_t number, const CallOptions& options) const;
  bool IsRight(size_t number, const Result& result) const;

  // The size of one request's inputs and outputs together.
  size_t bytes() const { return bytes_; }

 private:
  struct Case {
    std::vector<Tensor> inputs;
    std::vector<Tensor> answer;
  };

  void AddSavedCase(bool shared_buffers);

  WorkloadSpec spec_;
  Client& client_;
  std::vector<Case> cases_;
  size_t bytes_ = 0;
  bool updates_ = false;
};

}  // namespace fanfold::load

#endif  // FANFOLD_CLIENT_LOAD_WORKLOAD_H_
