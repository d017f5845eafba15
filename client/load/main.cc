// fanfold-load: its flags, and the sweep over levels of load.

#include <unistd.h>

#include <deque>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/shape.h"
#include "client/cli/program_main.h"
#include "client/cli/values/literal.h"
#include "client/cpp/fail.h"
#include "client/load/all_reduce.h"
#include "client/load/report.h"
#include "client/load/saved_program.h"

namespace fanfold::load {
namespace {

constexpr size_t kMostLevels = 1000;
constexpr int kMostInFlight = 1 << 20;

struct Flags {
  cli::Connection connection = cli::Connection::FromEnvironment();
  std::string workload = "small";
  std::string op;
  std::optional<std::string> program;
  std::vector<std::string> inputs;
  std::string dtype = "float32";
  Attributes attributes;
  bool grad = false;
  std::string concurrency = "1";
  std::optional<std::string> rate;
  LoadLevel level;
  int connections = 1;
  bool shared_buffers = false;
  AllReduceSpec all_reduce;
  Format format = Format::kTable;
};

// A comma-separated list of numbers and of ranges START:END:STEP, where no STEP means doubling.
std::vector<double> ParseSweep(const std::string& flag, const std::string& text, double most) {
  std::vector<double> levels;
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    std::vector<double> range;
    for (const absl::string_view part : absl::StrSplit(item, ':')) {
      double& number = range.emplace_back();
      if (!absl::SimpleAtod(part, &number) || !(number > 0 && number <= most)) {
        throw CLI::ValidationError(
            flag, base::Cat(base::Quote({part.data(), part.size()}),
                            " is not a number above 0 and up to ", static_cast<int64_t>(most)));
      }
    }
    const double end = range[range.size() > 1 ? 1 : 0];
    if (range.size() > 3 || end < range[0]) {
      throw CLI::ValidationError(flag, "a range is START:END or START:END:STEP, upward");
    }
    for (double level = range[0]; level <= end;) {
      if (levels.size() == kMostLevels) {
        throw CLI::ValidationError(flag, base::Cat("a sweep has at most ", kMostLevels, " levels"));
      }
      levels.push_back(level);
      level += range.size() == 3 ? range[2] : level;
    }
  }
  return levels;
}

std::vector<LoadLevel> LevelsOf(const Flags& flags) {
  if (flags.level.duration.count() == 0) throw CLI::ValidationError("--duration", "it cannot be 0");
  std::vector<LoadLevel> levels;
  if (flags.rate) {
    for (const double rate : ParseSweep("--rate", *flags.rate, 1e8)) {
      levels.emplace_back(flags.level).rate = rate;
    }
    return levels;
  }
  for (const double count : ParseSweep("--concurrency", flags.concurrency, kMostInFlight)) {
    if (count != std::floor(count)) throw CLI::ValidationError("--concurrency", "it must be whole");
    levels.emplace_back(flags.level).concurrency = static_cast<int64_t>(count);
  }
  return levels;
}

WorkloadSpec SpecOf(const Flags& flags) {
  if (flags.program) return SavedWorkload(*flags.program);
  if (flags.op.empty()) return NamedWorkload(flags.workload);
  WorkloadSpec spec{absl::AsciiStrToLower(flags.op), flags.op, {}, flags.attributes, flags.grad};
  for (const std::string& input : flags.inputs) {
    const size_t colon = input.find(':');
    const bool typed = colon != std::string::npos;
    spec.inputs.push_back(
        {internal::OrThrow(base::ParseDType(typed ? input.substr(0, colon) : flags.dtype)),
         cli::ParseIntegers(typed ? input.substr(colon + 1) : input)});
  }
  return spec;
}

// Returns whether the run passes: it had right results, and no errors other than refusals.
bool ReportErrors(const Measurement& m) {
  const auto say = [](int64_t count, const char* what, const std::string& example) {
    if (count > 0) std::cerr << "fanfold-load: " << count << what << example << '\n';
  };
  say(m.wrong, " results were wrong", "");
  say(m.refused, " requests were refused, the first with: ", m.first_refusal);
  say(m.failed, " requests failed, the first with ", m.first_failure);
  if (m.latency.count() + m.errors() == 0) {
    std::cerr << "fanfold-load: no request began after the warm-up; raise --duration\n";
  }
  return m.wrong + m.failed == 0 && m.latency.count() > 0;
}

// Prints the row that `measure` gives for each level, and returns the exit status.
template <typename Measure>
int Sweep(const std::vector<LoadLevel>& levels, Format format, Measure measure) {
  bool passed = true;
  for (const LoadLevel& level : levels) {
    const Row row = measure(level);
    std::cout << FormatRow(row, format, &level == levels.data()) << std::flush;
    passed &= ReportErrors(row.measurement);
    if (row.measurement.server_lost) break;
  }
  return passed ? 0 : 1;
}

std::vector<Client> Connect(const cli::Connection& connection, int count) {
  const ClientOptions options = connection.Options();
  std::vector<Client> clients;
  while (std::ssize(clients) < count) clients.emplace_back(connection.target, options);
  return clients;
}

int SweepRequests(const Flags& flags) {
  const std::vector<LoadLevel> levels = LevelsOf(flags);
  const WorkloadSpec spec = SpecOf(flags);
  cli::Connection connection = flags.connection;
  if (!spec.name_space.empty()) connection.client.name_space = spec.name_space;
  std::vector<Client> clients = Connect(connection, flags.connections);
  std::deque<Workload> workloads;
  std::vector<const Workload*> connections;
  connections.reserve(clients.size());
  for (Client& client : clients) {
    connections.push_back(&workloads.emplace_back(spec, client, flags.shared_buffers));
  }

  const bool terminal = isatty(STDERR_FILENO) != 0;
  const auto show = [&](const std::string& line) {
    if (terminal) std::cerr << "\r\x1b[K" + line;
  };
  return Sweep(levels, flags.format, [&](const LoadLevel& level) {
    const auto row = [&](const Measurement& m) {
      return Row{spec.name, workloads.front().bytes(), level, m};
    };
    const Measurement measurement =
        Measure(connections, level, [&](const Measurement& m) { show(FormatProgress(row(m))); });
    show("");
    return row(measurement);
  });
}

// Info opens a stream and its lanes, so it gets a client that is gone before the rounds start.
std::string PathOfRounds(const cli::Connection& connection, const AllReduceSpec& spec) {
  const std::string path = connection.Connect().Info().path;
  const bool compressed = spec.compression != base::Compression::kNone;
  return compressed && path == "shared_memory" ? "chunks" : path;
}

int SweepAllReduce(const Flags& flags) {
  const std::vector<LoadLevel> levels = LevelsOf(flags);
  AllReduceSpec spec = flags.all_reduce;
  spec.shared_buffers = flags.shared_buffers;
  const std::string job = spec.job.empty() ? base::Cat("load-", std::random_device()()) : spec.job;
  const std::string path = PathOfRounds(flags.connection, spec);
  std::vector<Client> clients = Connect(flags.connection, spec.rank ? 1 : spec.world_size);
  return Sweep(levels, flags.format, [&](const LoadLevel& level) {
    // A rank that is ahead must not join the job that the others are leaving.
    spec.job = levels.size() == 1 ? job : base::Cat(job, "-", &level - levels.data());
    return Row{kAllReduceWorkload,
               static_cast<size_t>(spec.bytes),
               level,
               MeasureAllReduce(clients, spec, level),
               spec.world_size,
               std::string(base::CompressionName(spec.compression)),
               path};
  });
}

void AddWorkloadFlags(CLI::App& app, Flags& flags) {
  app.option_defaults()->group("What to send");
  CLI::Option* named = app.add_option("--workload", flags.workload, "See below; by default small");
  CLI::Option* op = app.add_option("--op", flags.op, "Any op instead")->excludes(named);
  app.add_option_function<std::string>(
         "--program", [&](const std::string& path) { flags.program = path; },
         "Or a program, as Python's Program.save writes it")
      ->type_name("FILE")
      ->excludes(named, op);
  app.add_option("--input", "One for each operand, such as 8,8 or int32:8")
      ->take_all()
      ->each([&](const std::string& input) { flags.inputs.push_back(input); })
      ->type_name("[DTYPE:]SHAPE")
      ->needs(op);
  app.add_option("--dtype", flags.dtype, "Of inputs that name none; by default float32")->needs(op);
  app.add_option("--attr", "An attribute, such as axes=0,1")
      ->take_all()
      ->each([&](const std::string& a) { flags.attributes.push_back(cli::ParseAttribute(a)); })
      ->type_name("NAME=VALUE")
      ->needs(op);
  app.add_flag("--grad", flags.grad, "The op's gradients, not its result")->needs(op);
}

void AddAllReduceFlags(CLI::App& app, AllReduceSpec& spec) {
  app.option_defaults()->group("For allreduce");
  const auto set_size = [&](const std::string& text) {
    const auto bytes = base::ParseBytes(text);
    if (!bytes.ok()) throw CLI::ValidationError("--size", std::string{bytes.status().message()});
    if (*bytes == 0 || *bytes % sizeof(float) != 0) {
      throw CLI::ValidationError("--size", "it must be a positive multiple of 4 bytes");
    }
    spec.bytes = *bytes;
  };
  app.add_option_function<std::string>("--size", set_size, "Of each rank's tensor; by default 1MiB")
      ->type_name("SIZE");
  app.add_option("--world-size", spec.world_size, "How many ranks; by default 4")
      ->check(CLI::Range(1, 1024));
  CLI::Option* job = app.add_option("--job", spec.job, "The job's name; by default a random one");
  app.add_option("--rank", spec.rank, "Play only this rank; by default all, each on a thread")
      ->needs(job);
  app.add_option("--rounds", spec.rounds, "Time this many rounds, in place of --duration")
      ->check(CLI::Range(1, INT32_MAX));
  const auto set_compression = [&](const std::string& name) {
    const std::optional<base::Compression> format =
        name == "none" ? base::Compression::kNone : base::ParseCompression(name);
    if (!format)
      throw CLI::ValidationError("--compress", "it must be none, int8, int4, bfloat16 or float16");
    spec.compression = *format;
  };
  app.add_option_function<std::string>("--compress", set_compression,
                                       "int8, int4, bfloat16 or float16; by default none")
      ->type_name("FORMAT");
}

void RefuseUnusedFlags(const CLI::App& app, bool rounds) {
  const auto unused =
      rounds ? std::vector{"--rate", "--connections", "--no-packing"}
             : std::vector{"--size", "--world-size", "--job", "--rounds", "--compress"};
  for (const char* flag : unused) {
    if (app.count(flag) == 0) continue;
    throw CLI::ValidationError(
        flag, base::Cat(rounds ? "it is not for" : "it needs", " --workload ", kAllReduceWorkload));
  }
}

void AddLoadFlags(CLI::App& app, Flags& flags) {
  app.option_defaults()->group("How hard");
  CLI::Option* concurrency =
      app.add_option("--concurrency", flags.concurrency,
                     "Requests in flight: 64, or a sweep such as 1,8,64 or 1:64 or 10:50:10");
  CLI::Option* rate = app.add_option_function<std::string>(
                             "--rate", [&](const std::string& text) { flags.rate = text; },
                             "Requests begun each second whatever the replies, or a sweep")
                          ->excludes(concurrency);
  app.add_flag("--poisson", flags.level.poisson, "Random gaps between arrivals")->needs(rate);
  app.add_option("--max-outstanding", flags.level.max_outstanding,
                 "Arrivals past this many in flight wait in the client; by default 4096")
      ->check(CLI::Range(1, kMostInFlight))
      ->needs(rate);
  cli::AddDuration(app, "--duration", flags.level.duration, "Of each level; by default 5s");
  cli::AddDuration(app, "--warmup", flags.level.warmup, "Before each level; by default 1s");
  cli::AddDuration(app, "--timeout", flags.level.call.timeout, "Of each request; by default none");
}

void AddTransportFlags(CLI::App& app, Flags& flags) {
  app.option_defaults()->group("How to send it");
  app.add_option("--connections", flags.connections, "Clients that share the load; by default 1")
      ->check(CLI::Range(1, 256));
  ClientOptions& client = flags.connection.client;
  app.add_flag_callback(
      "--no-packing", [&] { client.pack_calls = false; }, "One call to a message");
  CLI::Option* unshared = app.add_flag_callback(
      "--no-shared-memory", [&] { client.shared_memory = false; },
      "Use only the socket over unix:");
  app.add_flag("--shared-buffers", flags.shared_buffers, "Keep the inputs in shared memory")
      ->excludes(unshared);
}

int Main(int argc, char** argv) {
  CLI::App app("Measures a Fanfold server under load, and checks every result.", "fanfold-load");
  app.footer("Workloads, in float32:\n" + DescribeWorkloads());
  Flags flags;
  CLI::Option* json = app.add_flag_callback(
      "--json", [&] { flags.format = Format::kJson; }, "A line of JSON for each level");
  app.add_flag_callback(
         "--csv", [&] { flags.format = Format::kCsv; }, "CSV")
      ->excludes(json);
  AddWorkloadFlags(app, flags);
  AddAllReduceFlags(app, flags.all_reduce);
  AddLoadFlags(app, flags);
  AddTransportFlags(app, flags);
  cli::AddConnectionFlags(app, flags.connection);
  app.option_defaults()->group("Options");
  return cli::RunProgram(app, argc, argv, [&] {
    const bool rounds = flags.workload == kAllReduceWorkload;
    RefuseUnusedFlags(app, rounds);
    return rounds ? SweepAllReduce(flags) : SweepRequests(flags);
  });
}

}  // namespace
}  // namespace fanfold::load

int main(int argc, char** argv) { return fanfold::load::Main(argc, argv); }
