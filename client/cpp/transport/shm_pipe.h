// A few slots of shared memory, through which ordinary memory reaches a server and its results come
// back while both are in the processor's cache. Contribution.ring in rounds.proto gives the
// protocol.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_SHM_PIPE_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_SHM_PIPE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "base/fd.h"
#include "client/cpp/transport/region_socket.h"

namespace fanfold::internal {

// One thread at a time may call Carry, and any thread may call Stop.
class ShmPipe {
 public:
  // A tensor's bytes, and the place for a result of the same size. They may be the same memory.
  struct Transfer {
    std::span<const std::byte> source;
    std::span<std::byte> destination;
  };

  // `slots` is the mapping of `memfd`. It holds a whole number of stripes, and must outlive the
  // pipe. Throws Error if the server does not take it.
  ShmPipe(RegionSocket&& socket, int memfd, std::span<std::byte> slots);

  // The value of Contribution.ring.
  const std::string& token() const { return token_; }

  // Sends each source, and fills its destination. Returns false if the pipe stops or breaks first,
  // and from then on.
  bool Carry(std::span<const Transfer> transfers);

  // Makes Carry return soon. The server does not notice, so the job's stream can still tell it why.
  void Stop();

 private:
  // These two return false if the socket has closed.
  bool SendStripe(std::span<const std::byte> source);
  bool ReceiveStripe(std::span<std::byte> destination, size_t total_bytes);

  size_t slot_count() const;
  std::byte* SlotOf(uint64_t stripe) const;

  const std::span<std::byte> slots_;
  const std::string token_;
  const base::Fd socket_;
  // Stripes so far, over all rounds.
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  bool broken_ = false;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TRANSPORT_SHM_PIPE_H_
