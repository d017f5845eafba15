#include "server/rpc/codec/rounds_codec.h"

#include <algorithm>

#include "server/rpc/codec/tensor_codec.h"

namespace fanfold::server {
namespace {

int64_t WholeMicros(Clock::duration time) {
  return std::chrono::duration_cast<std::chrono::microseconds>(time).count();
}

void WritePastRound(const JobReport::PastRound& round, v1::ListJobsResponse::PastRound& out) {
  constexpr std::array kOutcomes = {"counted", "clipped", "refused", "late", "absent"};
  out.set_kind_name(std::string(round.kind.name));
  out.set_fragment(round.fragment);
  out.set_key(round.key);
  out.set_end_unix_micros(absl::ToUnixMicros(round.end));
  out.set_duration_micros(WholeMicros(round.duration));
  for (const JobReport::PastRound::Entry& entry : round.entries) {
    v1::ListJobsResponse::PastRound::Entry& written = *out.add_entries();
    written.set_rank(entry.rank);
    written.set_outcome(kOutcomes[static_cast<size_t>(entry.outcome)]);
    written.set_lateness_micros(WholeMicros(entry.lateness));
    if (entry.norm) written.set_norm(*entry.norm);
  }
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
                    request.any_rank(),
                    request.outlasts_others()};
  JobConfig& config = params.config;
  config.durable = request.durable();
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

void WriteJoined(const SendQueue::Notices::Joined& joined, const SendPolicy& policy,
                 v1::JoinResponse& out) {
  out.set_rank(joined.rank);
  out.set_epoch(joined.epoch);
  for (const char* feature : kRoundsFeatures) out.add_features(feature);
  v1::SendPolicy& written = *out.mutable_policy();
  written.set_chunk_bytes(policy.chunk_bytes);
  written.set_max_inline_bytes(policy.max_inline_bytes);
  written.set_max_open_contributions(policy.max_open_contributions);
  written.set_max_lead_bytes(policy.max_lead_bytes);
  written.set_pipe_slots(policy.pipe_slots);
  written.set_min_pipe_bytes(policy.min_pipe_bytes);
  written.set_min_pipe_bytes_per_tensor(policy.min_pipe_bytes_per_tensor);
}

void WriteResult(SendQueue::Result result, std::span<const v1::SharedRange> destinations,
                 v1::RoundResult& out) {
  using Delivery = SendQueue::Result::Delivery;
  out.set_tag(result.tag);
  if (result.output == nullptr) {
    out.set_code(static_cast<int>(result.refusal.code()));
    out.set_message(std::string(result.refusal.message()));
    return;
  }
  const RoundOutput& output = *result.output;
  out.mutable_contributors()->Add(output.contributors.begin(), output.contributors.end());
  out.set_step(output.step);
  out.set_weights_version(output.weights_version);
  if (output.counted_tag) out.set_counted_tag(*output.counted_tag);
  out.set_lateness_micros(output.lateness.count());
  out.set_lane_tag(result.lane_tag);
  out.set_ring_bytes(result.piped_bytes);
  out.set_peer(output.peer);
  out.set_match(output.match);
  if (!output.tree.empty()) out.set_tree(output.tree);
  out.mutable_ties()->Add(output.ties.begin(), output.ties.end());
  for (size_t i = 0; i < output.items.size(); ++i) {
    v1::Tensor& tensor = *out.add_tensors();
    tensor.set_name(output.items[i].name);
    WriteLayout(output.items[i].layout(), tensor);
    if (const auto& encoding = output.items[i].encoding)
      tensor.set_compression(static_cast<v1::Compression>(encoding->format));
    if (result.delivery == Delivery::kInline) tensor.set_raw(std::move(result.inline_bytes[i]));
    if (result.delivery == Delivery::kChunked && !IsTied(output.ties, i)) tensor.set_chunked(true);
    // A result that went back through a pipe has no destinations.
    if (!destinations.empty()) *tensor.mutable_shared() = destinations[i];
  }
}

void WriteJobReport(const JobReport& report, v1::ListJobsResponse::Job& out) {
  out.set_name(report.job.name);
  out.set_epoch(report.epoch);
  out.set_world_size(report.world_size);
  out.set_min_workers(report.min_workers);
  out.set_completed_rounds(report.completed_rounds);
  out.set_idle(report.idle);
  out.set_durable(report.durable);
  for (const auto& [name, step] : report.steps) {
    v1::ListJobsResponse::Fragment& written = *out.add_fragments();
    written.set_name(name);
    written.set_step(step);
  }
  for (const JobReport::PastRound& round : report.history)
    WritePastRound(round, *out.add_history());
  for (const JobReport::Worker& worker : report.workers) {
    v1::ListJobsResponse::Worker& written = *out.add_workers();
    written.set_rank(worker.rank);
    written.set_host(worker.host);
    written.set_pid(worker.pid);
    written.set_connected(worker.connected);
    written.set_counted(worker.counted);
    written.set_missed(worker.missed);
    written.set_refused(worker.refused);
    written.set_clipped(worker.clipped);
    written.set_bytes(worker.bytes);
    written.set_lateness_micros(WholeMicros(worker.lateness));
    if (worker.norm) written.set_norm(*worker.norm);
    if (worker.norm_ratio) written.set_norm_ratio(*worker.norm_ratio);
  }
  for (const JobReport::Round& round : report.open_rounds) {
    v1::ListJobsResponse::OpenRound& written = *out.add_open_rounds();
    written.set_key(round.key);
    if (round.kind <= kStep)
      written.set_kind(static_cast<v1::Contribution::Kind>(round.kind.number));
    written.set_kind_name(std::string(round.kind.name));
    written.set_fragment(round.fragment);
    written.set_age_micros(WholeMicros(round.age));
    written.mutable_arrived()->Add(round.arrived.begin(), round.arrived.end());
    written.mutable_missing()->Add(round.missing.begin(), round.missing.end());
  }
}

}  // namespace fanfold::server
