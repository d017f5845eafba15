// Showing how far a long upload has come.

#ifndef FANFOLD_CLIENT_CLI_PROGRESS_H_
#define FANFOLD_CLIENT_CLI_PROGRESS_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "fanfold/client.h"

namespace fanfold::cli {

// If standard error is a terminal, an upload that outlasts half a second gets a line there, which
// the destructor erases.
class UploadProgress {
 public:
  explicit UploadProgress(const std::vector<Operand>& operands);
  ~UploadProgress();

  CallOptions Watching(CallOptions options) const;

 private:
  void Draw(int64_t total_bytes);

  const std::shared_ptr<std::atomic<int64_t>> sent_bytes_ =
      std::make_shared<std::atomic<int64_t>>();
  std::mutex mutex_;
  std::condition_variable ended_;
  bool has_ended_ = false;
  std::thread thread_;
};

// Returns call(options), where the call sends the operands.
template <typename Call>
auto WithProgress(const std::vector<Operand>& operands, const CallOptions& options, Call call) {
  const UploadProgress progress(operands);
  return call(progress.Watching(options));
}

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_PROGRESS_H_
