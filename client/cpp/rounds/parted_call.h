// A call of a kind with parts: how its tensors are cut into the parts that it gives, and how those
// that it receives make its Result.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_PARTED_CALL_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_PARTED_CALL_H_

#include <string>
#include <utility>
#include <vector>

#include "base/parts.h"
#include "client/cpp/rounds/round.h"

namespace fanfold::internal {

// Every method but CopyTiedResults throws Error for tensors that do not suit the call.
class PartedCall {
 public:
  // `tensors` are the request's, sorted by name.
  PartedCall(const v1::Contribution& header, RoundRequest request, std::vector<Round::Item> tensors,
             int rank, int world_size);

  // Whether only the server can tell what the results will be.
  bool needs_probe() const;

  // The tensors of the parts that this rank gives, in the protocol's order.
  std::vector<Round::Item> Given(Memory& memory) const;

  // Fills in `result`, with memory for it. Returns the tensors of the parts that this rank
  // receives, in the protocol's order. `answer` is that of the probe, or null if none is needed.
  std::vector<Round::Item> Plan(const v1::RoundResult* answer, Memory& memory, Result& result);

  // Once the round has succeeded: fills each `out` whose tensor came tied to another.
  void CopyTiedResults() const;

 private:
  struct Layout {
    DType dtype;
    Shape shape;
  };

  // By tensor, and then by the rank that the part is for or from.
  using Layouts = std::vector<std::vector<Layout>>;

  std::vector<Tensor> Split(const Round::Item& item) const;
  Layouts Predict() const;
  Layouts Read(const v1::RoundResult& answer);

  // The index in parts_ of the part for, or from, the i-th of the ranks that have one.
  size_t GivenIndex(size_t i) const;
  size_t ReceivedIndex(size_t i) const;

  // The result tensor that holds one tensor of all the received parts, and each part's view of it.
  Layout Joined(const std::string& name, const std::vector<Layout>& layouts) const;
  std::vector<Tensor> Cut(const Tensor& whole, const std::vector<Layout>& layouts) const;
  Tensor OutOrNew(size_t position, const std::string& name, const Layout& layout, int sender,
                  Memory& memory) const;

  const base::PartedKind kind_;
  const int rank_, world_size_, root_;
  const RoundRequest request_;
  std::vector<Round::Item> tensors_;
  base::Parts parts_;
  std::vector<std::vector<Tensor>> pieces_;             // As Layouts.
  std::vector<std::pair<Tensor, Tensor>> tied_copies_;  // From, and to.
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_PARTED_CALL_H_
