// Valid conversations, for seeds.

#ifndef FANFOLD_TESTS_FUZZ_SCRIPTS_H_
#define FANFOLD_TESTS_FUZZ_SCRIPTS_H_

#include <vector>

#include "script.pb.h"

namespace fanfold::fuzz {

// Two clients each: requests and uploads in turns, and every kind of round by every transport.
std::vector<Script> ExampleScripts();

}  // namespace fanfold::fuzz

#endif  // FANFOLD_TESTS_FUZZ_SCRIPTS_H_
