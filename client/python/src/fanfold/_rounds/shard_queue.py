"""The sending half of a job's stream: contributions packed into messages, and chunks as allowed."""

import collections
import queue
import sys
from collections.abc import Callable, Iterator
from typing import Any

from fanfold._protocol import field_key, pb, serialize, varint
from fanfold._rounds.server_shard import ServerShard

_LARGEST_CHUNK = 1 << 20
_SERVER_STEP = 256 << 10

# A worker's connections share its link unevenly, and a server goes at the pace of its slowest rank.
# What one connection gained on the others would come back as a tail of downloads.
_MOST_CHUNKS_AHEAD = 4

# The server allows 1,024 open contributions, and counts one until its last chunk has left.
_MAX_UNANSWERED = 512

_CHUNK_TAG = field_key(pb.WorkerMessage, "chunk_tag")
_CHUNK = field_key(pb.WorkerMessage, "chunk")


class ShardQueue:
    """Any thread may send and close. gRPC's thread runs frames(), and alone touches the queues.

    A strict job uploads in order, under credit. An elastic one uploads what has been accepted.
    """

    def __init__(self, join: Any) -> None:
        self._join = serialize(pb.WorkerMessage, join=join)
        self._strict = not join.min_workers
        self._inbox: queue.SimpleQueue[tuple[Callable[[Any], object], Any] | None] = (
            queue.SimpleQueue()
        )
        self._ready: collections.deque[ServerShard] = collections.deque()
        self._uploads: dict[int, ServerShard] = {}  # By tag, in the order of sending.
        self._credit = 0 if self._strict else sys.maxsize
        # Large chunks cost less CPU, but no result starts before every server has its first.
        steps = _LARGEST_CHUNK // _SERVER_STEP // max(1, len(join.servers))
        self._chunk_bytes = max(1, steps) * _SERVER_STEP
        self._announced = 0
        self._answered = 0
        self._last_frame: bytes | None = None

    def send(self, part: ServerShard) -> None:
        self._inbox.put((self._ready.append, part))

    def close(self, failure: str = "") -> None:
        """Half-closes the stream at once, after telling the server of any failure."""
        if self._last_frame is None:
            self._last_frame = serialize(pb.WorkerMessage, failure=failure)
        self._inbox.put(None)

    # Only the stream's reader calls these four.

    def on_credit(self, size: int) -> None:
        self._inbox.put((self._add_credit, size))

    def on_accepted(self, part: ServerShard) -> None:
        self._inbox.put((self._start_upload, part))

    def on_chunk(self, part: ServerShard, size: int) -> None:
        if part.paced and not part.sent:
            self._inbox.put((_shorten_lead, (part, size)))

    def on_result(self, tag: int) -> None:
        self._answered += 1
        if self._uploads and not self._strict:
            self._inbox.put((self._stop_upload, tag))
        elif self._announced - self._answered >= _MAX_UNANSWERED // 2:
            self._inbox.put(None)

    def frames(self) -> Iterator[bytes]:
        """Each frame holds what was queued while the last one was being written."""
        yield self._join
        frame = b""
        while True:
            self._read_inbox(block=not frame)
            frame = self._next_frame()
            # Checked last, since the caller may have changed its arrays as soon as it closed.
            if self._last_frame is not None:
                break
            if frame:
                yield frame
        if self._last_frame:
            yield self._last_frame

    def _read_inbox(self, block: bool) -> None:
        while block or not self._inbox.empty():
            block = False
            if item := self._inbox.get():
                action, argument = item
                action(argument)

    def _add_credit(self, size: int) -> None:
        self._credit += size

    def _start_upload(self, part: ServerShard) -> None:
        if part.upload:
            self._uploads[part.tag] = part

    def _stop_upload(self, tag: int) -> None:
        self._uploads.pop(tag, None)

    def _next_frame(self) -> bytes:
        pieces: list[bytes | memoryview] = []
        size = 0
        while (
            self._ready
            and size < _LARGEST_CHUNK
            and self._announced - self._answered < _MAX_UNANSWERED
            and not (self._strict and self._uploads)
        ):
            part = self._ready.popleft()
            self._announced += 1
            pieces.append(part.message)
            size += len(part.message)
            part.sent = not part.upload
            if self._strict:
                self._start_upload(part)
        if not self._uploads:
            return b"".join(pieces)
        part = next(iter(self._uploads.values()))
        if not (chunk := self._take_chunk(part)):
            return b"".join(pieces)
        pieces += (_CHUNK_TAG, varint(part.tag), _CHUNK, varint(sum(map(len, chunk))), *chunk)
        frame = b"".join(pieces)
        if not part.upload:
            part.sent = True
            del self._uploads[part.tag]
        return frame

    def _take_chunk(self, part: ServerShard) -> list[memoryview]:
        chunk = []
        room = min(self._chunk_bytes, self._credit)
        if part.paced:
            room = min(room, _MOST_CHUNKS_AHEAD * self._chunk_bytes - part.lead)
        while room and part.upload:
            span = part.upload.popleft()
            if len(span) > room:
                part.upload.appendleft(span[room:])
            chunk.append(span[:room].data)
            room -= len(chunk[-1])
        size = sum(map(len, chunk))
        self._credit -= size
        part.lead += size
        return chunk


def _shorten_lead(download: tuple[ServerShard, int]) -> None:
    part, size = download
    part.lead -= size
