// Reusable memory for the protobuf messages of one RPC.

#ifndef FANFOLD_SERVER_RPC_CODEC_MESSAGE_ARENA_H_
#define FANFOLD_SERVER_RPC_CODEC_MESSAGE_ARENA_H_

#include <google/protobuf/arena.h>

#include <memory>

namespace fanfold::server {

// An arena whose first block outlives Reset, so that a message of small calls allocates little.
class MessageArena {
 public:
  struct Reset {
    void operator()(const void* /*message*/) const { arena->Reset(); }
    google::protobuf::Arena* arena;
  };

  // Only one message may exist at a time. Blocks past the first are freed with it, so an idle RPC
  // holds no large message's memory.
  template <typename Message>
  std::unique_ptr<Message, Reset> New() {
    return {google::protobuf::Arena::CreateMessage<Message>(&arena_), Reset{&arena_}};
  }

 private:
  static constexpr size_t kBytes = 64 << 10;

  const std::unique_ptr<char[]> block_{new char[kBytes]};
  google::protobuf::Arena arena_{block_.get(), kBytes};
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_CODEC_MESSAGE_ARENA_H_
