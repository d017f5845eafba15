"""gRPC channels, and the targets that they go to."""

import os
import sys
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import grpc
import numpy as np

from fanfold._credentials import Credentials
from fanfold._errors import Error, from_rpc, invalid
from fanfold._fork import claim_grpc, closed_in_children
from fanfold._operands import check_text
from fanfold._protocol import pb

_OPTIONS = [
    # The server bounds what it sends.
    ("grpc.max_receive_message_length", -1),
    # Without pings, a lost host is noticed after two hours.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A large window from the start, and large frames. gRPC's probing of the link stays on, since
    # nothing else widens the window of the connection as a whole.
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.http2.max_frame_size", 4 << 20),
    # gRPC would buffer what is sent in order to repeat it; the client does its own retries.
    ("grpc.enable_retries", 0),
    # A new channel dials at once, and does not inherit the back-off of a failed one.
    ("grpc.use_local_subchannel_pool", 1),
]

_PLAIN_HINT = " (if the server is up and serves TLS, give tls_ca=)"
_TLS_HINT = (
    " (if the server is up: it must serve TLS, with a certificate that tls_ca= signed for this host"
    " or for tls_server_name=, and it may want tls_cert= and tls_key=)"
)


def parse_targets(target: str | Sequence[str] | None) -> list[str]:
    if target is None:
        target = os.environ.get("FANFOLD_TARGET") or "127.0.0.1:50051"
    given = target.split(",") if isinstance(target, str) else target
    if not isinstance(given, Sequence) or not given:
        raise invalid(f"expected HOST:PORT, unix:PATH or a list of them, not {target!r}")
    targets = [check_text(entry, "a target").strip() for entry in given]
    for entry in targets:
        if entry.startswith(("http://", "https://")) or ":" not in entry or entry.endswith(":"):
            raise invalid(f"target {entry!r} is not HOST:PORT or unix:PATH")
    return targets


def unix_path(target: str) -> str | None:
    return target.removeprefix("unix:").removeprefix("//") if target.startswith("unix:") else None


def region_socket_path(target: str) -> str | None:
    """Where the server takes shared memory, if this host and target can share any."""
    path = unix_path(target)
    return f"{path}.shm" if path and sys.platform == "linux" else None


def open_channel(target: str, credentials: Credentials) -> grpc.Channel:
    claim_grpc()
    # Once it has freed a block this large, glibc keeps smaller ones instead of returning them to
    # the kernel. gRPC allocates several for each chunk, and takes half as long again on cold ones.
    np.empty(30 << 20, np.uint8)
    if path := unix_path(target):
        # gRPC reads a target as a URI, and would send the path as the :authority header.
        options: list[Any] = [*_OPTIONS, ("grpc.default_authority", "localhost")]
        return grpc.insecure_channel(f"unix:{quote(path)}", options)
    if credentials.tls:
        return grpc.secure_channel(target, credentials.tls, [*_OPTIONS, *credentials.tls_options])
    return grpc.insecure_channel(target, _OPTIONS)


def greet(channel: grpc.Channel, target: str, credentials: Credentials, timeout: float) -> Any:
    """The server's InfoResponse. Unlike a stream, a unary call has a deadline for connecting.

    A failure is worded for someone who may have mistyped the target or a TLS setting.
    """
    stub: Any = channel.unary_unary("/fanfold.v1.Runtime/Info")
    try:
        with closed_in_children(lambda peer: _is_address_of(target, peer)):
            info = stub(b"", timeout=timeout, metadata=credentials.metadata)
        return pb.InfoResponse.FromString(info)
    except grpc.RpcError as failure:
        error = from_rpc(failure, target)
    if error.code is grpc.StatusCode.DEADLINE_EXCEEDED:
        raise Error(error.code, no_answer(target, timeout).message)
    if error.code.name in ("UNAVAILABLE", "UNIMPLEMENTED", "CANCELLED"):
        hint = "" if unix_path(target) else _TLS_HINT if credentials.tls else _PLAIN_HINT
        raise Error(grpc.StatusCode.UNAVAILABLE, f"no Fanfold server at {error.message}{hint}")
    if error.code is grpc.StatusCode.UNAUTHENTICATED and not credentials.metadata:
        raise Error(error.code, f"{error.message} (this client was given no token=)")
    raise error


def _is_address_of(target: str, peer: Any) -> bool:
    """As far as can be told without resolving a name or a path."""
    if path := unix_path(target):
        return isinstance(peer, str) and os.path.basename(peer) == os.path.basename(path)
    return isinstance(peer, tuple) and target.endswith(f":{peer[1]}")


def no_answer(target: str, timeout: float) -> Error:
    message = f"no answer from {target} within {max(0, timeout):.3g} s"
    return Error(grpc.StatusCode.UNAVAILABLE, message)
