"""A worker of a strict job: rounds match by order, are striped over servers, and fail for good."""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc

from fanfold._calls.call_stream import CallStream
from fanfold._calls.dispatcher import Dispatcher
from fanfold._errors import Error, from_wire
from fanfold._memory.arrays import Array
from fanfold._memory.shared_memory import SharedMemory
from fanfold._protocol import pb
from fanfold._rounds import server_shard as wire
from fanfold._rounds.job_member import (
    CLOSE_SECONDS,
    GRACE_SECONDS,
    JobMember,
    describe_cause,
)
from fanfold._rounds.job_stream import JobStream
from fanfold._rounds.placement import Placement, locate_all, place
from fanfold._rounds.promise import Mailbox, Promise
from fanfold._rounds.stripes import stripes_of
from fanfold._rounds.tensors import Tensors, safe_from_results
from fanfold._transport.channel_factory import region_socket_path
from fanfold._transport.shm_pipe import ShmPipe, suits_ring

_ALL_REDUCE = pb.Contribution.KIND_ALL_REDUCE
_BROADCAST = pb.Contribution.KIND_BROADCAST
_ALL_GATHER = pb.Contribution.KIND_ALL_GATHER

# For one server: its tensors as encoded, the bytes to upload to it, and those that it returns.
_Share = tuple[bytes, collections.deque[Array], list[Array]]


@dataclass(slots=True)
class _Round:
    promise: Promise
    tensors: Tensors
    placement: Placement
    finish: Callable[..., Any]
    unanswered: int  # Servers.


class StrictWorker(JobMember):
    def __init__(self, client: object, dispatcher: Dispatcher, join: Any, timeout: float) -> None:
        super().__init__(client, dispatcher, join, timeout)
        self._open: dict[int, _Round] = {}  # By tag, oldest first.
        self._progress_at = 0.0  # When the oldest open round became that.
        self._sessions: list[CallStream | None] = []  # By server, for their shared memory.
        self._ring: ShmPipe | None = None
        self._ring_tried = threading.Lock()  # Taken once, and never released.
        self._encoded_timeout = wire.encode_timeout(timeout)
        self._everyone = range(join.world_size)
        join.servers.extend(dispatcher.targets if len(dispatcher.targets) > 1 else [])
        try:
            # In order, so that the first server alone decides between two claims to a rank.
            for join.server_index, target in enumerate(dispatcher.targets):
                local = region_socket_path(target)
                self._sessions.append(dispatcher.session_at(join.server_index) if local else None)
                self._streams.append(
                    JobStream(
                        target,
                        dispatcher.credentials,
                        join,
                        dispatcher.connect_timeout,
                        self._on_end,
                    )
                )
        except BaseException as cause:
            self._close_streams(describe_cause(cause))
            raise
        self.rank, self.epoch = join.rank, self._streams[0].joined.epoch
        self._begin()

    def start(
        self, fields: Any, tensors: Tensors, finish: Callable[..., Any], promise: Promise
    ) -> None:
        shared = [s.shared if s and not s.ended else None for s in self._sessions]
        # Only a caller who waits has a thread to spare for the copies.
        if (
            fields.kind == _ALL_REDUCE
            and isinstance(promise, Mailbox)
            and (ring := self._ring_for(tensors, shared))
        ):
            self._start_through(ring, fields, tensors, finish, promise)
            return
        sends = fields.kind != _BROADCAST or fields.root == self.rank
        leading = (self._join.world_size,) if fields.kind == _ALL_GATHER else ()
        placement = place(tensors, sends, leading, next(filter(None, shared), None), self._buffers)
        shares = [
            self._share(server, memory, tensors, placement, leading)
            for server, memory in enumerate(shared)
        ]
        self._send(fields, _Round(promise, tensors, placement, finish, len(shares)), shares)

    def _ring_for(self, tensors: Tensors, shared: list[SharedMemory | None]) -> ShmPipe | None:
        """The worker's ring, if an all-reduce of these would otherwise be copied whole twice."""
        memory, *others = shared
        if memory is None or others or not suits_ring(tensors, self._join.world_size):
            return None
        if any(map(memory.locate, [*tensors.arrays.values(), *tensors.destinations.values()])):
            return None
        if not self._leaving and self._ring_tried.acquire(blocking=False):
            with contextlib.suppress(Error, OSError):
                self._ring = ShmPipe(memory.path, self._dispatcher.regions)
        return self._ring

    def _start_through(
        self,
        ring: ShmPipe,
        fields: Any,
        tensors: Tensors,
        finish: Callable[..., Any],
        promise: Mailbox,
    ) -> None:
        sources, results = safe_from_results(tensors), tensors.destinations
        opened = _Round(promise, tensors, Placement(sources, results), finish, 1)
        share: _Share = ring.field + wire.encode_shapes(sources), collections.deque(), []
        with ring.turn:
            sent = self._send(fields, opened, [share])
            if not sent or ring.carry((sources[name], results[name]) for name in sources):
                return
        # The stream has the cause, unless the round has succeeded without this rank's result.
        promise.result()
        raise Error(grpc.StatusCode.UNAVAILABLE, "the shared memory was lost during the round")

    def _send(self, fields: Any, opened: _Round, shares: list[_Share]) -> bool:
        """False if the round has failed already."""
        common = fields.SerializeToString() + self._encoded_timeout
        with self._lock:
            if refusal := self._refusal():
                opened.promise.set_exception(refusal)
                return False
            tag = next(self._tags)
            if not self._open:
                self._progress_at = time.monotonic()
            self._open[tag] = opened
            done = functools.partial(self._on_result, tag)
            ended = None
            for stream, (encoded, upload, spans) in zip(self._streams, shares, strict=True):
                message = wire.encode_message(tag, common + encoded)
                part = wire.ServerShard(
                    tag, message, upload, functools.partial(_hand_over, spans), done
                )
                part.paced = len(shares) > 1 and fields.kind == _ALL_REDUCE
                if not stream.send(part):
                    ended = stream.error
                    break
        if ended:
            self._fail(ended, ended.message, tag)
        return not ended

    def give_up(self, promise: Promise, cause: BaseException) -> None:
        if not self._leaving:
            text = describe_cause(cause)
            self._fail(Error(grpc.StatusCode.ABORTED, f"rank {self.rank} failed: {text}"), text)
        # Once the servers have heard, the others fail too, and the job's name can be used again.
        self._wait_until_left(2 * CLOSE_SECONDS)

    def _share(
        self,
        server: int,
        shared: SharedMemory | None,
        tensors: Tensors,
        placement: Placement,
        leading: tuple[int, ...],
    ) -> _Share:
        sources, results = placement.sources, placement.results
        encoded = b"" if sources else wire.encode_shapes(tensors.arrays)
        upload: collections.deque[Array] = collections.deque()
        if shared and placement.is_shared:
            inputs = locate_all(sources, shared) if sources else []
            outputs = locate_all(results, shared)
            if inputs is not None and outputs is not None:
                encoded += wire.encode_shared(wire.TENSORS, sources, inputs)
                return encoded + wire.encode_shared(wire.DESTINATIONS, results, outputs), upload, []
        servers = len(self._streams)
        if sources:
            stripes = stripes_of(sources.values(), server, servers)
            encoded, upload = wire.encode_streamed(sources, stripes)
        stripes = stripes_of(results.values(), server, servers, *leading)
        return encoded, upload, [span for own in stripes for span in own]

    def _on_result(self, tag: int, result: Any) -> None:
        if result.code:
            self._fail(from_wire(result.code, result.message), result.message, tag)
            return
        with self._lock:
            if (ended := self._open.get(tag)) is None:
                return
            ended.unanswered -= 1
            if ended.unanswered:
                return
            del self._open[tag]
            self._progress_at = time.monotonic()
        self.contributors = self._everyone
        promise = ended.promise
        try:
            value = ended.finish(ended.placement.take_results(ended.tensors, self._buffers), 0)
        except Exception as error:
            promise.set_exception(error)
        else:
            del ended  # Its staging memory returns to the pool before the caller asks for more.
            promise.set_result(value)
        if self._leaving:
            self._chores.put(None)

    def _on_end(self, stream: JobStream) -> None:
        """Rounds that this server has answered may still succeed: a rank may simply have left."""
        if stream.error and (tag := stream.first_unanswered()) is not None:
            self._fail(stream.error, stream.error.message, tag)

    def _fail(self, error: Error, tell: str = "", first_tag: int = 0) -> None:
        with self._lock:
            self._failure = self._failure or error
            failed = {tag: self._open.pop(tag) for tag in list(self._open) if tag >= first_tag}
        for stream in self._streams:
            stream.close(tell)
            for tag in failed:
                stream.forget(tag)
        if self._ring:
            self._ring.stop()
        self.retire()
        for ended in failed.values():
            ended.placement.abandon()
            ended.promise.set_exception(Error(error.code, error.message))

    def _tend(self) -> float:
        with self._lock:
            if not self._open:
                return self._next_check()
            deadline = self._progress_at + self._timeout + GRACE_SECONDS
            if time.monotonic() < deadline:
                return deadline
        silent = ", ".join(s.target for s in self._streams if s.first_unanswered() is not None)
        message = f"{silent} did not end the round within timeout={self._timeout} s"
        self._fail(Error(grpc.StatusCode.DEADLINE_EXCEEDED, message), message)
        return 0

    def _close_streams(self, failure: str = "") -> None:
        super()._close_streams(failure)
        if self._ring:
            self._ring.close()


def _hand_over(spans: list[Array], result: Any) -> list[Array]:
    """Empties `spans`, so that a finished part keeps no memory on loan."""
    taken = [] if result.code else spans[:]
    spans.clear()
    return taken
