#include "client/load/report.h"

#include "absl/strings/str_format.h"
#include "base/status.h"

namespace fanfold::load {
namespace {

struct Field {
  const char* key;
  // Null if the table leaves it out.
  const char* heading;
  double value;
  int decimals;
  // Unless null, it stands in place of the number.
  const char* text = nullptr;
};

double Ratio(double amount, double per) { return per > 0 ? amount / per : 0; }

std::vector<Field> FieldsOf(const Row& row) {
  const Measurement& m = row.measurement;
  const auto count = [](int64_t n) { return static_cast<double>(n); };
  const double right = count(m.latency.count());
  const bool open_loop = row.level.rate > 0;
  std::vector<Field> fields = {
      {"concurrency", open_loop ? nullptr : "in flight", count(row.level.concurrency), 0},
      {"rate", open_loop ? "offered/s" : nullptr, row.level.rate, 1},
      {"seconds", nullptr, m.seconds, 3},
      {"requests", nullptr, right, 0},
      {"requests_per_second", "requests/s", Ratio(right, m.seconds), 1},
      {"mean_us", nullptr, m.latency.mean_us(), 1},
      {"p50_us", "p50 us", m.latency.QuantileUs(0.5), 1},
      {"p90_us", "p90 us", m.latency.QuantileUs(0.9), 1},
      {"p99_us", "p99 us", m.latency.QuantileUs(0.99), 1},
      {"p999_us", "p99.9 us", m.latency.QuantileUs(0.999), 1},
      {"max_us", nullptr, m.latency.max_us(), 1},
      {"gigabytes_per_second", "GB/s", Ratio(right * row.bytes_per_request / 1e9, m.seconds), 3},
      {"mean_batch_size", row.world_size > 0 ? nullptr : "batch", Ratio(right, m.batches), 2},
      {"errors", "errors", count(m.errors()), 0},
      {"wrong", nullptr, count(m.wrong), 0},
      {"refused", nullptr, count(m.refused), 0},
      {"unsent", open_loop ? "unsent" : nullptr, count(m.unsent), 0},
  };
  if (row.world_size > 0) {
    fields.push_back({"size_bytes", "bytes", count(row.bytes_per_request), 0});
    fields.push_back({"world_size", "ranks", count(row.world_size), 0});
    fields.push_back({.key = "compress", .heading = "compress", .text = row.compress.c_str()});
    fields.push_back({.key = "path", .heading = "path", .text = row.path.c_str()});
  }
  return fields;
}

}  // namespace

std::string FormatRow(const Row& row, Format format, bool first) {
  const int name_width = std::max<int>(row.workload.size(), 8);
  std::string headings = "workload";
  std::string line = row.workload;
  if (format == Format::kJson) line = base::Cat(R"({"workload":")", row.workload, "\"");
  if (format == Format::kTable) {
    headings.resize(name_width, ' ');
    line.resize(name_width, ' ');
  }
  for (const Field& field : FieldsOf(row)) {
    const std::string value =
        field.text != nullptr ? field.text : absl::StrFormat("%.*f", field.decimals, field.value);
    if (format == Format::kJson) {
      const char* quote = field.text != nullptr ? "\"" : "";
      absl::StrAppend(&line, ",\"", field.key, "\":", quote, value, quote);
    } else if (format == Format::kCsv) {
      absl::StrAppend(&headings, ",", field.key);
      absl::StrAppend(&line, ",", value);
    } else if (field.heading != nullptr) {
      absl::StrAppendFormat(&headings, " %10s", field.heading);
      absl::StrAppendFormat(&line, " %10s", value);
    }
  }
  if (format == Format::kJson) return line + "}\n";
  return (first ? headings + "\n" : "") + line + "\n";
}

std::string FormatProgress(const Row& row) {
  const Measurement& m = row.measurement;
  if (m.seconds <= 0) return "warming up";
  return absl::StrFormat("%.1f of %g s: %.0f requests/s, p50 %.0f us, %d errors", m.seconds,
                         std::chrono::duration<double>(row.level.duration).count(),
                         Ratio(m.latency.count(), m.seconds), m.latency.QuantileUs(0.5),
                         m.errors());
}

}  // namespace fanfold::load
