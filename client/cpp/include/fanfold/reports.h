// What the server says about itself, a plan, a checkpoint, or a job.

#ifndef FANFOLD_REPORTS_H_
#define FANFOLD_REPORTS_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "fanfold/tensor.h"

namespace fanfold {

struct ServerInfo {
  struct Op {
    std::string name;
    // Its row in the table of ops: "shape", "binary", "mask", ...
    std::string kind;
    // A last operand that ends in "..." repeats, and one that ends in "?" is optional.
    std::vector<std::string> operands;
    std::vector<std::string> attributes;
    int results = 0;
  };

  struct Limits {
    int64_t max_message_bytes = 0;
    int64_t memory_limit_bytes = 0;
    int max_rank = 0;
    int max_nodes = 0;
    int max_name_bytes = 0;
    int max_batch_size = 0;
    int max_queue_size = 0;
  };

  std::string version;
  // "cpu" or "cuda".
  std::string device;
  // The SIMD target in use, or the card's name.
  std::string instruction_set;
  int threads = 0;
  std::vector<Op> ops;
  std::vector<std::string> dtypes;
  std::vector<std::string> features;
  Limits limits;

  // How large tensors travel between this client and the server: "shared_memory", "lanes" or
  // "chunks". With "chunks", `why_no_lanes` gives the reason.
  std::string path;
  std::string why_no_lanes;
};

struct Explanation {
  struct Kernel {
    // "fused", "matmul", "gather", "scatter" or "scan".
    std::string kind;
    Shape shape;
    // The nodes that have work in it, by Value::name.
    std::vector<std::string> nodes;
    std::string summary;
  };

  // In the order in which they run.
  std::vector<Kernel> kernels;
  // Nodes that cost nothing, and nodes that lead to no output and no update.
  std::vector<std::string> folded;
  std::vector<std::string> dead;
  // The tensor bytes that a run has at once: all inputs, resident ones too, and its outputs,
  // intermediates and scratch. An update that can be made in place adds nothing.
  int64_t peak_bytes = 0;
  // All of the above as text, and as a Graphviz graph.
  std::string text;
  std::string dot;
};

struct CheckpointInfo {
  int64_t tensors = 0;
  int64_t bytes = 0;
};

// A job as one server sees it.
struct JobInfo {
  struct Worker {
    int rank = 0;
    std::string host;
    int64_t pid = 0;
    bool connected = false;

    // In an elastic job, totals for the rank.
    uint64_t counted = 0;
    uint64_t missed = 0;
    uint64_t refused = 0;
    uint64_t clipped = 0;
    uint64_t bytes = 0;
    // As in its last round. `norm_ratio` is the norm over the median of that round's.
    std::chrono::microseconds lateness{};
    std::optional<double> norm = {};
    std::optional<double> norm_ratio = {};
  };

  struct OpenRound {
    // The key of an elastic round, the position of a strict collective from 0, or a send's tag.
    uint64_t key = 0;
    // Such as "all_reduce", "reduce_scatter", "send", "recv" or "step".
    std::string kind;
    std::chrono::microseconds age{};
    std::vector<int> arrived;
    std::vector<int> missing;
    std::string fragment = {};
  };

  struct PastRound {
    struct Entry {
      int rank = 0;
      // "counted", "clipped", "refused", "late" or "absent".
      std::string outcome;
      // How long after the round's first contribution this one came.
      std::chrono::microseconds lateness{};
      // The norm of a step's deltas, as StepOptions::clip_norm measures it.
      std::optional<double> norm;
    };

    std::string kind;
    std::string fragment;
    uint64_t key = 0;
    std::chrono::system_clock::time_point end_time;
    std::chrono::microseconds duration{};
    std::vector<Entry> entries;
  };

  std::string name;
  // The server, as the client spells it.
  std::string target;
  uint64_t epoch = 0;
  int world_size = 0;
  // 0 for a strict job.
  int min_workers = 0;
  uint64_t completed_rounds = 0;
  // The ranks that have joined.
  std::vector<Worker> workers;
  std::vector<OpenRound> open_rounds;
  // Whether the job has weights and no workers.
  bool idle = false;
  bool durable = false;
  // The step of each fragment on this server. Weights that are in no fragment have the name "".
  std::map<std::string, uint64_t> steps = {};
  // The last rounds of an elastic job, oldest first.
  std::vector<PastRound> history = {};
};

}  // namespace fanfold

#endif  // FANFOLD_REPORTS_H_
