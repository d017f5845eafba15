// A program as it is sent. A single op, and the gradient of one, are sent as graphs too.

#ifndef FANFOLD_CLIENT_CPP_CALLS_GRAPH_H_
#define FANFOLD_CLIENT_CPP_CALLS_GRAPH_H_

#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "fanfold/program.h"

namespace fanfold::internal {

using NamedOperands = std::vector<std::pair<std::string, Operand>>;

struct Graph {
  struct Node {
    std::string op;
    std::vector<std::string> inputs;
    std::vector<std::string> outputs;
    Attributes attributes;
    SourceLine source;
  };

  std::vector<Node> nodes;
  // The sorted names of the inputs that a run must give, and the constants that go with every run.
  std::vector<std::string> inputs;
  NamedOperands constants;
  // The values to return, and what the user calls them.
  std::vector<std::string> outputs;
  std::vector<std::string> output_names;

  // Graphs with the same identity differ only in the values of their `varying` attributes, so a
  // server that keeps one can run them all. It is null for a single op, which is shorter to send
  // than to look up.
  std::shared_ptr<const void> identity;
  // Each is the position of a node, and that of an attribute in it.
  std::set<std::pair<size_t, size_t>> varying;
};

// How many results this op has. It cannot come from a server's Info, since a Program is built with
// no client, and the command line checks its arguments before it connects.
size_t ResultCount(const std::string& op, const Attributes& attributes);

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CALLS_GRAPH_H_
