// The least that a gRPC service can do with a tensor, as the baseline for Fanfold's wire path: take
// all of its chunks into one buffer, then send them back. Each end is one thread on one open
// stream, parses no protobuf, copies once on receiving and never on sending.
//
//   fanfold-bare-grpc serve BYTES                prints its loopback port, and serves one stream
//   fanfold-bare-grpc call BYTES PORT SECONDS    prints the median seconds of a round trip

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "proto/wire/chunks.h"
#include "proto/wire/transport.h"

namespace fanfold {
namespace {

using Bytes = std::vector<uint8_t>;
using Clock = std::chrono::steady_clock;

// Waits for the one operation that is pending, and returns whether it succeeded.
bool Await(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  return queue.Next(&tag, &ok) && ok;
}

template <typename Stream>
bool Send(Stream& stream, grpc::CompletionQueue& queue, const Bytes& bytes) {
  for (size_t sent = 0; sent < bytes.size(); sent += wire::kChunkBytes) {
    const grpc::Slice slice(&bytes[sent], std::min(wire::kChunkBytes, bytes.size() - sent),
                            grpc::Slice::STATIC_SLICE);
    stream.Write(grpc::ByteBuffer(&slice, 1), &stream);
    if (!Await(queue)) return false;
  }
  return true;
}

template <typename Stream>
bool Receive(Stream& stream, grpc::CompletionQueue& queue, Bytes& bytes) {
  std::vector<grpc::Slice> slices;
  for (auto next = bytes.begin(); next != bytes.end();) {
    grpc::ByteBuffer chunk;
    stream.Read(&chunk, &stream);
    if (!Await(queue) || chunk.Length() > bytes.end() - next || !chunk.Dump(&slices).ok()) {
      return false;
    }
    for (const grpc::Slice& slice : slices) next = std::copy(slice.begin(), slice.end(), next);
  }
  return true;
}

void Serve(size_t size) {
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  for (const auto& [name, value] : wire::ChannelSettings()) builder.AddChannelArgument(name, value);
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.RegisterAsyncGenericService(&service);
  const auto queue = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  if (server == nullptr) throw std::runtime_error("cannot listen on loopback");
  std::cout << port << std::endl;

  Bytes tensor(size);
  grpc::GenericServerContext context;
  grpc::GenericServerAsyncReaderWriter stream(&context);
  service.RequestCall(&context, &stream, queue.get(), queue.get(), &stream);
  if (!Await(*queue)) return;
  while (Receive(stream, *queue, tensor) && Send(stream, *queue, tensor)) {
  }
  stream.Finish(grpc::Status::OK, &stream);
  Await(*queue);
}

void Call(size_t size, const std::string& port, std::chrono::duration<double> duration) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : wire::ChannelSettings()) arguments.SetInt(name, value);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::GenericStub stub(grpc::CreateCustomChannel("127.0.0.1:" + port,
                                                   grpc::InsecureChannelCredentials(), arguments));
  Bytes sent(size);
  Bytes received(size);
  std::iota(sent.begin(), sent.end(), 0);

  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  const auto stream = stub.PrepareCall(&context, "/Bare/Echo", &queue);
  stream->StartCall(stream.get());
  if (!Await(queue)) throw std::runtime_error("no server on port " + port);

  const auto median_seconds = [&](std::chrono::duration<double> how_long) {
    std::vector<double> times;
    for (const auto end = Clock::now() + how_long; times.size() < 5 || Clock::now() < end;) {
      const auto start = Clock::now();
      if (!Send(*stream, queue, sent) || !Receive(*stream, queue, received)) {
        throw std::runtime_error("the stream broke");
      }
      times.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  };
  median_seconds(duration / 5);
  const double seconds = median_seconds(duration);
  if (received != sent) throw std::runtime_error("other bytes came back");
  std::cout << seconds << '\n';

  stream->WritesDone(stream.get());
  Await(queue);
  grpc::Status status;
  stream->Finish(&status, stream.get());
  Await(queue);
}

}  // namespace
}  // namespace fanfold

int main(int argc, char** argv) try {
#ifndef __OPTIMIZE__
  throw std::runtime_error("this build is not optimized, and would be a crippled peer");
#endif
  const std::vector<std::string> words(argv + 1, argv + argc);
  fanfold::wire::KeepAllocatorWarm();
  // As the server does: Debian's Abseil checks every lock for cycles, gRPC's included.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  if (words.size() == 2 && words[0] == "serve") {
    fanfold::Serve(std::stoul(words[1]));
  } else if (words.size() == 4 && words[0] == "call") {
    fanfold::Call(std::stoul(words[1]), words[2],
                  std::chrono::duration<double>(std::stod(words[3])));
  } else {
    throw std::invalid_argument("usage: serve BYTES | call BYTES PORT SECONDS");
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "fanfold-bare-grpc: " << error.what() << '\n';
  return 1;
}
