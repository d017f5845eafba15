// Whatever a few clients do, in whatever order the server's work runs, each call is answered once
// and everything that it held comes back. An input is a Script as text.

#include "tests/fuzz/mutate.h"
#include "tests/fuzz/peer.h"
#include "tests/fuzz/scripts.h"

namespace fanfold::fuzz {
namespace {

constexpr size_t kStreams = 4;  // Streams for each service.
constexpr size_t kMostChunkBytes = 2 << 20;

class Player {
 public:
  void Play(Step step) {
    for (size_t copy = 0; copy <= step.copies() % kStreams; ++copy) {
      PlayOnce(step);
      step.set_stream(step.stream() + 1);
      if (step.work().join().has_rank())
        step.mutable_work()->mutable_join()->set_rank(step.work().join().rank() % 2048 + 1);
    }
  }

  // Workers may wait for others for ever, until their timeouts pass or they go.
  bool End() {
    Settle(rig_, peers_);
    for (const auto& peer : peers_) {
      if (peer->open()) peer->HalfClose();
    }
    Settle(rig_, peers_);
    const bool served = std::ranges::count(peers_, false, &Peer::CheckEnd) == 0;
    std::ranges::for_each(peers_, &Peer::Cut);
    rig_.RunAll();
    return served;
  }

 private:
  void PlayOnce(const Step& step) {
    const size_t number = step.stream() % kStreams;
    if (step.has_unary()) {
      peers_.push_back(MakeRuntimePeer(rig_, /*is_stream=*/false));
      peers_.back()->Send(rig_.Frame(step.unary().SerializeAsString()));
    } else if (step.has_send()) {
      Send(streams_[number], step.send(), step, [&] { return MakeRuntimePeer(rig_, true); });
    } else if (step.has_work()) {
      Send(streams_[kStreams + number], step.work(), step, [&] { return MakeRoundsPeer(rig_); });
    } else if (step.has_abort()) {
      Abort(step.abort());
    } else {
      Cause(step.event(), streams_[step.stream() % streams_.size()].get());
    }
  }

  template <typename Message, typename Open>
  void Send(std::shared_ptr<Peer>& stream, Message message, const Step& step, Open open) {
    if (!stream || !stream->open()) stream = peers_.emplace_back(open());
    message.mutable_chunk()->append(step.more_chunk_bytes() % kMostChunkBytes, 1);
    stream->Send(rig_.Frame(message.SerializeAsString()));
  }

  void Abort(const v1::AbortJobRequest& request) {
    server::Jobs& jobs = rig_.services().jobs;
    for (const server::JobReport& job : jobs.Report())
      Require(job.workers.size() <= job.world_size, "a job has no more workers than ranks");
    if (request.remove_weights()) rig_.RunAll();
    const absl::Status status =
        jobs.Abort({request.name_space(), request.job()}, request.remove_weights());
    if (!status.ok()) RequireKnownFailure(status.raw_code(), std::string(status.message()));
  }

  void Cause(Step::Event event, Peer* stream) {
    server::RoundsServices& services = rig_.services();
    if (event == Step::SETTLE) Settle(rig_, peers_);
    if (event == Step::RUN_BACKGROUND_WORK) rig_.RunBackgroundWork();
    if (event == Step::RUN_BATCHES) rig_.RunBatches();
    if (event == Step::RUN_ALL) rig_.RunAll();
    if (event == Step::RELEASE_REGION) rig_.ReleaseRegion();
    if (event == Step::DRAIN) {
      rig_.runtime().Drain();
      services.jobs.Drain();
    }
    if (event == Step::EXPIRE) {
      std::ranges::for_each(peers_, &Peer::Expire);
      // The clock overflows after 292 years.
      if (rig_.job_timer().now().time_since_epoch() < std::chrono::years(200))
        rig_.job_timer().Advance(std::chrono::years(2));
    }
    if (stream == nullptr) return;
    if (event == Step::READ) stream->Read();
    if (event == Step::HALF_CLOSE && stream->open()) stream->HalfClose();
    if (event == Step::CUT) stream->Cut();
  }

  Rig rig_;
  std::vector<std::shared_ptr<Peer>> peers_;
  std::array<std::shared_ptr<Peer>, 2 * kStreams> streams_;
};

bool RunScript(std::string_view text) {
  const google::protobuf::LogSilencer silence;
  Script script;
  if (!FromText(text, script)) return false;
  Player player;
  for (const Step& step : script.steps()) player.Play(step);
  return player.End();
}

std::vector<std::string> ScriptSeeds() {
  std::vector<std::string> seeds;
  for (const Script& script : ExampleScripts()) seeds.push_back(ToText(script));
  return seeds;
}

// Half of the mutations are to the order of events, which is a small part of the text.
void MutateScript(std::string& input, std::string_view other, Dice& dice) {
  Script script, donor;
  if (dice.OneIn(2) || !FromText(input, script) || script.steps().empty())
    return MutateText<Script>(input, other, dice);
  if (!FromText(other, donor) || donor.steps().empty()) donor = script;
  auto& steps = *script.mutable_steps();
  Step step = dice.From(donor.steps());
  const int choice = dice.Below(6);
  if (choice < 2) step.set_event(static_cast<Step::Event>(dice.Below(Step::Event_ARRAYSIZE)));
  if (choice == 2) step.mutable_send()->add_cancel(dice.Below(4));
  if (choice == 3 && step.send().calls_size() > 0)
    *step.mutable_unary() = dice.From(step.send().calls());
  if (choice == 4 && step.work().contributions_size() > 0) {
    v1::Contribution& next = *step.mutable_work()->mutable_contributions(0);
    next.set_tag(dice.Below(100));
    next.set_key(dice.Below(8));
  }
  if (dice.OneIn(2)) step.set_stream(dice.Below(2 * kStreams));
  if (dice.OneIn(3)) step.set_copies(dice.Below(2));
  if (dice.OneIn(3)) steps.erase(steps.begin() + dice.Below(steps.size()));
  steps.Add(std::move(step));
  for (int i = steps.size() - 1, at = dice.Below(steps.size()); i > at; --i)
    steps.SwapElements(i, i - 1);
  input = ToText(script);
}

}  // namespace

const Target kStreamTarget = {"stream", RunScript, ScriptSeeds, MutateScript};

}  // namespace fanfold::fuzz
