"""The memory of one transfer on lanes, in each direction. lanes.proto gives the protocol.

Only the lanes' thread moves bytes, and it holds the transfer's lock while it does. Any thread may
`cancel`, which waits for that lock.
"""

import bisect
import itertools
import os
import struct
import threading
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from fanfold._errors import invalid
from fanfold._transport.lane_socket import Buffer, LaneSocket

FRAME_HEADER = struct.Struct("<QQQ40x")  # The tag, the offset and the length.

# The most buffers in one system call. The limit of Linux and macOS is 1,024.
_MAX_BUFFERS = 512


def write_some(buffers: list[Buffer], socket: LaneSocket) -> None:
    """Removes from `buffers` all that the socket takes."""
    while True:
        batch = buffers[:_MAX_BUFFERS]
        count = socket.write(batch)
        for index, buffer in enumerate(batch):
            if count < len(buffer):
                buffers[: index + 1] = [memoryview(buffer)[count:]]
                return
            count -= len(buffer)
        del buffers[:_MAX_BUFFERS]
        if not buffers:
            return


class Upload:
    """Cuts an outgoing transfer into frames. A frame is the list of its unwritten buffers."""

    def __init__(
        self, tag: int, size: int, take: Callable[[], list[memoryview]], on_sent: Callable[[], None]
    ) -> None:
        """`take` returns the next frame's bytes, or none if they must wait.

        `on_sent` follows the last read of those bytes, unless the upload is cancelled. Both run on
        the lanes' thread, under the lock, and never once `cancel` has returned.
        """
        self.tag = tag
        self.has_more = True  # Frames remain to be cut.
        self._size = size
        self._offset = 0
        self._owner: tuple[Callable[[], list[memoryview]], Callable[[], None]] | None
        self._owner = take, on_sent
        self._frames: dict[int, list[Buffer]] = {}  # Those that lanes are writing, by id.
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def cut(self) -> list[Buffer]:
        """The next frame, which is empty if none is ready."""
        with self._lock:
            if not (self.has_more and self._owner and (pieces := self._owner[0]())):
                return []
            length = sum(map(len, pieces))
            frame: list[Buffer] = [FRAME_HEADER.pack(self.tag, self._offset, length), *pieces]
            self._frames[id(frame)] = frame
            self._offset += length
            if self._offset == self._size:
                self.has_more = False
            return frame

    def write(self, frame: list[Buffer], socket: LaneSocket) -> None:
        with self._lock:
            write_some(frame, socket)
            if frame:
                return
            del self._frames[id(frame)]
            if self._offset == self._size and not self._frames and self._owner:
                on_sent, self._owner = self._owner[1], None
                on_sent()

    def cancel(self) -> None:
        """Once this returns, the memory is not read. Frames under way end from private copies."""
        self.has_more = False
        if os.getpid() != self._pid:  # A fork may have left the lock held.
            return
        with self._lock:
            if self._owner:
                for frame in self._frames.values():
                    frame[:] = [b"".join(frame)]
                self._owner = None


class Download:
    """Puts the frames of an incoming transfer in place, in whatever order they come."""

    def __init__(
        self,
        spans: Iterable[NDArray[np.uint8]],
        on_arrived: Callable[[int], None] | None,
        on_ended: Callable[[], None],
    ) -> None:
        """`on_arrived` gets a rising n once the first n bytes are in place, under the lock.

        `on_ended` is called once: after the last `on_arrived`, or else by `cancel`.
        """
        self._spans = list(spans)
        self._starts = [0, *itertools.accumulate(map(len, self._spans))]
        self._on_arrived = on_arrived
        self._on_ended: Callable[[], None] | None = on_ended
        self._wanted = True
        self._arrived = 0
        self._claimed: list[tuple[int, int]] = []  # The frames past `_arrived`, in order.
        self._filled: set[int] = set()  # The offsets of those that are whole.
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def claim(self, offset: int, length: int) -> None:
        """Takes a frame's header, or raises if the frame has no place of its own."""
        end, claimed = offset + length, self._claimed
        if end > self._starts[-1]:
            raise invalid(f"a frame ends at {end}, in a transfer of {self._starts[-1]} bytes")
        at = bisect.bisect(claimed, (offset, end))
        before = claimed[at - 1][1] if at else self._arrived
        if offset < before or (at < len(claimed) and claimed[at][0] < end):
            raise invalid(f"the frame at {offset} overlaps another")
        claimed.insert(at, (offset, end))

    def read(
        self, socket: LaneSocket, offset: int, length: int, then: memoryview
    ) -> tuple[int, bool] | None:
        """Reads up to `length` bytes into place, and any that follow them into `then`.

        Returns their count, and whether more may have come. None means that they are not wanted.
        """
        if not self._wanted:
            return None
        with self._lock:
            if not self._spans:
                return None
            index = bisect.bisect(self._starts, offset) - 1
            places = [self._spans[index].data[offset - self._starts[index] :][:length]]
            room = len(places[0])
            while room < length and len(places) < _MAX_BUFFERS:
                places.append(self._spans[index + len(places)].data[: length - room])
                room += len(places[-1])
            if room == length:
                places.append(then)
                room += len(then)
            count = socket.read_into(places)
            return count, count == room

    def on_filled(self, offset: int) -> None:
        """Takes the end of the frame that was claimed at this offset."""
        claimed, filled = self._claimed, self._filled
        filled.add(offset)
        if offset != self._arrived:
            return
        while self._arrived in filled:
            filled.remove(self._arrived)
            self._arrived = claimed.pop(0)[1]
        with self._lock:
            if self._on_arrived:
                self._on_arrived(self._arrived)
            if self._arrived == self._starts[-1]:
                self._end()

    def cancel(self) -> None:
        """Once this returns, the memory is not written."""
        self._wanted = False  # The lanes' thread could otherwise take the lock again and again.
        if os.getpid() == self._pid:  # A fork may have left the lock held.
            with self._lock:
                self._end()

    def _end(self) -> None:
        on_ended, self._on_ended = self._on_ended, None
        self._spans, self._on_arrived = [], None
        if on_ended:
            on_ended()
