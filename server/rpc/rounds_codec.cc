#include "server/rpc/rounds_codec.h"

#include <set>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "server/rounds/strict/strict_round.h"
#include "server/rpc/request.h"
#include "server/rpc/tensor_codec.h"

namespace fanfold::server {
namespace {

using ItemSource = Contribution::Item::Source;

constexpr int kMaxRoundTensors = 65536;

kernels::Node DecodeOptimizer(const v1::Contribution& given) {
  kernels::Node optimizer{absl::AsciiStrToLower(given.optimizer())};
  for (const v1::Attribute& setting : given.optimizer_settings()) {
    kernels::Attribute& attribute = optimizer.attributes.emplace_back(DecodeAttribute(setting));
    // So that workers agree on 1 and 1.0.
    if (setting.has_integer()) attribute.value = static_cast<double>(setting.integer());
  }
  std::ranges::stable_sort(optimizer.attributes, {}, &kernels::Attribute::name);
  return optimizer;
}

absl::Status DescribeItem(const v1::Tensor& given, Contribution::Item& item) {
  item.name = given.name();
  if (item.name.size() > kMaxNameBytes)
    return base::Invalid("a name is limited to ", kMaxNameBytes, " bytes");
  if (given.has_resident()) return base::Invalid("a resident tensor cannot join a round");
  FANFOLD_ASSIGN_OR_RETURN(item.tensor, DescribeTensor(given));
  return absl::OkStatus();
}

// `share` is how many of its bytes are this server's.
absl::Status ReceiveItem(const v1::Tensor& given, int64_t share, Contribution::Item& item,
                         Services& services) {
  if (given.chunked()) {
    item.source = ItemSource::kChunked;
    return absl::OkStatus();
  }
  item.source = given.has_shared() ? ItemSource::kShared : ItemSource::kHeld;
  if (given.has_shared() || share == item.tensor.byte_count())
    return ReceiveTensor(given, item.tensor, nullptr, services);
  kernels::Tensor stripes{item.tensor.dtype, {share / ElementBytes(item.tensor.dtype)}};
  FANFOLD_RETURN_IF_ERROR(
      base::Annotate(ReceiveTensor(given, stripes, nullptr, services), "this server's stripes"));
  item.tensor.data = std::move(stripes.data);
  return absl::OkStatus();
}

absl::Status FindDestination(const v1::Tensor& given, int64_t rows, Contribution::Item& item,
                             Services& services) {
  if (!given.has_shared()) return base::Invalid("it must lie in shared memory");
  kernels::Tensor result = {item.tensor.dtype, item.tensor.shape};
  if (rows > 0) result.shape.insert(result.shape.begin(), rows);
  FANFOLD_RETURN_IF_ERROR(base::CheckedElementCount(result.shape).status());
  FANFOLD_RETURN_IF_ERROR(ReceiveTensor(given, result, nullptr, services));
  item.destination = std::move(result.data);
  return absl::OkStatus();
}

absl::Status UseRing(const v1::Contribution& given, Contribution& out, Services& services) {
  if (!given.destinations().empty() || std::ranges::any_of(given.tensors(), HasElements))
    return base::Invalid("a contribution with a ring can have no elements and no destinations");
  FANFOLD_ASSIGN_OR_RETURN(out.ring, services.regions.FindPipe(given.ring()));
  for (Contribution::Item& item : out.items) item.source = ItemSource::kRing;
  return absl::OkStatus();
}

absl::Status DecodeItems(const v1::Contribution& given, const Jobs::Membership& member,
                         Contribution& out, Services& services) {
  const auto annotate = [&](const absl::Status& status, std::string_view what, int i) {
    if (status.ok()) return status;
    const std::string& name = given.tensors(i).name();
    return base::Annotate(status, base::Cat(what, name.empty() ? "" : " " + base::Quote(name)));
  };
  const JoinParams::JobConfig& config = member.job->config();
  out.items.resize(given.tensors_size());
  for (int i = 0; i < given.tensors_size(); ++i)
    FANFOLD_RETURN_IF_ERROR(annotate(DescribeItem(given.tensors(i), out.items[i]), "tensor", i));
  if (!given.ring().empty()) return UseRing(given, out, services);
  const std::vector<base::TensorStripes> stripes = StripesOf(out, config);
  const bool listens = out.kind == RoundKind::kBroadcast && member.id.rank != out.root;
  const int64_t rows = out.kind == RoundKind::kAllGather ? config.world_size : 0;
  for (int i = 0; i < given.tensors_size(); ++i) {
    if (!listens || given.tensors(i).chunked())
      FANFOLD_RETURN_IF_ERROR(annotate(
          ReceiveItem(given.tensors(i), stripes[i].bytes(), out.items[i], services), "tensor", i));
    if (!given.destinations().empty())
      FANFOLD_RETURN_IF_ERROR(annotate(
          FindDestination(given.destinations(i), rows, out.items[i], services), "destination", i));
  }
  return absl::OkStatus();
}

}  // namespace

JoinParams DecodeJoinParams(const v1::JoinRequest& request) {
  constexpr int64_t kLongestWaitMicros = std::chrono::microseconds(std::chrono::years(1)).count();
  JoinParams params{{request.name_space(), request.job()},
                    {request.world_size(), request.min_workers()},
                    request.has_rank() ? std::optional(request.rank()) : std::nullopt,
                    request.host(),
                    request.pid(),
                    request.epoch(),
                    request.worker_id(),
                    request.rejoin(),
                    request.any_rank()};
  JoinParams::JobConfig& config = params.config;
  if (request.min_workers() != 0) {
    config.straggler_wait = std::chrono::microseconds(
        std::clamp<int64_t>(request.straggler_wait_micros(), -1, kLongestWaitMicros));
  } else {
    if (request.servers_size() > 1)
      config.servers = {request.servers().begin(), request.servers().end()};
    config.server_index = request.server_index();
  }
  return params;
}

absl::StatusOr<Contribution> DecodeContribution(const v1::Contribution& given,
                                                const Jobs::Membership& member,
                                                Clock::time_point now, Services& services) {
  if (given.kind() < v1::Contribution::KIND_ALL_REDUCE ||
      given.kind() > v1::Contribution::KIND_STEP)
    return base::Invalid("the contribution is of no kind that this server knows");
  if (given.timeout_micros() < 0) return base::Invalid("timeout_micros is negative");
  if (given.tensors_size() > kMaxRoundTensors) {
    return absl::ResourceExhaustedError(base::Cat("a contribution has ", given.tensors_size(),
                                                  " tensors, over the limit of ",
                                                  kMaxRoundTensors));
  }
  if (given.average_size() > kMaxRoundTensors) {
    return absl::ResourceExhaustedError(base::Cat("average has ", given.average_size(),
                                                  " names, over the limit of ", kMaxRoundTensors));
  }
  if (!given.destinations().empty() && given.destinations_size() != given.tensors_size())
    return base::Invalid("there are ", given.destinations_size(), " destinations for ",
                         given.tensors_size(), " tensors");

  Contribution out{given.tag(),
                   static_cast<RoundKind>(given.kind() - v1::Contribution::KIND_ALL_REDUCE),
                   given.key()};
  if (out.kind == RoundKind::kAllReduce) {
    FANFOLD_ASSIGN_OR_RETURN(out.op, ParseReduceOp(given.op()));
  } else if (out.kind == RoundKind::kStep) {
    out.op = ReduceOp::kMean;
    out.optimizer = DecodeOptimizer(given);
    out.weights_epoch = given.weights_epoch();
    const std::set<std::string> average(given.average().begin(), given.average().end());
    out.average.assign(average.begin(), average.end());
  } else if (out.kind == RoundKind::kBroadcast) {
    out.root = given.root();
  }
  if (given.has_weight()) out.weight = given.weight();
  out.deadline = DeadlineAfter(now, std::chrono::microseconds(given.timeout_micros()));

  // Many open contributions of many small tensors take memory as a few large ones do.
  size_t header_bytes = sizeof(Contribution) + given.optimizer().size();
  for (const v1::Attribute& setting : given.optimizer_settings())
    header_bytes += sizeof(kernels::Attribute) + setting.ByteSizeLong();
  for (const std::string& name : out.average)
    header_bytes += 2 * (sizeof(std::string) + name.size());
  for (const v1::Tensor& tensor : given.tensors())
    header_bytes += 2 * (sizeof(Contribution::Item) + tensor.name().size() +
                         sizeof(int64_t) * tensor.shape_size());
  FANFOLD_ASSIGN_OR_RETURN(kernels::BufferPool::Reservation header,
                           services.pool.Reserve(header_bytes));
  out.header_memory = std::make_shared<kernels::BufferPool::Reservation>(std::move(header));
  FANFOLD_RETURN_IF_ERROR(DecodeItems(given, member, out, services));
  return out;
}

void WriteJobReport(const JobReport& report, v1::ListJobsResponse::Job& out) {
  out.set_name(report.job.name);
  out.set_epoch(report.epoch);
  out.set_world_size(report.world_size);
  out.set_min_workers(report.min_workers);
  out.set_completed_rounds(report.completed_rounds);
  for (const JobReport::Worker& worker : report.workers) {
    v1::ListJobsResponse::Worker& written = *out.add_workers();
    written.set_rank(worker.rank);
    written.set_host(worker.host);
    written.set_pid(worker.pid);
    written.set_connected(worker.connected);
  }
  for (const JobReport::Round& round : report.open_rounds) {
    v1::ListJobsResponse::OpenRound& written = *out.add_open_rounds();
    written.set_key(round.key);
    written.set_kind(static_cast<v1::Contribution::Kind>(static_cast<int>(round.kind) +
                                                         v1::Contribution::KIND_ALL_REDUCE));
    written.set_age_micros(
        std::chrono::duration_cast<std::chrono::microseconds>(round.age).count());
    written.mutable_arrived()->Add(round.arrived.begin(), round.arrived.end());
    written.mutable_missing()->Add(round.missing.begin(), round.missing.end());
  }
}

}  // namespace fanfold::server
