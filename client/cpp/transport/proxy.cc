#include "client/cpp/transport/proxy.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status.h"

namespace fanfold::internal {
namespace {

// The hosts that mean this machine. Connecting to the unspecified address reaches it too.
constexpr auto kOwnNetworks = std::to_array<const char*>({"127.0.0.0/8", "0.0.0.0", "::1", "::"});

// The name and the value of the first of these variables that is set, even if it is empty.
std::pair<const char*, std::string> FirstVariable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) {
      return {name, std::string(absl::StripAsciiWhitespace(value))};
    }
  }
  return {"", ""};
}

// An IPv4 address is given in its IPv6 form.
std::optional<in6_addr> ParseIp(const std::string& text) {
  in6_addr ip{};
  const std::string wide = absl::StrContains(text, ':') ? text : "::ffff:" + text;
  return inet_pton(AF_INET6, wide.c_str(), &ip) == 1 ? std::optional(ip) : std::nullopt;
}

// `network` is ADDRESS or ADDRESS/BITS.
bool InNetwork(const std::string& host, const std::string& network) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(network, '/');
  const std::optional<in6_addr> ip = ParseIp(host), prefix = ParseIp(parts.first);
  const unsigned width = absl::StrContains(network, ':') ? 128 : 32;
  unsigned bits = width;
  if (!parts.second.empty() && !absl::SimpleAtoi(parts.second, &bits)) return false;
  if (!ip || !prefix || bits > width) return false;
  for (unsigned bit = 0; bit < 128 - width + bits; ++bit) {
    if (((ip->s6_addr[bit / 8] ^ prefix->s6_addr[bit / 8]) & (0x80 >> bit % 8)) != 0) return false;
  }
  return true;
}

bool IsOwnHost(const std::string& host) {
  const std::string name = "." + absl::AsciiStrToLower(host);
  return host.empty() || name.ends_with(".localhost") || name.ends_with(".localhost.") ||
         std::ranges::any_of(kOwnNetworks, [&](const char* own) { return InNetwork(host, own); });
}

// As in gRPC, an entry matches the end of the host.
bool IsExempt(const std::string& host) {
  const std::string list = FirstVariable({"no_grpc_proxy", "no_proxy"}).second;
  for (const absl::string_view piece : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
    const std::string entry(absl::StripAsciiWhitespace(piece));
    if (entry == "*" || absl::EndsWithIgnoreCase(host, entry) || InNetwork(host, entry))
      return true;
  }
  return false;
}

std::string PercentDecode(std::string text) {
  for (size_t i = 0; i + 2 < text.size(); ++i) {
    if (text[i] == '%' && absl::ascii_isxdigit(text[i + 1]) && absl::ascii_isxdigit(text[i + 2])) {
      text.replace(i, 3, 1, static_cast<char>(std::stoi(text.substr(i + 1, 2), nullptr, 16)));
    }
  }
  return text;
}

}  // namespace

Proxy ProxyFor(const std::string& host) {
  const auto [variable, value] = FirstVariable({"grpc_proxy", "https_proxy", "http_proxy"});
  if (value.empty() || IsOwnHost(host) || IsExempt(host)) return {};
  constexpr absl::string_view kHttp = "http://";
  const std::string rest =
      absl::StartsWithIgnoreCase(value, kHttp) ? value.substr(kHttp.size()) : "";
  const size_t at = rest.rfind('@');
  std::string server = rest.substr(at + 1);
  server = server.substr(0, server.find_first_of("/?#"));
  if (server.empty()) {
    return {.note = base::Cat("; $", variable, " was not used, since it is not http://HOST:PORT")};
  }
  Proxy proxy{.url = base::Cat(kHttp, server)};
  proxy.note = base::Cat("; the connection goes through the proxy ", proxy.url, " from $", variable,
                         ", unless $no_proxy lists the host");
  if (at != std::string::npos) {
    proxy.authorization = "Basic " + absl::Base64Escape(PercentDecode(rest.substr(0, at)));
  }
  return proxy;
}

}  // namespace fanfold::internal
