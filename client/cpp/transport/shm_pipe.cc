#include "client/cpp/transport/shm_pipe.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "base/copy.h"
#include "base/stripes.h"

namespace fanfold::internal {
namespace {

ShmPipe::Sources CutIntoStripes(const ShmPipe::Sources& sources) {
  ShmPipe::Sources stripes;
  for (const std::span<const std::byte> source : sources) {
    for (size_t start = 0; start < source.size(); start += base::kStripeBytes)
      stripes.push_back(
          source.subspan(start, std::min<size_t>(base::kStripeBytes, source.size() - start)));
  }
  return stripes;
}

}  // namespace

ShmPipe::ShmPipe(RegionSocket&& socket, int memfd, std::span<std::byte> slots)
    : slots_(slots), token_(socket.AttachPipe(memfd)), socket_(socket.TakeSocket()) {}

void ShmPipe::OfferSlots() {
  for (size_t i = 0; i < slot_count(); ++i) Signal();
}

bool ShmPipe::Carry(const Sources& sources, const Destinations& destinations, ShmPipe* results) {
  Unfilled unfilled{{destinations.rbegin(), destinations.rend()}};
  for (const std::span<std::byte> place : destinations) unfilled.total_bytes += place.size();
  const Sources stripes = CutIntoStripes(sources);
  auto to_send = stripes.begin();
  while (!broken_ && (to_send != stripes.end() || received_ < sent_ || !unfilled.places.empty())) {
    if (to_send != stripes.end() && sent_ - received_ < slot_count()) {
      broken_ = !SendStripe(*to_send++);
    } else if (results != nullptr && !unfilled.places.empty() &&
               (received_ == sent_ || ResultsComeFirst(*results))) {
      broken_ = !results->Unpack(unfilled);
    } else {
      broken_ = !ReceiveStripe(unfilled, /*in_place=*/results == nullptr);
    }
  }
  return !broken_;
}

bool ShmPipe::Write(size_t size, const OnSlot& fill) {
  for (size_t start = 0; start < size; start += base::kStripeBytes) {
    if (sent_ - received_ == slot_count()) {
      if (!AwaitSignal()) return false;
      ++received_;
    }
    if (!fill({SlotOf(sent_++), std::min<size_t>(base::kStripeBytes, size - start)}) || !Signal())
      return false;
  }
  return true;
}

bool ShmPipe::Read(size_t size, const OnSlot& take) {
  for (size_t start = 0; start < size; start += base::kStripeBytes) {
    if (!AwaitSignal() ||
        !take({SlotOf(received_++), std::min<size_t>(base::kStripeBytes, size - start)}))
      return false;
    // A server that has stopped may have filled the last slots first.
    Signal();
  }
  return true;
}

void ShmPipe::Stop() { shutdown(socket_.get(), SHUT_RD); }

bool ShmPipe::Signal() {
  const char signal = 0;
  return TEMP_FAILURE_RETRY(send(socket_.get(), &signal, 1, MSG_NOSIGNAL)) == 1;
}

bool ShmPipe::AwaitSignal() {
  char signal = 0;
  return TEMP_FAILURE_RETRY(recv(socket_.get(), &signal, 1, 0)) == 1;
}

bool ShmPipe::SendStripe(std::span<const std::byte> source) {
  std::memcpy(SlotOf(sent_++), source.data(), source.size());
  return Signal();
}

bool ShmPipe::ReceiveStripe(Unfilled& unfilled, bool in_place) {
  if (!AwaitSignal()) return false;
  const std::byte* slot = SlotOf(received_++);
  if (in_place) {
    const std::span<std::byte> place = unfilled.places.back();
    base::CopyPiece({slot, place.size()}, place.data(), unfilled.total_bytes);
    unfilled.places.pop_back();
  }
  return true;
}

bool ShmPipe::Unpack(Unfilled& unfilled) {
  if (!AwaitSignal()) return false;
  std::span<const std::byte> slot(SlotOf(received_++), base::kStripeBytes);
  while (!slot.empty() && !unfilled.places.empty()) {
    std::span<std::byte>& place = unfilled.places.back();
    const size_t size = std::min(place.size(), slot.size());
    base::CopyPiece(slot.first(size), place.data(), unfilled.total_bytes);
    slot = slot.subspan(size);
    place = place.subspan(size);
    if (place.empty()) unfilled.places.pop_back();
  }
  return Signal();
}

bool ShmPipe::ResultsComeFirst(const ShmPipe& results) const {
  std::array<pollfd, 2> sockets{{{socket_.get(), POLLIN}, {results.socket_.get(), POLLIN}}};
  TEMP_FAILURE_RETRY(poll(sockets.data(), sockets.size(), -1));
  return sockets[0].revents == 0;
}

size_t ShmPipe::slot_count() const { return slots_.size() / base::kStripeBytes; }

std::byte* ShmPipe::SlotOf(uint64_t stripe) const {
  return slots_.data() + stripe % slot_count() * base::kStripeBytes;
}

}  // namespace fanfold::internal
