"""One request, across all its attempts, and its one outcome."""

import functools
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

import grpc
import numpy as np

from fanfold._calls.graph import GivenAttributes, Graph
from fanfold._calls.operands import Operand
from fanfold._errors import Error, invalid
from fanfold._memory.arrays import Array

# Only the server knows whether a late update was made, so its verdict is awaited a little longer.
_UPDATE_GRACE_SECONDS = 1.0


def to_deadline(timeout: float | None) -> float:
    """When the timeout passes, on the monotonic clock. With no timeout it is infinite."""
    if timeout is None:
        return math.inf
    try:
        valid = timeout >= 0
    except TypeError:
        valid = False
    if not valid:
        raise invalid(f"timeout must be a number of seconds, 0 or more; got {timeout!r}")
    return time.monotonic() + float(timeout) if timeout < 1e9 else math.inf


Method = Literal["run", "explain", "put", "get", "remove", "list", "checkpoint", "info"]


@dataclass(slots=True)
class Request:
    """What a call asks for, in a form that can be sent to any server, and more than once."""

    method: Method
    head: bytes  # The request's message, serialized without tensors or a program.
    inputs: Sequence[tuple[str, Operand]] = ()
    outputs: Sequence[str] = ()
    out: Mapping[str, Array] = field(default_factory=dict)  # By output name.
    resident: bool = False  # It must go to the first server, and keep its place in the order.
    updates: bool = False  # It may change a resident tensor.
    graph: Graph | None = None
    attributes: GivenAttributes = field(default_factory=dict)

    def is_repeatable(self) -> bool:
        """Whether sending it again gives the same result, wherever the last attempt stopped."""
        inputs = [operand for _, operand in self.inputs if isinstance(operand, np.ndarray)]
        overlaps = any(np.may_share_memory(a, b) for a in self.out.values() for b in inputs)
        return not (self.updates or overlaps)

    def failure(self, error: Error, failed_node: int) -> Error:
        """The server's error, with the source line of its node."""
        return self.graph.locate(error, failed_node) if self.graph else error

    def cut_off(self, error: Error) -> Error:
        """The error of a lost connection, for a request that the server may have run."""
        unknown = "; the call's updates may or may not have been made" if self.updates else ""
        return Error(grpc.StatusCode.UNAVAILABLE, error.message + unknown)


# Makes a run again, and returns its RunResponse, or None if it was not made or has failed.
Resend = Callable[[], Any]


@dataclass(slots=True)
class Results:
    response: Any  # The method's response message.
    arrays: dict[str, Array | None]  # By output name. An absent gradient is None.
    resend: Resend | None = None  # For a repeatable run whose tensors all lie where they are used.


Outcome = Results | Exception


class Call:
    """A reply, a deadline and a cancellation may race to end a call. Only the first counts."""

    __slots__ = (
        "_deliver",
        "_timeout",
        "attempts",
        "deadline",
        "give_up_at",
        "lock",
        "request",
        "withdraw",
    )

    def __init__(
        self, request: Request, timeout: float | None, deliver: Callable[[Outcome], object]
    ) -> None:
        """`deliver` is called once, on any thread, unless the call is cancelled first."""
        self.request = request
        self.deadline = to_deadline(timeout)
        self.give_up_at = self.deadline + (_UPDATE_GRACE_SECONDS if request.updates else 0)
        self.attempts = 0
        # Held while writing to out=, so that nothing is written once the call has ended.
        self.lock = threading.Lock()
        self.withdraw: Callable[[], object] | None = None  # Tells the current server to drop it.
        self._timeout = timeout
        self._deliver: Callable[[Outcome], object] | None = deliver

    @property
    def ended(self) -> bool:
        return self._deliver is None

    def succeed(self, results: Results) -> None:
        if deliver := self._end():
            deliver(results)

    def fail(self, error: Exception) -> None:
        if deliver := self._abandon():
            deliver(error)

    def cancel(self) -> bool:
        """Ends the call with no outcome. Returns false if it had ended already."""
        return self._abandon() is not None

    def expire(self) -> None:
        unknown = "; its updates may or may not have been made" if self.request.updates else ""
        message = f"the call did not finish within timeout={self._timeout} s{unknown}"
        self.fail(Error(grpc.StatusCode.DEADLINE_EXCEEDED, message))

    def _end(self) -> Callable[[Outcome], object] | None:
        with self.lock:
            deliver, self._deliver = self._deliver, None
        return deliver

    def _abandon(self) -> Callable[[Outcome], object] | None:
        deliver = self._end()
        if deliver and self.withdraw:
            self.withdraw()
        return deliver


class CallFuture(Future[Any]):
    """The future of a submitted call. Once done, it keeps neither the call nor its operands."""

    def __init__(
        self,
        request: Request,
        timeout: float | None,
        finish: Callable[[Results], Any],
        start: Callable[[Call], object],
    ) -> None:
        super().__init__()
        call = Call(request, timeout, functools.partial(self._deliver, finish))
        self._call: Call | None = call
        start(call)

    def cancel(self) -> bool:
        """Stops waiting, and asks the server to drop the request, which it may have run already."""
        call = self._call
        if call and call.cancel():
            self._call = None
            super().cancel()
            self.set_running_or_notify_cancel()  # Wakes concurrent.futures.wait.
        return self.cancelled()

    def _deliver(self, finish: Callable[[Results], Any], outcome: Outcome) -> None:
        self._call = None
        if isinstance(outcome, Exception):
            self.set_exception(outcome)
            return
        try:
            value = finish(outcome)
        except Exception as error:
            self.set_exception(error)
        else:
            self.set_result(value)
