// The server's end of one RPC, and the checks that its client would make.

#ifndef FANFOLD_TESTS_FUZZ_PEER_H_
#define FANFOLD_TESTS_FUZZ_PEER_H_

#include <memory>
#include <string>

#include "fanfold/v1/tensor.pb.h"
#include "tests/fuzz/rig.h"

namespace fanfold::fuzz {

class Peer {
 public:
  virtual ~Peer() = default;

  virtual void Send(const grpc::ByteBuffer& frame) = 0;
  virtual void HalfClose() = 0;
  virtual void Cut() = 0;
  virtual void Expire() {}

  // Takes and checks one message, if there is one.
  virtual bool Read() = 0;

  // Whether the client can still send.
  virtual bool open() const = 0;

  // Checks that nothing is owed or held, and returns whether every call succeeded. Call it once the
  // peer is closed and the server has settled.
  virtual bool CheckEnd() = 0;
};

// Runs all work and reads all messages.
void Settle(Rig& rig, std::span<const std::shared_ptr<Peer>> peers);

// A Runtime.Stream, or a unary call whose frame is a Call.
std::shared_ptr<Peer> MakeRuntimePeer(Rig& rig, bool is_stream);

// A Rounds.Join stream.
std::shared_ptr<Peer> MakeRoundsPeer(Rig& rig);

// Checks that a failure has a code that the protocol lists, and a message.
void RequireKnownFailure(int code, const std::string& message);

// Returns the bytes of a result that follow in chunks. If none do, checks that it is complete.
int64_t ChunkedBytes(const v1::Tensor& tensor);

}  // namespace fanfold::fuzz

#endif  // FANFOLD_TESTS_FUZZ_PEER_H_
