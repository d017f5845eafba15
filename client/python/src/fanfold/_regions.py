"""Memory that is shared with a server on this host."""

import bisect
import collections
import contextlib
import mmap
import os
import socket
import threading
import weakref
from collections.abc import Callable
from typing import Any

import grpc
import numpy as np

from fanfold._arrays import Array
from fanfold._errors import Error, from_wire
from fanfold._memfd import sealed_memfd
from fanfold._protocol import pb, serialize

_ANSWER_SECONDS = 5.0


class Region(mmap.mmap):
    """A sealed memfd, which stays open so that a restarted server can be given it again."""

    fd: int
    address: int
    tokens: "weakref.WeakKeyDictionary[Link, bytes]"


class Regions:
    """A client's regions, found by address so that any framework's view of one is recognized."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sorted: list[tuple[int, weakref.ref[Region]]] = []  # Replaced, never changed.

    def create(self, size: int) -> Region:
        fd = sealed_memfd(size)
        try:
            region = Region(fd, size)
        except BaseException:
            os.close(fd)
            raise
        weakref.finalize(region, os.close, fd).atexit = False
        region.fd = fd
        region.address = np.frombuffer(region, np.uint8).ctypes.data
        region.tokens = weakref.WeakKeyDictionary()
        with self._lock:
            entries = [entry for entry in self._sorted if entry[1]() is not None]
            bisect.insort(entries, (region.address, weakref.ref(region)), key=lambda e: e[0])
            self._sorted = entries
        return region

    def find(self, array: Array) -> tuple[Region, int] | None:
        """The region that holds a contiguous array, and the array's offset in it."""
        entries = self._sorted
        if not entries:
            return None
        address = array.ctypes.data
        i = bisect.bisect(entries, address, key=lambda entry: entry[0])
        region = entries[i - 1][1]() if i else None
        if region is None or address + array.nbytes > region.address + len(region):
            return None
        return region, address - region.address


class Link:
    """The socket through which regions are registered. They die on the server when it closes."""

    def __init__(self, path: str, on_garbage: Callable[[], object]) -> None:
        """`on_garbage` asks for a call of release_garbage(); it is called from finalizers."""
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(_ANSWER_SECONDS)
        try:
            self._socket.connect(path)
        except OSError:
            self._socket.close()
            raise
        self._on_garbage = on_garbage
        self._garbage: collections.deque[bytes] = collections.deque()
        self._lock = threading.Lock()
        self._unanswered = 0
        _links.add(self)

    def token(self, region: Region) -> bytes:
        """The server's name for the region, which is registered first if need be."""
        if token := region.tokens.get(self):
            return token
        self.release_garbage()
        with self._lock:
            if self not in region.tokens:
                response = self._exchange(serialize(pb.RegionRequest, attach=True), [region.fd])
                if response.code:
                    raise from_wire(response.code, response.message)
                region.tokens[self] = response.region
                weakref.finalize(region, self._discard, response.region).atexit = False
            return region.tokens[self]

    def release_garbage(self) -> None:
        """Releases the regions that this process no longer has."""
        with self._lock, contextlib.suppress(Error):
            while self._garbage:
                self._exchange(serialize(pb.RegionRequest, release=self._garbage.popleft()), [])

    def close(self) -> None:
        self._socket.close()

    def _discard(self, token: bytes) -> None:
        self._garbage.append(token)
        self._on_garbage()

    def _exchange(self, request: bytes, fds: list[int]) -> Any:
        try:
            if fds:
                socket.send_fds(self._socket, [request], fds)
            else:
                self._socket.send(request)
            self._unanswered += 1
            while True:
                packet = self._socket.recv(1 << 16)
                if not packet:
                    raise ConnectionResetError("the server closed the socket")
                self._unanswered -= 1
                response = pb.RegionResponse.FromString(packet)
                if not self._unanswered:
                    return response
                # This answers an exchange that timed out or was interrupted.
                if response.region:
                    self._discard(response.region)
        except OSError as error:
            raise Error(grpc.StatusCode.UNAVAILABLE, f"cannot share memory: {error}") from None


_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _close_inherited_links() -> None:
    # Or the child would keep its parent's regions alive on the server, and could release them.
    for link in list(_links):
        link.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_links)
