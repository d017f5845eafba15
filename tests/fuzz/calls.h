// Valid calls, for seeds.

#ifndef FANFOLD_TESTS_FUZZ_CALLS_H_
#define FANFOLD_TESTS_FUZZ_CALLS_H_

#include <vector>

#include "fanfold/v1/runtime.pb.h"

namespace fanfold::fuzz {

// Messages that each succeed on a new server: every op and every method, with tensors given in
// every way.
std::vector<v1::StreamRequest> ExampleMessages();

}  // namespace fanfold::fuzz

#endif  // FANFOLD_TESTS_FUZZ_CALLS_H_
