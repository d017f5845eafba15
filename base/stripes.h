// Which bytes of a strict round belong to which server. rounds.proto gives the rule.

#ifndef FANFOLD_BASE_STRIPES_H_
#define FANFOLD_BASE_STRIPES_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace fanfold::base {

inline constexpr int64_t kStripeBytes = int64_t{1} << 20;

// A server reduces a stripe in steps of this size, as its bytes arrive.
inline constexpr int64_t kStripeStepBytes = kStripeBytes / 4;

// One server's stripes of one tensor.
class TensorStripes {
 public:
  // `first` is the index, within the tensor, of the first stripe that is this server's.
  TensorStripes(int64_t tensor_bytes, int64_t first, int servers)
      : tensor_bytes_(tensor_bytes), first_(first), servers_(servers) {}

  static int64_t CountAll(int64_t tensor_bytes) {
    return tensor_bytes / kStripeBytes + (tensor_bytes % kStripeBytes != 0 ? 1 : 0);
  }

  int64_t count() const { return (CountAll(tensor_bytes_) - first_ + servers_ - 1) / servers_; }

  // Where the server's stripe `i` lies in the tensor. Among the server's own bytes of the tensor,
  // it starts at i * kStripeBytes.
  int64_t offset(int64_t i) const { return (first_ + i * servers_) * kStripeBytes; }
  int64_t length(int64_t i) const { return std::min(kStripeBytes, tensor_bytes_ - offset(i)); }

  int64_t bytes() const {
    return count() == 0 ? 0 : (count() - 1) * kStripeBytes + length(count() - 1);
  }

 private:
  int64_t tensor_bytes_, first_, servers_;
};

// Returns the stripes that `server` holds of each tensor of a part. A round of a kind without parts
// has only part 0.
inline std::vector<TensorStripes> StripesOf(std::span<const int64_t> tensor_bytes, int server,
                                            int servers, int part = 0) {
  std::vector<TensorStripes> stripes;
  stripes.reserve(tensor_bytes.size());
  int64_t first = (server + servers - part % servers) % servers;
  for (const int64_t bytes : tensor_bytes) {
    stripes.emplace_back(bytes, first, servers);
    first = (first + servers - TensorStripes::CountAll(bytes) % servers) % servers;
  }
  return stripes;
}

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_STRIPES_H_
