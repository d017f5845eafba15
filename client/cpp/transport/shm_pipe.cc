#include "client/cpp/transport/shm_pipe.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "base/copy.h"
#include "base/stripes.h"

namespace fanfold::internal {
namespace {

std::vector<ShmPipe::Transfer> CutIntoStripes(std::span<const ShmPipe::Transfer> transfers) {
  std::vector<ShmPipe::Transfer> stripes;
  for (const auto& [source, destination] : transfers) {
    for (size_t start = 0; start < source.size(); start += base::kStripeBytes) {
      const size_t size = std::min<size_t>(base::kStripeBytes, source.size() - start);
      stripes.push_back({source.subspan(start, size), destination.subspan(start, size)});
    }
  }
  return stripes;
}

}  // namespace

ShmPipe::ShmPipe(RegionSocket&& socket, int memfd, std::span<std::byte> slots)
    : slots_(slots), token_(socket.AttachPipe(memfd)), socket_(socket.TakeSocket()) {}

bool ShmPipe::Carry(std::span<const Transfer> transfers) {
  size_t total_bytes = 0;
  for (const Transfer& transfer : transfers) total_bytes += transfer.source.size();
  const std::vector<Transfer> stripes = CutIntoStripes(transfers);
  auto to_send = stripes.begin();
  auto to_receive = stripes.begin();
  while (!broken_ && to_receive != stripes.end()) {
    if (to_send != stripes.end() && sent_ - received_ < slot_count()) {
      broken_ = !SendStripe((to_send++)->source);
    } else {
      broken_ = !ReceiveStripe((to_receive++)->destination, total_bytes);
    }
  }
  return !broken_;
}

void ShmPipe::Stop() { shutdown(socket_.get(), SHUT_RD); }

bool ShmPipe::SendStripe(std::span<const std::byte> source) {
  std::memcpy(SlotOf(sent_++), source.data(), source.size());
  const char signal = 0;
  return TEMP_FAILURE_RETRY(send(socket_.get(), &signal, 1, MSG_NOSIGNAL)) == 1;
}

bool ShmPipe::ReceiveStripe(std::span<std::byte> destination, size_t total_bytes) {
  char signal = 0;
  if (TEMP_FAILURE_RETRY(recv(socket_.get(), &signal, 1, 0)) != 1) return false;
  base::CopyPiece({SlotOf(received_++), destination.size()}, destination.data(), total_bytes);
  return true;
}

size_t ShmPipe::slot_count() const { return slots_.size() / base::kStripeBytes; }

std::byte* ShmPipe::SlotOf(uint64_t stripe) const {
  return slots_.data() + stripe % slot_count() * base::kStripeBytes;
}

}  // namespace fanfold::internal
