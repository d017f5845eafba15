// Measurements as a table, JSON or CSV.

#ifndef FANFOLD_CLIENT_LOAD_REPORT_H_
#define FANFOLD_CLIENT_LOAD_REPORT_H_

#include <cstddef>
#include <string>

#include "client/load/measure.h"

namespace fanfold::load {

enum class Format { kTable, kJson, kCsv };

struct Row {
  // The name of a workload, or of an op that the server knows. Neither needs escaping.
  std::string workload;
  size_t bytes_per_request;
  const LoadLevel& level;
  Measurement measurement;
  // 0 unless a request is a round.
  int world_size = 0;
  // For a round: the name of its compression, and the ServerInfo::path of its large tensors.
  std::string compress = {};
  std::string path = {};
};

// Returns one line. For the `first` row of a table or a CSV, a line of headings comes before it.
std::string FormatRow(const Row& row, Format format, bool first);

// A short line with no newline, for a run that is not over.
std::string FormatProgress(const Row& row);

}  // namespace fanfold::load

#endif  // FANFOLD_CLIENT_LOAD_REPORT_H_
