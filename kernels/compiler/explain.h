// Describes a plan for people to read.

#ifndef FANFOLD_KERNELS_COMPILER_EXPLAIN_H_
#define FANFOLD_KERNELS_COMPILER_EXPLAIN_H_

#include <span>
#include <string>
#include <vector>

#include "kernels/core/device.h"
#include "kernels/core/program.h"

namespace fanfold::kernels {

// ExplainResponse in runtime.proto gives the meanings.
struct Explanation {
  struct Kernel {
    std::string kind;
    Shape shape;
    std::vector<std::string> nodes;
    std::string summary;
  };

  std::vector<Kernel> kernels;
  std::vector<std::string> folded, dead;
  int64_t peak_bytes = 0;
  std::string text, dot;
};

Explanation Explain(const Executable& executable, const Program& program,
                    std::span<const Input> inputs);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMPILER_EXPLAIN_H_
