"""A running collective, as torch.distributed knows it."""

import concurrent.futures
import datetime
import threading
from collections.abc import Callable
from typing import Any

import grpc
import torch
import torch.distributed as dist

from fanfold._errors import Error
from fanfold.torch._backend import CollectiveError
from fanfold.torch._futures import to_torch_future


class Work(dist.Work):
    """It is complete once its outputs are written. So is its future, by the time `wait` returns."""

    def __init__(
        self,
        ended: concurrent.futures.Future[Any],
        outputs: list[torch.Tensor],
        finish: Callable[[Any], None] | None = None,
    ) -> None:
        """`finish` takes the value of a round that has `ended` well, and writes the outputs."""
        super().__init__()
        self._outputs = outputs
        self._ended = self._done = ended
        self._future: Any = None
        self._future_lock = threading.Lock()
        self._span_ended: Any = None  # A future, if the profiler is running.
        if finish:
            done = self._done = concurrent.futures.Future()
            ended.add_done_callback(lambda ended: _finish(ended, finish, done))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """A timeout of 0 is none. One that passes leaves the collective running."""
        _outcome(self._done, timeout)
        if self._future is not None:
            self._future.wait()
        if self._span_ended is not None:
            self._span_ended.wait()
        return True

    def end_span_when_done(self, span: Any) -> None:
        """Ends a profiler's span before `wait` returns, since the profiler may stop right after."""
        self._span_ended = span._call_end_callbacks_on_future(self.get_future())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def get_future(self) -> Any:
        # The future does not refer to this object, since a cycle through C++ is never collected.
        done, outputs = self._done, self._outputs

        def get() -> list[torch.Tensor]:
            _outcome(done, None)
            return outputs

        with self._future_lock:
            if self._future is None:
                device = next((tensor.device for tensor in outputs if tensor.is_cuda), None)
                self._future = to_torch_future(done, get, device)
        return self._future

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def is_completed(self) -> bool:
        return self._done.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        error = self._done.exception() if self._done.done() else None
        return CollectiveError(error.code, error.message) if isinstance(error, Error) else error

    def synchronize(self) -> None:
        """Does nothing, since a complete collective's outputs may be used on any stream."""

    def block_current_stream(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        """The sender, for a receive."""
        self.wait()
        return int(self._ended.result())

    source_rank = _source_rank


def _outcome(done: concurrent.futures.Future[Any], timeout: datetime.timedelta | None) -> None:
    try:
        done.result(timeout.total_seconds() if timeout else None)
    except Error as error:
        raise CollectiveError(error.code, error.message) from None
    except concurrent.futures.TimeoutError:
        message = f"the collective did not finish within {timeout}"
        raise CollectiveError(grpc.StatusCode.DEADLINE_EXCEEDED, message) from None


def _finish(
    ended: concurrent.futures.Future[Any],
    finish: Callable[[Any], None],
    done: concurrent.futures.Future[Any],
) -> None:
    try:
        finish(ended.result())
    except Exception as error:
        done.set_exception(error)
    else:
        done.set_result(None)
