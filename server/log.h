// The server's log, on stderr.

#ifndef FANFOLD_SERVER_LOG_H_
#define FANFOLD_SERVER_LOG_H_

namespace fanfold::server {

// Logs lines of text, or with `json` one object a line. gRPC's messages go to the same log.
void StartLog(bool json);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_LOG_H_
