#include "client/cli/progress.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "base/status.h"
#include "base/units.h"
#include "proto/wire/chunks.h"

namespace fanfold::cli {

UploadProgress::UploadProgress(const std::vector<Operand>& operands) {
  int64_t total_bytes = 0;
  for (const Operand& operand : operands) {
    const Tensor* tensor = operand.get_if<Tensor>();
    if (tensor != nullptr && tensor->bytes().size() >= wire::kSmallestChunked)
      total_bytes += std::ssize(tensor->bytes());
  }
  if (total_bytes > 0 && isatty(STDERR_FILENO) == 1)
    thread_ = std::thread(&UploadProgress::Draw, this, total_bytes);
}

UploadProgress::~UploadProgress() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    has_ended_ = true;
  }
  ended_.notify_one();
  thread_.join();
}

CallOptions UploadProgress::Watching(CallOptions options) const {
  options.on_upload = [sent = sent_bytes_](size_t bytes) { *sent += static_cast<int64_t>(bytes); };
  return options;
}

void UploadProgress::Draw(int64_t total_bytes) {
  constexpr auto kEraseLine = "\r\x1b[K";
  std::unique_lock lock(mutex_);
  bool drawn = false;
  while (!ended_.wait_for(lock, std::chrono::milliseconds(500), [this] { return has_ended_; })) {
    const int64_t sent = std::min(sent_bytes_->load(), total_bytes);
    std::cerr << base::Cat(kEraseLine, "sent ", base::FormatBytes(sent), " of ",
                           base::FormatBytes(total_bytes), " (", sent * 100 / total_bytes, "%)");
    drawn = true;
  }
  if (drawn) std::cerr << kEraseLine;
}

}  // namespace fanfold::cli
