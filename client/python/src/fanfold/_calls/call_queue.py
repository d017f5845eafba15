"""The sending half of a stream: calls packed into messages, and large tensors cut into chunks."""

import collections
import math
import queue
import time
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fanfold._calls.encode import Method, Payload, Request
from fanfold._memory.arrays import Array, wire_slabs
from fanfold._protocol import field_key, pb, serialize, varint

CHUNK_BYTES = 1 << 20

# The server reserves memory when it sees a call, so large ones are announced only a few at a time.
_MAX_UPLOADS = 2

_CALLS = field_key(pb.StreamRequest, "calls")
_CANCEL = field_key(pb.StreamRequest, "cancel")
_CHUNK_TAG = field_key(pb.StreamRequest, "chunk_tag")
_CHUNK = field_key(pb.StreamRequest, "chunk")
_PACED = serialize(pb.StreamRequest, paced=True)
_TAG = field_key(pb.Call, "tag")
_TIMEOUT = field_key(pb.Call, "timeout_micros")
_METHODS = {name: field_key(pb.Call, name) for name in typing.get_args(Method)}


@dataclass(slots=True)
class Outgoing:
    tag: int
    request: Request
    payload: Payload
    deadline: float
    announced: bool = False
    answered: bool = False  # The server refused it early, so the rest need not be sent.


def _chunks(arrays: list[Array]) -> Iterator[list[memoryview]]:
    """The arrays' joined bytes, as lists of pieces that add up to CHUNK_BYTES, but for the last."""
    pieces, room = [], CHUNK_BYTES
    for array in arrays:
        for slab in wire_slabs(array):
            rest = slab.data
            while rest:
                piece, rest = rest[:room], rest[room:]
                pieces.append(piece)
                room -= len(piece)
                if not room:
                    yield pieces
                    pieces, room = [], CHUNK_BYTES
    if pieces:
        yield pieces


class CallQueue:
    """Any thread, and any finalizer, may send, cancel and close. gRPC's thread runs frames()."""

    def __init__(self, on_never_sent: Callable[[int], object]) -> None:
        self._on_never_sent = on_never_sent
        self._inbox: queue.SimpleQueue[tuple[Callable[[Any], None], Any] | None] = (
            queue.SimpleQueue()
        )
        self._ready: collections.deque[Outgoing] = collections.deque()
        self._held: dict[int, Outgoing] = {}  # Large calls that wait for their turn to upload.
        self._uploads: dict[int, tuple[Outgoing, Iterator[list[memoryview]]]] = {}
        self._cancelled: list[int] = []
        self._chunk_bytes = 0
        self._chunk_limit = math.inf
        self._closed = False

    def send(self, call: Outgoing) -> None:
        self._inbox.put((self._queue, call))

    def cancel(self, call: Outgoing) -> None:
        self._inbox.put((self._cancel, call))

    def on_chunk_limit(self, limit: int) -> None:
        self._inbox.put((self._set_chunk_limit, limit))

    def close(self) -> None:
        """Half-closes the stream once everything before this has been sent."""
        self._inbox.put(None)

    def frames(self) -> Iterator[bytes]:
        """Each frame holds what was queued while the last one was being written."""
        while True:
            idle = not (self._ready or self._held or self._uploads)
            if idle and self._closed:
                return
            self._read_inbox(block=idle or (self._is_ahead() and not self._ready))
            if frame := self._next_frame():
                yield frame
                del frame

    def _read_inbox(self, block: bool) -> None:
        while block or not self._inbox.empty():
            block = False
            item = self._inbox.get()
            if item is None:
                self._closed = True
            else:
                action, argument = item
                action(argument)

    def _set_chunk_limit(self, limit: int) -> None:
        self._chunk_limit = limit

    def _is_ahead(self) -> bool:
        """Whether chunks must wait. Once closed, the stream may bring no further limit."""
        return self._chunk_bytes >= self._chunk_limit and not self._closed

    def _queue(self, call: Outgoing) -> None:
        if call.payload.chunked and not call.request.resident:
            self._held[call.tag] = call
        else:
            self._ready.append(call)

    def _cancel(self, call: Outgoing) -> None:
        if call.announced:
            self._uploads.pop(call.tag, None)
            self._cancelled.append(call.tag)
        else:
            self._held.pop(call.tag, None)
            self._ready = collections.deque(other for other in self._ready if other is not call)
            self._on_never_sent(call.tag)

    def _next_frame(self) -> bytes:
        parts: list[bytes | memoryview] = []
        size = 0
        if self._held and len(self._uploads) < _MAX_UPLOADS:
            self._ready.append(self._held.pop(next(iter(self._held))))
        while self._ready and (not parts or size + len(self._ready[0].payload.body) <= CHUNK_BYTES):
            call = self._ready.popleft()
            size += self._announce(call, parts)
        if self._cancelled:
            parts += [_CANCEL + varint(tag) for tag in self._cancelled]
            self._cancelled.clear()
        # A call of nearly the largest size leaves no room for a chunk.
        if self._uploads and size <= 2 * CHUNK_BYTES and not self._is_ahead():
            self._add_chunk(parts)
        return b"".join(parts)

    def _announce(self, call: Outgoing, parts: list[bytes | memoryview]) -> int:
        call.announced = True
        body = call.payload.body
        head = _TAG + varint(call.tag)
        if call.deadline < math.inf:
            head += _TIMEOUT + varint(max(1, int((call.deadline - time.monotonic()) * 1e6)))
        head += _METHODS[call.request.method] + varint(len(body))
        parts += (_CALLS, varint(len(head) + len(body)), head, body)
        if call.payload.chunked:
            self._uploads[call.tag] = call, _chunks(call.payload.chunked)
        return len(head) + len(body)

    def _add_chunk(self, parts: list[bytes | memoryview]) -> None:
        """Uploads take turns, so a short one does not wait for the end of a long one."""
        tag = next(iter(self._uploads))
        call, chunks = self._uploads.pop(tag)
        if not call.answered and (pieces := next(chunks, None)):
            size = sum(map(len, pieces))
            parts += (_PACED, _CHUNK_TAG, varint(tag), _CHUNK, varint(size), *pieces)
            self._chunk_bytes += size
            self._uploads[tag] = call, chunks
