"""What a stream has yet to write: calls packed into messages, and large tensors cut into chunks."""

import collections
import functools
import math
import typing
from collections.abc import Callable, Iterator

from fanfold._calls.call import Method
from fanfold._calls.call_attempt import CallAttempt
from fanfold._memory.arrays import Array, wire_slabs
from fanfold._protocol import MAX_CHUNK_BYTES, field, field_key, pb, serialize, varint
from fanfold._transport.stream_lanes import StreamLanes

# The server reserves memory when it sees a call, so large ones are sent only a few at a time.
_MAX_UPLOADS = 2

_CALLS = field_key(pb.StreamRequest, "calls")
_CANCEL = field_key(pb.StreamRequest, "cancel")
_FORGET = field_key(pb.StreamRequest, "forget_programs")
_CHUNK_TAG = field_key(pb.StreamRequest, "chunk_tag")
_CHUNK = field_key(pb.StreamRequest, "chunk")
_PACED = serialize(pb.StreamRequest, paced=True)
_TAG = field_key(pb.Call, "tag")
_LANE_TAG = field_key(pb.Call, "lane_tag")
_TIMEOUT = field_key(pb.Call, "timeout_micros")
_METHODS = {name: field_key(pb.Call, name) for name in typing.get_args(Method)}


def lone_run(body: bytes) -> bytes:
    """A serialized StreamRequest that holds this serialized RunRequest alone."""
    return field(_CALLS, field(_METHODS["run"], body))


class CallQueue:
    """Decides what goes in each StreamRequest. It never waits, and is not thread-safe.

    A message takes the waiting calls and then one chunk, so a small call waits for a chunk and not
    for a whole tensor. Large uploads go to the `lanes`, if any are open. Those call `on_sent` as
    each one ends, which should lead to `remove`.
    """

    def __init__(self, lanes: StreamLanes, on_sent: Callable[[CallAttempt], None]) -> None:
        self._lanes = lanes
        self._on_sent = on_sent
        self._lane_uploads: set[int] = set()  # The tags of the calls that are uploading on lanes.
        self._ready: collections.deque[CallAttempt] = collections.deque()
        self._held: dict[int, CallAttempt] = {}  # Large calls that wait for their turn to upload.
        self._uploads: dict[int, tuple[CallAttempt, Iterator[list[memoryview]]]] = {}
        self._notices: list[bytes] = []  # Serialized fields that cancel a call or forget a program.
        self._chunk_bytes = 0  # The total of all chunks so far.
        self._chunk_limit = math.inf
        self._paced = True

    def add(self, attempt: CallAttempt) -> None:
        # Calls on resident tensors keep their order, so they are never held back.
        if attempt.payload.chunked and not attempt.call.request.resident:
            self._held[attempt.tag] = attempt
        else:
            self._ready.append(attempt)

    def remove(self, attempt: CallAttempt) -> None:
        """Drops whatever is left to write of the attempt."""
        if attempt.sent:
            self._uploads.pop(attempt.tag, None)
            self._lane_uploads.discard(attempt.tag)
        elif self._held.pop(attempt.tag, None) is None:
            self._ready = collections.deque(other for other in self._ready if other is not attempt)

    def add_cancel(self, tag: int) -> None:
        """Asks the server to drop a call that has been sent."""
        self._notices.append(_CANCEL + varint(tag))

    def add_forget(self, token: bytes) -> None:
        """Asks the server to drop a program that it keeps."""
        self._notices.append(field(_FORGET, token))

    def set_chunk_limit(self, limit: int) -> None:
        """Takes StreamResponse.chunk_limit."""
        self._chunk_limit = limit

    def stop_pacing(self) -> None:
        """Ignores the chunk limit, which the server may never raise on a stream that is closing."""
        self._paced = False

    def has_message(self) -> bool:
        if self._ready or self._notices:
            return True
        if not (self._held or self._uploads):
            return False
        return self._can_start_upload() or self._can_send_chunk()

    def next_message(self, now: float) -> bytes:
        """A serialized StreamRequest. It is empty if all that remained was to end an upload."""
        parts: list[bytes | memoryview] = []
        size = 0
        if self._held and self._can_start_upload():
            self._ready.append(self._held.pop(next(iter(self._held))))
        while self._ready and (
            not parts or size + len(self._ready[0].payload.body) <= MAX_CHUNK_BYTES
        ):
            size += self._write_call(self._ready.popleft(), now, parts)
        parts += self._notices
        self._notices.clear()
        # A call of nearly the largest size leaves no room for a chunk.
        if self._uploads and size <= 2 * MAX_CHUNK_BYTES and self._can_send_chunk():
            self._write_chunk(parts)
        return b"".join(parts)

    def _can_start_upload(self) -> bool:
        return bool(self._held) and len(self._uploads) + len(self._lane_uploads) < _MAX_UPLOADS

    def _can_send_chunk(self) -> bool:
        return bool(self._uploads) and (self._chunk_bytes < self._chunk_limit or not self._paced)

    def _write_call(self, attempt: CallAttempt, now: float, parts: list[bytes | memoryview]) -> int:
        """Appends the call to `parts`, and returns its size."""
        attempt.sent = True
        call, body = attempt.call, attempt.payload.body
        head = _TAG + varint(attempt.tag)
        if call.deadline < math.inf:
            head += _TIMEOUT + varint(max(1, int((call.deadline - now) * 1e6)))
        if attempt.payload.chunked:
            head += self._start_upload(attempt)
        head += _METHODS[call.request.method] + varint(len(body))
        parts += (_CALLS, varint(len(head) + len(body)), head, body)
        return len(head) + len(body)

    def _start_upload(self, attempt: CallAttempt) -> bytes:
        """Returns the field of the Call that announces a transfer on lanes, or nothing."""
        arrays, lanes = attempt.payload.chunked, self._lanes
        size = sum(array.nbytes for array in arrays)
        with attempt.call.lock:
            if attempt.call.ended:  # Its cancellation comes next, and its memory is the caller's.
                return b""
            if not lanes.should_carry(size):
                self._uploads[attempt.tag] = attempt, _chunks(arrays, MAX_CHUNK_BYTES)
                return b""
            take = _chunks(arrays, lanes.frame_bytes).__next__
            on_sent = functools.partial(self._on_sent, attempt)
            attempt.lane_upload = lanes.group.send(size, take, on_sent)
        self._lane_uploads.add(attempt.tag)
        return _LANE_TAG + varint(attempt.lane_upload.tag)

    def _write_chunk(self, parts: list[bytes | memoryview]) -> None:
        """Uploads take turns, so a short one does not wait for the end of a long one."""
        tag = next(iter(self._uploads))
        attempt, chunks = self._uploads.pop(tag)
        if not attempt.replied and (pieces := next(chunks, None)):
            size = sum(map(len, pieces))
            parts += (_PACED, _CHUNK_TAG, varint(tag), _CHUNK, varint(size), *pieces)
            self._chunk_bytes += size
            self._uploads[tag] = attempt, chunks


def _chunks(arrays: list[Array], size: int) -> Iterator[list[memoryview]]:
    """The arrays' joined bytes, as lists of pieces. Each list but the last has `size` bytes."""
    pieces, room = [], size
    for array in arrays:
        for slab in wire_slabs(array):
            rest = slab.data
            while rest:
                piece, rest = rest[:room], rest[room:]
                pieces.append(piece)
                room -= len(piece)
                if not room:
                    yield pieces
                    pieces, room = [], size
    if pieces:
        yield pieces
