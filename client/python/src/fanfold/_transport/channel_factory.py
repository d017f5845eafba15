"""gRPC channels, and what a failure to connect one means."""

import os
import sys
from typing import Any

import grpc
import numpy as np

from fanfold._errors import Error, from_rpc
from fanfold._protocol import pb
from fanfold._transport.address import parse_address
from fanfold._transport.credentials import Credentials
from fanfold._transport.fork import claim_grpc, closed_in_children
from fanfold._transport.proxy import proxy_for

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


def region_socket_path(target: str) -> str | None:
    """Where the server takes shared memory, if this host and target can share any."""
    path = parse_address(target).path
    return f"{path}.shm" if path and sys.platform == "linux" else None


def open_channel(target: str, credentials: Credentials) -> grpc.Channel:
    claim_grpc()
    # Once it has freed a block this large, glibc keeps smaller ones instead of returning them to
    # the kernel. gRPC allocates several for each chunk, and takes half as long again on cold ones.
    np.empty(30 << 20, np.uint8)
    address = parse_address(target)
    options = [*_OPTIONS, *proxy_for(address.host).channel_options()]
    if address.path:
        # gRPC would send the path as the :authority header.
        options.append(("grpc.default_authority", "localhost"))
    elif credentials.tls or address.tls:
        tls = credentials.tls or grpc.ssl_channel_credentials()
        return grpc.secure_channel(address.uri, tls, [*options, *credentials.tls_options])
    return grpc.insecure_channel(address.uri, options)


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
        hint = _hint(target, credentials)
        raise Error(grpc.StatusCode.UNAVAILABLE, f"no Fanfold server at {error.message}{hint}")
    if error.code is grpc.StatusCode.UNAUTHENTICATED and not credentials.metadata:
        raise Error(error.code, f"{error.message} (this client was given no token=)")
    raise error


def _hint(target: str, credentials: Credentials) -> str:
    address = parse_address(target)
    if address.path:
        return ""
    proxy = proxy_for(address.host)
    if credentials.tls or address.tls:
        return proxy.note + _TLS_HINT
    return proxy.note if proxy.url else proxy.note + _PLAIN_HINT


def _is_address_of(target: str, peer: Any) -> bool:
    """As far as can be told without resolving a name or a path."""
    if path := parse_address(target).path:
        return isinstance(peer, str) and os.path.basename(peer) == os.path.basename(path)
    return isinstance(peer, tuple) and target.endswith(f":{peer[1]}")


def no_answer(target: str, timeout: float) -> Error:
    message = f"no answer from {target} within {max(0, timeout):.3g} s"
    return Error(grpc.StatusCode.UNAVAILABLE, message + proxy_for(parse_address(target).host).note)
