"""gRPC channels to one target, and messages that explain a failure to connect."""

import os
import select
import sys
from typing import Any

import grpc
import numpy as np

from fanfold._errors import Error, from_rpc
from fanfold._protocol import pb
from fanfold._transport.address import parse_address
from fanfold._transport.credentials import Credentials
from fanfold._transport.fork import claim_grpc, closed_in_children
from fanfold._transport.lane_socket import LaneAddress, plain_ip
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


class ChannelFactory:
    """How to reach one target: its address, the credentials, and any proxy."""

    def __init__(self, target: str, credentials: Credentials) -> None:
        self.target = target
        self.metadata = credentials.metadata  # To send with every gRPC call.
        self._address = parse_address(target)
        self._credentials = credentials
        self._reached: frozenset[str] = frozenset()  # The IP addresses of the newest channel.

    @property
    def region_socket_path(self) -> str | None:
        """Where the server takes shared memory, if this host and target can share any."""
        path = self._address.path
        return f"{path}.shm" if path and sys.platform == "linux" else None

    def lane_address(self) -> LaneAddress | None:
        """Where lanes find the server that `ask_info` last reached, or None if they cannot."""
        address, credentials = self._address, self._credentials
        if not address.port or proxy_for(address.host).url or not hasattr(select, "poll"):
            return None
        tls = credentials.lane_context if credentials.tls or address.tls else None
        name = credentials.server_name or address.host
        return LaneAddress(address.host, address.port, self._reached, tls, name)

    def dial(self) -> grpc.Channel:
        """A channel with a connection of its own, which is made at the channel's first call."""
        claim_grpc()
        # Once it has freed a block this large, glibc keeps smaller ones instead of returning them
        # to the kernel. gRPC allocates several for each chunk, and is 50% slower on cold ones.
        np.empty(30 << 20, np.uint8)
        address, credentials = self._address, self._credentials
        options = [*_OPTIONS, *proxy_for(address.host).channel_options()]
        if address.path:
            # gRPC would send the path as the :authority header.
            options.append(("grpc.default_authority", "localhost"))
        elif credentials.tls or address.tls:
            tls = credentials.tls or grpc.ssl_channel_credentials()
            return grpc.secure_channel(address.uri, tls, [*options, *credentials.tls_options])
        return grpc.insecure_channel(address.uri, options)

    def ask_info(self, channel: grpc.Channel, timeout: float) -> Any:
        """Connects a new channel, and returns the server's InfoResponse.

        This comes before any stream, because only a unary call has a deadline for connecting. A
        failure is worded for someone who may have mistyped the target or a TLS setting.
        """
        stub: Any = channel.unary_unary("/fanfold.v1.Runtime/Info")
        try:
            with closed_in_children(self._is_server) as peers:
                info = stub(b"", timeout=timeout, metadata=self.metadata)
            self._reached = frozenset(plain_ip(p[0]) for p in peers if isinstance(p, tuple))
            return pb.InfoResponse.FromString(info)
        except grpc.RpcError as failure:
            error = from_rpc(failure, self.target)
        if error.code is grpc.StatusCode.DEADLINE_EXCEEDED:
            raise Error(error.code, self.no_answer(timeout).message)
        if error.code.name in ("UNAVAILABLE", "UNIMPLEMENTED", "CANCELLED"):
            message = f"no Fanfold server at {error.message}{self._hint()}"
            raise Error(grpc.StatusCode.UNAVAILABLE, message)
        if error.code is grpc.StatusCode.UNAUTHENTICATED and not self.metadata:
            raise Error(error.code, f"{error.message} (this client was given no token=)")
        raise error

    def no_answer(self, timeout: float) -> Error:
        """The error for a server that has been silent for `timeout` seconds."""
        message = f"no answer from {self.target} within {max(0, timeout):.3g} s"
        return Error(grpc.StatusCode.UNAVAILABLE, message + proxy_for(self._address.host).note)

    def _hint(self) -> str:
        if self._address.path:
            return ""
        proxy = proxy_for(self._address.host)
        if self._credentials.tls or self._address.tls:
            return proxy.note + _TLS_HINT
        return proxy.note if proxy.url else proxy.note + _PLAIN_HINT

    def _is_server(self, peer: Any) -> bool:
        """Whether a socket's peer is the target, judged without resolving a name or a path."""
        if path := self._address.path:
            return isinstance(peer, str) and os.path.basename(peer) == os.path.basename(path)
        return isinstance(peer, tuple) and self.target.endswith(f":{peer[1]}")
