// A few slots of shared memory, through which ordinary memory reaches a server and its results come
// back while both are in the processor's cache. Contribution.ring in rounds.proto gives the
// protocol.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_SHM_PIPE_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_SHM_PIPE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/fd.h"
#include "client/cpp/transport/region_socket.h"

namespace fanfold::internal {

// One thread at a time may move bytes, and any thread may call Stop. A strict job calls Carry, and
// an elastic one Write or Read.
class ShmPipe {
 public:
  // The bytes of each tensor, and the places for the result's, in the order that they travel. No
  // place is larger than a stripe.
  using Sources = std::vector<std::span<const std::byte>>;
  using Destinations = std::vector<std::span<std::byte>>;
  using OnSlot = std::function<bool(std::span<std::byte> slot)>;

  // `slots` is the mapping of `memfd`. It holds a whole number of stripes, and must outlive the
  // pipe. Throws Error if the server does not take it.
  ShmPipe(RegionSocket&& socket, int memfd, std::span<std::byte> slots);

  // The value of Contribution.ring.
  const std::string& token() const { return token_; }

  // Makes this a pipe for results. Call it once, before any bytes move.
  void OfferSlots();

  // Sends the sources, and fills the destinations from `results`. If that is null, there is a
  // destination for each stripe of the sources, which is filled from the stripe's own slot. Returns
  // false if a pipe stops or breaks first, and from then on.
  bool Carry(const Sources& sources, const Destinations& destinations, ShmPipe* results);

  // Sends `size` bytes, which `fill` puts in each slot. Returns false if that does, or if the pipe
  // stops or breaks.
  bool Write(size_t size, const OnSlot& fill);

  // Gives `take` each slot of the next `size` bytes. Returns as Write does.
  bool Read(size_t size, const OnSlot& take);

  // Ends any wait for the server. The server does not notice, so the job's stream can still tell it
  // why.
  void Stop();

 private:
  // What is left to fill of a round's destinations, the next one last.
  struct Unfilled {
    Destinations places;
    size_t total_bytes = 0;
  };

  // These return false if the socket has closed.
  bool Signal();
  bool AwaitSignal();
  bool SendStripe(std::span<const std::byte> source);

  // Waits for the oldest slot to come back. With `in_place`, copies its result out.
  bool ReceiveStripe(Unfilled& unfilled, bool in_place);

  // Waits for the next slot of a pipe for results, copies it out, and hands it back.
  bool Unpack(Unfilled& unfilled);

  // Waits for a signal on either pipe, and returns whether `results` has one.
  bool ResultsComeFirst(const ShmPipe& results) const;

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
