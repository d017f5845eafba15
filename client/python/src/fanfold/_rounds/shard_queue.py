"""What a job's stream may send next: contributions packed into messages, and their chunks."""

import collections
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fanfold._protocol import MAX_CHUNK_BYTES, field_key, pb, varint
from fanfold._rounds.server_shard import ServerShard
from fanfold._transport.stream_lanes import StreamLanes

# The protocol's limit, which applies where the policy names none.
_MAX_OPEN_CONTRIBUTIONS = 1024

_CHUNK_TAG = field_key(pb.WorkerMessage, "chunk_tag")
_CHUNK = field_key(pb.WorkerMessage, "chunk")


@dataclass(slots=True)
class _Line:
    """Shards that are sent in order, and whose chunks share a credit."""

    credit: int
    unsent: collections.deque[ServerShard] = field(default_factory=collections.deque)
    uploads: dict[int, ServerShard] = field(default_factory=dict)  # By tag, the current one first.
    is_on_lanes: bool = False  # Strict: one of its uploads has the lanes.

    def has_chunk(self) -> bool:
        if not self.uploads or not self.credit:
            return False
        return next(iter(self.uploads.values())).upload_room() > 0


class ShardQueue:
    """Decides what goes in each WorkerMessage. It never waits, and is not thread-safe.

    A strict job uploads one collective at a time, in order, as far as its credit goes. Its sends
    have their own order and credit, and never wait for a collective. An elastic job needs no
    credit, and uploads a shard once the server has accepted it. Large uploads go to the `lanes`, if
    any are open. Those need no credit, and call `on_sent` as each one ends.
    """

    def __init__(
        self,
        elastic: bool,
        lanes: StreamLanes | None = None,
        on_sent: Callable[[], None] = lambda: None,
    ) -> None:
        self._elastic = elastic
        self._lanes = lanes
        self._on_sent = on_sent
        self._rounds = _Line(sys.maxsize if elastic else 0)  # All that are not point-to-point.
        self._sends = _Line(0)
        self._unordered = _Line(0)  # The point-to-point shards that have no upload.
        self._open = 0  # The shards of `_rounds` that have been sent, and are not done.
        self._max_open = _MAX_OPEN_CONTRIBUTIONS
        self._chunk_bytes = MAX_CHUNK_BYTES

    def set_policy(self, policy: Any) -> None:
        """Takes the server's SendPolicy."""
        self._chunk_bytes = policy.chunk_bytes or MAX_CHUNK_BYTES
        self._max_open = policy.max_open_contributions or _MAX_OPEN_CONTRIBUTIONS

    def add(self, shard: ServerShard) -> None:
        if shard.point_to_point:
            (self._sends if shard.upload else self._unordered).unsent.append(shard)
        else:
            self._rounds.unsent.append(shard)

    def on_credit(self, size: int, size_for_sends: int = 0) -> None:
        self._rounds.credit += size
        self._sends.credit += size_for_sends

    def on_accepted(self, shard: ServerShard) -> None:
        shard.accepted = True
        if shard.lane_upload and self._lanes:
            self._lanes.wake()
        elif shard.upload:
            self._rounds.uploads[shard.tag] = shard

    def on_result(self, shard: ServerShard) -> None:
        """Ends an upload that needs no more. A strict result starts before its upload ends."""
        if self._elastic or shard.result.code:
            self._rounds.uploads.pop(shard.tag, None)
            shard.cancel_upload()
            shard.upload.clear()
            shard.sent = True

    def on_shard_done(self, shard: ServerShard) -> None:
        """Frees a sent shard's place among the open contributions."""
        if not shard.point_to_point:
            self._open -= 1

    def clear(self) -> None:
        """Drops all that has not been sent."""
        for line in (self._rounds, self._sends, self._unordered):
            line.unsent.clear()
            line.uploads.clear()

    def has_message(self) -> bool:
        return bool(self._line_to_announce() or self._line_with_chunk())

    def next_message(self) -> bytes:
        """A serialized WorkerMessage, or nothing: waiting contributions, and then one chunk."""
        parts: list[bytes | memoryview] = []
        size = 0
        while line := self._line_to_announce():
            if parts and size + len(line.unsent[0].fields) > MAX_CHUNK_BYTES:
                break
            shard = line.unsent.popleft()
            if shard.upload:
                self._start_upload(line, shard)
            else:
                shard.sent = True
            self._open += line is self._rounds
            parts.append(message := shard.message())
            size += len(message)
        # A contribution past a chunk's size may be close to the message limit, so it travels alone.
        if size <= MAX_CHUNK_BYTES and (line := self._line_with_chunk()):
            self._write_chunk(line, parts)
        return b"".join(parts)

    def _line_to_announce(self) -> _Line | None:
        """The line whose next contribution may be sent."""
        rounds, sends = self._rounds, self._sends
        if self._unordered.unsent:
            return self._unordered
        if sends.unsent and not (sends.uploads or sends.is_on_lanes):
            return sends
        if not rounds.unsent or self._open >= self._max_open:
            return None
        is_busy = rounds.uploads or rounds.is_on_lanes or sends.is_on_lanes
        return None if is_busy and not self._elastic else rounds

    def _line_with_chunk(self) -> _Line | None:
        if self._sends.has_chunk():
            return self._sends
        return self._rounds if self._rounds.has_chunk() else None

    def _start_upload(self, line: _Line, shard: ServerShard) -> None:
        lanes, size = self._lanes, sum(map(len, shard.upload))
        # An open collective may have filled the lanes with bytes that wait for another rank.
        if lanes and lanes.should_carry(size) and not (line is self._sends and self._open):
            line.is_on_lanes = not self._elastic
            take = functools.partial(self._take_frame, lanes, shard)
            on_sent = functools.partial(self._on_frames_sent, line, shard)
            shard.lane_upload = lanes.group.send(size, take, on_sent)
        elif not self._elastic:
            line.uploads[shard.tag] = shard

    def _take_frame(self, lanes: StreamLanes, shard: ServerShard) -> list[memoryview]:
        """Runs on the lanes' thread, and so touches only the shard."""
        if self._elastic and not shard.accepted:
            return []
        lead = shard.uploaded_bytes - shard.downloaded_bytes
        if shard.max_lead_bytes and lead >= lanes.window_bytes > 0:
            return []
        return shard.take_chunk(lanes.frame_bytes)

    def _on_frames_sent(self, line: _Line, shard: ServerShard) -> None:
        """Runs on the lanes' thread, while nothing else sets these flags."""
        shard.sent = True
        line.is_on_lanes = False
        self._on_sent()

    def _write_chunk(self, line: _Line, parts: list[bytes | memoryview]) -> None:
        shard = next(iter(line.uploads.values()))
        pieces = shard.take_chunk(min(self._chunk_bytes, line.credit, shard.upload_room()))
        size = sum(map(len, pieces))
        line.credit -= size
        parts += (_CHUNK_TAG, varint(shard.tag), _CHUNK, varint(size), *pieces)
        if not shard.upload:
            shard.sent = True
            del line.uploads[shard.tag]
