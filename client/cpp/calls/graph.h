// A program as the client holds it. One op, and its gradient, are graphs like any other.

#ifndef FANFOLD_CLIENT_CPP_CALLS_GRAPH_H_
#define FANFOLD_CLIENT_CPP_CALLS_GRAPH_H_

#include <deque>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "fanfold/operand.h"
#include "fanfold/program.h"

namespace fanfold::internal {

using NamedOperands = std::vector<std::pair<std::string, Operand>>;

struct Graph {
  struct Node {
    std::string op;
    std::vector<std::string> inputs;
    std::vector<std::string> outputs;
    Attributes attributes;
  };

  // Whether a node writes a resident tensor.
  bool HasUpdates() const;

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

// What a Program and its Values share.
class ProgramState : public std::enable_shared_from_this<ProgramState> {
 public:
  // The graph as it is now, which later changes leave alone.
  static std::shared_ptr<const Graph> Snapshot(const Program& program);

  // The program of the first Value among the operands.
  static ProgramState& Of(const std::vector<Argument>& operands);

  Graph& Edit();
  Value MakeValue(std::string name);

  // Adds a constant to the graph if the argument is one. Refuses a Value of another program.
  std::string NameOf(const Argument& argument);

  std::vector<Value> AddNode(Graph::Node node, size_t results);
  std::vector<Value> AddOp(std::string op, const std::vector<Argument>& operands,
                           Attributes attributes);

 private:
  std::shared_ptr<Graph> graph_ = std::make_shared<Graph>();
  // Values point at these.
  std::deque<std::string> names_;
  size_t next_number_ = 0;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CALLS_GRAPH_H_
