#include "client/cpp/transport/lane_upload.h"

#include <algorithm>
#include <mutex>
#include <utility>

namespace fanfold::internal {
namespace {

// Each lane has a frame to write, and this many more wait for the first lanes that finish. Any more
// would only be encoded long before they leave.
constexpr int kSpareFrames = 2;

}  // namespace

// The lanes' callbacks share this, since one of them may follow the cancellation.
struct LaneUpload::State {
  State(Upload given, Settings given_settings)
      : settings(std::move(given_settings)),
        total_bytes(static_cast<int64_t>(given.remaining_bytes())),
        upload(std::move(given)) {}

  // Requires the mutex.
  int64_t NextFrameBytes() const {
    const int64_t frame_bytes = settings.group->frame_bytes();
    int64_t bytes = std::min<int64_t>(frame_bytes, upload.remaining_bytes());
    if (!started || bytes == 0) return 0;
    const int64_t appended = total_bytes - static_cast<int64_t>(upload.remaining_bytes());
    const int64_t frames = settings.group->lane_count() + kSpareFrames;
    if (appended - written_bytes + bytes > frames * frame_bytes) return 0;
    if (settings.window_bytes == nullptr) return bytes;
    return std::min(bytes, *settings.window_bytes - (appended - result_bytes));
  }

  // Requires the mutex.
  void AppendFrames() {
    for (int64_t bytes = NextFrameBytes(); bytes > 0; bytes = NextFrameBytes()) {
      while (bytes > 0) {
        lanes::Piece piece = upload.TakePiece(bytes);
        bytes -= std::ssize(piece.bytes);
        settings.group->Append(lane_tag, std::move(piece));
      }
      settings.group->Flush();
    }
  }

  // Callbacks may overlap, so a count may come after a higher one.
  void Advance(int64_t& count, int64_t bytes) {
    const std::lock_guard lock(mutex);
    count = std::max(count, bytes);
    AppendFrames();
  }

  void OnWritten(int64_t bytes) {
    if (bytes < total_bytes) return Advance(written_bytes, bytes);
    done = true;
    settings.on_done();
  }

  const Settings settings;
  const int64_t total_bytes;
  uint64_t lane_tag = 0;
  std::atomic<bool> done = false;

  // Guards the rest, and is held while the upload's memory is read for encoding.
  std::mutex mutex;
  Upload upload;
  bool started = false;
  int64_t written_bytes = 0;
  int64_t result_bytes = 0;
};

LaneUpload::LaneUpload(Upload upload, Settings settings)
    : state_(std::make_shared<State>(std::move(upload), std::move(settings))) {
  state_->lane_tag = state_->settings.group->Send(state_->total_bytes,
                                                  {std::bind_front(&State::OnWritten, state_)});
}

LaneUpload::~LaneUpload() {
  {
    const std::lock_guard lock(state_->mutex);
    state_->upload.Stop();
  }
  state_->settings.group->CancelSend(state_->lane_tag);
}

uint64_t LaneUpload::lane_tag() const { return state_->lane_tag; }

bool LaneUpload::done() const { return state_->done; }

void LaneUpload::Start() {
  const std::lock_guard lock(state_->mutex);
  state_->started = true;
  state_->AppendFrames();
}

std::function<void(int64_t)> LaneUpload::WindowMover() const {
  return [state = state_](int64_t bytes) { state->Advance(state->result_bytes, bytes); };
}

}  // namespace fanfold::internal
