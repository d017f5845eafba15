#include "tests/fuzz/scripts.h"

#include "base/compression/format.h"
#include "tests/fuzz/calls.h"
#include "tests/fuzz/mutate.h"

namespace fanfold::fuzz {
namespace {

using Given = v1::Contribution;

// The first client sends its chunk in two halves.
Script InTurns(const v1::StreamRequest& message) {
  Script script;
  *script.add_steps()->mutable_send() = message;
  script.mutable_steps(0)->mutable_send()->clear_chunk();
  for (int half = 0; half < 2 && !message.chunk().empty(); ++half) {
    Step& step = *script.add_steps();
    step.mutable_send()->set_chunk_tag(message.chunk_tag());
    step.set_more_chunk_bytes(message.chunk().size() / 2);
  }
  script.add_steps()->set_event(Step::RUN_BACKGROUND_WORK);
  script.add_steps()->set_event(Step::RUN_BATCHES);
  Step& second = *script.add_steps();
  second.set_stream(1);
  *second.mutable_send() = message;
  return script;
}

// Both ranks of a job, which do the same.
class Pair {
 public:
  enum class Source : uint8_t { kRaw, kChunked, kShared };

  explicit Pair(int min_workers, int servers = 0) {
    v1::JoinRequest& join = *Both().mutable_work()->mutable_join();
    join.set_job("job");
    join.set_world_size(2);
    join.set_rank(0);
    join.set_min_workers(min_workers);
    for (int i = 0; i < servers; ++i) join.add_servers(std::to_string(i));
  }

  Given& Give(Given::Kind kind) {
    Given& given = *Both().mutable_work()->add_contributions();
    given.set_tag(script.steps_size());
    given.set_kind(kind);
    given.set_timeout_micros(1'000'000);
    script.add_steps()->set_event(Step::SETTLE);
    return given;
  }

  Given& Give(Given::Kind kind, Source source, uint32_t bytes,
              base::Compression format = base::Compression::kNone) {
    Given& given = Give(kind);
    v1::Tensor& tensor = *given.add_tensors();
    tensor.set_dtype("float32");
    tensor.add_shape(bytes / 4);
    given.set_compression(static_cast<v1::Compression>(format));
    if (format != base::Compression::kNone) bytes = base::EncodedBytes(format, bytes / 4);
    if (source == Source::kRaw) tensor.set_raw(std::string(bytes, 1));
    if (source == Source::kShared) {
      tensor.mutable_shared()->set_region(std::string(kRegionToken));
      tensor.mutable_shared()->set_length(bytes);
      *given.add_destinations() = tensor;
    }
    if (source == Source::kChunked) {
      tensor.set_chunked(true);
      Step& upload = Both();
      upload.mutable_work()->set_chunk_tag(given.tag());
      upload.set_more_chunk_bytes(bytes);
      script.add_steps()->set_event(Step::RUN_ALL);
    }
    return given;
  }

  Script script;

 private:
  Step& Both() {
    Step& step = *script.add_steps();
    step.set_copies(1);
    return step;
  }
};

void AddStrictJobs(std::vector<Script>& scripts) {
  const auto add = [&](Given::Kind kind, Pair::Source source, uint32_t bytes, int servers = 0) {
    Pair pair(0, servers);
    pair.Give(kind, source, bytes);
    pair.Give(Given::KIND_BARRIER);
    scripts.push_back(pair.script);
  };
  for (const Given::Kind kind : {Given::KIND_ALL_REDUCE, Given::KIND_ALL_GATHER}) {
    add(kind, Pair::Source::kRaw, 8);
    add(kind, Pair::Source::kChunked, 8, /*servers=*/2);
    add(kind, Pair::Source::kChunked, 300 << 10);
  }
  add(Given::KIND_BROADCAST, Pair::Source::kRaw, 8);
  add(Given::KIND_BROADCAST, Pair::Source::kShared, 5 << 19);
  add(Given::KIND_ALL_REDUCE, Pair::Source::kShared, 8);
}

void AddJobsWithParts(std::vector<Script>& scripts) {
  const auto give = [](Pair& pair, Given::Kind kind, int given_parts,
                       int received_parts) -> Given& {
    Given& given = pair.Give(kind, Pair::Source::kRaw, 8);
    v1::Tensor layout = given.tensors(0);
    for (int i = 1; i < given_parts; ++i) *given.add_tensors() = layout;
    layout.clear_raw();
    for (int i = 0; i < received_parts; ++i) *given.add_expected() = layout;
    return given;
  };
  Pair parts(0);
  give(parts, Given::KIND_REDUCE_SCATTER, 2, 1).set_op("product");
  give(parts, Given::KIND_ALL_TO_ALL, 2, 2);
  Given& probe = give(parts, Given::KIND_UNEVEN_ALL_GATHER, 1, 0);
  probe.set_probe(true);
  probe.add_ties(0);
  probe.mutable_tensors(0)->clear_raw();
  give(parts, Given::KIND_UNEVEN_ALL_GATHER, 1, 2);
  scripts.push_back(parts.script);

  // Here the ranks differ: each makes one end of a send.
  Pair send(0);
  for (const bool probing : {true, false}) {
    for (const int rank : {0, 1}) {
      Given& given = rank == 0 ? give(send, Given::KIND_SEND, 1, 0)
                               : give(send, Given::KIND_RECV, 1, probing ? 0 : 1);
      Step& step = *send.script.mutable_steps(send.script.steps_size() - 2);
      step.set_copies(0);
      step.set_stream(rank);
      given.set_peer(1 - rank);
      given.set_probe(probing);
      given.set_match(probing ? 0 : 1);
      if (probing) given.mutable_tensors(0)->clear_raw();
      if (rank == 1) given.clear_tensors();
    }
  }
  scripts.push_back(send.script);
}

void AddElasticJobs(std::vector<Script>& scripts) {
  for (const int min_workers : {1, 2}) {
    Pair sums(min_workers);
    for (int key = 0; key < 5; ++key)
      sums.Give(Given::KIND_ALL_REDUCE, Pair::Source::kRaw, 8).set_key(key);
    scripts.push_back(sums.script);

    for (const Pair::Source source : {Pair::Source::kRaw, Pair::Source::kChunked}) {
      Pair steps(min_workers);
      steps.Give(Given::KIND_INIT, source, 8);
      Given& step = steps.Give(Given::KIND_STEP, source, 8);
      step.set_optimizer(min_workers == 1 ? "apply_sgd" : "apply_adam");
      step.add_optimizer_settings()->set_name(min_workers == 1 ? "momentum" : "lr");
      step.mutable_optimizer_settings(0)->set_number(0.5);
      steps.Give(Given::KIND_LATEST);
      // Requests can reach the job's tensors too.
      steps.script.add_steps()->mutable_send()->add_calls()->mutable_remove()->set_name("job/step");
      v1::AbortJobRequest& abort = *steps.script.add_steps()->mutable_abort();
      abort.set_job("job");
      abort.set_remove_weights(true);
      scripts.push_back(steps.script);
    }
  }
}

void AddCompressedJobs(std::vector<Script>& scripts) {
  using enum base::Compression;
  Pair strict(0);
  strict.Give(Given::KIND_ALL_REDUCE, Pair::Source::kRaw, 4100, kInt4);
  strict.Give(Given::KIND_ALL_REDUCE, Pair::Source::kChunked, 70'000, kInt8).set_op("max");
  strict.Give(Given::KIND_ALL_REDUCE, Pair::Source::kShared, 4100, kFloat16);
  scripts.push_back(strict.script);

  Pair elastic(2);
  elastic.Give(Given::KIND_ALL_REDUCE, Pair::Source::kChunked, 4100, kBFloat16);
  elastic.Give(Given::KIND_INIT, Pair::Source::kChunked, 70'000);
  for (int key = 0; key < 2; ++key) {
    Given& step = elastic.Give(Given::KIND_STEP, Pair::Source::kChunked, 70'000, kInt8);
    step.set_key(key);
    step.set_optimizer("apply_sgd");
  }
  scripts.push_back(elastic.script);
}

}  // namespace

std::vector<Script> ExampleScripts() {
  std::vector<Script> scripts;
  for (const v1::StreamRequest& message : ExampleMessages()) {
    // Other targets go through the ops.
    const v1::Program& program = message.calls().rbegin()->run().program();
    if (program.nodes().empty() || program.nodes(0).op() == "add" || message.calls_size() > 1)
      scripts.push_back(InTurns(message));
  }
  AddStrictJobs(scripts);
  AddJobsWithParts(scripts);
  AddElasticJobs(scripts);
  AddCompressedJobs(scripts);
  return scripts;
}

}  // namespace fanfold::fuzz
