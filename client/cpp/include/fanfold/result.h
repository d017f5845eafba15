// What a run or a round gives back, now or later.

#ifndef FANFOLD_RESULT_H_
#define FANFOLD_RESULT_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fanfold/error.h"
#include "fanfold/operand.h"
#include "fanfold/tensor.h"

namespace fanfold {

namespace internal {
struct Call;
class Dispatcher;
}  // namespace internal

struct Result {
  // An op's results, a gradient for each operand, or a program's outputs in the order declared.
  // For a round, a result for each tensor in the order given.
  std::vector<Tensor> outputs;

  // For a program, and for a round of named tensors, the name of each output.
  std::vector<std::string> names;

  // The resident tensors that the run updated, with their new versions.
  std::vector<Resident> updated;

  // How long the device took over the batch that held this request, how long the request waited
  // for the device, and how many requests that batch held.
  std::chrono::nanoseconds kernel_time{};
  std::chrono::nanoseconds queue_time{};
  int batch_size = 0;

  // For a round: the ranks that were counted, in ascending order, and the step of a job's weights.
  // After a send or a receive, the one contributor is the sender.
  std::vector<int> contributors;
  uint64_t step = 0;

  // Each throws Error if there is no such output. A temporary gives a copy, which a reference keeps
  // alive. The copy is const so that `auto&` binds to it.
  const Tensor& operator[](size_t index) const&;
  const Tensor& operator[](std::string_view name) const&;
  const Tensor operator[](size_t index) const&& { return (*this)[index]; }
  const Tensor operator[](std::string_view name) const&& { return (*this)[name]; }

  // The only output, so that `Tensor y = client.Run("add", {a, b});` works.
  operator Tensor() const;  // NOLINT(google-explicit-constructor)
};

// A submitted request. Copies refer to the same one, and any thread may use them. The request goes
// on when they are dropped.
class Future {
 public:
  bool done() const;

  // Returns done(), after waiting for at most `timeout`.
  bool WaitFor(std::chrono::nanoseconds timeout) const;

  // Waits, and throws the request's Error if it failed.
  const Result& Get() const&;
  Result Get() const&& { return Get(); }

  // Waits, and returns the request's Error, or null if it succeeded. The Error lasts as long as
  // the future. In case that is a temporary, the client also keeps the last 1,024 that it gave.
  const Error* error() const;

  // Asks the server to drop the request, and does not wait. It then fails with kCancelled, having
  // changed nothing, unless it was too far along and ends as usual.
  void Cancel() const;

  // Calls `callback` once the request is done, even if it already is. Callbacks run one at a time,
  // on the client's thread or on one that waits for the client. A callback may submit requests,
  // but must not throw, wait for one, or destroy the client.
  void OnDone(std::function<void(const Future&)> callback) const;

 private:
  friend class internal::Dispatcher;
  Future(std::shared_ptr<internal::Dispatcher> dispatcher, std::shared_ptr<internal::Call> call)
      : dispatcher_(std::move(dispatcher)), call_(std::move(call)) {}

  std::shared_ptr<internal::Dispatcher> dispatcher_;
  std::shared_ptr<internal::Call> call_;
};

}  // namespace fanfold

#endif  // FANFOLD_RESULT_H_
