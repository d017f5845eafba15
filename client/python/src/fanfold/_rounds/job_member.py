"""A worker's life in a job: its streams, its timer and its pipe."""

import atexit
import collections
import contextlib
import itertools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from fanfold._calls.dispatcher import Dispatcher
from fanfold._errors import Error, from_wire
from fanfold._memory.cuda import Staging
from fanfold._memory.pool import TRIM_INTERVAL_SECONDS, new_result_pool
from fanfold._protocol import pb
from fanfold._rounds.compression.decoder import HeldWeights
from fanfold._rounds.compression.remainders import Remainders
from fanfold._rounds.elastic_round import ElasticRound
from fanfold._rounds.elastic_state import ElasticState
from fanfold._rounds.job_stream import JobStream
from fanfold._rounds.member_state import MemberConfig, MemberState, RoundInfo
from fanfold._rounds.pipe_copier import PipeCopier
from fanfold._rounds.promise import Mailbox, Promise, new_future
from fanfold._rounds.round import Round, RoundRequest, StrictRoundContext, needed_features
from fanfold._rounds.server_shard import ServerShard, ShardTarget
from fanfold._rounds.starter import Starter
from fanfold._rounds.strict_sender import StrictSender
from fanfold._rounds.strict_state import StrictState
from fanfold._transport.service_thread import ServiceThread, check_may_wait, on_service_thread

# How long a server has to end a stream that has been half-closed. The stream is then cut.
_CLOSE_GRACE_SECONDS = 1.0


@dataclass(slots=True)
class JobNews:
    """What the members of one worker report to its caller, whichever server they are on."""

    contributors: Sequence[int] = ()
    warnings: collections.deque[str] = field(default_factory=collections.deque)  # Not yet shown.


class JobMember:
    """Drives a MemberState: it feeds the state events, and does the I/O that the state asks for.

    Events come from callers, from each stream's reader, from the lanes' thread fanfold-results, and
    from the member's own timer thread, which also closes the streams at the end. One lock
    serializes the events. Promises are kept after it is released, because they run the user's
    callbacks.
    """

    def __init__(
        self,
        client: object,
        dispatcher: Dispatcher,
        join: Any,
        timeout: float,
        news: JobNews,
        server: int = 0,
    ) -> None:
        """Returns once every server has admitted the worker, or raises.

        A member of an elastic job has only one of the dispatcher's servers, which is `server`.
        """
        self._news = news
        # Whether a call that is refused before it is sent ends a strict job. The other ranks would
        # otherwise wait for it, unless the caller makes it again.
        self.bad_calls_end_the_job = True
        self.remainders = Remainders(news.warnings.append)
        self._client = client  # Keeps the client connected, since rounds use its shared memory.
        self._dispatcher = dispatcher
        self._world_size: int = join.world_size
        self._elastic = bool(join.min_workers)
        self._timeout = timeout
        self._pid = os.getpid()
        self.buffers = new_result_pool()
        self._copier: PipeCopier | None = None
        self._sender: StrictSender | None = None  # Set on admission to a strict job.
        # Starts the rounds that wait for copies from a GPU, and those that were called after them.
        self._starter = Starter(self._on_thread_failed)
        self.held: dict[str, HeldWeights] = {}  # By fragment.

        endpoints = dispatcher.endpoints
        self._endpoints = endpoints = [endpoints[server]] if self._elastic else endpoints
        names = [endpoint.channels.target for endpoint in endpoints]
        if len(names) > 1:
            join.servers.extend(names)
        config = MemberConfig(join, timeout, names)

        self._lock = threading.Lock()
        self._state: MemberState = (ElasticState if self._elastic else StrictState)(config, self)
        self._streams: dict[int, JobStream] = {}  # By server. A lost one stays until replaced.
        self._targets: list[ShardTarget] = []  # By server.
        self._joined: Any = None  # The JoinResponse of the first server.
        self._round_ids = itertools.count(1)
        self._rounds: dict[int, Round] = {}  # Those that have not finished, by id.
        # The rounds that the current event has finished. `_feed` completes them after unlocking.
        self._finished: list[tuple[Round, Error | None]] = []
        self._closing = False
        self._leave_requested = False
        self._timer_due = math.inf  # When the timer's thread will next wake by itself.
        self._timer_wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._join_outcome = Mailbox()
        self._ended = threading.Event()

        _members.add(self)
        ServiceThread(target=self._run_timer, name="fanfold-job", daemon=True).start()
        try:
            self._feed(self._state.start)
            self._join_outcome.result()
        except BaseException as cause:
            self.abort_and_leave(describe_cause(cause))
            raise

    @property
    def rank(self) -> int:
        return self._state.rank

    @property
    def epoch(self) -> int:
        return self._state.epoch

    def is_ending(self) -> bool:
        return self._closing or self._leave_requested

    def has_feature(self, feature: str) -> bool:
        """Whether the first server has it."""
        return feature in self._joined.features

    # What a Job asks for

    def perform(
        self, prepare: Callable[[Staging], tuple[RoundRequest, float | None]], wait: bool
    ) -> Any:
        """Runs the round that `prepare` describes. Returns its value, or else a future of that.

        `prepare` checks the caller's arguments, and also gives any timeout of the call's own. It is
        called here since its failure, like any other, must end a strict job.
        """
        opened: Round | None = None
        try:
            if wait:
                check_may_wait("pass wait=False")
            staging = Staging()
            request, timeout = prepare(staging)
            promise = Mailbox() if wait else new_future()
            if staging.pending or self._starter.tasks:
                if not wait:
                    self._starter.add(lambda: self._start_later(staging, request, promise, timeout))
                    return promise
                self._starter.wait()
                staging.wait()
            opened = self._new_round(request, promise, timeout)
            opened.caller_waits = wait
            self._feed(self._start_round, opened, request, timeout)
            if self._copier and opened.pipe_copy and opened.pipe_copy.on_callers_thread:
                self._copier.run(opened.pipe_copy)
            return promise.result() if wait else promise
        except BaseException as cause:
            self._on_call_failed(opened, cause)
            raise

    def request_leave(self) -> None:
        """As `drain_and_leave`, but it neither waits nor takes a lock, as a finalizer requires."""
        self._leave_requested = True
        self._timer_wakeups.put(None)

    def drain_and_leave(self) -> None:
        """Waits for the open rounds to end, and leaves."""
        if os.getpid() == self._pid:
            self._feed(self._leave_once_started)
            self._wait_until_ended(None)

    def abort_and_leave(self, cause: str) -> None:
        """Fails the open rounds, and leaves. The other ranks of a strict job get `cause`."""
        if os.getpid() == self._pid:
            self._feed(self._state.on_abort, Error(grpc.StatusCode.CANCELLED, cause))
            self._wait_until_ended(2 * _CLOSE_GRACE_SECONDS)

    def leave_now(self, cause: str) -> None:
        """Leaves in good order if no round is open, and otherwise as `abort_and_leave`."""
        if self._rounds:
            self.abort_and_leave(cause)
        elif os.getpid() == self._pid:
            self._feed(self._state.on_leave)
            self._wait_until_ended(2 * _CLOSE_GRACE_SECONDS)

    def _new_round(self, request: RoundRequest, promise: Promise, timeout: float | None) -> Round:
        if self._sender:
            seconds = self._timeout if timeout is None else timeout
            return self._sender.new_round(request, promise, seconds)
        return ElasticRound(request, promise, self.buffers, self.held)

    def _start_later(
        self, staging: Staging, request: RoundRequest, promise: Promise, timeout: float | None
    ) -> None:
        try:
            staging.wait()
            opened = self._new_round(request, promise, timeout)
        except Exception as cause:
            self._on_call_failed(None, cause)
            promise.set_exception(cause)
        else:
            self._feed(self._start_round, opened, request, timeout)

    def _leave_once_started(self) -> None:
        if self._starter.tasks:
            self._starter.add(lambda: self._feed(self._state.on_leave))
        else:
            self._state.on_leave()

    def _start_round(self, opened: Round, request: RoundRequest, timeout: float | None) -> None:
        now = time.monotonic()
        if timeout is None and opened.point_to_point:
            timeout = self._timeout
        opened.id = next(self._round_ids)
        opened.deadline = now + (self._timeout if timeout is None else timeout)
        self._rounds[opened.id] = opened
        remainder = request.encoding.remainder if request.encoding else None
        features = needed_features(request.fields) + ["ties"] * bool(request.tied)
        kind, fragment = request.fields.kind, request.fields.fragment
        info = RoundInfo(kind, opened.deadline, features, remainder, timeout, fragment)
        self._state.on_round_started(opened.id, info, now)

    def _on_call_failed(self, opened: Round | None, cause: BaseException) -> None:
        error = Error(grpc.StatusCode.CANCELLED, describe_cause(cause))
        if opened is not None:
            self._feed(self._state.on_cancel, opened.id, error)
        elif self.bad_calls_end_the_job:
            self._feed(self._state.on_bad_call, error)
        # Once the servers have heard, the other ranks fail too, and the job's name is free again.
        if self._closing:
            self._wait_until_ended(2 * _CLOSE_GRACE_SECONDS)

    def _on_thread_failed(self, failure: Exception) -> None:
        error = Error(grpc.StatusCode.INTERNAL, f"the job's thread failed: {failure!r}")
        self._feed(self._state.on_abort, error)

    def _wait_until_ended(self, timeout: float | None) -> None:
        if not on_service_thread():
            self._ended.wait(timeout)

    def _feed(self, event: Callable[..., None], *arguments: Any) -> None:
        """Runs one event under the lock, and then completes the rounds that it has finished."""
        with self._lock:
            event(*arguments)
            finished, self._finished = self._finished, []
            if (deadline := self._state.next_deadline()) < self._timer_due:
                self._timer_due = deadline
                self._timer_wakeups.put(None)
        for ended, error in finished:
            ended.complete(error)

    # The state's Driver. Each of these runs inside an event, under the lock.

    def connect(self, server: int) -> None:
        join = pb.JoinRequest(server_index=server)
        join.MergeFrom(self._state.join_request())
        timeout, regions = self._dispatcher.connect_timeout, self._dispatcher.regions
        endpoint = self._endpoints[server]
        self._streams[server] = JobStream(endpoint, join, timeout, self._timeout, regions, self)

    def send(self, round_id: int, weights_epoch: int) -> None:
        opened = self._rounds[round_id]
        if self._sender:
            self._sender.send(opened)
        else:
            (shard,) = opened.shards(
                self._targets, opened.deadline - time.monotonic(), weights_epoch
            )
            shard.tag = shard.round_id = round_id
            self._streams[0].send(shard)

    def withdraw(self, round_id: int) -> None:
        self._streams[0].withdraw(round_id)

    def finish(self, round_id: int, error: Error | None) -> None:
        self._finished.append((self._rounds.pop(round_id), error))
        if self._sender:
            self._sender.on_finished(round_id)

    def warn(self, text: str) -> None:
        self._news.warnings.append(text)

    def admit(self) -> None:
        if not self._elastic:
            shared = self._targets[0].shared
            if shared and self._joined.policy.pipe_slots:
                regions = self._dispatcher.regions
                self._copier = PipeCopier(
                    shared.path, self._joined, regions, self._on_thread_failed
                )
            context = StrictRoundContext(
                self.rank, range(self._world_size), self._targets, self._copier
            )
            self._sender = StrictSender(
                context, self.buffers, lambda server, shard: self._streams[server].send(shard)
            )
        self._join_outcome.set_result(None)

    def close_streams(self, failure: str) -> None:
        self._closing = True
        for stream in self._streams.values():
            stream.close(failure)
        self._timer_wakeups.put(None)

    def report_ended(self, error: Error | None) -> None:
        # Nobody reads this unless the worker is still waiting to be admitted.
        error = error or Error(grpc.StatusCode.CANCELLED, "the client was closed")
        self._join_outcome.set_exception(Error(error.code, error.message))

    # The streams' StreamListener, with `warn` above. Each runs on a stream's reader thread, except
    # that `on_shard_done` may also run on the thread fanfold-results.

    def on_joined(self, stream: JobStream, response: Any) -> None:
        self._feed(self._on_joined, stream, response)

    def on_shard_done(self, stream: JobStream, shard: ServerShard) -> None:
        result = shard.result
        error = from_wire(result.code, result.message) if result.code else None
        # The server has filled the pipe's last slots by now, so this waits only for their copies.
        # Waiting here keeps rounds ending in order, and callbacks off the copier's thread.
        opened = self._rounds.get(shard.round_id)
        if opened and opened.pipe_copy and not error and not opened.pipe_copy.wait():
            message = "the shared memory was lost during the round"
            error = Error(grpc.StatusCode.UNAVAILABLE, message)
        self._feed(self._on_shard_done, stream.server, shard, error)

    def on_stream_ended(self, stream: JobStream, error: Error) -> None:
        self._feed(self._on_stream_ended, stream, error)

    def _on_joined(self, stream: JobStream, response: Any) -> None:
        if not self._closing:
            self._targets = [*self._targets[: stream.server], stream.target]
            if stream.server == 0:
                self._joined = response
            self._state.on_joined(stream.server, response)

    def _on_shard_done(self, server: int, shard: ServerShard, error: Error | None) -> None:
        opened = self._rounds.get(shard.round_id)
        if opened is None or self._closing:
            return
        if self._sender and shard.is_probe and not error:
            try:
                self._rounds[opened.id] = (
                    self._sender.on_probe_answered(opened, shard.result) or opened
                )
            except Exception as cause:
                self._state.on_cancel(
                    opened.id, Error(grpc.StatusCode.CANCELLED, describe_cause(cause))
                )
            return
        contributors = None if error else opened.on_shard_done(shard)
        self._state.on_shard_done(server, opened.id, error, time.monotonic())
        if contributors is not None and opened.id not in self._rounds:
            self._news.contributors = contributors
            if self._elastic and self.rank not in contributors:
                opened.on_missed(shard.result.lateness_micros / 1e6)

    def _on_stream_ended(self, stream: JobStream, error: Error) -> None:
        if not self._closing:
            cut_off = stream.unanswered() + (self._sender.give_up_unsent() if self._sender else [])
            self._state.on_stream_lost(stream.server, error, cut_off, time.monotonic())

    # The timer's thread

    def _run_timer(self) -> None:
        """Enforces timeouts, which a stalled server would not, and frees idle memory."""
        try:
            while not self._closing:
                self._feed(self._on_timer)
                self.buffers.trim()
                with contextlib.suppress(queue.Empty):
                    self._timer_wakeups.get(timeout=max(0, self._timer_due - time.monotonic()))
        except Exception as failure:
            self._on_thread_failed(failure)
        self._await_streams()
        self._feed(self._state.on_streams_closed)
        self.buffers.close()
        self.remainders.clear()
        self.held.clear()
        _members.discard(self)
        self._ended.set()

    def _on_timer(self) -> None:
        now = time.monotonic()
        if self._leave_requested:
            self._leave_once_started()
        self._state.on_timer(now)
        self._timer_due = min(now + TRIM_INTERVAL_SECONDS, self._state.next_deadline())

    def _await_streams(self) -> None:
        if self._copier:
            self._copier.stop()
        deadline = time.monotonic() + _CLOSE_GRACE_SECONDS
        for stream in self._streams.values():
            if not stream.is_dialling():
                stream.wait(max(0, deadline - time.monotonic()))
            stream.cancel()
            stream.wait(_CLOSE_GRACE_SECONDS / 10)
        # The pipe closes last. A server that sees it close reports this rank as lost, and the other
        # ranks would get that error in place of the failure that the stream carries.
        if self._copier:
            self._copier.close()


def describe_cause(cause: BaseException) -> str:
    """An exception as text that can be sent to the other ranks."""
    text = cause.message if isinstance(cause, Error) else f"{type(cause).__name__}: {cause}"
    return text.removesuffix(": ")[:1000].encode(errors="replace").decode()


_members: set[JobMember] = set()


def close_members_of(dispatcher: Dispatcher) -> None:
    for member in list(_members):
        if member._dispatcher is dispatcher:
            member.leave_now("the client was closed")


@atexit.register
def _close_members() -> None:
    # A thread that is still inside gRPC while the interpreter shuts down can abort the process.
    for member in list(_members):
        member.leave_now("the process is exiting")
