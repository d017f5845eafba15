// One attempt at a call: its message, the memory that it uses, and the decoding of its reply.

#ifndef FANFOLD_CLIENT_CPP_CALLS_CALL_ATTEMPT_H_
#define FANFOLD_CLIENT_CPP_CALLS_CALL_ATTEMPT_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/calls/call.h"
#include "client/cpp/calls/codec.h"
#include "client/cpp/calls/kept_programs.h"
#include "client/cpp/memory/memory.h"
#include "client/cpp/transport/download.h"
#include "client/cpp/transport/lane_upload.h"
#include "fanfold/v1/runtime.pb.h"
#include "proto/wire/chunks.h"

namespace fanfold::internal {

struct CallAttempt {
  std::shared_ptr<Call> call;
  uint64_t tag = 0;

  // A serialized StreamRequest with this one call. Concatenating such messages merges them.
  std::string message;
  // The bytes that have yet to go in chunks. If the lanes carry them, they move to `lane_upload`.
  Upload upload;
  std::unique_ptr<LaneUpload> lane_upload;
  Download download;

  // The regions that the server may read or write until it has replied.
  std::vector<AttachedRegion> regions;
  std::shared_ptr<Region> output_space;

  // With shared memory: the request's key for Memory::RememberOutputSpace, and how much output
  // space the attempt asked for.
  std::optional<size_t> hash;
  size_t expected_space = 0;

  // Whether the message has the server keep or forget a program, which only a stream can do.
  bool needs_stream = false;

  bool sent = false;
  bool replied = false;
};

// Serializes a call, using shared memory if there is a `socket`. Throws Error if the message would
// be over the limit.
std::unique_ptr<CallAttempt> Encode(std::shared_ptr<Call> call, uint64_t tag,
                                    const std::string& name_space, Memory& memory,
                                    const std::shared_ptr<RegionSocket>& socket,
                                    KeptPrograms& programs);

// Adds Call.lane_tag to the message of an attempt that has a `lane_upload`.
void AnnounceLaneUpload(CallAttempt& attempt);

// Fills in the call's outcome, apart from the bytes that attempt.download then expects. Throws the
// Error that the reply holds, or one of its own if the reply does not fit the call.
void Decode(const v1::Reply& reply, CallAttempt& attempt, Memory& memory, KeptPrograms& programs);

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CALLS_CALL_ATTEMPT_H_
