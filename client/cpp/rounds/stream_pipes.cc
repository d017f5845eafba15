#include "client/cpp/rounds/stream_pipes.h"

#include <utility>

#include "base/stripes.h"

namespace fanfold::internal {

MappedPipe::MappedPipe(const RegionSocket& socket, int slots, bool for_results)
    : region(Region::Kind::kShared, slots * base::kStripeBytes),
      pipe(socket.Another(), region.memfd(), region.bytes()) {
  region.UseHugePages();
  if (for_results) pipe.OfferSlots();
}

void StreamPipes::WriteNames(v1::Contribution& out) const {
  out.set_ring(uploads_.token());
  out.set_result_ring(results_.token());
}

void StreamPipes::Send(size_t size, ShmPipe::OnSlot fill) {
  uploads_.Add([size, fill = std::move(fill)](ShmPipe& pipe) { return pipe.Write(size, fill); });
}

void StreamPipes::Receive(size_t size, ShmPipe::OnSlot take, std::function<void()> on_done) {
  results_.Add([size, take = std::move(take), on_done = std::move(on_done)](ShmPipe& pipe) {
    if (!pipe.Read(size, take)) return false;
    on_done();
    return true;
  });
}

StreamPipes::Carrier::Carrier(const RegionSocket& socket, int slots, bool for_results,
                              std::function<void()> on_broken)
    : mapped_(socket, slots, for_results), thread_(&Carrier::Run, this, std::move(on_broken)) {}

StreamPipes::Carrier::~Carrier() {
  Add(nullptr);
  mapped_.pipe.Stop();
  thread_.join();
}

void StreamPipes::Carrier::Add(Transfer transfer) {
  {
    const std::lock_guard lock(mutex_);
    transfers_.push_back(std::move(transfer));
  }
  changed_.notify_one();
}

void StreamPipes::Carrier::Run(const std::function<void()>& on_broken) {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !transfers_.empty(); });
    const Transfer transfer = std::move(transfers_.front());
    transfers_.pop_front();
    lock.unlock();
    if (!transfer) return;
    if (!transfer(mapped_.pipe)) return on_broken();
  }
}

}  // namespace fanfold::internal
