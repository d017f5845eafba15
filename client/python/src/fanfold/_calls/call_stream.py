"""One Runtime.Stream call to one server, from connecting until the connection is lost."""

import atexit
import contextlib
import functools
import itertools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import grpc

from fanfold._calls.call import Call
from fanfold._calls.call_attempt import CallAttempt
from fanfold._calls.call_queue import CallQueue, lone_run
from fanfold._calls.encode import Payload, encode
from fanfold._calls.kept_programs import KeptPrograms
from fanfold._calls.lane_wait import LaneWait
from fanfold._errors import Error, from_rpc, from_wire, stream_ending
from fanfold._memory.pool import TRIM_INTERVAL_SECONDS, new_result_pool
from fanfold._memory.region import Regions
from fanfold._memory.shared_memory import SharedMemory
from fanfold._protocol import parse_frame, pb, serialize
from fanfold._transport.call_socket import CallSocket
from fanfold._transport.channel_factory import ChannelFactory
from fanfold._transport.fork import check_not_forked
from fanfold._transport.service_thread import ServiceThread, on_service_thread
from fanfold._transport.stream_lanes import FIRST_LANES_SECONDS, StreamLanes

# The room that a message leaves for what surrounds a call's body.
_FRAMING_BYTES = 64 << 10

# How long `abort` waits. gRPC closes a connection only after its last write, which a stalled server
# holds up.
_CLOSE_GRACE_SECONDS = 1.0

# A function for the writer's thread to call, and its argument.
_Command = tuple[Callable[[Any], None], Any]


class CallStream:
    """Carries all of a client's calls to one server. Once it has ended, a new one takes its place.

    Three threads serve it: gRPC's writer, which alone uses the CallQueue; a reader, which completes
    the calls; and a timer, which expires them. Lanes have threads of their own, one of which
    completes the calls whose results they bring.
    """

    def __init__(
        self,
        channels: ChannelFactory,
        regions: Regions,
        timeout: float,
        on_unavailable: Callable[[Call, Error], object],
    ) -> None:
        """Connects or raises. `on_unavailable` gets the calls that the server left unserved."""
        self.target = channels.target
        self._channel = channels.dial()
        try:
            self.info = channels.ask_info(self._channel, timeout)
        except BaseException:
            self._channel.close()
            raise
        self.usable = True  # It takes new calls.
        self.ended = False
        self._metadata = channels.metadata
        self._on_unavailable = on_unavailable
        self._max_body_bytes = self.info.limits.max_message_bytes - _FRAMING_BYTES
        self._pid = os.getpid()
        self._tags = itertools.count(1)
        self._lock = threading.Lock()  # Orders new attempts against the end of the stream.
        self._attempts: dict[int, CallAttempt] = {}  # By tag.
        self._next_deadline = math.inf
        self._timer_wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._buffers = new_result_pool()

        self.shared: SharedMemory | None = None
        if (path := channels.region_socket_path) and "shared_memory" in self.info.features:
            # A proxy, or a container that is given only the gRPC socket, has no PATH.shm.
            with contextlib.suppress(OSError):
                self.shared = SharedMemory(path, regions, self.info.limits.memory_limit_bytes)
        self._call_socket: CallSocket | None = None
        if self.shared and "call_socket" in self.info.features:
            authorization = dict(self._metadata).get("authorization", "")
            self._call_socket = CallSocket(self.shared.path, authorization)
        self._aborted = False

        # Unlike a lock, a SimpleQueue is safe in a finalizer. None asks the writer to half-close.
        self._commands: queue.SimpleQueue[_Command | None] = queue.SimpleQueue()
        wake_writer = functools.partial(self._commands.put, (lambda _: None, None))
        self._lanes = StreamLanes(self.target, wake_writer, lambda: self._rpc.cancel())
        self._queue = CallQueue(self._lanes, self._free_upload)
        self._programs = KeptPrograms(
            lambda token: self._commands.put((self._queue.add_forget, token))
        )
        lanes = self._lanes.ask(channels.lane_address(), self.info)
        self._lanes_due = time.monotonic() + FIRST_LANES_SECONDS
        self._lane_wait = LaneWait(self._lanes_due) if lanes else None
        stub: Any = self._channel.stream_stream("/fanfold.v1.Runtime/Stream")
        self._rpc: Any = stub(self._write(lanes), metadata=self._metadata)
        self._reader = ServiceThread(target=self._read, name="fanfold-reader", daemon=True)
        _open_streams.add(self)
        self._reader.start()
        ServiceThread(target=self._run_timer, name="fanfold-timer", daemon=True).start()

    def start(self, call: Call, waits: bool = False) -> bool:
        """Queues the call. Returns false, with nothing sent, if the stream has become unusable.

        If the caller `waits` for the call with no timeout, this may complete it before returning.
        """
        graph = call.request.graph
        payload = encode(call.request, self.shared, self._programs.field(graph) if graph else None)
        if waits and self._run_here(call, payload):
            return True
        if len(payload.body) > self._max_body_bytes:
            raise Error(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"the program and its plain lists take {len(payload.body)} bytes, and a message"
                f" holds {self._max_body_bytes}; pass long lists as arrays, which have no limit",
            )
        with self._lock:
            if not self.usable:
                return False
            attempt = CallAttempt(call, next(self._tags), payload)
            # Under the call's lock, a cancellation either precedes this or finds the new tag.
            with call.lock:
                if call.ended:
                    return True
                call.withdraw = functools.partial(self._withdraw, attempt.tag)
                self._attempts[attempt.tag] = attempt
                self._commands.put((self._add, attempt))
            if call.give_up_at < self._next_deadline:
                self._next_deadline = call.give_up_at
                self._timer_wakeups.put(None)
        return True

    def path(self, deadline: float) -> Literal["shared_memory", "lanes", "chunks"]:
        """How large tensors travel. On a new stream, it waits for the first lanes."""
        if self.shared and not self.shared.closed:
            return "shared_memory"
        self._lanes.settled.wait(max(0, min(deadline, self._lanes_due) - time.monotonic()))
        return "lanes" if self._lanes.has_lanes else "chunks"

    def ask(self, method: str, request: bytes, deadline: float) -> bytes:
        """Makes a unary call on the same connection, for a method that the stream lacks."""
        stub: Any = self._channel.unary_unary(method)
        timeout = None if deadline == math.inf else deadline - time.monotonic()
        try:
            return bytes(stub(request, timeout=timeout, metadata=self._metadata))
        except grpc.RpcError as failure:
            raise from_rpc(failure, self.target) from None
        except ValueError:  # The stream has just ended, and closed the channel.
            raise Error(grpc.StatusCode.UNAVAILABLE, f"{self.target}: connection lost") from None

    def retire(self) -> None:
        """Takes no more calls, and ends once the open ones have. Safe in a finalizer."""
        self.usable = False
        self._commands.put(None)

    def abort(self) -> None:
        """Fails the open calls, and waits for the connection to close."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self.usable = False
            attempts = list(self._attempts.values())
        self._aborted = True
        if self._call_socket:
            self._call_socket.close()
        for attempt in attempts:
            attempt.call.fail(Error(grpc.StatusCode.CANCELLED, "the client was closed"))
        self._rpc.cancel()
        if not on_service_thread():
            self._reader.join(_CLOSE_GRACE_SECONDS)

    def _run_here(self, call: Call, payload: Payload) -> bool:
        """Makes a run through the call socket. Returns false if it should go on the stream."""
        # The run must not overtake an open call.
        if not self._call_socket or self._attempts or payload.chunked or payload.asks_to_keep:
            return False
        message = lone_run(payload.body)
        packet: bytes | None = b""
        try:
            packet = self._call_socket.exchange(message)
        finally:
            if packet == b"" and self.shared:  # The server may still be using that memory.
                for space in filter(None, (payload.staging, payload.output_space)):
                    self.shared.pool.disown(space.memory)
        if packet is None:
            return False
        attempt, reply = CallAttempt(call, 0, payload), pb.Reply.FromString(packet)
        if not packet and self._aborted:
            call.fail(Error(grpc.StatusCode.CANCELLED, "the client was closed"))
        elif not packet:
            lost = Error(grpc.StatusCode.UNAVAILABLE, f"{self.target}: connection lost")
            self._on_refusal(attempt, call.request.cut_off(lost))
        elif not reply.code:
            attempt.on_reply(reply, self._buffers, self.shared)
            reusable = payload.by_reference and call.request.is_repeatable()
            attempt.finish(functools.partial(self._resend, message) if reusable else None)
        elif (error := from_wire(reply.code, reply.message)).code is grpc.StatusCode.ABORTED:
            return False
        else:
            self._on_refusal(attempt, call.request.failure(error, reply.failed_node))
        return True

    def _resend(self, message: bytes) -> Any:
        check_not_forked()
        if not self._call_socket or not self.usable or self._attempts or on_service_thread():
            return None
        packet = self._call_socket.exchange(message)
        return reply.run if packet and not (reply := pb.Reply.FromString(packet)).code else None

    def _withdraw(self, tag: int) -> None:
        self._commands.put((self._cancel, tag))
        if attempt := self._attempts.get(tag):
            attempt.cancel_transfers()

    def _free_upload(self, attempt: CallAttempt) -> None:
        """Lets another call upload, and a closing stream see whether it may half-close."""
        self._commands.put((self._queue.remove, attempt))

    # The writer's thread

    def _write(self, lanes: Any) -> Iterator[bytes]:
        """Each message holds what was queued while the last one was being written."""
        if lanes:
            yield serialize(pb.StreamRequest, lanes=lanes)
        closing = False
        while (has_message := self._queue.has_message()) or not closing or self._needs_lanes():
            closing |= self._run_commands(block=not has_message)
            if self._lane_wait:
                self._end_wait_if_due(self._lane_wait)
            if opened := self._lanes.take_opened():
                yield serialize(pb.StreamRequest, lanes=opened)
            if message := self._queue.next_message(time.monotonic()):
                yield message
                del message

    def _needs_lanes(self) -> bool:
        """Whether a half-close could overtake an upload, which the server would then refuse."""
        if self._lane_wait and self._lane_wait.attempts:
            return True
        return any(a.lane_upload and not a.replied for a in list(self._attempts.values()))

    def _run_commands(self, block: bool) -> bool:
        """Returns whether one of the commands was to half-close."""
        closing = False
        while block or not self._commands.empty():
            block = False
            wait = self._lane_wait
            timeout = max(0, wait.until - time.monotonic()) if wait else None
            try:
                command = self._commands.get(timeout=timeout)
            except queue.Empty:
                break
            if command:
                function, argument = command
                function(argument)
            else:
                self._queue.stop_pacing()
                closing = True
        return closing

    def _add(self, attempt: CallAttempt) -> None:
        if not (self._lane_wait and self._lane_wait.hold(attempt, time.monotonic())):
            self._queue.add(attempt)

    def _end_wait_if_due(self, wait: LaneWait) -> None:
        if self._lanes.settled.is_set() or time.monotonic() >= wait.until:
            self._lane_wait = None
            for attempt in wait.attempts:
                if attempt.tag in self._attempts:  # Otherwise it has been cancelled.
                    self._queue.add(attempt)

    def _cancel(self, tag: int) -> None:
        if attempt := self._attempts.get(tag):
            self._queue.remove(attempt)
            if attempt.sent:
                self._queue.add_cancel(tag)
            else:
                self._attempts.pop(tag, None)  # No reply will come.

    # The reader's thread

    def _read(self) -> None:
        error = stream_ending(None, self.target)
        try:
            for frame in self._rpc:
                self._on_frame(frame)
        except Exception as failure:
            error = stream_ending(failure, self.target)
        self.usable = False
        self._end(self._lanes.close(error))

    def _on_frame(self, frame: bytes) -> None:
        message, chunk = parse_frame(pb.StreamResponse, frame)
        if message.HasField("lanes"):
            self._lanes.on_offer(message.lanes)
        for reply in message.replies:
            attempt = self._attempts.get(reply.tag)
            if attempt and not reply.code:
                self._on_reply(attempt, reply)
            elif attempt:
                error = from_wire(reply.code, reply.message)
                self._on_refusal(attempt, attempt.call.request.failure(error, reply.failed_node))
            elif reply.lane_tag:
                self._lanes.group.discard(reply.lane_tag)
            if attempt and attempt.lane_upload:
                self._free_upload(attempt)
        if message.chunk_limit:
            self._commands.put((self._queue.set_chunk_limit, message.chunk_limit))
        if chunk and (attempt := self._attempts.get(message.chunk_tag)):
            self._on_chunk(attempt, chunk)

    def _on_refusal(self, attempt: CallAttempt, error: Error) -> None:
        call = self._abandon(attempt)
        if error.code is grpc.StatusCode.UNAVAILABLE:
            self.retire()
            self._on_unavailable(call, error)
        else:
            call.fail(error)

    def _on_reply(self, attempt: CallAttempt, reply: Any) -> None:
        if (graph := attempt.call.request.graph) and (token := reply.run.kept_program):
            self._programs.add(graph, token)
        try:
            over = attempt.on_reply(reply, self._buffers, self.shared)
        except Exception as error:
            self._abandon(attempt).fail(error)
            over = True
        if lane_tag := reply.lane_tag:
            on_done = functools.partial(self._finish, attempt.tag)
            if attempt.receive_on_lanes(self._lanes.group, lane_tag, on_done):
                return
            self._lanes.group.discard(lane_tag)
        if over or lane_tag:
            self._finish(attempt.tag)

    def _on_chunk(self, attempt: CallAttempt, chunk: bytes | memoryview) -> None:
        try:
            if attempt.on_chunk(chunk):
                self._finish(attempt.tag)
        except Exception as error:
            self._abandon(attempt).fail(error)

    def _finish(self, tag: int) -> None:
        """Runs on the lanes' thread too."""
        if attempt := self._attempts.pop(tag, None):
            attempt.finish()

    def _abandon(self, attempt: CallAttempt) -> Call:
        self._attempts.pop(attempt.tag, None)
        return attempt.abandon()

    def _end(self, error: Error) -> None:
        with self._lock:
            self.usable = False
            self.ended = True
            cut_off = list(self._attempts.values())
            self._attempts.clear()
        if self._call_socket:
            self._call_socket.close()
        self._programs.clear()
        self._buffers.close()
        if self.shared:
            self.shared.close()
        calls = [attempt.abandon() for attempt in cut_off]
        self._commands.put(None)
        self._timer_wakeups.put(None)
        for call in calls:
            if error.code is grpc.StatusCode.UNAVAILABLE:
                self._on_unavailable(call, call.request.cut_off(error))
            else:
                call.fail(Error(error.code, error.message))
        self._channel.close()
        _open_streams.discard(self)

    # The timer's thread

    def _run_timer(self) -> None:
        """Enforces deadlines, which a stalled server would not, and frees idle memory."""
        while not self.ended:
            wait = min(TRIM_INTERVAL_SECONDS, self._next_deadline - time.monotonic())
            with contextlib.suppress(queue.Empty):
                self._timer_wakeups.get(timeout=max(0, wait))
            self._expire_calls()
            self._buffers.trim()
            if self.shared:
                self.shared.pool.trim()

    def _expire_calls(self) -> None:
        now = time.monotonic()
        if now < self._next_deadline:
            return
        with self._lock:
            calls = [attempt.call for attempt in list(self._attempts.values())]
            later = (call.give_up_at for call in calls if call.give_up_at > now)
            self._next_deadline = min(later, default=math.inf)
        for call in calls:
            if call.give_up_at <= now:
                call.expire()


_open_streams: set[CallStream] = set()


@atexit.register
def _abort_open_streams() -> None:
    # A thread that is still inside gRPC while the interpreter shuts down can abort the process.
    for stream in list(_open_streams):
        stream.abort()
