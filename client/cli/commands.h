// The subcommands of `fanfold`. Each returns the exit status, or throws Error.

#ifndef FANFOLD_CLIENT_CLI_COMMANDS_H_
#define FANFOLD_CLIENT_CLI_COMMANDS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/connection.h"

namespace fanfold::cli {

struct Command {
  Connection connection = Connection::FromEnvironment();
  CallOptions call;
  bool json = false;

  // The first argument: the op for run, grad and help, the resident name for put and get, or the
  // file for put --all.
  std::string subject;
  // Operands as typed, the names to remove, or the job to abort or export.
  std::vector<std::string> arguments;
  Attributes attributes;
  std::optional<std::string> upstream;
  std::vector<std::string> outputs;
  std::optional<DType> dtype;
  std::optional<Shape> zeros;
  bool all = false;
  bool if_absent = false;
  bool remove_weights = false;
  bool watch = false;
  uint16_t port = 0;
};

// In tensor_commands.cc.
int Run(const Command& command);
int Grad(const Command& command);
int Get(const Command& command);

// In server_commands.cc.
int Put(const Command& command);
int List(const Command& command);
int Remove(const Command& command);
int Checkpoint(const Command& command);
int Info(const Command& command);
int Health(const Command& command);

// In help.cc.
int Help(const Command& command);

// In jobs/ and dashboard/.
int Jobs(const Command& command);
int Abort(const Command& command);
int Export(const Command& command);
int Dashboard(const Command& command);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_COMMANDS_H_
