#include "client/cpp/transport/address.h"

#include <sys/un.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "client/cpp/fail.h"

namespace fanfold::internal {
namespace {

struct Scheme {
  std::string_view name;
  bool tls;
  std::string_view default_port;
};

constexpr auto kSchemes = std::to_array<Scheme>({{"", false, ""},
                                                 {"grpc", false, ""},
                                                 {"grpc+tcp", false, ""},
                                                 {"tcp", false, ""},
                                                 {"h2c", false, ""},
                                                 {"http", false, "80"},
                                                 {"grpcs", true, "443"},
                                                 {"grpc+tls", true, "443"},
                                                 {"tls", true, "443"},
                                                 {"https", true, "443"}});

// Names that gRPC resolves by itself.
constexpr auto kResolvers = std::to_array<std::string_view>(
    {"dns", "ipv4", "ipv6", "unix-abstract", "vsock", "xds", "google-c2p"});

[[noreturn]] void RefuseTarget(std::string_view target, std::string_view why) {
  FailInvalid("the target ", base::Quote(target), " is not HOST:PORT or unix:PATH: ", why);
}

bool IsDigits(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit);
}

Address SocketAddress(std::string name, std::string_view path) {
  if (path.starts_with("//")) path.remove_prefix(2);
  // In a URI, two slashes would begin a host.
  while (path.starts_with("//")) path.remove_prefix(1);
  if (path.empty() || path.size() >= sizeof(sockaddr_un::sun_path)) {
    FailInvalid("the path of the target ", base::Quote(name), " must have 1 to ",
                sizeof(sockaddr_un::sun_path) - 1, " bytes");
  }
  std::string uri = "unix:";
  for (const unsigned char c : path) {
    uri += absl::ascii_isalnum(c) || c == '/' ? std::string(1, c) : absl::StrFormat("%%%02X", c);
  }
  return {.name = std::move(name), .uri = std::move(uri), .path = std::string(path)};
}

// Splits HOST, HOST:PORT, [HOST] or [HOST]:PORT. The host keeps its brackets.
std::pair<std::string_view, std::string_view> SplitPort(std::string_view text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || text.ends_with(']')) return {text, ""};
  return {text.substr(0, colon), text.substr(colon + 1)};
}

std::string WithoutBrackets(std::string_view host) {
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  return std::string(bracketed ? host.substr(1, host.size() - 2) : host);
}

Address NetworkAddress(std::string_view target, const Scheme& scheme, std::string_view rest) {
  // Only what follows the @ is shown, since a password may precede it.
  if (const size_t at = rest.rfind('@'); at != std::string_view::npos) {
    RefuseTarget(base::Cat("...", rest.substr(at)), "it has a user or a password; use a token");
  }
  while (rest.ends_with('/')) rest.remove_suffix(1);
  if (rest.find_first_of("/?#") != std::string_view::npos) RefuseTarget(target, "it has a path");
  auto [host, port] = SplitPort(rest);
  if (port.empty()) port = scheme.default_port;
  const std::string bare = WithoutBrackets(host);
  if (bare.empty()) RefuseTarget(target, "it has no host");
  if (bare == host && absl::StrContains(bare, ':')) {
    RefuseTarget(target, "an IPv6 address goes in brackets, as in [::1]:50051");
  }
  if (!std::ranges::all_of(
          bare, [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("._-:%", c); })) {
    RefuseTarget(target, "its host has a character that no host name has");
  }
  if (port.empty()) RefuseTarget(target, "it has no port");
  int number = 0;
  if (!IsDigits(port) || !absl::SimpleAtoi(std::string(port), &number) || number < 1 ||
      number > 65535) {
    RefuseTarget(target, "its port is not a number from 1 to 65535");
  }
  // With the resolver named, gRPC cannot take a host such as "dns" for one.
  return {.name = base::Cat(scheme.tls ? "grpcs://" : "", host, ":", port),
          .uri = base::Cat("dns:///", host, ":", port),
          .host = bare,
          .port = number,
          .tls = scheme.tls};
}

}  // namespace

Address ParseAddress(const std::string& given) {
  const std::string text(absl::StripAsciiWhitespace(given));
  const std::string_view target = text;
  if (target.starts_with('/') || target.starts_with("./") || target.starts_with("../")) {
    return SocketAddress("unix:" + text, target);
  }
  const size_t colon = target.find(':');
  if (colon == std::string_view::npos) return NetworkAddress(target, kSchemes[0], target);
  const std::string word = absl::AsciiStrToLower(text.substr(0, colon));
  const std::string_view rest = target.substr(colon + 1);
  if (word == "unix" || word == "grpc+unix") return SocketAddress(base::Cat("unix:", rest), rest);
  const bool local = word == "unix-abstract" || word == "vsock";
  if (std::ranges::count(kResolvers, word) > 0 && !rest.empty() && (local || !IsDigits(rest))) {
    const std::string name = base::Cat(word, ":", rest);
    const std::string_view last = rest.substr(rest.rfind('/') + 1);
    const std::string_view host = SplitPort(last.substr(0, last.find(','))).first;
    return {.name = name, .uri = name, .host = local ? "" : WithoutBrackets(host)};
  }
  if (!rest.starts_with("//")) return NetworkAddress(target, kSchemes[0], target);
  const auto* scheme = std::ranges::find(kSchemes, word, &Scheme::name);
  if (scheme == kSchemes.end()) {
    RefuseTarget(word + "://...", "its scheme is unknown; use grpc://, or grpcs:// for TLS");
  }
  return NetworkAddress(target, *scheme, rest.substr(2));
}

std::optional<std::pair<std::string, int>> ParsePeer(std::string_view peer) {
  if (!peer.starts_with("ipv4:") && !peer.starts_with("ipv6:")) return std::nullopt;
  const std::string text = absl::StrReplaceAll(std::string(peer.substr(peer.find(':') + 1)),
                                               {{"%5B", "["}, {"%5D", "]"}, {"%25", "%"}});
  const auto [host, port] = SplitPort(text);
  int number = 0;
  if (!absl::SimpleAtoi(std::string(port), &number)) return std::nullopt;
  return std::pair(WithoutBrackets(host), number);
}

}  // namespace fanfold::internal
