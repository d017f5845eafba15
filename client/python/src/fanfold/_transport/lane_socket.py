"""Opens one lane, and moves its bytes without blocking, in the clear or under TLS."""

import contextlib
import ipaddress
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fanfold._transport.fork import close_in_children

_PREFACE = b"FANFOLD-LANE/1\r\n"

# The most that TLS encrypts or takes from the socket at once. That much stays in the cache.
_TLS_BATCH_BYTES = 272 << 10
_TLS_RECORD_BYTES = 16 << 10

# conda's builds of Python lack the name, and 25 is Linux's number.
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)

Buffer = bytes | memoryview


@dataclass(frozen=True)
class LaneAddress:
    host: str
    port: int
    # The IP addresses that gRPC connected to, if they are known. The host may have others.
    reached: frozenset[str]
    tls: Callable[[], ssl.SSLContext] | None
    tls_server_name: str


class LaneSocket:
    """A connection that one thread at a time may use. A failure or its end raises OSError."""

    # Whether `write` has taken bytes that the kernel has not. Another `write` passes them on.
    has_backlog = False
    is_encrypted = False

    def __init__(self, connection: socket.socket) -> None:
        self.fd = connection.fileno()
        self._socket = connection
        self._low_water = 1

    def read_into(self, places: Sequence[memoryview]) -> int:
        """Returns how many bytes it has placed. Fewer than fit means that no more have come."""
        try:
            count = self._socket.recvmsg_into(places)[0]
        except BlockingIOError:
            return 0
        if not count:
            raise ConnectionError("the server closed it")
        return count

    def write(self, buffers: Sequence[Buffer]) -> int:
        """Returns how many bytes it has taken, which it never reads again."""
        try:
            return self._socket.sendmsg(buffers, (), getattr(socket, "MSG_NOSIGNAL", 0))
        except BlockingIOError:
            return 0

    def expect(self, size: int) -> None:
        """Makes `poll` wait for this many bytes, instead of waking the thread for each packet."""
        if size != self._low_water:
            self._low_water = size
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)

    def limit_unsent(self, size: int) -> None:
        """Makes the socket refuse more once this many bytes wait for the link."""
        with contextlib.suppress(OSError):
            self._socket.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, size)

    def close(self) -> None:
        self._socket.close()


class _TlsLaneSocket(LaneSocket):
    """TLS through memory. An SSLSocket would make one to three system calls for each record."""

    is_encrypted = True

    def __init__(self, connection: socket.socket, context: ssl.SSLContext, name: str) -> None:
        """Shakes hands, on a connection that still blocks."""
        super().__init__(connection)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=name)
        self._received = memoryview(bytearray(_TLS_BATCH_BYTES))
        self._backlog = memoryview(b"")
        while True:
            try:
                self._tls.do_handshake()
                return
            except ssl.SSLWantReadError:
                connection.sendall(self._outgoing.read())
                self._receive()

    def read_into(self, places: Sequence[memoryview]) -> int:
        total = 0
        decrypt: Callable[..., Any] = self._tls.read  # Given a buffer, it returns a count.
        try:
            for place in places:
                while place:
                    try:
                        count = decrypt(_TLS_RECORD_BYTES, place)
                    except ssl.SSLWantReadError:
                        if self._receive():
                            continue
                        return total
                    if not count:
                        raise ConnectionError("the server closed it")
                    total += count
                    place = place[count:]
        except (ConnectionError, ssl.SSLZeroReturnError):
            if not total:  # Otherwise those bytes count, and the next read finds the end.
                raise
        return total

    def write(self, buffers: Sequence[Buffer]) -> int:
        if self._backlog and not self._flush():
            return 0
        total = 0
        for buffer in buffers:
            rest = memoryview(buffer)
            while rest:
                if self._outgoing.pending >= _TLS_BATCH_BYTES and not self._flush():
                    return total
                count = self._tls.write(rest[:_TLS_BATCH_BYTES])
                total += count
                rest = rest[count:]
        self._flush()
        return total

    def expect(self, size: int) -> None:
        # Part of a record may have been taken from the socket already.
        super().expect(max(1, size - _TLS_RECORD_BYTES - 1024))

    def _receive(self) -> int:
        count = super().read_into([self._received])
        self._incoming.write(self._received[:count])
        return count

    def _flush(self) -> bool:
        """Returns whether the kernel has taken all that is encrypted."""
        if not self._backlog:
            self._backlog = memoryview(self._outgoing.read())
        if self._backlog:
            self._backlog = self._backlog[super().write([self._backlog]) :]
        self.has_backlog = bool(self._backlog)
        return not self.has_backlog


def plain_ip(host: str) -> str:
    """An IP address in one spelling. gRPC reaches IPv4 hosts through IPv6 sockets."""
    address = ipaddress.ip_address(host.partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address)


def dial_lane(address: LaneAddress, ticket: bytes, deadline: float) -> LaneSocket | None:
    """Connects and redeems the ticket, or returns None if that fails or ends past `deadline`."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    reached = [entry for entry in found if plain_ip(str(entry[4][0])) in address.reached]
    for family, _, _, _, peer in reached or found:
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.socket(family))
            close_in_children(connection.fileno())
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(max(1e-3, deadline - time.monotonic()))
            connection.connect(peer)
            lane = _shake_hands(connection, address, ticket)
            if time.monotonic() < deadline:
                connection.setblocking(False)
                on_failure.pop_all()
                return lane
    return None


def _shake_hands(connection: socket.socket, address: LaneAddress, ticket: bytes) -> LaneSocket:
    connection.sendall(_PREFACE)
    if address.tls:
        lane: LaneSocket = _TlsLaneSocket(connection, address.tls(), address.tls_server_name)
    else:
        lane = LaneSocket(connection)
    lane.write([ticket])
    answer, count = memoryview(bytearray(len(_PREFACE))), 0
    while count < len(answer):
        count += lane.read_into([answer[count:]])
    if answer != _PREFACE:
        raise ConnectionError("the answer is not the preface")
    return lane
