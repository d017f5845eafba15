#include "server/runtime/store_requests.h"

#include "base/status.h"
#include "server/runtime/placement.h"
#include "server/runtime/reply_size.h"
#include "server/runtime/tensor_input.h"

namespace fanfold::server {
namespace {

class StoreRequest : public Request {
 public:
  StoreRequest(const RequestContext& context, const StoreContext& store, Origin origin)
      : Request(context, std::move(origin)), store_(store) {}

 protected:
  // Runs `copy` on a copy thread unless the request has been stopped by then, and finishes.
  void FinishAfterCopy(std::function<absl::Status()> copy) {
    store_.copy_threads.Post([this, self = shared_from_this(), copy = std::move(copy)] {
      const absl::Status live = CheckLive(Clock::now());
      Finish(live.ok() ? copy() : live);
    });
  }

  const StoreContext& store_;
};

class PutRequest final : public StoreRequest {
 public:
  using StoreRequest::StoreRequest;

  CallResult TakeResult() override {
    return PutResult{{claim_->key.name, &claim_->resident}, stores_};
  }

 private:
  absl::Status Prepare(CallArgs& call) override {
    const PutArgs& args = std::get<PutArgs>(call);
    if_absent_ = args.if_absent;
    zeros_ = args.zeros;
    FANFOLD_ASSIGN_OR_RETURN(claim_, AddClaim(args.name_space, args.tensor.name, /*writes=*/true));
    if (const absl::Status status = PrepareTensor(args.tensor); !status.ok())
      return base::Annotate(status, "tensor " + base::Quote(claim_->key.name));
    return AddGuards(args.name_space, args.guards);
  }

  absl::Status PrepareTensor(const TensorArg& given) {
    if (given.source == TensorArg::Source::kResident)
      return base::Invalid(
          "cannot be put from a resident tensor; a program can assign one to another");
    FANFOLD_ASSIGN_OR_RETURN(tensor_, DescribeTensor(given));
    if (given.dtype.empty() && IsFloat(tensor_.dtype)) tensor_.dtype = DType::kFloat32;
    if (zeros_)
      return given.has_elements() ? base::Invalid("zeros takes no elements") : absl::OkStatus();
    if (given.source == TensorArg::Source::kChunked)
      FANFOLD_RETURN_IF_ERROR(Hold(tensor_.byte_count()));
    FANFOLD_RETURN_IF_ERROR(
        ReceiveTensor(given, tensor_, upload_if_stream(), context_.pool, store_.regions));
    from_region_ = given.source == TensorArg::Source::kShared;
    if (from_region_ || store_.resident_memory.BelongsOnDevice(tensor_)) {
      source_ = tensor_.data;
      FANFOLD_ASSIGN_OR_RETURN(tensor_.data, store_.resident_memory.Allocate(tensor_));
    }
    return absl::OkStatus();
  }

  void Execute() override {
    stores_ = !if_absent_ || claim_->resident.version == 0;
    if (stores_ && zeros_) return FinishAfterCopy([this] { return MakeZeros(); });
    if (stores_) claim_->replacement = tensor_;
    if (!stores_ || !source_) return Finish(absl::OkStatus());
    FinishAfterCopy([this] {
      if (from_region_) context_.metrics.CountBytes(Traffic::kSharedIn, tensor_.byte_count());
      return store_.resident_memory.Copy(source_, tensor_.data, tensor_.byte_count());
    });
  }

  absl::Status MakeZeros() {
    absl::StatusOr<kernels::Buffer> memory = store_.resident_memory.Allocate(tensor_);
    FANFOLD_RETURN_IF_ERROR(
        base::Annotate(memory.status(), "tensor " + base::Quote(claim_->key.name)));
    tensor_.data = *std::move(memory);
    claim_->replacement = tensor_;
    return store_.resident_memory.Fill(tensor_, [](std::span<std::byte> piece) {
      std::ranges::fill(piece, std::byte{0});
      return absl::OkStatus();
    });
  }

  void Release() override { tensor_.data = source_ = nullptr; }

  Store::Claim* claim_ = nullptr;
  kernels::Tensor tensor_;
  kernels::Buffer source_;  // Where the elements arrive, if they must be copied to `tensor_`.
  bool from_region_ = false, if_absent_ = false, zeros_ = false, stores_ = false;
};

class GetRequest final : public StoreRequest {
 public:
  using StoreRequest::StoreRequest;

  CallResult TakeResult() override {
    return GetResult{std::move(output_), as_list_, claim_->resident.version};
  }

 private:
  absl::Status Prepare(CallArgs& call) override {
    const GetArgs& args = std::get<GetArgs>(call);
    as_list_ = args.as_list;
    FANFOLD_ASSIGN_OR_RETURN(claim_, AddClaim(args.name_space, args.name, /*writes=*/false));
    return args.output_space ? space_.Open(*args.output_space, store_.regions) : absl::OkStatus();
  }

  void Execute() override {
    absl::Status status = CheckExists(*claim_);
    output_ = {.name = claim_->key.name,
               .tensor = claim_->resident.tensor,
               .shared = space_.Take(claim_->resident.tensor.byte_count())};
    ReplySize reply_size(as_list_, on_stream());
    status.Update(reply_size.AddOutput(output_));
    if (status.ok()) status = ReserveReply(reply_size.bytes());
    if (!status.ok() || !(output_.shared || kernels::OnDevice(output_.tensor.data)))
      return Finish(status);
    FinishAfterCopy([this] { return CopyOut(); });
  }

  // Copies the tensor to the client's region, or else from the device to the host.
  absl::Status CopyOut() {
    const kernels::Buffer resident = std::move(output_.tensor.data);
    const int64_t bytes = output_.tensor.byte_count();
    if (output_.shared) {
      context_.metrics.CountBytes(Traffic::kSharedOut, bytes);
      return store_.resident_memory.Copy(resident, output_.shared->memory, bytes);
    }
    FANFOLD_RETURN_IF_ERROR(Hold(bytes));
    FANFOLD_ASSIGN_OR_RETURN(output_.tensor.data, context_.pool.Allocate(bytes));
    return store_.resident_memory.Copy(resident, output_.tensor.data, bytes);
  }

  Store::Claim* claim_ = nullptr;
  OutputSpace space_;
  bool as_list_ = false;
  OutputTensor output_;
};

class DeleteRequest final : public StoreRequest {
 public:
  using StoreRequest::StoreRequest;

  CallResult TakeResult() override { return DeleteResult(); }

 private:
  absl::Status Prepare(CallArgs& call) override {
    const DeleteArgs& args = std::get<DeleteArgs>(call);
    FANFOLD_ASSIGN_OR_RETURN(claim_, AddClaim(args.name_space, args.name, /*writes=*/true));
    return AddGuards(args.name_space, args.guards);
  }

  void Execute() override {
    claim_->erase = true;
    Finish(CheckExists(*claim_));
  }

  Store::Claim* claim_ = nullptr;
};

class ListRequest final : public StoreRequest {
 public:
  using StoreRequest::StoreRequest;

  // The store is read only here, so that a reply that waits to be sent holds no memory.
  CallResult TakeResult() override {
    constexpr size_t kPageSize = 1000;
    ListResult result{context_.store.List(after_, kPageSize + 1)};
    result.more = result.tensors.size() > kPageSize;
    if (result.more) result.tensors.pop_back();
    return result;
  }

 private:
  absl::Status Prepare(CallArgs& call) override {
    const ListArgs& args = std::get<ListArgs>(call);
    after_ = {std::string(args.name_space), std::string(args.after)};
    return absl::OkStatus();
  }

  void Execute() override { Finish(absl::OkStatus()); }

  Key after_;
};

class CheckpointRequest final : public StoreRequest {
 public:
  using StoreRequest::StoreRequest;

  CallResult TakeResult() override { return CheckpointResult{totals_.tensors, totals_.bytes}; }

 private:
  absl::Status Prepare(CallArgs& /*call*/) override {
    if (store_.checkpointer != nullptr) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "the server has nowhere to write a checkpoint; start it with --state-dir");
  }

  void Execute() override {
    store_.checkpointer->Request(
        [this, self = shared_from_this()](const Checkpointer::Result& result) {
          totals_ = result.value_or(Store::Totals());
          Finish(result.status());
        });
  }

  Store::Totals totals_;
};

}  // namespace

std::shared_ptr<Request> MakeStoreRequest(const RequestContext& context, const StoreContext& store,
                                          Request::Origin origin) {
  switch (origin.method) {
    case Method::kPut:
      return std::make_shared<PutRequest>(context, store, std::move(origin));
    case Method::kGet:
      return std::make_shared<GetRequest>(context, store, std::move(origin));
    case Method::kDelete:
      return std::make_shared<DeleteRequest>(context, store, std::move(origin));
    case Method::kList:
      return std::make_shared<ListRequest>(context, store, std::move(origin));
    default:
      return std::make_shared<CheckpointRequest>(context, store, std::move(origin));
  }
}

}  // namespace fanfold::server
