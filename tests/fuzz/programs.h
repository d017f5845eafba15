// Programs made from the op table.

#ifndef FANFOLD_TESTS_FUZZ_PROGRAMS_H_
#define FANFOLD_TESTS_FUZZ_PROGRAMS_H_

#include "fanfold/v1/runtime.pb.h"
#include "tests/fuzz/target.h"

namespace fanfold::fuzz {

// A request for each op, and one for each op's gradient. Updates name the resident tensors of
// ResidentsOfExamples.
std::vector<v1::RunRequest> ExampleRequests();
std::vector<v1::Tensor> ResidentsOfExamples();

// Adds an op or a gradient over the request's values, with the operands and attributes it takes.
void AddNode(v1::RunRequest& request, Dice& dice);

}  // namespace fanfold::fuzz

#endif  // FANFOLD_TESTS_FUZZ_PROGRAMS_H_
