"""A few slots of shared memory, through which ordinary arrays pass while they are in the cache.

Contribution.ring in rounds.proto gives the protocol.
"""

import collections
import contextlib
import mmap
import socket
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from fanfold._protocol import STRIPE_BYTES, pb, serialize
from fanfold._transport.region_socket import attach, connect

_ATTACH_SECONDS = 1.0

_Bytes = NDArray[np.uint8]

# The bytes of a tensor, and the equally many bytes that receive its result. They may be the same.
Transfer = tuple[_Bytes, _Bytes]


class ShmPipe:
    """One thread at a time may `carry`, in the order of the rounds. Any thread may `stop`."""

    def __init__(self, path: str, fd: int, memory: mmap.mmap) -> None:
        """Gives the server at `path` the memfd that `memory` maps, or raises Error or OSError."""
        self._socket = connect(path)
        try:
            self._socket.settimeout(_ATTACH_SECONDS)
            self.token = attach(self._socket, fd, serialize(pb.RegionRequest, attach_ring=True))
            self._socket.settimeout(None)
        except BaseException:
            self._socket.close()
            raise
        # The slot that the next stripe goes to is always the first.
        self._slots = collections.deque(np.frombuffer(memory, np.uint8).reshape(-1, STRIPE_BYTES))
        self._broken = False

    def carry(self, transfers: Iterable[Transfer]) -> bool:
        """Sends each source and fills its destination.

        Returns False if the pipe stops or its connection breaks first. Any other exception, such as
        a signal handler's, is raised. Either leaves the slots out of step with the server's, so
        every later call returns False.
        """
        if self._broken:
            return False
        self._broken = True  # Until the last result is in place.
        in_flight: collections.deque[tuple[_Bytes, _Bytes]] = collections.deque()
        try:
            for source, destination in transfers:
                for start in range(0, len(source), STRIPE_BYTES):
                    if len(in_flight) == len(self._slots):
                        self._collect(*in_flight.popleft())
                    stripe = slice(start, start + STRIPE_BYTES)
                    slot = self._slots[0][: len(source) - start]
                    self._slots.rotate(-1)
                    slot[:] = source[stripe]
                    self._socket.send(b"\0", socket.MSG_NOSIGNAL)
                    in_flight.append((slot, destination[stripe]))
            for slot, destination in in_flight:
                self._collect(slot, destination)
        except ConnectionError:
            return False
        self._broken = False
        return True

    def stop(self) -> None:
        """Ends any wait in `carry`. The server does not notice, so the stream can tell it why."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        """Lets the server free the pipe. No thread may be in `carry`."""
        self._socket.close()

    def _collect(self, slot: _Bytes, destination: _Bytes) -> None:
        """Waits until the slot holds its result, and copies that out."""
        if not self._socket.recv(1):
            raise ConnectionResetError
        destination[:] = slot
