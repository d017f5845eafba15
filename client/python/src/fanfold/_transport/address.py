"""Targets as people type them.

The C++ client follows the same rules, and tests/client/targets.json holds both clients to them.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from fanfold._errors import Error, check_text, invalid

# For each scheme: whether it asks for TLS, and its default port.
_SCHEMES = {
    **dict.fromkeys(["", "grpc", "grpc+tcp", "tcp", "h2c"], (False, "")),
    "http": (False, "80"),
    **dict.fromkeys(["grpcs", "grpc+tls", "tls", "https"], (True, "443")),
}

# Names that gRPC resolves by itself.
_LOCAL = ("unix-abstract", "vsock")
_RESOLVERS = ("dns", "ipv4", "ipv6", "xds", "google-c2p", *_LOCAL)

_LONGEST_PATH = 107


@dataclass(frozen=True)
class Address:
    # What messages and a job's list of servers call the target. It parses to the same address.
    name: str
    # What gRPC dials.
    uri: str
    # The host, without brackets. Empty for a socket's path or abstract name.
    host: str = ""
    # Empty unless the target is a Unix socket in the file system.
    path: str = ""
    # Whether the scheme asks for TLS.
    tls: bool = False
    # The TCP port, or 0 if there is none or only gRPC can find it.
    port: int = 0


def parse_targets(target: str | Sequence[str] | None) -> list[str]:
    """The `Address.name` of each target that `connect` was given."""
    if target is None:
        target = os.environ.get("FANFOLD_TARGET") or "127.0.0.1:50051"
    given = [t for t in target.split(",") if t.strip()] if isinstance(target, str) else target
    if not isinstance(given, Sequence) or not given:
        raise invalid(f"expected HOST:PORT, unix:PATH or a list of them, not {target!r}")
    return [parse_address(check_text(entry, "a target")).name for entry in given]


def parse_address(target: str) -> Address:
    target = target.strip()
    if target.startswith(("/", "./", "../")):
        return _socket_address(target)
    word, colon, rest = target.partition(":")
    word = word.lower()
    if colon and word in ("unix", "grpc+unix"):
        return _socket_address(rest)
    local = word in _LOCAL
    if word in _RESOLVERS and rest and (local or not rest.isdigit()):
        host, port = _split_port(rest.rpartition("/")[2].partition(",")[0])
        is_direct = word in ("dns", "ipv4", "ipv6") and re.fullmatch("[0-9]{0,5}", port)
        name, number = f"{word}:{rest}", int(port or 443) if is_direct else 0
        return Address(name, name, "" if local else _unbracketed(host), port=number)
    if not rest.startswith("//"):
        return _network_address(target, "", target)
    if word not in _SCHEMES:
        raise _refusal(f"{word}://...", "its scheme is unknown; use grpc://, or grpcs:// for TLS")
    return _network_address(target, word, rest[2:])


def _refusal(target: str, why: str) -> Error:
    return invalid(f"target {target!r} is not HOST:PORT or unix:PATH: {why}")


def _socket_address(given: str) -> Address:
    name = f"unix:{given}"
    # In a URI, two slashes would begin a host.
    path = re.sub("^/+", "/", given.removeprefix("//"))
    if not 0 < len(path.encode()) <= _LONGEST_PATH:
        raise invalid(f"the path of the target {name!r} must have 1 to {_LONGEST_PATH} bytes")
    return Address(name, f"unix:{quote(path)}", path=path)


def _split_port(text: str) -> tuple[str, str]:
    """Splits HOST, HOST:PORT, [HOST] or [HOST]:PORT. The host keeps its brackets."""
    host, colon, port = text.rpartition(":")
    return (host, port) if colon and not text.endswith("]") else (text, "")


def _unbracketed(host: str) -> str:
    return host[1:-1] if host.startswith("[") and host.endswith("]") else host


def _network_address(target: str, scheme: str, rest: str) -> Address:
    tls, default_port = _SCHEMES[scheme]
    if "@" in rest:
        # Only what follows the @ is shown, since a password may precede it.
        raise _refusal(f"...@{rest.rpartition('@')[2]}", "it has a user or a password; use a token")
    rest = rest.rstrip("/")
    if re.search("[/?#]", rest):
        raise _refusal(target, "it has a path")
    host, port = _split_port(rest)
    port = port or default_port
    bare = _unbracketed(host)
    if not bare:
        raise _refusal(target, "it has no host")
    if bare == host and ":" in bare:
        raise _refusal(target, "an IPv6 address goes in brackets, as in [::1]:50051")
    if not re.fullmatch(r"[\w.:%-]+", bare, re.ASCII):
        raise _refusal(target, "its host has a character that no host name has")
    if not port:
        raise _refusal(target, "it has no port")
    if not re.fullmatch("[0-9]{1,9}", port) or not 1 <= int(port) <= 65535:
        raise _refusal(target, "its port is not a number from 1 to 65535")
    # Without a scheme, a host called "unix" would parse as a socket.
    prefix = "grpcs://" if tls else "grpc://" if host.lower() in ("unix", *_LOCAL) else ""
    # With the resolver named, gRPC cannot take a host such as "dns" for one.
    return Address(f"{prefix}{host}:{port}", f"dns:///{host}:{port}", bare, tls=tls, port=int(port))
