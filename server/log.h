// The server's log, on stderr.

#ifndef FANFOLD_SERVER_LOG_H_
#define FANFOLD_SERVER_LOG_H_

namespace fanfold::server {

// Lines of text, or one JSON object a line. gRPC's own messages join it.
void StartLog(bool json);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_LOG_H_
