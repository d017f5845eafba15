#include "fanfold/result.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "client/cpp/calls/dispatcher.h"
#include "client/cpp/fail.h"

namespace fanfold {

const Tensor& Result::operator[](size_t index) const& {
  if (index >= outputs.size()) {
    internal::FailInvalid("there is no output ", index, " among ", outputs.size());
  }
  return outputs[index];
}

const Tensor& Result::operator[](std::string_view name) const& {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) {
    internal::FailInvalid("there is no output ", base::Quote(name), " among [",
                          absl::StrJoin(names, ", "), "]");
  }
  return outputs[found - names.begin()];
}

Result::operator Tensor() const {
  if (outputs.size() != 1) {
    internal::FailInvalid("the result has ", outputs.size(), " outputs: choose one with []");
  }
  return outputs[0];
}

bool Future::done() const { return call_->done.raised(); }

bool Future::WaitFor(std::chrono::nanoseconds timeout) const {
  return dispatcher_->Await(*call_, internal::DeadlineAfter(timeout));
}

const Result& Future::Get() const& {
  dispatcher_->Await(*call_);
  if (call_->error) throw Error(*call_->error);
  return call_->result;
}

const Error* Future::error() const {
  dispatcher_->Await(*call_);
  if (call_->error) dispatcher_->KeepError(call_->error);
  return call_->error.get();
}

void Future::Cancel() const { dispatcher_->Cancel(call_); }

void Future::OnDone(std::function<void(const Future&)> callback) const {
  dispatcher_->After(
      *call_, [future = *this, callback = std::move(callback)]() noexcept { callback(future); });
}

}  // namespace fanfold
