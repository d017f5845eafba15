// The `fanfold` command's flags.

#include <algorithm>

#include "absl/strings/numbers.h"
#include "base/shape.h"
#include "base/status.h"
#include "client/cli/commands.h"
#include "client/cli/program_main.h"
#include "client/cli/values/literal.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

constexpr char kOperandHelp[] =
    "An operand is a literal such as [[1,2],[3,4]] or -3, @NAME for a resident tensor, or a\n"
    ".npy, .npz, .safetensors, .csv or .json file (- is standard input). FILE:NAME picks one of\n"
    "a file's tensors.";

constexpr char kExamples[] =
    "Examples:\n"
    "  fanfold run add '[[1,2],[3,4]]' '[10,20]'\n"
    "  fanfold run sum_to g.npy --shape 1,1,1,1280 -o db.npy\n"
    "  fanfold grad mul x.npy s.npy --upstream g.npy -o dx.npy -o ds.npy\n"
    "  fanfold put --all model.safetensors\n"
    "  fanfold export my-job -o model.safetensors";

// A flag that may be repeated, with one value each time.
template <typename Take>
CLI::Option* AddRepeated(CLI::App& app, const std::string& flag, const std::string& help,
                         Take take) {
  return app.add_option(flag, help)->take_all()->each(take);
}

std::string FlagsFor(const std::string& attribute) {
  std::string dashed = attribute;
  std::ranges::replace(dashed, '_', '-');
  return dashed == attribute ? "--" + dashed : base::Cat("--", dashed, ",--", attribute);
}

void AddAttributes(CLI::App& app, Attributes& attributes) {
  constexpr auto kGroup = "Attributes";
  constexpr std::pair<const char*, const char*> kValued[] = {
      {"shape", "LIST"},       {"axes", "LIST"},       {"perm", "LIST"},
      {"multiples", "LIST"},   {"axis", "INT"},        {"depth", "INT"},
      {"num_segments", "INT"}, {"dtype", "NAME"},      {"activation", "NAME"},
      {"lr", "NUMBER"},        {"momentum", "NUMBER"}, {"beta1", "NUMBER"},
      {"beta2", "NUMBER"},     {"epsilon", "NUMBER"},  {"weight_decay", "NUMBER"},
      {"convention", "NAME"},  {"starts", "LIST"},     {"stops", "LIST"},
      {"steps", "LIST"},       {"sizes", "LIST"},      {"num", "INT"},
      {"rate", "NUMBER"},      {"approximate", "NAME"}};
  for (const auto& [name, type] : kValued) {
    const bool list = std::string_view(type) == "LIST";
    const auto add = [&attributes, key = name, list](const std::string& value) {
      attributes.push_back(list ? Attribute(key, ParseIntegers(value))
                                : ParseAttribute(key, value));
    };
    app.add_option_function<std::string>(FlagsFor(name), add)->type_name(type)->group(kGroup);
  }
  for (const char* name :
       {"keepdims", "transpose_a", "transpose_b", "nesterov", "exclusive", "reverse", "clamp"}) {
    const auto add = [&attributes, name](int64_t count) {
      attributes.emplace_back(name, count > 0);
    };
    app.add_flag_function(FlagsFor(name), add)->group(kGroup);
  }
  AddRepeated(app, "--attr", "Any attribute",
              [&](const std::string& setting) { attributes.push_back(ParseAttribute(setting)); })
      ->type_name("NAME=VALUE")
      ->group(kGroup);
}

void AddGuards(CLI::App& app, CallOptions& options) {
  const auto add = [&](const std::string& guard) {
    const size_t equals = guard.rfind('=');
    if (equals == std::string::npos ||
        !absl::SimpleAtoi(guard.substr(equals + 1), &options.if_version[guard.substr(0, equals)])) {
      throw CLI::ValidationError(base::Quote(guard) + " is not NAME=VERSION");
    }
  };
  AddRepeated(app, "--if-version", "Fail unless NAME has this version (0: does not exist)", add)
      ->type_name("NAME=VERSION");
}

void AddOutputs(CLI::App& app, std::vector<std::string>& outputs) {
  AddRepeated(app, "-o,--output",
              "A .npy, .npz, .safetensors, .csv, .tsv or .json file for each result; without one, "
              "results are printed",
              [&](const std::string& path) { outputs.push_back(path); })
      ->type_name("FILE");
}

void AddCommon(CLI::App& app, Command& command) {
  AddConnectionFlags(app, command.connection);
  app.add_option("--namespace", command.connection.client.name_space,
                 "Of resident tensors and jobs; by default $FANFOLD_NAMESPACE");
  AddDuration(app, "--timeout", command.call.timeout, "Such as 500ms or 30s; by default none");
  app.add_flag_callback(
      "--json", [&] { command.json = true; }, "Print JSON");
}

// CLI11 would split "[1,2]" and take "-inf" for a flag, so operands are what it leaves unparsed.
std::vector<std::string> Unparsed(const CLI::App& app) {
  std::vector<std::string> arguments = app.remaining();
  for (const std::string& argument : arguments) {
    if (argument.size() > 1 && argument[0] == '-' && argument[1] != ':' &&
        !LooksLikeLiteral(argument)) {
      throw CLI::ValidationError("unknown flag " + base::Quote(argument));
    }
  }
  return arguments;
}

int Main(int argc, char** argv) {
  CLI::App app("Runs tensor ops on a Fanfold server, and manages its tensors and jobs.", "fanfold");
  app.footer(kExamples)->require_subcommand(0, 1);
  Command command;
  AddCommon(app, command);

  std::map<const CLI::App*, int (*)(const Command&)> bodies;
  const auto add = [&](const char* name, const char* help, int (*body)(const Command&)) {
    CLI::App* subcommand = app.add_subcommand(name, help)->footer("");
    AddCommon(*subcommand, command);
    bodies[subcommand] = body;
    return subcommand;
  };
  CLI::App* run = add("run", "Run an op: run OP OPERAND...", Run);
  CLI::App* grad = add("grad", "Compute each operand's gradient: grad OP OPERAND...", Grad);
  CLI::App* put = add("put", "Store resident tensors: put NAME OPERAND, or put --all FILE", Put);
  CLI::App* get = add("get", "Fetch a resident tensor: get NAME", Get);
  add("ls", "List the resident tensors", List);
  CLI::App* rm = add("rm", "Remove resident tensors: rm NAME...", Remove)->allow_extras();
  add("checkpoint", "Write a checkpoint, and wait until it is durable", Checkpoint);
  add("info", "Show the server's device, limits and ops", Info);
  CLI::App* help = add("help", "Describe an op, or list them all: help OP", Help);
  help->add_option("op", command.subject);
  add("health", "Exit with 0 if the server is serving", Health);
  add("jobs", "Show each job's step and workers, and who its open rounds wait for", Jobs)
      ->add_flag("--watch", command.watch, "Show them again every second, until Ctrl-C");
  add("dashboard", "Serve a read-only page about the jobs, on 127.0.0.1", Dashboard)
      ->add_option("--port", command.port, "By default any that is free")
      ->type_name("PORT");
  AddRepeated(*add("export", "Write an elastic job's weights to a file: export JOB -o FILE", Export)
                   ->allow_extras(),
              "-o,--output", "A .safetensors, .npz or .json file",
              [&](const std::string& path) { command.outputs.push_back(path); })
      ->type_name("FILE");
  CLI::App* abort = add("abort", "End a job, and fail its rounds: abort JOB", Abort);

  for (CLI::App* each : {run, grad}) {
    each->add_option("op", command.subject, "One of those that `fanfold help` lists")->required();
    AddAttributes(*each, command.attributes);
  }
  for (CLI::App* each : {put, get}) each->add_option("name", command.subject)->required();
  for (CLI::App* each : {run, grad, put}) each->allow_extras()->footer(kOperandHelp);
  for (CLI::App* each : {run, grad, get}) AddOutputs(*each, command.outputs);
  for (CLI::App* each : {run, grad, put, rm}) AddGuards(*each, command.call);
  grad->add_option_function<std::string>(
          "--upstream", [&](const std::string& text) { command.upstream = text; },
          "The gradient of the op's result; by default ones")
      ->type_name("OPERAND");
  put->add_flag("--all", command.all, "Store every tensor of a .safetensors or .npz file");
  put->add_option_function<std::string>(
         "--dtype",
         [&](const std::string& name) {
           command.dtype = internal::OrThrow(base::ParseDType(name));
         },
         "Convert to this dtype; with --all, only the floats or only the integers")
      ->type_name("NAME");
  put->add_option_function<std::string>(
         "--zeros", [&](const std::string& shape) { command.zeros = ParseIntegers(shape); },
         "In place of an operand: zeros of this shape, which the server makes")
      ->type_name("SHAPE")
      ->excludes("--all");
  put->add_flag("--if-absent", command.if_absent, "Keep a tensor that already has the name");
  abort->allow_extras()->add_flag("--remove-weights", command.remove_weights,
                                  "Also delete the weights and optimizer state that the job keeps");

  char** const end = argv + argc;
  char** const dashes = std::find(argv, end, std::string_view("--"));
  return RunProgram(app, static_cast<int>(dashes - argv), argv, [&] {
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A subcommand");
    const CLI::App* chosen = app.get_subcommands().front();
    command.arguments = Unparsed(*chosen);
    if (dashes != end) command.arguments.insert(command.arguments.end(), dashes + 1, end);
    if (!command.arguments.empty() && !chosen->get_allow_extras()) {
      throw CLI::ExtrasError(command.arguments);
    }
    if (const auto timeout = command.call.timeout) {
      command.connection.client.connect_timeout =
          std::chrono::ceil<std::chrono::milliseconds>(*timeout);
    }
    if (chosen == help && app.get_subcommands([&](CLI::App* one) {
                               return one->check_name(command.subject);
                             }).size() == 1) {
      std::cout << app.get_subcommand(command.subject)->help(app.get_name());
      return 0;
    }
    return bodies.at(chosen)(command);
  });
}

}  // namespace
}  // namespace fanfold::cli

int main(int argc, char** argv) { return fanfold::cli::Main(argc, argv); }
