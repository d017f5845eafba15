"""A request's one outcome, for which replies, deadlines, cancellation and retries race."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import grpc
import numpy as np

from fanfold._errors import Error, invalid
from fanfold._request import Request
from fanfold._results import Results

# Only the server knows whether a late update was made, so its verdict is awaited a little longer.
_UPDATE_GRACE_SECONDS = 1.0


def to_deadline(timeout: float | None) -> float:
    """A time on the monotonic clock; infinite if there is no timeout."""
    if timeout is None:
        return math.inf
    try:
        valid = timeout >= 0
    except TypeError:
        valid = False
    if not valid:
        raise invalid(f"timeout must be a number of seconds, not negative; got {timeout!r}")
    return time.monotonic() + float(timeout) if timeout < 1e9 else math.inf


class Call(Future[Any]):
    """Its result is `finish(results)`, or the Results themselves if `finish` is None."""

    def __init__(
        self, request: Request, timeout: float | None, finish: Callable[[Results], Any] | None
    ) -> None:
        super().__init__()
        self.request = request
        self.deadline = to_deadline(timeout)
        self.give_up_at = self.deadline + (_UPDATE_GRACE_SECONDS if request.updates else 0)
        self.attempts = 0
        # Held while writing to out=, so that nothing is written once the call has ended.
        self.lock = threading.Lock()
        self.ended = False
        self.withdraw: Callable[[], object] = lambda: None  # Tells the current server to drop it.
        self._timeout = timeout
        self._finish = finish

    def cancel(self) -> bool:
        """Stops waiting, and asks the server to drop the request, which it may have run already."""
        if self._end():
            self.withdraw()
            self._release()
            super().cancel()
            self.set_running_or_notify_cancel()  # Wakes concurrent.futures.wait.
        return self.cancelled()

    def succeed(self, results: Results) -> None:
        finish = self._finish
        if not self._end():
            return
        self._release()
        try:
            value = finish(results) if finish else results
        except Exception as error:
            self.set_exception(error)
        else:
            self.set_result(value)

    def fail(self, error: BaseException) -> None:
        if self._end():
            self.withdraw()
            self._release()
            self.set_exception(error)

    def expire(self) -> None:
        unknown = "; its updates may or may not have been made" if self.request.updates else ""
        message = f"the call did not finish within timeout={self._timeout:g} s{unknown}"
        self.fail(Error(grpc.StatusCode.DEADLINE_EXCEEDED, message))

    def can_repeat(self) -> bool:
        """Whether sending it again gives the same result, wherever the last attempt stopped."""
        request = self.request
        inputs = [operand for _, operand in request.inputs if isinstance(operand, np.ndarray)]
        overlaps = any(np.may_share_memory(a, b) for a in request.out.values() for b in inputs)
        return not (self.ended or request.updates or overlaps)

    def _end(self) -> bool:
        with self.lock:
            first, self.ended = not self.ended, True
        return first

    def _release(self) -> None:
        # A kept future must not keep its operands.
        self.request = Request(self.request.method, b"", updates=self.request.updates)
        self._finish = None
