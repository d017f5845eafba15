#include "server/runtime/run_request.h"

#include <algorithm>
#include <cstring>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "kernels/ops/attributes.h"
#include "server/runtime/placement.h"
#include "server/runtime/reply_size.h"
#include "server/runtime/tensor_input.h"

namespace fanfold::server {
namespace {

using kernels::Input;

bool WantsLists(const RunArgs& args) {
  if (args.encoding != RunArgs::Encoding::kAsInputs)
    return args.encoding == RunArgs::Encoding::kList;
  return std::ranges::all_of(
      args.inputs, [](const TensorArg& input) { return input.source == TensorArg::Source::kList; });
}

// The steps, in order: Prepare takes the inputs. Execute finds the plan in the cache, or else
// queues for Compile. TakeMemory places and allocates the results. Enqueue hands the request to the
// scheduler, which calls OnEnded after the kernels. Explain finishes after Compile.
class RunRequest final : public Request, public CompileQueue::Task, public Scheduler::Task {
 public:
  RunRequest(const RequestContext& context, const RunContext& run, Origin origin)
      : Request(context, std::move(origin)), run_(run) {}

  CallResult TakeResult() override {
    if (explains()) return ExplainResult{std::move(explanation_)};
    return std::move(result_);
  }

 private:
  bool explains() const { return origin_.method == Method::kExplain; }

  absl::Status Prepare(CallArgs& call) override {
    RunArgs& args = std::get<RunArgs>(call);
    FANFOLD_RETURN_IF_ERROR(TakeProgram(args));
    inputs_.reserve(args.inputs.size());
    for (const TensorArg& given : args.inputs) {
      if (const absl::Status status = AddInput(given, args.name_space); !status.ok())
        return base::Annotate(status, "input " + base::Quote(given.name));
    }
    if (!residents_.empty() && !explains()) {
      for (const auto& [input, claim] : residents_)
        claim->writes |= keyed_->maybe_updated.contains(inputs_[input].name);
    }
    result_.as_lists = WantsLists(args);
    FANFOLD_RETURN_IF_ERROR(AddGuards(args.name_space, args.guards));
    FANFOLD_RETURN_IF_ERROR(placement_.Open(args, inputs_, run_.regions));
    return TakeMemoryBeforeUpload(args);
  }

  // Takes the results' memory before the upload if the plan is already cached. Otherwise concurrent
  // uploads could fill the memory, and each would then be refused its results.
  absl::Status TakeMemoryBeforeUpload(const RunArgs& args) {
    if (upload().missing_bytes() == 0 || explains() || !residents_.empty()) return absl::OkStatus();
    for (size_t i = 0; i < inputs_.size(); ++i) {
      // The plan may depend on the elements of such an input, which have not arrived.
      if (args.inputs[i].source == TensorArg::Source::kChunked &&
          kernels::CanFold(inputs_[i].tensor))
        return absl::OkStatus();
    }
    auto executable = run_.plans.Find(keyed_->key, inputs_);
    if (executable == nullptr) return absl::OkStatus();
    context_.metrics.CountPlanLookup(true);
    return TakeMemory(std::move(executable));
  }

  const kernels::Program& program() const { return changed_ ? *changed_ : keyed_->program; }

  // Programs count against the budget, since a queue of large ones takes as much memory as tensors.
  absl::Status TakeProgram(RunArgs& args) {
    int64_t bytes = args.program_message_bytes + args.program.nodes.size() * sizeof(kernels::Node);
    if (!args.kept_program.empty()) {
      if (bytes > 0) return base::Invalid("a request takes program or kept_program, not both");
      KeptPrograms::Entry kept = run_.programs.Find(args.kept_program);
      if (kept.program == nullptr)
        return absl::AbortedError("the server does not keep that program; send it again");
      keyed_ = std::move(kept.program);
      bytes = kept.bytes;
    } else if (!args.changes.empty()) {
      return base::Invalid("changes need a kept_program");
    } else if (args.keep_program && on_stream()) {
      bytes_to_keep_ = bytes;
    }
    for (const TensorArg& input : args.inputs) bytes += sizeof(Input) + input.name.size();
    absl::StatusOr<kernels::BufferPool::Reservation> reservation = context_.pool.Reserve(bytes);
    FANFOLD_RETURN_IF_ERROR(base::Annotate(reservation.status(), "the program"));
    program_memory_ = *std::move(reservation);
    if (keyed_ == nullptr) keyed_ = std::make_shared<KeyedProgram>(std::move(args.program));
    return args.changes.empty() ? absl::OkStatus() : ChangeAttributes(args);
  }

  absl::Status ChangeAttributes(RunArgs& args) {
    changed_ = keyed_->program;
    bool same_key = true;
    for (auto& [node, attribute] : args.changes) {
      const std::span<kernels::Attribute> attributes = node < changed_->nodes.size()
                                                           ? changed_->nodes[node].attributes
                                                           : std::span<kernels::Attribute>();
      const auto old = std::ranges::find(attributes, attribute.name, &kernels::Attribute::name);
      if (old == attributes.end()) {
        return base::Invalid("the kept program has no attribute ", base::Quote(attribute.name),
                             " at node ", node);
      }
      same_key &= old->value == attribute.value || (IsSetting(*old) && IsSetting(attribute));
      *old = std::move(attribute);
    }
    if (!same_key) keyed_ = std::make_shared<KeyedProgram>(*std::exchange(changed_, std::nullopt));
    return absl::OkStatus();
  }

  absl::Status AddInput(const TensorArg& given, std::string_view name_space) {
    Input& input = inputs_.emplace_back(Input{std::string(given.name)});
    if (given.source == TensorArg::Source::kResident) {
      input.kind = Input::Kind::kResident;
      input.resident_name = given.resident;
      FANFOLD_ASSIGN_OR_RETURN(Store::Claim * claim,
                               AddClaim(name_space, given.resident, /*writes=*/false));
      residents_.emplace_back(inputs_.size() - 1, claim);
      return absl::OkStatus();
    }
    kernels::Tensor& tensor = input.tensor;
    FANFOLD_ASSIGN_OR_RETURN(tensor, DescribeTensor(given));
    if (given.dtype.empty()) input.kind = Input::Kind::kPlain;
    if (explains() && !given.has_elements()) return absl::OkStatus();
    if (given.source == TensorArg::Source::kChunked)
      FANFOLD_RETURN_IF_ERROR(Hold(tensor.byte_count()));
    FANFOLD_RETURN_IF_ERROR(
        ReceiveTensor(given, tensor, upload_if_stream(), context_.pool, run_.regions));
    if (given.source != TensorArg::Source::kShared) return absl::OkStatus();
    context_.metrics.CountBytes(Traffic::kSharedIn, tensor.byte_count());
    if (kernels::CanFold(tensor)) {
      // The input may become a shape, and part of a cached plan's key, so it is copied out of the
      // client's reach.
      FANFOLD_ASSIGN_OR_RETURN(const kernels::Buffer copy,
                               context_.pool.Allocate(tensor.byte_count()));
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
    // An update is made in place only if the store and its input are the tensor's sole holders.
    for (const auto& [input, claim] : residents_) claim->resident.tensor.data.reset();
    if (auto executable = explains() ? nullptr : run_.plans.Find(keyed_->key, inputs_)) {
      context_.metrics.CountPlanLookup(true);
      return Schedule(std::move(executable));
    }
    run_.compiles.Submit(&usage(), {shared_from_this(), this});
    if (stopped_) Interrupt();
  }

  absl::Status Compile(const kernels::CompilePoll& poll) override {
    // A request just ahead may have compiled the same program meanwhile.
    compiled_ = run_.plans.Find(keyed_->key, inputs_);
    if (!std::exchange(lookup_counted_, true))
      context_.metrics.CountPlanLookup(compiled_ != nullptr);
    if (compiled_ == nullptr) {
      const Clock::time_point start = Clock::now();
      auto compiled = run_.plans.Add(program(), inputs_, poll);
      context_.metrics.CountStage(Stage::kCompile, Clock::now() - start);
      FANFOLD_ASSIGN_OR_RETURN(compiled_, std::move(compiled));
    }
    return explains() ? Explain(*compiled_) : absl::OkStatus();
  }

  void OnCompiled(absl::Status status) override {
    if (!status.ok() || explains()) return Finish(std::move(status));
    // Without a scope of its own, the request would wait for whichever poller has one open.
    const Scheduler::DispatchScope dispatch(context_.scheduler);
    Schedule(std::move(compiled_));
  }

  absl::Status TakeMemory(std::shared_ptr<const kernels::Executable> executable) {
    invocation_ = std::make_unique<kernels::Invocation>(std::move(executable));
    const kernels::Plan& plan = invocation().plan();
    FANFOLD_ASSIGN_OR_RETURN(result_.outputs,
                             placement_.PlaceOutputs(program(), inputs_, invocation()));
    int64_t sent_bytes = 0;
    for (const OutputTensor& output : result_.outputs) {
      if (!output.shared) sent_bytes = kernels::AddBytes(sent_bytes, output.tensor.byte_count());
    }
    FANFOLD_RETURN_IF_ERROR(CheckReplyFits(sent_bytes));
    if (MayUpdateInPlace()) UpdateInPlace();
    invocation().launch().stop = &stopped_;
    FANFOLD_RETURN_IF_ERROR(base::Annotate(Hold(sent_bytes), "the result"));
    ReplySize reply_size(result_.as_lists, on_stream());
    for (const OutputTensor& output : result_.outputs)
      FANFOLD_RETURN_IF_ERROR(reply_size.AddOutput(output));
    for (const kernels::Result& update : plan.updates) {
      const Input& target = inputs_[update.updated_input];
      FANFOLD_RETURN_IF_ERROR(reply_size.AddHeader(target.resident_name, target.tensor));
    }
    FANFOLD_RETURN_IF_ERROR(CheckReplyFits(reply_size.bytes()));
    FANFOLD_RETURN_IF_ERROR(ReserveReply(reply_size.bytes()));
    FANFOLD_RETURN_IF_ERROR(KeepUpdatesOnDevice(run_.resident_memory, invocation()));
    return invocation().Bind(program(), inputs_, context_.pool);
  }

  absl::Status CheckReplyFits(int64_t bytes) const {
    if (bytes <= origin_.caller->max_reply_bytes) return absl::OkStatus();
    return absl::AbortedError("the reply does not fit in a packet; send the run on a stream");
  }

  // A checkpoint must wait for a request that overwrites its tensors. So a request that will run or
  // queue for long writes to a second copy if there is room, which adds little to its time.
  bool MayUpdateInPlace() {
    constexpr double kLongCost = 32768 * kernels::kInlineCost;  // About a second of one core.
    const kernels::Executable& executable = *invocation().executable();
    if (executable.plan.updates.empty()) return false;
    if (!run_.has_checkpoints || executable.in_device_memory) return true;
    if (executable.cost < kLongCost &&
        !context_.scheduler.MayWaitLong(usage().queue, executable.cost))
      return true;
    int64_t bytes = kernels::AddBytes(executable.plan.workspace_bytes, executable.scratch_bytes);
    for (const kernels::Slot& slot : executable.plan.slots) {
      if (slot.kind == kernels::Slot::Kind::kResult) bytes = kernels::AddBytes(bytes, slot.bytes());
    }
    // The pool rounds each buffer up.
    return !context_.pool.CheckRoom(kernels::AddBytes(bytes, bytes / 8)).ok();
  }

  void UpdateInPlace() {
    SetOverwrites(true);
    if (!PlaceUpdates(inputs_, invocation())) SetOverwrites(false);
  }

  void Schedule(std::shared_ptr<const kernels::Executable> executable) {
    const absl::Status status = TakeMemory(std::move(executable));
    status.ok() ? Enqueue() : Finish(status);
  }

  void Enqueue() {
    context_.scheduler.Enqueue({shared_from_this(), this}, std::move(ticket_));
    if (stopped_) Interrupt();
  }

  void Interrupt() override {
    run_.compiles.Withdraw(&usage(), *this, stop_status_);
    context_.scheduler.Withdraw(usage().queue, *this, stop_status_);
  }

  kernels::Invocation& invocation() override { return *invocation_; }
  absl::Status CheckWanted(Clock::time_point now) override { return CheckLive(now); }

  void OnEnded(absl::Status status, const Scheduler::Timing& timing) override {
    result_.timing = timing;
    if (!status.ok()) return Finish(absl::IsCancelled(status) ? stop_status_ : std::move(status));
    Placement::Deliver(invocation(), result_.outputs, context_.metrics);
    for (const kernels::Result& update : invocation().plan().updates) {
      Store::Claim* claim =
          std::ranges::lower_bound(residents_, update.updated_input, {}, &ResidentInput::first)
              ->second;
      claim->replacement = invocation().tensor(update);
      result_.updated.push_back({claim->key.name, &claim->resident});
    }
    if (bytes_to_keep_ > 0)
      result_.kept_program = run_.programs.Keep(usage(), {keyed_, bytes_to_keep_});
    Finish(absl::OkStatus());
  }

  void Release() override {
    invocation_.reset();
    compiled_.reset();
    inputs_ = std::vector<Input>();
    keyed_.reset();
    changed_.reset();
    program_memory_ = {};
    placement_ = {};
  }

  absl::Status Explain(const kernels::Executable& executable) {
    auto explanation =
        std::make_unique<kernels::Explanation>(kernels::Explain(executable, program(), inputs_));
    FANFOLD_ASSIGN_OR_RETURN(const int64_t reply_bytes, ExplanationReplyBytes(*explanation));
    FANFOLD_RETURN_IF_ERROR(ReserveReply(reply_bytes));
    explanation_ = std::move(explanation);
    return absl::OkStatus();
  }

  // The index of a resident input, and the claim on its tensor.
  using ResidentInput = std::pair<int, Store::Claim*>;

  const RunContext& run_;
  std::shared_ptr<const KeyedProgram> keyed_;
  std::optional<kernels::Program> changed_;  // A kept program with this run's settings.
  int64_t bytes_to_keep_ = 0;
  kernels::BufferPool::Reservation program_memory_;
  std::shared_ptr<const kernels::Executable> compiled_;
  bool lookup_counted_ = false;
  std::vector<Input> inputs_;
  std::vector<ResidentInput> residents_;  // Sorted by index.
  Placement placement_;
  std::unique_ptr<kernels::Invocation> invocation_;
  RunResult result_;
  std::unique_ptr<kernels::Explanation> explanation_;
};

}  // namespace

std::shared_ptr<Request> MakeRunRequest(const RequestContext& context, const RunContext& run,
                                        Request::Origin origin) {
  return std::make_shared<RunRequest>(context, run, std::move(origin));
}

}  // namespace fanfold::server
