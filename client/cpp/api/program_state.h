// A program while it is being built.

#ifndef FANFOLD_CLIENT_CPP_API_PROGRAM_STATE_H_
#define FANFOLD_CLIENT_CPP_API_PROGRAM_STATE_H_

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "client/cpp/calls/graph.h"
#include "fanfold/program.h"

namespace fanfold::internal {

// The graph that a Program and its Values share.
class ProgramState : public std::enable_shared_from_this<ProgramState> {
 public:
  // Returns the current graph. Later changes to the program do not affect it.
  static std::shared_ptr<const Graph> Snapshot(const Program& program);

  // The program of the first Value among the operands.
  static ProgramState& Of(const std::vector<Argument>& operands);

  // A program that runs `graph`.
  static Program Load(Graph graph);

  Graph& Edit();
  void SetAttribute(const std::string& value, Attribute attribute);
  Value MakeValue(std::string name);

  // Adds a constant to the graph if the argument is one. Refuses a Value of another program.
  std::string NameOf(const Argument& argument);

  std::vector<Value> AddNode(Graph::Node node, size_t results);
  std::vector<Value> AddOp(std::string op, const std::vector<Argument>& operands,
                           Attributes attributes);

 private:
  // Copies the graph first if a call still has it.
  Graph& Unshare();

  std::shared_ptr<Graph> graph_ = std::make_shared<Graph>();
  // Each Value points at its name here.
  std::deque<std::string> names_;
  size_t next_number_ = 0;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_API_PROGRAM_STATE_H_
