// Where the fragments of an elastic job live: on which server, and under which resident names.

#ifndef FANFOLD_BASE_FRAGMENTS_H_
#define FANFOLD_BASE_FRAGMENTS_H_

#include <cstddef>
#include <string>
#include <string_view>

namespace fanfold::base {

inline constexpr size_t kMaxFragmentNameBytes = 128;

// Contribution.fragment in rounds.proto gives the rule.
int ServerOfFragment(std::string_view fragment, int servers);

// These names are in users' checkpoints. The first follows "JOB/", and the others a NamePrefix.
inline constexpr std::string_view kFragmentsPrefix = "fragments/";
inline constexpr std::string_view kStepName = "step";
inline constexpr std::string_view kWeightsPrefix = "weights/";

// In a named fragment: the int64 index of its server in the workers' list, and the list's length.
inline constexpr std::string_view kPositionName = "position";

// A name with no "/", so that it can be one part of a longer name. Resident names have a job's and
// a fragment's in this form, and a checkpoint's keys have a namespace.
std::string EscapeName(std::string_view name);
std::string UnescapeName(std::string_view escaped);

// "JOB/" for the fragment with no name, and "JOB/fragments/FRAGMENT/" for any other.
std::string NamePrefix(std::string_view job, std::string_view fragment);

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_FRAGMENTS_H_
