#include "base/fragments.h"

#include <cstdint>

#include "absl/strings/str_replace.h"
#include "base/status.h"

namespace fanfold::base {

int ServerOfFragment(std::string_view fragment, int servers) {
  const size_t stem = fragment.find_last_not_of("0123456789") + 1;
  int64_t sum = 0;
  for (const char digit : fragment.substr(stem)) sum = (sum * 10 + digit - '0') % servers;
  for (const unsigned char byte : fragment.substr(0, stem)) sum += byte;
  return static_cast<int>(sum % servers);
}

std::string EscapeName(std::string_view name) {
  return absl::StrReplaceAll(std::string(name), {{"%", "%25"}, {"/", "%2F"}});
}

std::string UnescapeName(std::string_view escaped) {
  return absl::StrReplaceAll(std::string(escaped), {{"%25", "%"}, {"%2F", "/"}});
}

std::string NamePrefix(std::string_view job, std::string_view fragment) {
  if (fragment.empty()) return EscapeName(job) + "/";
  return Cat(EscapeName(job), "/", kFragmentsPrefix, EscapeName(fragment), "/");
}

}  // namespace fanfold::base
