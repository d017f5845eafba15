"""What the workers of strict and elastic jobs have in common: waiting, and coming to an end."""

import abc
import atexit
import collections
import contextlib
import functools
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc
import numpy as np

from fanfold._calls.call_stream import ServiceThread
from fanfold._calls.dispatcher import Dispatcher
from fanfold._errors import Error
from fanfold._memory.pool import IDLE_SECONDS, WARM_RESULT_BYTES, Pool
from fanfold._rounds.job_stream import JobStream
from fanfold._rounds.promise import Promise
from fanfold._rounds.tensors import Tensors

# The server's verdict on a late round names the missing ranks, so it is awaited a little longer.
GRACE_SECONDS = 2.0

# For a server to end a stream that has been half-closed.
CLOSE_SECONDS = 1.0


class JobMember(abc.ABC):
    """Its own thread enforces timeouts, which a stalled server would not, and ends the streams."""

    rank: int
    epoch: int
    _open: dict[Any, Any]  # The rounds that have not ended.

    def __init__(self, client: object, dispatcher: Dispatcher, join: Any, timeout: float) -> None:
        self.contributors: Sequence[int] = ()
        self.warnings: collections.deque[str] = collections.deque()  # Not yet shown to the caller.
        self._client = client  # Kept connected, since rounds use its shared memory.
        self._dispatcher = dispatcher
        self._join = join
        self._timeout = timeout
        self._streams: list[JobStream] = []
        self._lock = threading.Lock()
        self._tags = itertools.count(1)
        self._failure: Error | None = None  # What every later call fails with.
        self._leaving = False
        self._left = threading.Event()
        self._chores: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._buffers = Pool(functools.partial(np.empty, dtype=np.uint8), WARM_RESULT_BYTES)
        self._pid = os.getpid()

    @abc.abstractmethod
    def start(
        self, fields: Any, tensors: Tensors, finish: Callable[..., Any], promise: Promise
    ) -> None:
        """Opens a round. `fields` is its Contribution, without tag, tensors or timeout.

        What is promised is finish(arrays by name, step).
        """

    @abc.abstractmethod
    def give_up(self, promise: Promise, cause: BaseException) -> None:
        """The caller could not start a round, or has stopped waiting for this one."""

    @abc.abstractmethod
    def _fail(self, error: Error, tell: str = "") -> None:
        """Fails every open and later round. A strict job's other ranks are told `tell`."""

    @abc.abstractmethod
    def _tend(self) -> float:
        """Does what is due, and returns the time at which more will be."""

    def retire(self) -> None:
        """Leaves once the open rounds have ended. Safe in a finalizer."""
        self._leaving = True
        self._chores.put(None)

    def leave(self) -> None:
        self.retire()
        self._wait_until_left(None)

    def abort(self, cause: str) -> None:
        """Leaves now, and fails the open rounds."""
        if os.getpid() == self._pid:
            error = Error(grpc.StatusCode.CANCELLED, cause)
            self._fail(error, cause)
            self._wait_until_left(2 * CLOSE_SECONDS)

    def close(self, cause: str) -> None:
        """As `abort`, but with no round open the others see an orderly leave."""
        if not self._is_idle():
            self.abort(cause)
        self.retire()
        self._wait_until_left(2 * CLOSE_SECONDS)

    def _is_idle(self) -> bool:
        return not self._open

    def _refusal(self) -> Error | None:
        if self._failure:
            return Error(self._failure.code, self._failure.message)
        if self._leaving:
            return Error(grpc.StatusCode.FAILED_PRECONDITION, "this worker has left the job")
        return None

    def _wait_until_left(self, timeout: float | None) -> None:
        if os.getpid() == self._pid and not isinstance(threading.current_thread(), ServiceThread):
            self._left.wait(timeout)

    def _begin(self) -> None:
        _workers.add(self)
        ServiceThread(target=self._keep_house, name="fanfold-job", daemon=True).start()

    def _keep_house(self) -> None:
        try:
            while not (self._leaving and self._is_idle()):
                wait = min(IDLE_SECONDS / 2, self._tend() - time.monotonic())
                with contextlib.suppress(queue.Empty):
                    self._chores.get(timeout=max(0, wait))
                self._buffers.trim()
        except Exception as failure:
            error = Error(grpc.StatusCode.INTERNAL, f"the job's thread failed: {failure!r}")
            self._fail(error, error.message)
        self._close_streams()
        self._buffers.close()
        _workers.discard(self)
        self._left.set()

    def _close_streams(self, failure: str = "") -> None:
        for stream in self._streams:
            stream.close(failure)
        deadline = time.monotonic() + CLOSE_SECONDS
        for stream in self._streams:
            stream.wait(max(0, deadline - time.monotonic()))
            stream.cancel()
            stream.wait(CLOSE_SECONDS / 10)

    def _next_check(self) -> float:
        """No round that starts from now on expires before this, so starting one wakes nobody."""
        return time.monotonic() + self._timeout + GRACE_SECONDS


def describe_cause(cause: BaseException) -> str:
    text = cause.message if isinstance(cause, Error) else f"{type(cause).__name__}: {cause}"
    return text.removesuffix(": ")[:1000].encode(errors="replace").decode()


_workers: set[JobMember] = set()


def close_workers_of(dispatcher: Dispatcher) -> None:
    for worker in list(_workers):
        if worker._dispatcher is dispatcher:
            worker.close("the client was closed")


@atexit.register
def _close_workers() -> None:
    # A thread that is still inside gRPC while the interpreter shuts down can abort the process.
    for worker in list(_workers):
        worker.close("the process is exiting")
