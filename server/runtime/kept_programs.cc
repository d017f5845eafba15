#include "server/runtime/kept_programs.h"

#include <utility>

#include "kernels/ops/op.h"
#include "server/security/random_token.h"

namespace fanfold::server {
namespace {

// What an entry and its token take in the maps.
constexpr int64_t kEntryBytes = 512;

}  // namespace

KeyedProgram::KeyedProgram(kernels::Program given) : program(std::move(given)), key(program) {
  for (const kernels::Node& node : program.nodes) {
    const kernels::Op* op = kernels::FindOp(node.op);
    if (op != nullptr && op->kind == "update")
      maybe_updated.insert(node.inputs.begin(), node.inputs.end());
  }
}

std::string KeptPrograms::Keep(const ClientUsage& owner, Entry entry) {
  entry.bytes += kEntryBytes + 2 * std::ssize(entry.program->key.bytes());
  std::string token = RandomToken(16).value_or("");
  absl::MutexLock lock(&mutex_);
  Share& share = shares_[&owner];
  if (token.empty() || share.bytes + entry.bytes > free_bytes_ - entry.bytes) return "";
  share.bytes += entry.bytes;
  free_bytes_ -= entry.bytes;
  share.tokens.insert(token);
  by_token_.emplace(token, std::move(entry));
  return token;
}

KeptPrograms::Entry KeptPrograms::Find(std::string_view token) const {
  absl::MutexLock lock(&mutex_);
  const auto found = by_token_.find(absl::string_view(token.data(), token.size()));
  return found == by_token_.end() ? Entry() : found->second;
}

void KeptPrograms::Forget(const ClientUsage& owner, std::string_view token) {
  const std::string key(token);
  absl::MutexLock lock(&mutex_);
  Share& share = shares_[&owner];
  if (share.tokens.erase(key) == 0) return;
  const int64_t bytes = by_token_.extract(key).mapped().bytes;
  share.bytes -= bytes;
  free_bytes_ += bytes;
}

void KeptPrograms::ForgetAll(const ClientUsage& owner) {
  absl::MutexLock lock(&mutex_);
  const auto share = shares_.extract(&owner);
  if (share.empty()) return;
  for (const std::string& token : share.mapped().tokens) by_token_.erase(token);
  free_bytes_ += share.mapped().bytes;
}

}  // namespace fanfold::server
