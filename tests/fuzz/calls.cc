#include "tests/fuzz/calls.h"

#include "tests/fuzz/mutate.h"
#include "tests/fuzz/programs.h"

namespace fanfold::fuzz {
namespace {

v1::Call& AddCall(v1::StreamRequest& message) {
  v1::Call& call = *message.add_calls();
  call.set_tag(message.calls_size());
  return call;
}

void SetRange(v1::SharedRange& range, uint64_t offset, uint64_t length) {
  range.set_region(std::string(kRegionToken));
  range.set_offset(offset);
  range.set_length(length);
}

v1::StreamRequest Running(const v1::RunRequest& request) {
  v1::StreamRequest message;
  for (const v1::Tensor& resident : ResidentsOfExamples()) {
    if (std::ranges::count(request.inputs(), resident.name(), &v1::Tensor::resident) > 0)
      *AddCall(message).mutable_put()->mutable_tensor() = resident;
  }
  *AddCall(message).mutable_run() = request;
  return message;
}

// The request's first operand is 16 bytes, and so is its result.
void AddTransports(const v1::RunRequest& add, std::vector<v1::StreamRequest>& messages) {
  const auto variant = [&]() -> v1::RunRequest& {
    v1::RunRequest& request = *messages.emplace_back(Running(add)).mutable_calls(0)->mutable_run();
    request.mutable_inputs(0)->clear_ints();
    return request;
  };
  variant().mutable_inputs(0)->set_raw(std::string(16, 1));

  variant().mutable_inputs(0)->set_chunked(true);
  messages.back().set_chunk_tag(1);
  messages.back().set_chunk(std::string(16, 1));

  v1::RunRequest& in_place = variant();
  SetRange(*in_place.mutable_inputs(0)->mutable_shared(), 64, 16);
  *in_place.add_destinations() = in_place.inputs(0);
  in_place.mutable_destinations(0)->set_name(add.program().outputs(0));

  for (const bool to_region : {false, true}) {
    v1::RunRequest& large = variant();
    large.mutable_inputs(0)->mutable_shape()->Add(2);
    large.mutable_inputs(0)->set_shape(0, 4096);
    SetRange(*large.mutable_inputs(0)->mutable_shared(), 0, 64 << 10);
    if (to_region) SetRange(*large.mutable_output_space(), 64 << 10, 128 << 10);
  }
}

v1::StreamRequest StoreCalls() {
  v1::StreamRequest message;
  const v1::Tensor tensor = ResidentsOfExamples().front();
  v1::PutRequest& put = *AddCall(message).mutable_put();
  *put.mutable_tensor() = tensor;
  put.add_if_version()->set_name(tensor.name());
  AddCall(message).mutable_get()->set_name(tensor.name());
  AddCall(message).mutable_list();
  AddCall(message).mutable_remove()->set_name(tensor.name());
  return message;
}

}  // namespace

std::vector<v1::StreamRequest> ExampleMessages() {
  std::vector<v1::StreamRequest> messages = {StoreCalls()};
  AddCall(messages.emplace_back()).mutable_info();
  for (const v1::RunRequest& request : ExampleRequests()) {
    if (request.program().nodes_size() > 1) continue;
    messages.push_back(Running(request));
    if (request.program().nodes(0).op() != "add") continue;
    *AddCall(messages.emplace_back()).mutable_explain() = request;
    AddTransports(request, messages);
  }
  return messages;
}

}  // namespace fanfold::fuzz
