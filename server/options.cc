#include "server/options.h"

#include <CLI/CLI.hpp>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/units.h"
#include "server/machine.h"
#include "server/rpc/address.h"

namespace fanfold::server {
namespace {

// Every flag is read as text, so that a bad value gives one kind of error wherever it came from.
class Flags {
 public:
  Flags() { app_.set_version_flag("--version", "fanfold-server " FANFOLD_VERSION); }

  // `apply` is called with each comma-separated value if `list`, and otherwise with the last one.
  void Add(const std::string& name, const std::string& type, const std::string& fallback,
           const std::string& help, std::function<absl::Status(const std::string&)> apply,
           bool list = false) {
    const std::string variable =
        "FANFOLD_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}}));
    CLI::Option* option =
        app_.add_option("--" + name)->description(help)->envname(variable)->default_str(fallback);
    option->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)->type_name(type);
    if (type.empty()) option->expected(0);
    appliers_.emplace_back([=, apply = std::move(apply)] {
      std::vector<std::string> values = option->results();
      if (values.empty() && !fallback.empty()) values = {fallback};
      if (!list && values.size() > 1) values = {values.back()};
      absl::Status status;
      for (const std::string& value : values) {
        for (absl::string_view item :
             list ? absl::StrSplit(value, ',') : std::vector<absl::string_view>{value}) {
          status.Update(apply(std::string(absl::StripAsciiWhitespace(item))));
        }
      }
      return base::Annotate(status, base::Cat("--", name, " (", variable, ")"));
    });
  }

  // Adds a check that runs after the flags that were added before it.
  void Check(std::function<absl::Status()> check) { appliers_.push_back(std::move(check)); }

  // Returns the exit status, or nothing if the server should start.
  std::optional<int> Parse(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : 2;
    }
    for (const auto& apply : appliers_) {
      if (const absl::Status status = apply(); !status.ok()) {
        std::cerr << "fanfold-server: " << status.message() << '\n';
        return 2;
      }
    }
    return std::nullopt;
  }

 private:
  CLI::App app_{"Runs broadcast and gradient kernels for gRPC clients.", "fanfold-server"};
  std::vector<std::function<absl::Status()>> appliers_;
};

auto Count(int& out, int most) {
  return [&out, most](const std::string& text) {
    const bool valid = absl::SimpleAtoi(text, &out) && out >= 1 && out <= most;
    return valid ? absl::OkStatus()
                 : base::Invalid(base::Quote(text), " is not a whole number from 1 to ", most);
  };
}

auto Switch(bool& out) {
  return [&out](const std::string& text) {
    return absl::SimpleAtob(text, &out) ? absl::OkStatus()
                                        : base::Invalid(base::Quote(text), " is not true or false");
  };
}

auto Size(int64_t& out) {
  return [&out](const std::string& text) -> absl::Status {
    FANFOLD_ASSIGN_OR_RETURN(out, base::ParseBytes(text));
    const bool sane = out >= 1 << 20 && out <= int64_t{1} << 50;
    return sane ? absl::OkStatus()
                : base::Invalid(base::Quote(text), " is not from 1MiB to 1024TiB");
  };
}

auto Duration(absl::Duration& out) {
  return [&out](const std::string& text) -> absl::Status {
    FANFOLD_ASSIGN_OR_RETURN(out, base::ParseDuration(text));
    return absl::OkStatus();
  };
}

auto Path(std::string& out) {
  return [&out](const std::string& text) {
    out = text;
    return text.empty() ? base::Invalid("is empty") : absl::OkStatus();
  };
}

// These flags must be added before --listen, whose check depends on them.
void AddSecurityFlags(Options& options, Flags& flags) {
  using Text = const std::string&;
  flags.Add("tls-cert", "FILE", "", "The PEM certificate chain for TCP addresses",
            Path(options.tls_cert));
  flags.Add("tls-key", "FILE", "", "Its PEM private key", Path(options.tls_key));
  flags.Add("tls-client-ca", "FILE", "",
            "PEM authorities, one of which must have signed each TCP client's certificate",
            Path(options.tls_client_ca));
  flags.Check([] {
    // CLI11 takes an empty variable for an unset one, and a template's missing value would then
    // turn a protection off.
    for (const char* variable :
         {"FANFOLD_TLS_CERT", "FANFOLD_TLS_KEY", "FANFOLD_TLS_CLIENT_CA", "FANFOLD_TOKEN_FILE"}) {
      const char* value = std::getenv(variable);
      if (value != nullptr && *value == '\0')
        return base::Invalid(variable, " is empty; name a file, or unset it");
    }
    return absl::OkStatus();
  });
  flags.Check([&options] {
    if (options.tls_cert.empty() != options.tls_key.empty())
      return base::Invalid("--tls-cert and --tls-key need each other");
    return options.tls_cert.empty() && !options.tls_client_ca.empty()
               ? base::Invalid("--tls-client-ca needs --tls-cert and --tls-key")
               : absl::OkStatus();
  });
  flags.Add("token-file", "FILE", "",
            "Lines of TOKEN [namespace=NAME] [role=worker]; each client must send one token",
            Path(options.token_file));
  flags.Add("socket-mode", "MODE", "600", "The permissions of Unix sockets, in octal",
            [&options](Text text) {
              const auto [end, error] =
                  std::from_chars(text.data(), text.data() + text.size(), options.socket_mode, 8);
              const bool valid = error == std::errc() && end == text.data() + text.size() &&
                                 options.socket_mode >= 0600 && options.socket_mode <= 0777;
              return valid ? absl::OkStatus()
                           : base::Invalid(base::Quote(text),
                                           " is not an octal mode from 600 to 777");
            });
}

}  // namespace

std::variant<Options, int> ParseOptions(int argc, char** argv) {
  using Text = const std::string&;
  Options options;
  bool insecure = false;
  Flags flags;
  flags.Add("self-test", "", "", "Check and time the GPU's kernels, print a report, and exit",
            Switch(options.self_test));
  flags.Add("insecure", "", "", "Allow listening beyond loopback without TLS", Switch(insecure));
  AddSecurityFlags(options, flags);
  flags.Add(
      "listen", "ADDRESS", "127.0.0.1:50051",
      "HOST:PORT or unix:PATH; repeat it, or separate with commas",
      [&](Text text) -> absl::Status {
        if (options.self_test) return absl::OkStatus();  // The image sets a public address.
        options.listen.push_back(text);
        FANFOLD_ASSIGN_OR_RETURN(const bool local, IsLocalAddress(text));
        return local || insecure || !options.tls_cert.empty()
                   ? absl::OkStatus()
                   : base::Invalid(base::Quote(text),
                                   " is beyond loopback, which needs TLS (--tls-cert and "
                                   "--tls-key), or --insecure to go without");
      },
      true);
  flags.Add("metrics-listen", "ADDRESS", "127.0.0.1:9464",
            "HOST:PORT for Prometheus metrics, or off", [&](Text text) {
              if (text == "off" || text.empty()) return absl::OkStatus();
              options.metrics_listen = text;
              return UnixPathOf(text) ? base::Invalid("must be HOST:PORT or off")
                                      : IsLocalAddress(text).status();
            });
  flags.Add("device", "auto|cpu|cuda", "auto", "Where kernels run", [&](Text text) {
    options.device = absl::AsciiStrToLower(text);
    if (options.self_test && options.device == "cpu")
      return base::Invalid("cannot be cpu with --self-test, which tests the GPU");
    const bool known =
        options.device == "auto" || options.device == "cpu" || options.device == "cuda";
    return known ? absl::OkStatus() : base::Invalid(base::Quote(text), " is not auto, cpu or cuda");
  });
  flags.Add("threads", "N", base::Cat(AllowedCpus()), "Threads that run kernels",
            Count(options.threads, 1024));
  flags.Add("memory-limit", "SIZE", base::Cat(AllowedMemoryBytes() / 2 >> 20, "MiB"),
            "The most memory for tensors, scratch and shared regions", Size(options.memory_limit));
  flags.Add("device-memory-limit", "SIZE", "",
            "The most GPU memory for tensors and scratch; by default, 90% of what is free",
            Size(options.device_memory_limit));
  flags.Add("max-batch-size", "N", "64", "The most requests in one batch; 1 turns batching off",
            Count(options.max_batch_size, 1 << 16));
  flags.Add("max-batch-delay", "DURATION", "0us",
            "How long a request may wait for its batch to fill", Duration(options.max_batch_delay));
  flags.Add("max-queue-size", "N", "1024",
            "The most requests that are accepted and not yet running",
            Count(options.max_queue_size, 1 << 24));
  flags.Add("state-dir", "DIR", "", "Where checkpoints of resident tensors are kept",
            [&](Text text) {
              options.state_dir = text;
              return text.empty() ? base::Invalid("is empty") : absl::OkStatus();
            });
  flags.Add("checkpoint-interval", "DURATION", "", "The time between checkpoints", [&](Text text) {
    FANFOLD_RETURN_IF_ERROR(Duration(options.checkpoint_interval)(text));
    if (options.checkpoint_interval == absl::ZeroDuration())
      return base::Invalid("must be more than 0");
    return options.state_dir ? absl::OkStatus() : base::Invalid("needs --state-dir");
  });
  flags.Add("keep-checkpoints", "N", "", "How many checkpoints to keep, with the newest",
            [&](Text text) {
              FANFOLD_RETURN_IF_ERROR(Count(options.keep_checkpoints, 1 << 16)(text));
              return options.state_dir ? absl::OkStatus() : base::Invalid("needs --state-dir");
            });
  flags.Add("spill-dir", "DIR", "",
            "Where elastic rounds keep large contributions; by default /var/tmp",
            Path(options.spill_dir));
  flags.Add("drain-timeout", "DURATION", "30s",
            "How long accepted requests may take after SIGINT or SIGTERM",
            Duration(options.drain_timeout));
  flags.Add("keepalive", "DURATION", "30s", "The longest that a silently cut link goes unnoticed",
            [&](Text text) {
              FANFOLD_RETURN_IF_ERROR(Duration(options.keepalive)(text));
              const bool sane = options.keepalive >= absl::Milliseconds(300) &&
                                options.keepalive <= absl::Hours(24);
              return sane ? absl::OkStatus()
                          : base::Invalid(base::Quote(text), " is not from 300ms to 24h");
            });
  flags.Add("lanes", "on|off", "on",
            "Whether large tensors travel on plain connections beside gRPC", [&](Text text) {
              options.lanes = absl::EqualsIgnoreCase(text, "on");
              return options.lanes || absl::EqualsIgnoreCase(text, "off")
                         ? absl::OkStatus()
                         : base::Invalid(base::Quote(text), " is not on or off");
            });
  flags.Add("log-format", "text|json", "text", "How the log on stderr is written", [&](Text text) {
    options.json_log = absl::EqualsIgnoreCase(text, "json");
    return options.json_log || absl::EqualsIgnoreCase(text, "text")
               ? absl::OkStatus()
               : base::Invalid(base::Quote(text), " is not text or json");
  });
  if (const std::optional<int> exit_status = flags.Parse(argc, argv)) return *exit_status;
  return options;
}

}  // namespace fanfold::server
