"""What a job's stream may send next: contributions packed into messages, and their chunks."""

import collections
import functools
import sys
from collections.abc import Callable
from typing import Any

from fanfold._protocol import MAX_CHUNK_BYTES, field_key, pb, varint
from fanfold._rounds.server_shard import ServerShard
from fanfold._transport.stream_lanes import StreamLanes

# The protocol's limit, which applies where the policy names none.
_MAX_OPEN_CONTRIBUTIONS = 1024

_CHUNK_TAG = field_key(pb.WorkerMessage, "chunk_tag")
_CHUNK = field_key(pb.WorkerMessage, "chunk")


class ShardQueue:
    """Decides what goes in each WorkerMessage. It never waits, and is not thread-safe.

    A strict job uploads one shard at a time, in order, as far as its credit goes. An elastic job
    needs no credit, and uploads a shard once the server has accepted it. Large uploads go to the
    `lanes`, if any are open. Those need no credit, and call `on_sent` as each one ends.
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
        self._lanes_are_busy = False  # Strict: later contributions wait for an upload on lanes.
        self._unsent: collections.deque[ServerShard] = collections.deque()
        self._uploads: dict[int, ServerShard] = {}  # By tag. The first is the one being sent.
        self._credit = sys.maxsize if elastic else 0
        self._open = 0  # Contributions that have been sent, and are not done.
        self._max_open = _MAX_OPEN_CONTRIBUTIONS
        self._chunk_bytes = MAX_CHUNK_BYTES

    def set_policy(self, policy: Any) -> None:
        """Takes the server's SendPolicy."""
        self._chunk_bytes = policy.chunk_bytes or MAX_CHUNK_BYTES
        self._max_open = policy.max_open_contributions or _MAX_OPEN_CONTRIBUTIONS

    def add(self, shard: ServerShard) -> None:
        self._unsent.append(shard)

    def on_credit(self, size: int) -> None:
        self._credit += size

    def on_accepted(self, shard: ServerShard) -> None:
        shard.accepted = True
        if shard.lane_upload and self._lanes:
            self._lanes.wake()
        elif shard.upload:
            self._uploads[shard.tag] = shard

    def on_result(self, shard: ServerShard) -> None:
        """Ends an upload that needs no more. A strict result starts before its upload ends."""
        if self._elastic or shard.result.code:
            self._uploads.pop(shard.tag, None)
            shard.cancel_upload()
            shard.upload.clear()
            shard.sent = True

    def on_shard_done(self) -> None:
        """Frees a sent shard's place among the open contributions."""
        self._open -= 1

    def clear(self) -> None:
        """Drops all that has not been sent."""
        self._unsent.clear()
        self._uploads.clear()

    def has_message(self) -> bool:
        if not (self._unsent or self._uploads):
            return False
        return self._can_send_contribution() or self._can_send_chunk()

    def next_message(self) -> bytes:
        """A serialized WorkerMessage, or nothing: waiting contributions, and then one chunk."""
        parts: list[bytes | memoryview] = []
        size = 0
        while self._unsent and self._can_send_contribution():
            if parts and size + len(self._unsent[0].fields) > MAX_CHUNK_BYTES:
                break
            shard = self._unsent.popleft()
            self._open += 1
            if shard.upload:
                self._start_upload(shard)
            else:
                shard.sent = True
            parts.append(message := shard.message())
            size += len(message)
        # A contribution past a chunk's size may be close to the message limit, so it travels alone.
        if self._uploads and size <= MAX_CHUNK_BYTES and self._can_send_chunk():
            self._write_chunk(parts)
        return b"".join(parts)

    def _can_send_contribution(self) -> bool:
        if not self._unsent or self._open >= self._max_open:
            return False
        return self._elastic or not (self._uploads or self._lanes_are_busy)

    def _start_upload(self, shard: ServerShard) -> None:
        lanes, size = self._lanes, sum(map(len, shard.upload))
        if lanes and lanes.should_carry(size):
            self._lanes_are_busy = not self._elastic
            take = functools.partial(self._take_frame, lanes, shard)
            shard.lane_upload = lanes.group.send(size, take, lambda: self._on_frames_sent(shard))
        elif not self._elastic:
            self._uploads[shard.tag] = shard

    def _take_frame(self, lanes: StreamLanes, shard: ServerShard) -> list[memoryview]:
        """Runs on the lanes' thread, and so touches only the shard."""
        if self._elastic and not shard.accepted:
            return []
        lead = shard.uploaded_bytes - shard.downloaded_bytes
        if shard.max_lead_bytes and lead >= lanes.window_bytes > 0:
            return []
        return shard.take_chunk(lanes.frame_bytes)

    def _on_frames_sent(self, shard: ServerShard) -> None:
        """Runs on the lanes' thread, while nothing else sets these flags."""
        shard.sent = True
        self._lanes_are_busy = False
        self._on_sent()

    def _can_send_chunk(self) -> bool:
        if not self._uploads or not self._credit:
            return False
        return next(iter(self._uploads.values())).upload_room() > 0

    def _write_chunk(self, parts: list[bytes | memoryview]) -> None:
        shard = next(iter(self._uploads.values()))
        pieces = shard.take_chunk(min(self._chunk_bytes, self._credit, shard.upload_room()))
        size = sum(map(len, pieces))
        self._credit -= size
        parts += (_CHUNK_TAG, varint(shard.tag), _CHUNK, varint(size), *pieces)
        if not shard.upload:
            shard.sent = True
            del self._uploads[shard.tag]
