// Results that go back on the worker's gRPC stream.

#ifndef FANFOLD_SERVER_TRANSPORT_STREAM_SINK_H_
#define FANFOLD_SERVER_TRANSPORT_STREAM_SINK_H_

#include "server/transport/send_queue.h"

namespace fanfold::server {

// A small result waits for its last piece, and goes inside its RoundResult. A larger one is
// announced at once, and its pieces follow as chunks. The sink has room while the queue holds less
// than `window_bytes`.
std::shared_ptr<SliceSink> MakeStreamSink(std::shared_ptr<SendQueue> queue, uint64_t tag,
                                          int64_t window_bytes);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_STREAM_SINK_H_
