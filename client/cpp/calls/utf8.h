// The check of text that goes into a protobuf string.

#ifndef FANFOLD_CLIENT_CPP_CALLS_UTF8_H_
#define FANFOLD_CLIENT_CPP_CALLS_UTF8_H_

#include <string>

namespace fanfold::internal {

// Throws Error unless `text` is UTF-8. Protobuf would refuse the whole message that held it, and
// with it other calls.
void RequireUtf8(const std::string& text, const char* what);

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CALLS_UTF8_H_
