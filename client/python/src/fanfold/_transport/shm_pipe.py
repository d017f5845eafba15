"""A few slots of shared memory, through which ordinary arrays pass while they are in the cache.

Contribution.ring in rounds.proto gives the protocol.
"""

import collections
import contextlib
import socket
import threading
from collections.abc import Iterable

import numpy as np

from fanfold._memory.arrays import Array, byte_view
from fanfold._memory.memfd import use_huge_pages
from fanfold._memory.region import Regions
from fanfold._protocol import pb, serialize
from fanfold._rounds.stripes import STRIPE_BYTES
from fanfold._rounds.tensors import Tensors
from fanfold._transport.region_socket import attach, connect

_SLOTS = 2
_ATTACH_SECONDS = 1.0

# Below this the ranks' whole arrays stay in the cache, and with more ranks not even their rings do.
_SMALLEST_ROUND = 4 << 20
_MOST_RANKS = 8


def suits_ring(tensors: Tensors, world_size: int) -> bool:
    """Each stripe costs a signal each way, and a tensor of any size is at least one."""
    size = sum(array.nbytes for array in tensors.arrays.values())
    return (
        size >= max(_SMALLEST_ROUND, len(tensors.arrays) * STRIPE_BYTES // 4)
        and world_size <= _MOST_RANKS
        and len(tensors.destinations) == len(tensors.arrays)
    )


class ShmPipe:
    """Whoever holds `turn` may open a round that names it, and must then call `carry`."""

    def __init__(self, path: str, regions: Regions) -> None:
        """Raises Error or OSError if the server does not take it."""
        region = regions.create(_SLOTS * STRIPE_BYTES)
        self._socket = connect(path)
        try:
            self._socket.settimeout(_ATTACH_SECONDS)
            token = attach(self._socket, region, serialize(pb.RegionRequest, attach_ring=True))
            self._socket.settimeout(None)
        except BaseException:
            self._socket.close()
            raise
        use_huge_pages(region.fd, len(region))
        self.field = serialize(pb.Contribution, ring=token)
        self.turn = threading.Lock()
        self._slots = collections.deque(np.frombuffer(region, np.uint8).reshape(_SLOTS, -1))

    def carry(self, pairs: Iterable[tuple[Array, Array]]) -> bool:
        """Sends each dense source, and fills its destination. False if the ring stops first."""
        pending: collections.deque[tuple[Array, Array]] = collections.deque()
        try:
            for source, destination in (map(byte_view, pair) for pair in pairs):
                for start in range(0, len(source), STRIPE_BYTES):
                    if len(pending) == _SLOTS:
                        self._collect(*pending.popleft())
                    stripe = slice(start, start + STRIPE_BYTES)
                    slot = self._slots[0][: len(source) - start]
                    self._slots.rotate(-1)
                    slot[:] = source[stripe]
                    self._socket.send(b"\0", socket.MSG_NOSIGNAL)
                    pending.append((slot, destination[stripe]))
            for slot, place in pending:
                self._collect(slot, place)
        except OSError:
            return False
        return True

    def stop(self) -> None:
        """Ends any wait in `carry`. The server does not notice, so the stream can tell it why."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        """Waits for `carry`, which may still have results to collect."""
        self.stop()
        with self.turn:
            self._socket.close()

    def _collect(self, slot: Array, place: Array) -> None:
        if not self._socket.recv(1):
            raise ConnectionResetError
        place[:] = slot
