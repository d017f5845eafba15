// A program as the client holds it. One op, and its gradient, are graphs like any other.

#ifndef FANFOLD_CLIENT_CPP_CALLS_GRAPH_H_
#define FANFOLD_CLIENT_CPP_CALLS_GRAPH_H_

#include <string>
#include <utility>
#include <vector>

#include "fanfold/operand.h"

namespace fanfold::internal {

using NamedOperands = std::vector<std::pair<std::string, Operand>>;

struct Graph {
  struct Node {
    std::string op;
    std::vector<std::string> inputs;
    std::vector<std::string> outputs;
    Attributes attributes;
  };

  std::vector<Node> nodes;
  // The inputs that a run must give, sorted, and those that the program brings along.
  std::vector<std::string> inputs;
  NamedOperands constants;
  // The values to return, and what the user calls them.
  std::vector<std::string> outputs;
  std::vector<std::string> output_names;
};

// How many results a node of this op names.
size_t ResultCount(const std::string& op);

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CALLS_GRAPH_H_
