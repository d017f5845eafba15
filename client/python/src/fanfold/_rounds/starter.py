"""The thread that starts a job's rounds while their tensors are still on their way from a GPU."""

import collections
import threading
from collections.abc import Callable

from fanfold._transport.service_thread import ServiceThread


class Starter:
    """Runs tasks in order, on a thread that lasts only while there are any."""

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        self.tasks: collections.deque[Callable[[], None]] = collections.deque()  # Unfinished ones.
        self._changed = threading.Condition()

    def add(self, task: Callable[[], None]) -> None:
        with self._changed:
            self.tasks.append(task)
            if len(self.tasks) == 1:
                ServiceThread(target=self._run, name="fanfold-staging", daemon=True).start()

    def wait(self) -> None:
        """Waits until no task is left. A task, or a callback that one runs, may not call it."""
        with self._changed:
            self._changed.wait_for(lambda: not self.tasks)

    def _run(self) -> None:
        while True:
            try:
                self.tasks[0]()
            except Exception as failure:
                self._on_failure(failure)
            with self._changed:
                self.tasks.popleft()
                if not self.tasks:
                    self._changed.notify_all()
                    return
