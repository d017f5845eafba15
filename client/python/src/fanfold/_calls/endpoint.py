"""One target, and its current stream."""

import math
import threading
import time
from collections.abc import Callable

import grpc

from fanfold._calls.call import Call
from fanfold._calls.call_stream import CallStream
from fanfold._calls.op_table import OpTable
from fanfold._errors import Error
from fanfold._memory.region import Regions
from fanfold._transport.channel_factory import ChannelFactory


class Endpoint:
    """Connects to one server, and again whenever the stream has been lost. It is thread-safe."""

    def __init__(
        self,
        channels: ChannelFactory,
        connect_timeout: float,
        regions: Regions,
        ops: OpTable,
        on_unavailable: Callable[[Call, Error], object],
    ) -> None:
        """`ops` learns the server's ops. `on_unavailable` gets the calls that it left unserved."""
        self.channels = channels
        self.avoid_until = -math.inf  # After a failure to connect, other servers are tried first.
        self._connect_timeout = connect_timeout
        self._regions = regions
        self._ops = ops
        self._on_unavailable = on_unavailable
        self._lock = threading.Lock()  # Held while connecting.
        self._current: CallStream | None = None
        self._streams: list[CallStream] = []  # Retired ones too, which may still have open calls.
        self._closed = False

    def open_stream(self, deadline: float = math.inf) -> CallStream:
        """The current stream, or a new one if that is unusable. Raises if it cannot connect."""
        stream = self._current
        return stream if stream and stream.usable else self._reconnect(deadline)

    def retire(self) -> None:
        """Lets the open calls finish, and then disconnects. Safe in a finalizer."""
        self._closed = True
        for stream in self._streams:
            stream.retire()

    def close(self) -> None:
        """Fails the open calls, and disconnects."""
        self._closed = True
        for stream in self._streams:
            stream.abort()

    def check_open(self) -> None:
        if self._closed:
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, "the client is closed")

    def _reconnect(self, deadline: float) -> CallStream:
        started = time.monotonic()
        limit = min(started + self._connect_timeout, deadline)
        timed_out = self.channels.no_answer(limit - started)
        if limit == deadline:
            timed_out = Error(grpc.StatusCode.DEADLINE_EXCEEDED, timed_out.message)
        if not self._lock.acquire(timeout=max(0, limit - started)):
            raise timed_out
        try:
            self.check_open()
            if self._current and self._current.usable:
                return self._current
            try:
                return self._connect(limit - time.monotonic())
            except Error as error:
                # A host that is slow to fail is tried less often.
                now = time.monotonic()
                self.avoid_until = now + max(1.0, 10 * (now - started))
                raise (
                    timed_out if error.code is grpc.StatusCode.DEADLINE_EXCEEDED else error
                ) from None
        finally:
            self._lock.release()

    def _connect(self, timeout: float) -> CallStream:
        stream = CallStream(self.channels, self._regions, timeout, self._on_unavailable)
        self._ops.learn(stream.info)
        self._current = stream
        # The list is replaced and never changed, so that it can be read without the lock.
        self._streams = [*(older for older in self._streams if not older.ended), stream]
        if self._closed:
            stream.retire()
        return stream
