// Times compiled programs on the CPU device, from taking their memory to having their results.
//
//   fanfold-kernel-bench --workloads=FILE [--data=DIR] [--threads=N] [Google Benchmark's flags]
//
// With --device=cuda, inputs and results lie on the card, and median_us is the kernels' time
// between CUDA events.
//
// With --copies=N, runs take turns on N sets of inputs and results, so that caches hold less of
// them.
//
// With --avx512=off, a machine that has AVX-512 runs the loops of AVX2. With --assembler=off,
// chains are interpreted.
//
// With --data, inputs come from DIR/WORKLOAD.INPUT.bin and results go to DIR/WORKLOAD.OUTPUT.out.
// So do a card's resident inputs, as the first run leaves them.

#include <benchmark/benchmark.h>
#include <hwy/targets.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <thread>

#include "base/status.h"
#include "kernels/compiler/compile.h"
#include "kernels/core/invocation.h"
#include "kernels/core/scalar.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/cuda_device.h"
#include "tests/kernels/support/executable_memory.h"

namespace fanfold::kernels {
namespace {

using nlohmann::json;

constexpr size_t kPeriod = 1'000'003;  // Made-up inputs repeat after this many elements.

template <typename T>
T ValueOf(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

template <typename List>
List ListOf(const json& list) {
  const auto items = list.get<std::vector<typename List::value_type>>();
  return {items.begin(), items.end()};
}

Attribute::Value AttributeOf(const json& value) {
  if (value.is_array()) return ListOf<Shape>(value);
  if (value.is_string()) return value.get<std::string>();
  if (value.is_boolean()) return value.get<bool>();
  return value.get<double>();
}

Program ProgramOf(const json& workload) {
  Program program{{}, ListOf<decltype(Program::outputs)>(workload["outputs"])};
  for (const json& given : workload["nodes"]) {
    Node& node = program.nodes.emplace_back(
        Node{given["op"], ListOf<decltype(Node::inputs)>(given["inputs"]),
             ListOf<decltype(Node::outputs)>(given["outputs"])});
    const json attributes = given.value("attributes", json::object());
    for (const auto& [name, value] : attributes.items())
      node.attributes.push_back({name, AttributeOf(value)});
  }
  return program;
}

Input InputOf(const json& given, const std::string& prefix, BufferPool& pool) {
  const std::string name = given["name"];
  const Tensor tensor = ValueOf(pool.AllocateTensor(
      ValueOf(base::ParseDType(given["dtype"].get<std::string>())), ListOf<Shape>(given["shape"])));
  if (prefix.empty() || given.contains("value")) {
    const auto range =
        given.value("range", std::array{given.value("value", -1.0), given.value("value", 1.0)});
    std::minstd_rand random(std::hash<std::string>()(name));
    VisitDType(tensor.dtype, [&]<typename T>(T) {
      const std::span<T> elements = tensor.elements<T>();
      for (T& element : elements.first(std::min(kPeriod, elements.size())))
        element = Convert<T>(range[0] + (range[1] - range[0]) * (random() * 0x1p-31));
      for (size_t i = kPeriod; i < elements.size(); i += kPeriod)
        std::copy_n(elements.begin(), std::min(kPeriod, elements.size() - i), &elements[i]);
    });
  } else if (!std::ifstream(prefix + name + ".bin", std::ios::binary)
                  .read(reinterpret_cast<char*>(tensor.data.get()), tensor.byte_count())) {
    throw std::runtime_error("cannot read " + prefix + name + ".bin");
  }
  return {name, tensor,
          given.value("resident", false) ? Input::Kind::kResident : Input::Kind::kTensor, name};
}

void MoveToDevice(Tensor& tensor, DeviceMemory& memory) {
  Buffer moved = ValueOf(memory.Allocate(tensor.byte_count()));
  const absl::Status status = memory.Upload(tensor.bytes(), moved.get());
  if (!status.ok()) throw std::runtime_error(status.ToString());
  tensor.data = std::move(moved);
}

void SaveFromDevice(const Tensor& tensor, DeviceMemory& memory, const std::string& path) {
  std::vector<std::byte> bytes(tensor.byte_count());
  const absl::Status status = memory.Download(tensor.data.get(), bytes);
  if (!status.ok()) throw std::runtime_error(status.ToString());
  std::ofstream(path, std::ios::binary)
      .write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
}

// Unless `fetch`, results stay in the device's own memory if it has any.
Invocation RunOnce(Device& device, const std::shared_ptr<const Executable>& executable,
                   const Program& program, std::span<const Input> inputs, BufferPool& pool,
                   bool fetch) {
  Invocation invocation(executable);
  invocation.ShareInputs();
  for (const Result& update : executable->plan.updates) {
    if (MayUpdateInPlace(executable->plan, update)) {
      invocation.Place(update.slot, inputs[update.updated_input].tensor.data);
    }
  }
  const bool keep = !fetch && executable->in_device_memory;
  for (int i = 0; keep && i < executable->plan.slots.size(); ++i) {
    const Slot& slot = executable->plan.slots[i];
    if (slot.kind == Slot::Kind::kResult && !invocation.placed(i))
      invocation.Place(i, ValueOf(device.memory()->Allocate(slot.bytes())));
  }
  absl::Status status = invocation.Bind(program, inputs, pool);
  for (size_t i = 0; keep && status.ok() && i < executable->plan.slots.size(); ++i) {
    if (invocation.launch().device_slots[i] != nullptr) invocation.launch().slots[i] = nullptr;
  }
  if (status.ok()) {
    std::atomic<bool> done = false;
    device.RunInline({executable, {&invocation.launch()}, [&] { done = true; }});
    while (!done) std::this_thread::yield();
    status = invocation.launch().status;
  }
  if (!status.ok()) throw std::runtime_error(status.ToString());
  return invocation;
}

void Measure(benchmark::State& state, const json& workload, const std::string& data, int copies,
             Device& device) {
  const std::string prefix =
      data.empty() ? "" : base::Cat(data, "/", workload["name"].get<std::string>(), ".");
  BufferPool pool(kTooManyBytes);
  const Program program = ProgramOf(workload);
  struct Copy {
    std::vector<Input> inputs;
    std::optional<Invocation> last;  // It keeps its memory from the other copies.
  };
  std::vector<Copy> turns(copies);
  for (Copy& copy : turns) {
    for (const json& input : workload["inputs"])
      copy.inputs.push_back(InputOf(input, prefix, pool));
    const json constants = workload.value("constants", json::object());
    for (const auto& [name, value] : constants.items()) {
      const json given = {{"name", name},
                          {"dtype", value.is_number_integer() ? "int64" : "float64"},
                          {"shape", json::array()},
                          {"value", value}};
      copy.inputs.emplace_back(InputOf(given, prefix, pool)).kind = Input::Kind::kPlain;
    }
  }
  const auto executable = ValueOf(CompileFor(device, program, turns[0].inputs));
  DeviceMemory* const memory = device.memory();
  for (Copy& copy : turns) {
    for (Input& input : copy.inputs) {
      if (memory != nullptr && input.kind != Input::Kind::kPlain)
        MoveToDevice(input.tensor, *memory);
    }
    const Invocation& first =
        copy.last.emplace(RunOnce(device, executable, program, copy.inputs, pool, /*fetch=*/true));
    for (size_t i = 0; i < program.outputs.size() && !prefix.empty(); ++i) {
      const Tensor output = first.tensor(first.plan().outputs[i]);
      std::ofstream(prefix + program.outputs[i] + ".out", std::ios::binary)
          .write(reinterpret_cast<const char*>(output.data.get()), output.byte_count());
    }
    for (const Input& input : copy.inputs) {
      if (memory != nullptr && !prefix.empty() && input.kind == Input::Kind::kResident)
        SaveFromDevice(input.tensor, *memory, prefix + input.name + ".out");
    }
  }
  const auto now = [&] {
    const std::chrono::duration<double> host = std::chrono::steady_clock::now().time_since_epoch();
    return memory != nullptr ? memory->usage().compute_seconds : host.count();
  };
  std::vector<double> micros;
  for ([[maybe_unused]] auto iteration : state) {
    Copy& copy = turns[micros.size() % copies];
    const double start = now();
    copy.last.reset();
    copy.last = RunOnce(device, executable, program, copy.inputs, pool, /*fetch=*/false);
    micros.push_back(1e6 * (now() - start));
  }
  std::ranges::sort(micros);
  state.counters["median_us"] = micros[micros.size() / 2];
  state.counters["io_bytes"] = static_cast<double>(InputAndResultBytes(executable->plan));
  state.counters["peak_bytes"] = static_cast<double>(PeakBytes(*executable));
  if (memory == nullptr) state.counters["tasks"] = static_cast<double>(CountCpuTasks(*executable));
  state.SetBytesProcessed(state.iterations() * InputAndResultBytes(executable->plan));
}

int Main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  std::map<std::string, std::string> flags = {
      {"--workloads", ""},
      {"--data", ""},
      {"--copies", "1"},
      {"--device", "cpu"},
      {"--avx512", "on"},
      {"--assembler", "on"},
      {"--threads", std::to_string(std::thread::hardware_concurrency())}};
  for (const std::string flag : std::span(argv + 1, argc - 1)) {
    const size_t equals = flag.find('=');
    if (!flags.contains(flag.substr(0, equals))) throw std::runtime_error("unknown flag " + flag);
    flags[flag.substr(0, equals)] = flag.substr(equals + 1);
  }
  std::ifstream file(flags["--workloads"]);
  if (!file)
    throw std::runtime_error(
        "--workloads must name a file such as tests/bench/kernels/workloads.json");
  if (flags["--device"] != "cpu" && flags["--device"] != "cuda")
    throw std::runtime_error("--device must be cpu or cuda");
  if (flags["--assembler"] == "off") test::ForbidExecutableMemory();
#if HWY_ARCH_X86
  if (flags["--avx512"] == "off") hwy::DisableTargets(HWY_AVX2 - 1);
#endif
  const std::unique_ptr<Device> device = flags["--device"] == "cuda"
                                             ? ValueOf(LoadCudaDevice({}))
                                             : MakeCpuDevice(std::stoi(flags["--threads"]));
  benchmark::AddCustomContext("instruction_set", device->Describe().instruction_set);
  for (const json& workload : json::parse(file)) {
    const auto measure = [workload, &flags, &device](benchmark::State& state) {
      Measure(state, workload, flags["--data"], std::max(1, std::stoi(flags["--copies"])), *device);
    };
    benchmark::RegisterBenchmark(workload["name"].get<std::string>().c_str(), measure)
        ->UseRealTime()
        ->Unit(benchmark::kMicrosecond);
  }
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}

}  // namespace
}  // namespace fanfold::kernels

int main(int argc, char** argv) try {
  return fanfold::kernels::Main(argc, argv);
} catch (const std::exception& error) {
  std::cerr << "fanfold-kernel-bench: " << error.what() << '\n';
  return 1;
}
