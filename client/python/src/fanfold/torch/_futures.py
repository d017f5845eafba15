"""Turns a round's future into a torch.futures.Future."""

import concurrent.futures
from collections.abc import Callable
from typing import Any

import torch

# Callbacks cannot run on the job's own thread, since a hook's callback may wait for another
# collective, as PowerSGD's does. The pool starts a thread only when all its others are busy.
_callbacks = concurrent.futures.ThreadPoolExecutor(256, "fanfold-torch")


def to_torch_future(
    ended: concurrent.futures.Future[Any],
    get: Callable[[], Any],
    device: torch.device | None = None,
) -> Any:
    """The future of `get()`, which is called once `ended` is done, and may use the device."""
    started: Any = torch.futures.Future(devices=[device] if device else None)
    # PyTorch's C++ mistakes an exception that is set on a future for its value. It does see one
    # that a `then` callback raises.
    future = started.then(lambda _: get())

    def hand_over(_: object) -> None:
        try:
            _callbacks.submit(started.set_result, None)
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            started.set_result(None)

    if ended.done():
        started.set_result(None)  # It has no callbacks of the caller's yet.
    else:
        ended.add_done_callback(hand_over)
    return future
