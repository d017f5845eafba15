"""Which HTTP proxy the environment sets for a host.

The client decides this, and not gRPC, which would send loopback to the proxy, and would not say
that a failure was the proxy's. The C++ client's proxy.cc follows the same rules.
"""

import base64
import ipaddress
import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote_to_bytes

# The hosts that mean this machine. Connecting to the unspecified address reaches it too.
_OWN_NETWORKS = ("127.0.0.0/8", "0.0.0.0", "::1", "::")


@dataclass(frozen=True)
class Proxy:
    # http://HOST:PORT, with no user or password. Empty for a direct connection.
    url: str = ""
    # The value of Proxy-Authorization, or empty.
    authorization: str = field(default="", repr=False)
    # What to add to the message of a failure to connect, or empty.
    note: str = ""

    def channel_options(self) -> list[Any]:
        options = [("grpc.enable_http_proxy", int(bool(self.url))), ("grpc.http_proxy", self.url)]
        # Given apart from the URL, which gRPC may log, and whose password it cannot always parse.
        header = ("grpc.http_connect_headers", f"Proxy-Authorization:{self.authorization}")
        return [*options, header] if self.authorization else options


def proxy_for(host: str) -> Proxy:
    """The proxy, if any, through which to reach an `Address.host`."""
    variable, value = _first_variable("grpc_proxy", "https_proxy", "http_proxy")
    if not value or _is_this_machine(host) or _is_exempt(host):
        return Proxy()
    found = re.match(r"http://(?:(.*)@)?([^@/?#]+)[^@]*$", value, re.IGNORECASE)
    if not found:
        return Proxy(note=f"; ${variable} was not used, since it is not http://HOST:PORT")
    user, url = found[1], f"http://{found[2]}"
    return Proxy(
        url,
        "" if user is None else f"Basic {base64.b64encode(unquote_to_bytes(user)).decode()}",
        f"; the connection goes through the proxy {url} from ${variable},"
        " unless $no_proxy lists the host",
    )


def _first_variable(*names: str) -> tuple[str, str]:
    """The name and the value of the first variable that is set, even if it is empty."""
    return next(((n, os.environ[n].strip()) for n in names if n in os.environ), ("", ""))


def _in_network(host: str, network: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        return address in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False


def _is_this_machine(host: str) -> bool:
    named = f".{host.lower()}".endswith((".localhost", ".localhost."))
    return not host or named or any(_in_network(host, own) for own in _OWN_NETWORKS)


def _is_exempt(host: str) -> bool:
    """Whether $no_proxy lists the host. As in gRPC, an entry matches the end of its name."""
    listed = _first_variable("no_grpc_proxy", "no_proxy")[1].lower().split(",")
    entries = filter(None, map(str.strip, listed))
    return any(e == "*" or host.lower().endswith(e) or _in_network(host, e) for e in entries)
