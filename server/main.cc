// fanfold-server: puts the parts together, serves until SIGINT or SIGTERM, and stops in order.

#include <grpc/grpc.h>
#include <openssl/crypto.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "base/status.h"
#include "base/units.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/cuda_device.h"
#include "proto/wire/transport.h"
#include "server/device/check.h"
#include "server/device/routing_device.h"
#include "server/device/self_test.h"
#include "server/log.h"
#include "server/options.h"
#include "server/rounds/threads.h"
#include "server/rpc/address.h"
#include "server/rpc/listener.h"
#include "server/rpc/rpc_server.h"
#include "server/store/spill_file.h"

namespace fanfold::server {
namespace {

// Call this before any thread starts, so that only sigwait sees the signals.
sigset_t BlockSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGHUP);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

void ConfigureProcess() {
  // gRPC's threads may still use OpenSSL while the process exits, so it must not clean up then.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  wire::KeepAllocatorWarm();
  grpc_init();  // Never shut down, since a kernel thread may drop the last reference to an RPC.
  umask(S_IRWXG | S_IRWXO);  // Only their owner can use sockets and checkpoints.
  // Each connection takes a descriptor, and the usual soft limit is 1,024.
  if (rlimit descriptors{}; getrlimit(RLIMIT_NOFILE, &descriptors) == 0) {
    descriptors.rlim_cur = descriptors.rlim_max;
    setrlimit(RLIMIT_NOFILE, &descriptors);
  }
  // The call that would raise either signal fails with an errno instead.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

kernels::CudaOptions CudaOptions(const Options& options) {
  // Each NVRTC takes memory that no limit counts.
  return {.memory_limit = options.device_memory_limit,
          .compile_threads = std::min(options.threads, 8)};
}

absl::StatusOr<std::unique_ptr<kernels::Device>> OpenCheckedCard(const Options& options) {
  // A card that is lost while it serves stops the server as a signal does, so the health check
  // fails while it drains. One that is lost during its check is only not used.
  const auto serving = std::make_shared<std::atomic<bool>>(false);
  kernels::CudaOptions cuda = CudaOptions(options);
  cuda.on_lost = [serving] {
    if (*serving) kill(getpid(), SIGTERM);
  };
  FANFOLD_ASSIGN_OR_RETURN(std::unique_ptr<kernels::Device> card, kernels::LoadCudaDevice(cuda));
  FANFOLD_RETURN_IF_ERROR(CheckCard(*card, *kernels::MakeInlineCpuDevice()));
  *serving = true;
  FANFOLD_RETURN_IF_ERROR(card->Health());
  spdlog::info("the GPU passed its check, with {}", card->Describe().software);
  return card;
}

absl::StatusOr<std::unique_ptr<kernels::Device>> OpenDevice(const Options& options) {
  if (options.device == "cpu") return kernels::MakeCpuDevice(options.threads);
  auto card = OpenCheckedCard(options);
  if (options.device == "cuda") {
    FANFOLD_RETURN_IF_ERROR(base::Annotate(card.status(), "--device cuda"));
    return card;
  }
  if (card.ok())
    return MakeRoutingDevice(*std::move(card), kernels::MakeCpuDevice(options.threads));
  // A machine without a GPU is ordinary, but a wrong result or a bad limit needs attention.
  const bool alarming = absl::IsDataLoss(card.status()) || absl::IsInvalidArgument(card.status());
  spdlog::log(alarming ? spdlog::level::warn : spdlog::level::info, "using the CPU: {}",
              std::string(card.status().message()));
  return kernels::MakeCpuDevice(options.threads);
}

bool RunSelfTest(const Options& options) {
  return SelfTest(kernels::LoadCudaDevice(CudaOptions(options)),
                  *kernels::MakeCpuDevice(options.threads), options.memory_limit, std::cout);
}

// The parts of a running server, which Serve owns.
struct ServerParts {
  kernels::BufferPool& pool;
  kernels::Device& device;
  Store& store;
  Regions& regions;
  Checkpointer* checkpointer;  // Null without a state directory.
  Metrics& metrics;
  Runtime& runtime;
  Jobs& jobs;
};

Metrics::Levels ReadLevels(const ServerParts& parts) {
  const Store::Totals store = parts.store.totals();
  const kernels::DeviceMemory* device = parts.device.memory();
  Metrics::Levels levels{.queue_depth = parts.runtime.scheduler().depth(),
                         .memory_bytes = parts.pool.used_bytes(),
                         .idle_bytes = parts.pool.idle_bytes(),
                         .limit_bytes = parts.pool.limit_bytes(),
                         .resident_tensors = store.tensors,
                         .resident_bytes = store.bytes,
                         .shared_regions = parts.regions.count()};
  if (device != nullptr) levels.device = device->usage();
  for (const JobReport& job : parts.jobs.Report()) {
    ++levels.jobs;
    levels.workers += std::ranges::count(job.workers, true, &JobReport::Worker::connected);
    levels.open_rounds += std::ssize(job.open_rounds);
    for (const JobReport::Round& round : job.open_rounds)
      levels.oldest_round = std::max(levels.oldest_round, round.age);
  }
  return levels;
}

absl::Status ServeMetrics(const std::string& address, const ServerParts& parts) {
  // The metrics library gives no reason when it cannot listen, so the address is tried first.
  FANFOLD_RETURN_IF_ERROR(Listener::Open(address).status());
  const auto read_levels = [parts] { return ReadLevels(parts); };
  FANFOLD_ASSIGN_OR_RETURN(const int port,
                           parts.metrics.Serve(address, parts.device.Describe().name, read_levels));
  spdlog::info("metrics on {}", WithPort(address, port));
  return absl::OkStatus();
}

absl::Status ServeUntilSignal(const Options& options, const RpcServer::Settings& settings,
                              const sigset_t& signals, const ServerParts& parts) {
  absl::StatusOr<std::unique_ptr<RpcServer>> rpc = RpcServer::Start(
      settings, {parts.runtime, parts.jobs, parts.pool, parts.regions, parts.metrics});
  FANFOLD_RETURN_IF_ERROR(base::Annotate(rpc.status(), "--listen"));
  absl::Status status;
  if (options.metrics_listen)
    status = base::Annotate(ServeMetrics(*options.metrics_listen, parts),
                            "--metrics-listen (off disables it)");
  if (status.ok()) {
    for (const std::string& address : (*rpc)->addresses()) spdlog::info("listening on {}", address);
    spdlog::info("TLS is {}, client certificates are {}, and a token is {}",
                 settings.tls ? "on" : "off",
                 options.tls_client_ca.empty() ? "not needed" : "needed",
                 settings.tokens ? "needed" : "not needed");
    spdlog::info("ready");
    int signal = 0;
    while (sigwait(&signals, &signal) == 0 && signal == SIGHUP)
      spdlog::info("ignoring SIGHUP; a restart reads the certificates and tokens again");
    if (parts.device.Health().ok())
      spdlog::info("stopping on {}", signal == SIGINT ? "SIGINT" : "SIGTERM");
  }
  (*rpc)->Drain(options.drain_timeout);
  status.Update(parts.device.Health());
  if (status.ok() && parts.checkpointer != nullptr) status = parts.checkpointer->Save().status();
  parts.metrics.StopServing();
  if (status.ok())
    spdlog::info("stopped{}", parts.checkpointer != nullptr ? ", with a checkpoint" : "");
  return status;
}

Runtime::Settings RuntimeSettings(const Options& options) {
  const absl::Duration delay = std::min(options.max_batch_delay, absl::Hours(24));
  const auto is_unix = [](const std::string& address) { return UnixPathOf(address).has_value(); };
  return {
      .limits = {options.max_batch_size, absl::ToChronoNanoseconds(delay), options.max_queue_size},
      .shares_memory = std::ranges::any_of(options.listen, is_unix),
      .has_lanes = options.lanes && !std::ranges::all_of(options.listen, is_unix)};
}

absl::Status PrepareSpillDirectory(const std::string& directory) {
  if (directory.empty()) return absl::OkStatus();
  std::error_code error;
  std::filesystem::create_directories(directory, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot make " + directory);
  return SpillFile::Create(directory, 0).status();
}

absl::Status Serve(const Options& options, const sigset_t& signals) {
  FANFOLD_RETURN_IF_ERROR(base::Annotate(PrepareSpillDirectory(options.spill_dir), "--spill-dir"));
  RpcServer::Settings settings{options.listen, std::nullopt, options.socket_mode, options.keepalive,
                               options.threads};
  if (!options.tls_cert.empty()) {
    FANFOLD_ASSIGN_OR_RETURN(settings.tls,
                             LoadTls(options.tls_cert, options.tls_key, options.tls_client_ca));
  }
  if (!options.token_file.empty()) {
    absl::StatusOr<Tokens> loaded = Tokens::Load(options.token_file);
    FANFOLD_RETURN_IF_ERROR(base::Annotate(loaded.status(), "--token-file"));
    settings.tokens = *std::move(loaded);
  }

  kernels::BufferPool pool(options.memory_limit);
  Metrics metrics;
  Store store(pool);
  Regions regions(pool);
  FANFOLD_ASSIGN_OR_RETURN(const std::unique_ptr<kernels::Device> device, OpenDevice(options));
  const ResidentMemory resident_memory(pool, device->memory());
  spdlog::info("fanfold-server {} on the {} ({}), {} threads, memory limit {}", FANFOLD_VERSION,
               device->Describe().name, device->Describe().instruction_set, options.threads,
               base::FormatBytes(options.memory_limit));

  std::unique_ptr<Checkpointer> checkpointer;
  if (options.state_dir) {
    auto opened = Checkpointer::Open(
        {*options.state_dir, options.checkpoint_interval, options.keep_checkpoints}, store,
        resident_memory, metrics);
    FANFOLD_RETURN_IF_ERROR(base::Annotate(opened.status(), "--state-dir"));
    checkpointer = *std::move(opened);
  }
  Runtime runtime({pool, *device, store, resident_memory, regions, checkpointer.get(), metrics},
                  RuntimeSettings(options));
  // The jobs are destroyed first, since their threads start requests that waited in the store.
  Jobs jobs({pool, store, resident_memory, checkpointer.get(), metrics, options.spill_dir},
            MakeTbbExecutor(options.threads), MakeThreadTimer());
  return ServeUntilSignal(
      options, settings, signals,
      {pool, *device, store, regions, checkpointer.get(), metrics, runtime, jobs});
}

}  // namespace
}  // namespace fanfold::server

int main(int argc, char** argv) {
  namespace server = fanfold::server;
  const std::variant<server::Options, int> parsed = server::ParseOptions(argc, argv);
  if (const int* exit_status = std::get_if<int>(&parsed)) return *exit_status;
  const auto& options = std::get<server::Options>(parsed);
  if (options.self_test) return server::RunSelfTest(options) ? 0 : 1;
  const sigset_t signals = server::BlockSignals();
  server::StartLog(options.json_log);
  server::ConfigureProcess();
  const absl::Status status = server::Serve(options, signals);
  if (!status.ok()) spdlog::error("{}", std::string(status.message()));
  return status.ok() ? 0 : 1;
}
