"""One connection's use of shared memory: arrays used in place, and room for staging."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import grpc

from fanfold._errors import Error
from fanfold._memory.arrays import Array
from fanfold._memory.memfd import use_huge_pages
from fanfold._memory.pool import Pool
from fanfold._memory.region import Region, Regions
from fanfold._protocol import pb
from fanfold._transport.region_socket import RegionSocket

# The server puts no smaller output in RunRequest.output_space.
SMALLEST_STAGED = 64 << 10

# How long to wait for the server to attach a region. The short wait is for when the bytes can go
# over the stream instead.
_OPTIONAL_WAIT_SECONDS = 1.0
_REQUIRED_WAIT_SECONDS = 30.0


def align(size: int) -> int:
    return (size + 63) & ~63


class Range(NamedTuple):
    """Bytes of the region that has this token."""

    token: bytes
    offset: int
    length: int

    def to_message(self) -> Any:
        return pb.SharedRange(region=self.token, offset=self.offset, length=self.length)


@dataclass(slots=True)
class Space:
    """A whole region, on loan from the pool for as long as `memory` or a view of it lives."""

    memory: Array
    token: bytes

    def range(self, offset: int, length: int) -> Range:
        return Range(self.token, offset, length)


class SharedMemory:
    """Sharing only saves copies, so a request that cannot share sends its bytes on the stream."""

    def __init__(self, path: str, regions: Regions, memory_limit: int) -> None:
        self.path = path
        self.closed = False
        self._region_socket = RegionSocket(path)
        self._regions = regions
        # Regions count against the server's memory limit, which other clients need too.
        self.pool = Pool(self._attach_new, memory_limit // 4)
        self._output_bytes: dict[Hashable, int] = {}

    def locate(self, array: Array) -> Range | None:
        """The range that an array already occupies, or None."""
        found = self._regions.find(array)
        if found is None or found[1] % array.itemsize:
            return None
        try:
            token = self._region_socket.token(found[0], _OPTIONAL_WAIT_SECONDS)
        except Error:
            return None
        return Range(token, found[1], array.nbytes)

    def attach(self, region: Region) -> None:
        """Attaches a region that the user asked for, or raises."""
        try:
            self._region_socket.token(region, _REQUIRED_WAIT_SECONDS)
        except Error as error:
            if error.code is not grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise
            self._make_room()
            self._region_socket.token(region, _REQUIRED_WAIT_SECONDS)
        use_huge_pages(region.fd, len(region))

    def borrow(self, size: int) -> Space | None:
        """An attached region of at least `size` bytes, or None if there is no room."""
        memory = self.pool.borrow(size)
        if memory is None:
            self._make_room()
            return None
        region: Region = memory.base.obj  # type: ignore[union-attr]
        return Space(memory, region.tokens[self._region_socket])

    def expected_output_bytes(self, signature: Hashable, guess: int) -> int:
        """The output space that the last request with this signature needed, or else `guess`."""
        return self._output_bytes.get(signature, guess)

    def remember_output_bytes(self, signature: Hashable, size: int) -> None:
        if len(self._output_bytes) >= 4096:
            self._output_bytes.clear()
        self._output_bytes[signature] = size

    def close(self) -> None:
        self.closed = True
        self._region_socket.close()
        self.pool.close()

    def _make_room(self) -> None:
        """Frees the idle blocks, so that they do not make the server refuse something large."""
        self.pool.trim(idle_seconds=0)
        self._region_socket.flush(_OPTIONAL_WAIT_SECONDS)

    def _attach_new(self, size: int) -> Region | None:
        try:
            region = self._regions.create(size)
            self._region_socket.token(region, _OPTIONAL_WAIT_SECONDS)
        except (OSError, Error):
            return None
        use_huge_pages(region.fd, size)
        return region
