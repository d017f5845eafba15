// What the server counts, for Prometheus. No label holds a name that a user chose.

#ifndef FANFOLD_SERVER_METRICS_METRICS_H_
#define FANFOLD_SERVER_METRICS_METRICS_H_

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/refusal.h"
#include "kernels/core/device_memory.h"

namespace fanfold::server {

using base::Refusal;
using Clock = std::chrono::steady_clock;

// The calls of the Runtime service, in the order of the fields of Call.request.
enum class Method : uint8_t { kRun, kExplain, kPut, kGet, kDelete, kList, kCheckpoint, kInfo };
inline constexpr std::array<std::string_view, 8> kMethodNames = {
    "Run", "Explain", "Put", "Get", "Delete", "List", "Checkpoint", "Info"};

enum class Stage : uint8_t { kReceive, kCompile, kKernel, kSend, kCheckpoint, kDurableStep };
enum class Traffic : uint8_t { kGrpcIn, kGrpcOut, kLaneIn, kLaneOut, kSharedIn, kSharedOut };

// Thread-safe.
class Metrics {
 public:
  // The gauges, which are read at each scrape.
  struct Levels {
    int64_t queue_depth = 0;
    int64_t memory_bytes = 0, idle_bytes = 0, limit_bytes = 0;
    int64_t resident_tensors = 0, resident_bytes = 0;
    int64_t shared_regions = 0;
    std::optional<kernels::DeviceMemory::Usage> device;  // If the device has memory.
    int64_t jobs = 0, workers = 0, open_rounds = 0;
    Clock::duration oldest_round{};
  };

  Metrics();
  ~Metrics();

  // Serves /metrics at HOST:PORT, and returns the port. StopServing is for when the process ends.
  absl::StatusOr<int> Serve(const std::string& address, const std::string& device,
                            std::function<Levels()> read_levels);
  void StopServing();

  void CountRequest(Method method, absl::StatusCode code, Clock::duration time);
  void CountRefusal(Refusal reason);
  void CountQueueTime(Clock::duration time);
  void CountBatch(size_t size);
  void CountStage(Stage stage, Clock::duration time);
  void CountBytes(Traffic traffic, int64_t bytes);
  void CountOpenLanes(int change);
  void CountPlanLookup(bool hit);
  void CountCheckpoint(bool succeeded);
  void CountCompletedRound(Clock::duration time);
  void CountAbortedRounds(size_t count);
  void CountStragglerWait(Clock::duration time, size_t left_out);
  void CountCompressed(int64_t plain_bytes, int64_t encoded_bytes);
  void CountSpill(bool succeeded, int64_t bytes);
  void CountRefusedContribution();
  void CountDurableStep(bool succeeded, Clock::duration time);

 private:
  struct State;
  const std::unique_ptr<State> state_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_METRICS_METRICS_H_
