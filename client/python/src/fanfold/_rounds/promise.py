"""Where a round's outcome goes: to a future, or to a caller who is waiting."""

import queue
from concurrent.futures import Future
from typing import Any


class Mailbox:
    """A promise for one waiting thread.

    It is quicker than a future, and has no lock that a KeyboardInterrupt could leave held.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def set_result(self, value: Any) -> None:
        self._queue.put((value, None))

    def set_exception(self, error: BaseException) -> None:
        self._queue.put((None, error))

    def result(self) -> Any:
        value, error = self._queue.get()
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # It would form a cycle with this frame, and so keep the tensors alive.


Promise = Future[Any] | Mailbox


def new_future() -> Future[Any]:
    """A round cannot be called off, so its future is running from the start."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
