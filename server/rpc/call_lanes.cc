#include "server/rpc/call_lanes.h"

namespace fanfold::server {

void ReceiveOnLanes(const std::shared_ptr<StreamLanes>& lanes, uint64_t lane_tag, Request& request,
                    std::function<void()> on_whole) {
  const auto bytes = static_cast<int64_t>(request.upload().missing_bytes());
  request.DelegateUpload([lanes, lane_tag] { lanes->group().CancelReceive(lane_tag); });
  lanes::Receiver receiver;
  receiver.place = [&upload = request.upload()](int64_t offset) { return upload.Place(offset); };
  receiver.on_progress = [bytes, on_whole = std::move(on_whole)](const auto& arrived) {
    if (*arrived == bytes) on_whole();
  };
  lanes->group().Receive(lane_tag, bytes, std::move(receiver)).IgnoreError();
}

uint64_t SendOnLanes(StreamLanes& lanes, std::shared_ptr<Request> request,
                     wire::ChunkSender tensors, Metrics& metrics) {
  const auto bytes = static_cast<int64_t>(tensors.unsent_bytes());
  lanes::Sender sender;
  sender.on_written = [bytes, &metrics, start = Clock::now()](int64_t written) {
    if (written == bytes) metrics.CountStage(Stage::kSend, Clock::now() - start);
  };
  sender.on_last_frame = [request = std::move(request)] { request->EndHold(); };
  const uint64_t lane_tag = lanes.group().Send(bytes, std::move(sender));
  for (auto& [unsent, owner] : tensors.TakeUnsent())
    lanes.group().Append(lane_tag, {unsent, std::move(owner)});
  lanes.group().Flush();
  return lane_tag;
}

}  // namespace fanfold::server
