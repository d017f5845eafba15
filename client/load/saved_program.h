// A program with its inputs, as Python's Program.save writes it: a serialized RunRequest.

#ifndef FANFOLD_CLIENT_LOAD_SAVED_PROGRAM_H_
#define FANFOLD_CLIENT_LOAD_SAVED_PROGRAM_H_

#include <string>

#include "client/load/workload.h"

namespace fanfold::load {

// Throws an Error that names the file.
WorkloadSpec SavedWorkload(const std::string& path);

}  // namespace fanfold::load

#endif  // FANFOLD_CLIENT_LOAD_SAVED_PROGRAM_H_
