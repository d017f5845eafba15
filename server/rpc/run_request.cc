// Run and Explain: decode, find the plan, take memory, queue, and answer.

#include <algorithm>
#include <cstring>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "kernels/compiler/explain.h"
#include "kernels/compiler/structure.h"
#include "kernels/ops/op.h"
#include "server/rpc/placement.h"
#include "server/rpc/request.h"

namespace fanfold::server {
namespace {

using kernels::Input;

kernels::Node DecodeNode(const v1::Node& given) {
  kernels::Node node{given.op(),
                     {given.inputs().begin(), given.inputs().end()},
                     {given.outputs().begin(), given.outputs().end()}};
  for (const v1::Attribute& attribute : given.attributes())
    node.attributes.push_back(DecodeAttribute(attribute));
  return node;
}

kernels::Program DecodeProgram(const v1::Program& given) {
  kernels::Program program{{}, {given.outputs().begin(), given.outputs().end()}};
  program.nodes.reserve(given.nodes_size());
  for (const v1::Node& node : given.nodes()) program.nodes.push_back(DecodeNode(node));
  return program;
}

// Every operand of an update, which is all that can be known before compiling.
absl::flat_hash_set<std::string_view> MaybeUpdated(const kernels::Program& program) {
  absl::flat_hash_set<std::string_view> names;
  for (const kernels::Node& node : program.nodes) {
    const kernels::Op* op = kernels::FindOp(node.op);
    if (op != nullptr && op->kind == "update") names.insert(node.inputs.begin(), node.inputs.end());
  }
  return names;
}

class RunRequest final : public Request, public Scheduler::Job {
 public:
  using Request::Request;

 private:
  bool explains() const { return origin_.method == Method::kExplain; }

  absl::Status Decode(const v1::Call& call) override {
    const v1::RunRequest& request = explains() ? call.explain() : call.run();
    FANFOLD_RETURN_IF_ERROR(CheckCounts(request));
    FANFOLD_RETURN_IF_ERROR(ReserveForProgram(request));
    program_ = DecodeProgram(request.program());
    inputs_.reserve(request.inputs_size());
    for (const v1::Tensor& given : request.inputs()) {
      const absl::Status status =
          DecodeInput(given, request.name_space(), inputs_.emplace_back(Input{given.name()}));
      if (!status.ok()) return base::Annotate(status, "input " + base::Quote(given.name()));
    }
    if (!residents_.empty() && !explains()) {
      const auto updated = MaybeUpdated(program_);
      for (const auto& [input, claim] : residents_)
        claim->writes |= updated.contains(inputs_[input].name);
    }
    const bool all_typed = request.encoding() == v1::ENCODING_UNSPECIFIED &&
                           std::ranges::all_of(request.inputs(), IsTypedList);
    writer_.emplace(request.encoding() == v1::ENCODING_LIST || all_typed, on_stream());
    FANFOLD_RETURN_IF_ERROR(Guard(request.name_space(), request.if_version()));
    FANFOLD_RETURN_IF_ERROR(placement_.Decode(request, inputs_, services()));
    return PrepareBeforeUpload(request);
  }

  // Where the plan is known already, the result's memory is taken now. Otherwise uploads could fill
  // the memory between them, and then each be refused its result.
  absl::Status PrepareBeforeUpload(const v1::RunRequest& request) {
    if (upload().missing_bytes() == 0 || explains() || !residents_.empty()) return absl::OkStatus();
    for (int i = 0; i < request.inputs_size(); ++i) {
      // The plan may depend on such elements.
      if (request.inputs(i).chunked() && kernels::CanFold(inputs_[i].tensor))
        return absl::OkStatus();
    }
    auto executable = services().plans.Find(program_, inputs_);
    if (executable == nullptr) return absl::OkStatus();
    services().metrics.CountPlanLookup(true);
    return TakeMemory(std::move(executable));
  }

  static absl::Status CheckCounts(const v1::RunRequest& request) {
    const v1::Program& program = request.program();
    if (program.nodes_size() > kernels::kMaxNodes)
      return kernels::TooManyNodes(DecodeNode(program.nodes(kernels::kMaxNodes)),
                                   program.nodes_size());
    if (std::max(request.inputs_size(), program.outputs_size()) <= 2 * kernels::kMaxNodes)
      return absl::OkStatus();
    return absl::ResourceExhaustedError(base::Cat(
        "a program may have at most ", 2 * kernels::kMaxNodes, " inputs, and as many outputs"));
  }

  // A queue full of large programs takes as much memory as one full of tensors.
  absl::Status ReserveForProgram(const v1::RunRequest& request) {
    size_t bytes =
        request.program().ByteSizeLong() + request.program().nodes_size() * sizeof(kernels::Node);
    for (const v1::Tensor& input : request.inputs()) bytes += sizeof(Input) + input.name().size();
    absl::StatusOr<kernels::BufferPool::Reservation> reservation = services().pool.Reserve(bytes);
    FANFOLD_RETURN_IF_ERROR(base::Annotate(reservation.status(), "the program"));
    program_memory_ = *std::move(reservation);
    return absl::OkStatus();
  }

  absl::Status DecodeInput(const v1::Tensor& given, const std::string& name_space, Input& input) {
    if (given.has_resident()) {
      input.kind = Input::Kind::kResident;
      input.resident_name = given.resident();
      FANFOLD_ASSIGN_OR_RETURN(Store::Claim * claim, Claim(name_space, given.resident(), false));
      residents_.emplace_back(&input - inputs_.data(), claim);
      return absl::OkStatus();
    }
    kernels::Tensor& tensor = input.tensor;
    FANFOLD_ASSIGN_OR_RETURN(tensor, DescribeTensor(given));
    if (given.dtype().empty()) input.kind = Input::Kind::kPlain;
    if (explains() && !HasElements(given)) return absl::OkStatus();
    if (given.chunked()) FANFOLD_RETURN_IF_ERROR(Hold(tensor.byte_count()));
    FANFOLD_RETURN_IF_ERROR(ReceiveTensor(given, tensor, upload_if_stream(), services()));
    if (!given.has_shared()) return absl::OkStatus();
    services().metrics.CountBytes(Traffic::kSharedIn, tensor.byte_count());
    if (kernels::CanFold(tensor)) {
      // It may become a shape, and part of a cached plan's key, so the client must not change it.
      FANFOLD_ASSIGN_OR_RETURN(const kernels::Buffer copy,
                               services().pool.Allocate(tensor.byte_count()));
      std::memcpy(copy.get(), tensor.data.get(), tensor.byte_count());
      tensor.data = copy;
    }
    return absl::OkStatus();
  }

  void Execute() override {
    if (invocation_ != nullptr) return Enqueue();
    for (const auto& [input, claim] : residents_) {
      if (const absl::Status exists = CheckExists(*claim); !exists.ok()) return Finish(exists);
      inputs_[input].tensor = claim->resident.tensor;
    }
    for (const auto& [input, claim] : residents_) claim->resident.tensor.data.reset();
    if (auto executable = explains() ? nullptr : services().plans.Find(program_, inputs_)) {
      services().metrics.CountPlanLookup(true);
      return Queue(std::move(executable));
    }
    Later([this] {
      const auto executable = FindOrCompile();
      if (!executable.ok()) return Finish(executable.status());
      if (explains()) {
        explanation_ = std::make_unique<kernels::Explanation>(
            kernels::Explain(**executable, program_, inputs_));
        return Finish(absl::OkStatus());
      }
      Queue(*executable);
      services().scheduler.Dispatch();
    });
  }

  // A request just ahead may have compiled the same program meanwhile.
  absl::StatusOr<std::shared_ptr<const kernels::Executable>> FindOrCompile() {
    auto found = services().plans.Find(program_, inputs_);
    services().metrics.CountPlanLookup(found != nullptr);
    if (found) return found;
    const Clock::time_point start = Clock::now();
    auto compiled = services().plans.Add(program_, inputs_);
    services().metrics.CountStage(Stage::kCompile, Clock::now() - start);
    return compiled;
  }

  absl::Status TakeMemory(std::shared_ptr<const kernels::Executable> executable) {
    invocation_ = std::make_unique<kernels::Invocation>(std::move(executable));
    const kernels::Plan& plan = invocation().plan();
    FANFOLD_ASSIGN_OR_RETURN(outputs_, placement_.PlaceOutputs(program_, inputs_, invocation()));
    int64_t sent_bytes = 0;
    for (const Outgoing& output : outputs_) {
      if (!output.shared) sent_bytes = kernels::AddBytes(sent_bytes, output.tensor.byte_count());
    }
    if (!PlaceUpdates(inputs_, invocation())) invocation().launch().stop = &stopped_;
    FANFOLD_RETURN_IF_ERROR(base::Annotate(Hold(sent_bytes), "the result"));
    for (const Outgoing& output : outputs_) FANFOLD_RETURN_IF_ERROR(writer_->CheckFits(output));
    for (const kernels::Result& update : plan.updates) {
      const Input& target = inputs_[update.updated_input];
      FANFOLD_RETURN_IF_ERROR(
          writer_->CheckFits({target.resident_name, false, target.tensor, Outgoing::Shared()}));
    }
    FANFOLD_RETURN_IF_ERROR(KeepUpdatesOnDevice(services().residence, invocation()));
    return invocation().Bind(program_, inputs_, services().pool);
  }

  void Queue(std::shared_ptr<const kernels::Executable> executable) {
    const absl::Status status = TakeMemory(std::move(executable));
    status.ok() ? Enqueue() : Finish(status);
  }

  void Enqueue() {
    services().scheduler.Enqueue({shared_from_this(), this}, std::move(place_));
    if (stopped_) Interrupt();
  }

  void Interrupt() override {
    services().scheduler.Withdraw(origin_.caller->account, *this, stop_status_);
  }
  kernels::Invocation& invocation() override { return *invocation_; }
  absl::Status CheckWanted(Clock::time_point now) override { return CheckLive(now); }

  void OnEnded(absl::Status status, const Scheduler::Timing& timing) override {
    timing_ = timing;
    if (!status.ok()) return Finish(absl::IsCancelled(status) ? stop_status_ : std::move(status));
    Placement::Deliver(invocation(), outputs_, services().metrics);
    for (const kernels::Result& update : invocation().plan().updates) {
      Store::Claim* claim =
          std::ranges::lower_bound(residents_, update.updated_input, {}, &ResidentInput::first)
              ->second;
      claim->replacement = invocation().tensor(update);
      updated_.push_back(claim);
    }
    Finish(absl::OkStatus());
  }

  void Release() override {
    invocation_.reset();
    inputs_ = std::vector<Input>();
    program_ = {};
    program_memory_ = {};
    placement_ = {};
  }

  void WriteResponse(v1::Reply& reply, wire::ChunkSender& chunks) override {
    if (explains()) return WriteExplanation(*reply.mutable_explain());
    v1::RunResponse& response = *reply.mutable_run();
    for (Outgoing& output : outputs_)
      writer_->Write(std::move(output), *response.add_outputs(), chunks);
    for (const Store::Claim* claim : updated_)
      WriteTensorInfo(claim->key.name, claim->resident, *response.add_updated());
    response.set_kernel_nanos(std::chrono::nanoseconds(timing_.kernel).count());
    response.set_queue_nanos(std::chrono::nanoseconds(timing_.queued).count());
    response.set_batch_size(timing_.batch_size);
  }

  void WriteExplanation(v1::ExplainResponse& response) const {
    for (const kernels::Explanation::Kernel& kernel : explanation_->kernels) {
      v1::ExplainResponse::Kernel& out = *response.add_kernels();
      out.set_kind(kernel.kind);
      out.mutable_shape()->Add(kernel.shape.begin(), kernel.shape.end());
      out.mutable_nodes()->Add(kernel.nodes.begin(), kernel.nodes.end());
      out.set_summary(kernel.summary);
    }
    response.mutable_folded()->Add(explanation_->folded.begin(), explanation_->folded.end());
    response.mutable_dead()->Add(explanation_->dead.begin(), explanation_->dead.end());
    response.set_peak_bytes(explanation_->peak_bytes);
    response.set_text(explanation_->text);
    response.set_dot(explanation_->dot);
  }

  using ResidentInput = std::pair<int, Store::Claim*>;

  kernels::Program program_;
  kernels::BufferPool::Reservation program_memory_;
  std::vector<Input> inputs_;
  std::vector<ResidentInput> residents_;  // By input.
  Placement placement_;
  std::unique_ptr<kernels::Invocation> invocation_;
  std::optional<TensorWriter> writer_;
  std::vector<Outgoing> outputs_;
  std::vector<const Store::Claim*> updated_;
  Scheduler::Timing timing_;
  std::unique_ptr<kernels::Explanation> explanation_;
};

}  // namespace

std::shared_ptr<Request> MakeRunRequest(Request::Origin origin) {
  return std::make_shared<RunRequest>(std::move(origin));
}

}  // namespace fanfold::server
