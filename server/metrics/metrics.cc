#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>
#include <prometheus/registry.h>

#include <array>
#include <atomic>

#include "base/status.h"

namespace fanfold::server {
namespace {

using prometheus::Counter;
using prometheus::Histogram;

double Seconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

Histogram::BucketBoundaries TimeBuckets() {
  return {1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3,
          0.01, 0.025,  0.05, 0.1,  0.25,   0.5,  1,    2.5,    10};
}

// A round can wait minutes for a worker.
Histogram::BucketBoundaries RoundBuckets() {
  Histogram::BucketBoundaries buckets = TimeBuckets();
  buckets.insert(buckets.end(), {30, 60, 300});
  return buckets;
}

class LevelCollector final : public prometheus::Collectable {
 public:
  LevelCollector(std::string device, std::function<Metrics::Levels()> read)
      : device_(std::move(device)), read_(std::move(read)) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const Metrics::Levels levels = read_();
    using Usage = kernels::DeviceMemory::Usage;
    const auto gauge = [&](const char* name, const char* help, auto value,
                           int64_t Usage::*on_device = nullptr) {
      prometheus::MetricFamily family{name, help, prometheus::MetricType::Gauge, {{}}};
      family.metric[0].gauge.value = static_cast<double>(value);
      if (on_device != nullptr) family.metric[0].label = {{"device", "cpu"}};
      if (on_device != nullptr && levels.device) {
        family.metric.emplace_back().label = {{"device", device_}};
        family.metric[1].gauge.value = static_cast<double>((*levels.device).*on_device);
      }
      return family;
    };
    std::vector<prometheus::MetricFamily> families = {
        gauge("fanfold_queue_depth", "Requests that are accepted and not yet running.",
              levels.queue_depth),
        gauge("fanfold_memory_bytes", "Memory in use by tensors, scratch and shared regions.",
              levels.memory_bytes, &Usage::used_bytes),
        gauge("fanfold_pooled_bytes", "Idle buffers kept for reuse.", levels.idle_bytes,
              &Usage::idle_bytes),
        gauge("fanfold_memory_limit_bytes", "The limit on memory in use and pooled.",
              levels.limit_bytes, &Usage::limit_bytes),
        gauge("fanfold_resident_tensors", "Resident tensors in all namespaces.",
              levels.resident_tensors),
        gauge("fanfold_resident_bytes", "The size of those tensors.", levels.resident_bytes),
        gauge("fanfold_shared_regions", "Registered shared-memory regions.", levels.shared_regions),
        gauge("fanfold_jobs", "Jobs with a connected worker.", levels.jobs),
        gauge("fanfold_workers", "Connected workers of all jobs.", levels.workers),
        gauge("fanfold_open_rounds", "Rounds that have begun and not ended.", levels.open_rounds),
        gauge("fanfold_oldest_round_seconds", "The age of the oldest of those, or 0.",
              Seconds(levels.oldest_round)),
    };
    if (levels.device) families.push_back(DeviceSeconds(*levels.device));
    return families;
  }

 private:
  prometheus::MetricFamily DeviceSeconds(const kernels::DeviceMemory::Usage& usage) const {
    prometheus::MetricFamily family{"fanfold_device_seconds_total",
                                    "What batches spent on the GPU, summed over its streams.",
                                    prometheus::MetricType::Counter};
    for (const auto& [stage, seconds] :
         {std::pair("upload", usage.upload_seconds), std::pair("compute", usage.compute_seconds),
          std::pair("download", usage.download_seconds)}) {
      family.metric.emplace_back().label = {{"device", device_}, {"stage", stage}};
      family.metric.back().counter.value = seconds;
    }
    return family;
  }

  const std::string device_;
  const std::function<Metrics::Levels()> read_;
};

}  // namespace

struct Metrics::State {
  static constexpr size_t kCodes = static_cast<size_t>(absl::StatusCode::kUnauthenticated) + 1;

  prometheus::Family<Counter>& CounterFamily(const char* name, const char* help) const {
    return prometheus::BuildCounter().Name(name).Help(help).Register(*registry);
  }
  prometheus::Family<Histogram>& HistogramFamily(const char* name, const char* help) const {
    return prometheus::BuildHistogram().Name(name).Help(help).Register(*registry);
  }

  // One series for each value of a label, in order.
  template <typename T, typename Values = std::initializer_list<std::string_view>,
            typename... Extra>
  static std::vector<T*> Series(prometheus::Family<T>& family, const char* label,
                                const Values& values, const Extra&... extra) {
    std::vector<T*> series;
    series.reserve(values.size());
    for (std::string_view value : values)
      series.push_back(&family.Add({{label, std::string(value)}}, extra...));
    return series;
  }

  Counter& Requests(Method method, absl::StatusCode code) {
    std::atomic<Counter*>& counter =
        requests[static_cast<size_t>(method)][static_cast<size_t>(code)];
    if (counter == nullptr) {
      counter =
          &request_family.Add({{"method", std::string(kMethodNames[static_cast<size_t>(method)])},
                               {"code", absl::StatusCodeToString(code)}});
    }
    return *counter;
  }

  const std::shared_ptr<prometheus::Registry> registry = std::make_shared<prometheus::Registry>();
  prometheus::Family<Counter>& request_family =
      CounterFamily("fanfold_requests_total", "Requests that have ended, unary or on a stream.");
  std::array<std::array<std::atomic<Counter*>, kCodes>, kMethodNames.size()> requests{};
  const std::vector<Histogram*> request_seconds =
      Series(HistogramFamily("fanfold_request_seconds", "From a request's arrival to its result."),
             "method", kMethodNames, TimeBuckets());
  Histogram& queue_seconds =
      HistogramFamily("fanfold_queue_seconds", "How long a program waited for the device.")
          .Add({}, TimeBuckets());
  Histogram& batch_size =
      HistogramFamily("fanfold_batch_size", "Requests in each batch.")
          .Add({}, Histogram::BucketBoundaries{1, 2, 4, 8, 16, 32, 64, 128, 256});
  const std::vector<Histogram*> stages =
      Series(HistogramFamily("fanfold_stage_seconds",
                             "Each chunked upload, compilation, batch, chunked download, "
                             "checkpoint and durable step."),
             "stage", {"receive", "compile", "kernel", "send", "checkpoint", "durable_step"},
             TimeBuckets());
  const std::vector<Counter*> refusals =
      Series(CounterFamily("fanfold_refusals_total",
                           "Requests refused for a limit or a token, and lanes for a ticket."),
             "reason", {"memory", "queue", "size", "draining", "token", "ticket"});
  // These two are indexed by Traffic. In the first, gRPC and the lanes share their series.
  const std::vector<Counter*> bytes =
      Series(CounterFamily("fanfold_moved_bytes_total",
                           "Messages and tensors on the wire, and tensors in shared memory."),
             "path", {"wire_in", "wire_out", "wire_in", "wire_out", "shared_in", "shared_out"});
  const std::vector<Counter*> wire_bytes =
      Series(CounterFamily("fanfold_wire_bytes_total",
                           "The bytes on the wire, by whether gRPC or a lane carried them."),
             "path", {"grpc_in", "grpc_out", "lane_in", "lane_out"});
  prometheus::Gauge& lanes = prometheus::BuildGauge()
                                 .Name("fanfold_lanes")
                                 .Help("Open lanes of all streams.")
                                 .Register(*registry)
                                 .Add({});
  const std::vector<Counter*> lookups = Series(
      CounterFamily("fanfold_plan_cache_lookups_total", "Programs looked up; a miss is compiled."),
      "result", {"miss", "hit"});
  const std::vector<Counter*> checkpoints =
      Series(CounterFamily("fanfold_checkpoints_total", "Attempts to write a checkpoint."),
             "outcome", {"failed", "ok"});
  const std::vector<Counter*> rounds =
      Series(CounterFamily("fanfold_rounds_total", "Rounds that have ended."), "outcome",
             {"completed", "aborted"});
  Histogram& round_seconds =
      HistogramFamily("fanfold_round_seconds", "From a round's first arrival to its result.")
          .Add({}, RoundBuckets());
  Histogram& straggler_seconds =
      HistogramFamily("fanfold_straggler_wait_seconds",
                      "From a round's first arrival to its last, or to its closing.")
          .Add({}, RoundBuckets());
  Counter& stragglers = CounterFamily("fanfold_stragglers_total",
                                      "Connected workers that an elastic round closed without.")
                            .Add({});
  const std::vector<Counter*> compressed_bytes =
      Series(CounterFamily("fanfold_compressed_bytes_total",
                           "Workers' compressed tensors, before and after their encoding."),
             "form", {"plain", "encoded"});
  const std::vector<Counter*> spills =
      Series(CounterFamily("fanfold_spills_total", "Attempts to keep a contribution on disk."),
             "outcome", {"failed", "ok"});
  Counter& spilled_bytes =
      CounterFamily("fanfold_spilled_bytes_total", "The size of the contributions kept on disk.")
          .Add({});
  Counter& refused_contributions =
      CounterFamily("fanfold_refused_contributions_total",
                    "Deltas and other tensors that an elastic round refused.")
          .Add({});
  const std::vector<Counter*> durable_steps =
      Series(CounterFamily("fanfold_durable_steps_total", "Attempts to sync a step to disk."),
             "outcome", {"failed", "ok"});

  std::shared_ptr<prometheus::Collectable> levels;
  std::unique_ptr<prometheus::Exposer> exposer;
};

Metrics::Metrics() : state_(std::make_unique<State>()) {
  state_->Requests(Method::kRun, absl::StatusCode::kOk);
}
Metrics::~Metrics() = default;

absl::StatusOr<int> Metrics::Serve(const std::string& address, const std::string& device,
                                   std::function<Levels()> read_levels) {
  try {
    state_->exposer = std::make_unique<prometheus::Exposer>(address);
  } catch (const std::exception& error) {
    return absl::UnavailableError(base::Cat("cannot listen on ", address, ": ", error.what()));
  }
  state_->levels = std::make_shared<LevelCollector>(device, std::move(read_levels));
  state_->exposer->RegisterCollectable(state_->registry);
  state_->exposer->RegisterCollectable(state_->levels);
  return state_->exposer->GetListeningPorts().front();
}

// The HTTP server takes two seconds to stop, so it is emptied and left to end with the process.
void Metrics::StopServing() {
  if (state_->exposer == nullptr) return;
  prometheus::Exposer* exposer = state_->exposer.release();
  exposer->RemoveCollectable(state_->levels);
  exposer->RemoveCollectable(state_->registry);
}

void Metrics::CountRequest(Method method, absl::StatusCode code, Clock::duration time) {
  state_->Requests(method, code).Increment();
  state_->request_seconds[static_cast<size_t>(method)]->Observe(Seconds(time));
}

void Metrics::CountRefusal(Refusal reason) {
  state_->refusals[static_cast<size_t>(reason)]->Increment();
}
void Metrics::CountQueueTime(Clock::duration time) { state_->queue_seconds.Observe(Seconds(time)); }
void Metrics::CountBatch(size_t size) { state_->batch_size.Observe(static_cast<double>(size)); }
void Metrics::CountStage(Stage stage, Clock::duration time) {
  state_->stages[static_cast<size_t>(stage)]->Observe(Seconds(time));
}
void Metrics::CountBytes(Traffic traffic, int64_t bytes) {
  const auto index = static_cast<size_t>(traffic);
  state_->bytes[index]->Increment(static_cast<double>(bytes));
  if (index < state_->wire_bytes.size())
    state_->wire_bytes[index]->Increment(static_cast<double>(bytes));
}
void Metrics::CountOpenLanes(int change) { state_->lanes.Increment(change); }
void Metrics::CountPlanLookup(bool hit) { state_->lookups[hit ? 1 : 0]->Increment(); }
void Metrics::CountCheckpoint(bool succeeded) {
  state_->checkpoints[succeeded ? 1 : 0]->Increment();
}
void Metrics::CountCompletedRound(Clock::duration time) {
  state_->rounds[0]->Increment();
  state_->round_seconds.Observe(Seconds(time));
}
void Metrics::CountAbortedRounds(size_t count) {
  state_->rounds[1]->Increment(static_cast<double>(count));
}
void Metrics::CountStragglerWait(Clock::duration time, size_t left_out) {
  state_->straggler_seconds.Observe(Seconds(time));
  state_->stragglers.Increment(static_cast<double>(left_out));
}
void Metrics::CountCompressed(int64_t plain_bytes, int64_t encoded_bytes) {
  state_->compressed_bytes[0]->Increment(static_cast<double>(plain_bytes));
  state_->compressed_bytes[1]->Increment(static_cast<double>(encoded_bytes));
}
void Metrics::CountSpill(bool succeeded, int64_t bytes) {
  state_->spills[succeeded ? 1 : 0]->Increment();
  if (succeeded) state_->spilled_bytes.Increment(static_cast<double>(bytes));
}
void Metrics::CountRefusedContribution() { state_->refused_contributions.Increment(); }
void Metrics::CountDurableStep(bool succeeded, Clock::duration time) {
  state_->durable_steps[succeeded ? 1 : 0]->Increment();
  if (succeeded) CountStage(Stage::kDurableStep, time);
}

}  // namespace fanfold::server
