"""One connection to one server, from its greeting to its loss."""

import atexit
import contextlib
import functools
import itertools
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np

from fanfold._calls.call import Call
from fanfold._calls.call_queue import CallQueue, Outgoing
from fanfold._calls.decode import Results
from fanfold._calls.encode import encode
from fanfold._errors import Error, as_lost, from_rpc, from_wire
from fanfold._memory.pool import IDLE_SECONDS, WARM_RESULT_BYTES, Pool
from fanfold._memory.region import Regions
from fanfold._memory.shared_memory import SharedMemory
from fanfold._protocol import parse_frame, pb
from fanfold._transport.channel_factory import greet, open_channel, region_socket_path
from fanfold._transport.credentials import Credentials

_FRAMING_BYTES = 64 << 10

# gRPC closes a connection only after its last write, which a stalled server holds up.
_CLOSE_SECONDS = 1.0


class ServiceThread(threading.Thread):
    """Completes calls, so it runs the callbacks of futures and must never wait for a call."""


def check_may_wait(advice: str) -> None:
    if isinstance(threading.current_thread(), ServiceThread):
        message = f"a future's callback must not wait for a call; {advice}"
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, message)


@dataclass(slots=True)
class _Exchange:
    """Lives until the server's reply, even if the call has ended: the server may use its memory."""

    call: Call
    outgoing: Outgoing
    results: Results | None = None


class CallStream:
    """Carries all calls on one stream. It is never reopened: a new CallStream takes its place."""

    def __init__(
        self,
        target: str,
        credentials: Credentials,
        regions: Regions,
        timeout: float,
        on_unavailable: Callable[[Call, Error], object],
    ) -> None:
        """Connects or raises. `on_unavailable` gets the calls that the server left unserved."""
        self.target = target
        self._channel = open_channel(target, credentials)
        try:
            info = greet(self._channel, target, credentials, timeout)
        except BaseException:
            self._channel.close()
            raise
        self.info = info
        self.usable = True
        self._metadata = credentials.metadata
        self._on_unavailable = on_unavailable
        self._max_body_bytes = info.limits.max_message_bytes - _FRAMING_BYTES
        self._pid = os.getpid()
        self._tags = itertools.count(1)
        self._lock = threading.Lock()  # Orders new exchanges against the end of the stream.
        self._exchanges: dict[int, _Exchange] = {}
        self.ended = False
        self._next_deadline = math.inf
        self._chores: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._buffers = Pool(functools.partial(np.empty, dtype=np.uint8), WARM_RESULT_BYTES)

        self.shared: SharedMemory | None = None
        if (path := region_socket_path(target)) and "shared_memory" in info.features:
            # A proxy, or a container that is given only the gRPC socket, has no PATH.shm.
            with contextlib.suppress(OSError):
                self.shared = SharedMemory(path, regions, info.limits.memory_limit_bytes)

        self._queue = CallQueue(lambda tag: self._exchanges.pop(tag, None))
        stub: Any = self._channel.stream_stream("/fanfold.v1.Runtime/Stream")
        self._stream = stub(self._queue.frames(), metadata=credentials.metadata)
        self._reader = ServiceThread(target=self._read, name="fanfold-reader", daemon=True)
        _open_sessions.add(self)
        self._reader.start()
        ServiceThread(target=self._keep_house, name="fanfold-timer", daemon=True).start()

    def start(self, call: Call) -> bool:
        """Queues the call; false, with nothing sent, if the session has become unusable."""
        request = call.request
        payload = encode(request, self.shared)
        if len(payload.body) > self._max_body_bytes:
            raise Error(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"the program and its plain lists take {len(payload.body)} bytes, and a message"
                f" holds {self._max_body_bytes}; pass long lists as arrays, which have no limit",
            )
        with self._lock:
            if not self.usable:
                return False
            outgoing = Outgoing(next(self._tags), request, payload, call.deadline)
            # Under the call's lock, a cancellation either precedes this or finds the new tag.
            with call.lock:
                if call.ended:
                    return True
                call.withdraw = functools.partial(self._withdraw, outgoing.tag)
                self._exchanges[outgoing.tag] = _Exchange(call, outgoing)
                self._queue.send(outgoing)
            if call.give_up_at < self._next_deadline:
                self._next_deadline = call.give_up_at
                self._chores.put(None)
        return True

    def ask(self, method: str, request: bytes, deadline: float) -> bytes:
        """Makes a unary call, for a method that the stream does not carry."""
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
        self._queue.close()

    def abort(self) -> None:
        """Fails the open calls, and waits for the connection to close."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self.usable = False
            exchanges = list(self._exchanges.values())
        for exchange in exchanges:
            exchange.call.fail(Error(grpc.StatusCode.CANCELLED, "the client was closed"))
        self._stream.cancel()
        if not isinstance(threading.current_thread(), ServiceThread):
            self._reader.join(_CLOSE_SECONDS)

    def _withdraw(self, tag: int) -> None:
        if exchange := self._exchanges.get(tag):
            self._queue.cancel(exchange.outgoing)

    def _read(self) -> None:
        error = Error(grpc.StatusCode.UNAVAILABLE, f"{self.target}: the server ended the stream")
        try:
            for frame in self._stream:
                self._on_frame(frame)
        except grpc.RpcError as failure:
            error = as_lost(from_rpc(failure, self.target))
        except Exception as failure:
            error = Error(grpc.StatusCode.INTERNAL, f"{self.target}: bad reply: {failure!r}")
        self._end(error)

    def _on_frame(self, frame: bytes) -> None:
        message, chunk = parse_frame(pb.StreamResponse, frame)
        for reply in message.replies:
            if reply.code:
                self._on_failure(reply)
            else:
                self._advance(reply.tag, reply, b"")
        if message.chunk_limit:
            self._queue.on_chunk_limit(message.chunk_limit)
        if chunk:
            self._advance(message.chunk_tag, None, chunk)

    def _on_failure(self, reply: Any) -> None:
        exchange = self._exchanges.pop(reply.tag, None)
        if exchange is None:
            return
        exchange.outgoing.answered = True
        call = exchange.call
        del exchange
        error = from_wire(reply.code, reply.message)
        if error.code is grpc.StatusCode.UNAVAILABLE:
            self.retire()
            self._on_unavailable(call, error)
        else:
            call.fail(error)

    def _advance(self, tag: int, reply: Any, chunk: bytes | memoryview) -> None:
        """Takes a successful reply, or one of the chunks that follow it."""
        exchange = self._exchanges.get(tag)
        if exchange is None:
            return
        call = exchange.call
        try:
            with call.lock:
                if call.ended:
                    exchange.results = None
                elif exchange.results:
                    exchange.results.receive(chunk)
                else:
                    sent = exchange.outgoing
                    sent.answered = True
                    response = getattr(reply, sent.request.method)
                    exchange.results = Results(
                        sent.request, sent.payload, response, self._buffers, self.shared
                    )
                    del sent
        except Exception as error:
            del self._exchanges[tag]
            call.fail(error)
            return
        results = exchange.results
        if results is None or results.complete:
            # Staging blocks return to their pool before the caller wakes to ask for one.
            del self._exchanges[tag], exchange
            if results:
                call.succeed(results)

    def _end(self, error: Error) -> None:
        with self._lock:
            self.usable = False
            self.ended = True
            orphans = list(self._exchanges.values())
            self._exchanges.clear()
        for exchange in orphans:
            exchange.outgoing.answered = True
        self._queue.close()
        self._chores.put(None)
        self._buffers.close()
        if self.shared:
            self.shared.close()
        for exchange in orphans:
            if error.code is grpc.StatusCode.UNAVAILABLE:
                unknown = "; the call's updates may or may not have been made"
                message = error.message + (unknown if exchange.outgoing.request.updates else "")
                self._on_unavailable(exchange.call, Error(grpc.StatusCode.UNAVAILABLE, message))
            else:
                exchange.call.fail(Error(error.code, error.message))
        self._channel.close()
        _open_sessions.discard(self)

    def _keep_house(self) -> None:
        """Enforces deadlines, which a stalled server would not, and gives back unused memory."""
        while not self.ended:
            wait = min(IDLE_SECONDS / 2, self._next_deadline - time.monotonic())
            with contextlib.suppress(queue.Empty):
                self._chores.get(timeout=max(0, wait))
            self._expire_calls()
            self._buffers.trim()
            if self.shared:
                self.shared.pool.trim()

    def _expire_calls(self) -> None:
        now = time.monotonic()
        if now < self._next_deadline:
            return
        with self._lock:
            calls = [exchange.call for exchange in list(self._exchanges.values())]
            later = (call.give_up_at for call in calls if call.give_up_at > now)
            self._next_deadline = min(later, default=math.inf)
        for call in calls:
            if call.give_up_at <= now:
                call.expire()


_open_sessions: set[CallStream] = set()


@atexit.register
def _abort_open_sessions() -> None:
    # A thread that is still inside gRPC while the interpreter shuts down can abort the process.
    for session in list(_open_sessions):
        session.abort()
