// Run and Explain: decode, find the plan, take memory, queue, and answer.

#include <algorithm>
#include <cstring>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "base/units.h"
#include "kernels/compiler/structure.h"
#include "kernels/ops/op.h"
#include "proto/wire/transport.h"
#include "server/rpc/placement.h"
#include "server/rpc/program_codec.h"
#include "server/rpc/request.h"

namespace fanfold::server {
namespace {

using kernels::Input;

// Every operand of an update, which is all that can be known before compiling.
absl::flat_hash_set<std::string_view> MaybeUpdated(const kernels::Program& program) {
  absl::flat_hash_set<std::string_view> names;
  for (const kernels::Node& node : program.nodes) {
    const kernels::Op* op = kernels::FindOp(node.op);
    if (op != nullptr && op->kind == "update") names.insert(node.inputs.begin(), node.inputs.end());
  }
  return names;
}

class RunRequest final : public Request, public CompileQueue::Task, public Scheduler::Task {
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
    services().compiles.Submit(&share(), {shared_from_this(), this});
    if (stopped_) Interrupt();
  }

  absl::Status Compile(const kernels::CompilePoll& poll) override {
    // A request just ahead may have compiled the same program meanwhile.
    compiled_ = services().plans.Find(program_, inputs_);
    if (!std::exchange(lookup_counted_, true))
      services().metrics.CountPlanLookup(compiled_ != nullptr);
    if (compiled_ == nullptr) {
      const Clock::time_point start = Clock::now();
      auto compiled = services().plans.Add(program_, inputs_, poll);
      services().metrics.CountStage(Stage::kCompile, Clock::now() - start);
      FANFOLD_ASSIGN_OR_RETURN(compiled_, std::move(compiled));
    }
    return explains() ? Explain(*compiled_) : absl::OkStatus();
  }

  void OnCompiled(absl::Status status) override {
    if (!status.ok() || explains()) return Finish(std::move(status));
    Queue(std::move(compiled_));
  }

  absl::Status TakeMemory(std::shared_ptr<const kernels::Executable> executable) {
    invocation_ = std::make_unique<kernels::Invocation>(std::move(executable));
    const kernels::Plan& plan = invocation().plan();
    FANFOLD_ASSIGN_OR_RETURN(outputs_, placement_.PlaceOutputs(program_, inputs_, invocation()));
    int64_t sent_bytes = 0;
    for (const Outgoing& output : outputs_) {
      if (!output.shared) sent_bytes = kernels::AddBytes(sent_bytes, output.tensor.byte_count());
    }
    if (MayUpdateInPlace()) UpdateInPlace();
    invocation().launch().stop = &stopped_;
    FANFOLD_RETURN_IF_ERROR(base::Annotate(Hold(sent_bytes), "the result"));
    for (const Outgoing& output : outputs_) FANFOLD_RETURN_IF_ERROR(writer_->CheckFits(output));
    for (const kernels::Result& update : plan.updates) {
      const Input& target = inputs_[update.updated_input];
      FANFOLD_RETURN_IF_ERROR(
          writer_->CheckFits({target.resident_name, false, target.tensor, Outgoing::Shared()}));
    }
    FANFOLD_RETURN_IF_ERROR(ReserveReply(writer_->message_bytes()));
    FANFOLD_RETURN_IF_ERROR(KeepUpdatesOnDevice(services().residence, invocation()));
    return invocation().Bind(program_, inputs_, services().pool);
  }

  // A checkpoint has to wait for a request that overwrites its tensors. So one that will run or
  // queue for long, to which a second copy adds next to no time, takes one if there is room.
  bool MayUpdateInPlace() {
    constexpr double kLongCost = 32768 * kernels::kInlineCost;  // About a second of one core.
    const kernels::Executable& executable = *invocation().executable();
    if (executable.plan.updates.empty()) return false;
    if (services().checkpointer == nullptr || executable.in_device_memory) return true;
    if (executable.cost < kLongCost &&
        !services().scheduler.MayWaitLong(share().queue, executable.cost))
      return true;
    int64_t bytes = kernels::PeakBytes(executable);
    for (const kernels::Slot& slot : executable.plan.slots) {
      if (slot.kind == kernels::Slot::Kind::kInput) bytes -= slot.bytes();
    }
    // The pool rounds each buffer up.
    return !services().pool.CheckRoom(kernels::AddBytes(bytes, bytes / 8)).ok();
  }

  void UpdateInPlace() {
    SetOverwrites(true);
    if (!PlaceUpdates(inputs_, invocation())) SetOverwrites(false);
  }

  void Queue(std::shared_ptr<const kernels::Executable> executable) {
    const absl::Status status = TakeMemory(std::move(executable));
    status.ok() ? Enqueue() : Finish(status);
  }

  void Enqueue() {
    services().scheduler.Enqueue({shared_from_this(), this}, std::move(ticket_));
    if (stopped_) Interrupt();
  }

  void Interrupt() override {
    services().compiles.Withdraw(&share(), *this, stop_status_);
    services().scheduler.Withdraw(share().queue, *this, stop_status_);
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
    compiled_.reset();
    inputs_ = std::vector<Input>();
    program_ = {};
    program_memory_ = {};
    placement_ = {};
  }

  void WriteResponse(v1::Reply& reply, wire::ChunkSender& chunks) override {
    if (explains()) return reply.set_allocated_explain(explanation_.release());
    v1::RunResponse& response = *reply.mutable_run();
    for (Outgoing& output : outputs_)
      writer_->Write(std::move(output), *response.add_outputs(), chunks);
    for (const Store::Claim* claim : updated_)
      WriteTensorInfo(claim->key.name, claim->resident, *response.add_updated());
    response.set_kernel_nanos(std::chrono::nanoseconds(timing_.kernel).count());
    response.set_queue_nanos(std::chrono::nanoseconds(timing_.queued).count());
    response.set_batch_size(timing_.batch_size);
  }

  absl::Status Explain(const kernels::Executable& executable) {
    auto response = EncodeExplanation(kernels::Explain(executable, program_, inputs_));
    if (response->ByteSizeLong() > wire::kMaxMessageBytes - wire::kChunkBytes / 2) {
      return absl::ResourceExhaustedError("the explanation is over the message limit of " +
                                          base::FormatBytes(wire::kMaxMessageBytes));
    }
    FANFOLD_RETURN_IF_ERROR(ReserveReply(static_cast<int64_t>(response->SpaceUsedLong())));
    explanation_ = std::move(response);
    return absl::OkStatus();
  }

  using ResidentInput = std::pair<int, Store::Claim*>;

  kernels::Program program_;
  kernels::BufferPool::Reservation program_memory_;
  std::shared_ptr<const kernels::Executable> compiled_;
  bool lookup_counted_ = false;
  std::vector<Input> inputs_;
  std::vector<ResidentInput> residents_;  // By input.
  Placement placement_;
  std::unique_ptr<kernels::Invocation> invocation_;
  std::optional<TensorWriter> writer_;
  std::vector<Outgoing> outputs_;
  std::vector<const Store::Claim*> updated_;
  Scheduler::Timing timing_;
  std::unique_ptr<v1::ExplainResponse> explanation_;
};

}  // namespace

std::shared_ptr<Request> MakeRunRequest(Request::Origin origin) {
  return std::make_shared<RunRequest>(std::move(origin));
}

}  // namespace fanfold::server
