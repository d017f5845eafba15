// The calls that reach the store without running a kernel.

#include "base/status.h"
#include "kernels/core/numbers.h"
#include "server/rpc/request.h"
#include "server/rpc/tensor_codec.h"

namespace fanfold::server {
namespace {

class PutRequest final : public Request {
 public:
  using Request::Request;

 private:
  absl::Status Decode(const v1::Call& call) override {
    const v1::PutRequest& request = call.put();
    if_absent_ = request.if_absent();
    FANFOLD_ASSIGN_OR_RETURN(claim_, Claim(request.name_space(), request.tensor().name(), true));
    FANFOLD_RETURN_IF_ERROR(
        base::Annotate(DecodeTensor(request.tensor()), "tensor " + base::Quote(claim_->key.name)));
    return Guard(request.name_space(), request.if_version());
  }

  absl::Status DecodeTensor(const v1::Tensor& given) {
    if (given.has_resident())
      return base::Invalid(
          "cannot be put from a resident tensor; a program can assign one to another");
    FANFOLD_ASSIGN_OR_RETURN(tensor_, DescribeTensor(given));
    if (given.dtype().empty() && IsFloat(tensor_.dtype)) tensor_.dtype = DType::kFloat32;
    if (given.chunked()) FANFOLD_RETURN_IF_ERROR(Hold(tensor_.byte_count()));
    FANFOLD_RETURN_IF_ERROR(ReceiveTensor(given, tensor_, upload_if_stream(), services()));
    shared_ = given.has_shared();
    if (shared_ || services().residence.BelongsOnDevice(tensor_)) {
      source_ = tensor_.data;
      FANFOLD_ASSIGN_OR_RETURN(tensor_.data, services().residence.Allocate(tensor_));
    }
    return absl::OkStatus();
  }

  void Execute() override {
    stores_ = !if_absent_ || claim_->resident.version == 0;
    if (stores_) claim_->replacement = tensor_;
    if (!stores_ || !source_) return Finish(absl::OkStatus());
    Later([this] {
      if (shared_) services().metrics.CountBytes(Traffic::kSharedIn, tensor_.byte_count());
      Finish(services().residence.Copy(source_, tensor_.data, tensor_.byte_count()));
    });
  }

  void Release() override { tensor_.data = source_ = nullptr; }

  void WriteResponse(v1::Reply& reply, wire::ChunkSender& /*chunks*/) override {
    WriteTensorInfo(claim_->key.name, claim_->resident, *reply.mutable_put()->mutable_info());
    reply.mutable_put()->set_stored(stores_);
  }

  Store::Claim* claim_ = nullptr;
  kernels::Tensor tensor_;
  kernels::Buffer source_;  // If the tensor arrives somewhere other than where it stays.
  bool shared_ = false, if_absent_ = false, stores_ = false;
};

class GetRequest final : public Request {
 public:
  using Request::Request;

 private:
  absl::Status Decode(const v1::Call& call) override {
    const v1::GetRequest& request = call.get();
    writer_.emplace(request.encoding() == v1::ENCODING_LIST, on_stream());
    FANFOLD_ASSIGN_OR_RETURN(claim_, Claim(request.name_space(), request.name(), false));
    return request.has_output_space() ? space_.Open(request.output_space(), services())
                                      : absl::OkStatus();
  }

  void Execute() override {
    absl::Status status = CheckExists(*claim_);
    result_ = {claim_->key.name, false, claim_->resident.tensor,
               space_.Take(claim_->resident.tensor.byte_count())};
    status.Update(writer_->CheckFits(result_));
    if (status.ok()) status = ReserveReply(writer_->message_bytes());
    if (!status.ok() || !(result_.shared || kernels::OnDevice(result_.tensor.data)))
      return Finish(status);
    Later([this] { Finish(CopyOut()); });
  }

  // To the client's region, or from the device to the host.
  absl::Status CopyOut() {
    const kernels::Buffer resident = std::move(result_.tensor.data);
    const int64_t bytes = result_.tensor.byte_count();
    if (result_.shared) {
      services().metrics.CountBytes(Traffic::kSharedOut, bytes);
      return services().residence.Copy(resident, result_.shared->memory, bytes);
    }
    FANFOLD_RETURN_IF_ERROR(Hold(bytes));
    FANFOLD_ASSIGN_OR_RETURN(result_.tensor.data, services().pool.Allocate(bytes));
    return services().residence.Copy(resident, result_.tensor.data, bytes);
  }

  void WriteResponse(v1::Reply& reply, wire::ChunkSender& chunks) override {
    writer_->Write(std::move(result_), *reply.mutable_get()->mutable_tensor(), chunks);
    reply.mutable_get()->set_version(claim_->resident.version);
  }

  Store::Claim* claim_ = nullptr;
  OutputSpace space_;
  std::optional<TensorWriter> writer_;
  Outgoing result_;
};

class DeleteRequest final : public Request {
 public:
  using Request::Request;

 private:
  absl::Status Decode(const v1::Call& call) override {
    FANFOLD_ASSIGN_OR_RETURN(claim_, Claim(call.remove().name_space(), call.remove().name(), true));
    return Guard(call.remove().name_space(), call.remove().if_version());
  }

  void Execute() override {
    claim_->erase = true;
    Finish(CheckExists(*claim_));
  }

  void WriteResponse(v1::Reply& reply, wire::ChunkSender& /*chunks*/) override {
    reply.mutable_remove();
  }

  Store::Claim* claim_ = nullptr;
};

class ListRequest final : public Request {
 public:
  using Request::Request;

 private:
  static constexpr int kPage = 1000;

  absl::Status Decode(const v1::Call& call) override {
    after_ = {call.list().name_space(), call.list().after()};
    return absl::OkStatus();
  }

  void Execute() override { Finish(absl::OkStatus()); }

  // Listed only now, so that replies which wait to be read hold nothing.
  void WriteResponse(v1::Reply& reply, wire::ChunkSender& /*chunks*/) override {
    const auto found = services().store.List(after_, kPage + 1);
    v1::ListResponse& response = *reply.mutable_list();
    int64_t bytes = 0;
    for (const auto& [name, resident] : found) {
      if (response.tensors_size() == kPage || bytes >= kLargestUncountedReply)
        return response.set_more(true);
      v1::TensorInfo& info = *response.add_tensors();
      WriteTensorInfo(name, resident, info);
      bytes += static_cast<int64_t>(info.ByteSizeLong());
    }
  }

  Key after_;
};

class CheckpointRequest final : public Request {
 public:
  using Request::Request;

 private:
  absl::Status Decode(const v1::Call& /*call*/) override {
    if (services().checkpointer != nullptr) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "the server has nowhere to write a checkpoint; start it with --state-dir");
  }

  void Execute() override {
    services().checkpointer->Request(
        [this, self = shared_from_this()](const Checkpointer::Result& result) {
          totals_ = result.value_or(Store::Totals());
          Finish(result.status());
        });
  }

  void WriteResponse(v1::Reply& reply, wire::ChunkSender& /*chunks*/) override {
    reply.mutable_checkpoint()->set_tensors(totals_.tensors);
    reply.mutable_checkpoint()->set_bytes(totals_.bytes);
  }

  Store::Totals totals_;
};

}  // namespace

std::shared_ptr<Request> MakeStoreRequest(Request::Origin origin) {
  switch (origin.method) {
    case Method::kPut:
      return std::make_shared<PutRequest>(std::move(origin));
    case Method::kGet:
      return std::make_shared<GetRequest>(std::move(origin));
    case Method::kDelete:
      return std::make_shared<DeleteRequest>(std::move(origin));
    case Method::kList:
      return std::make_shared<ListRequest>(std::move(origin));
    default:
      return std::make_shared<CheckpointRequest>(std::move(origin));
  }
}

}  // namespace fanfold::server
