"""The client's own threads, and the rule that they never wait for a call."""

import threading

import grpc

from fanfold._errors import Error


class ServiceThread(threading.Thread):
    """A thread that completes calls. It runs futures' callbacks, so waiting would deadlock it."""


def on_service_thread() -> bool:
    return isinstance(threading.current_thread(), ServiceThread)


def check_may_wait(advice: str) -> None:
    """Raises in a future's callback. `advice` tells the user what to do instead."""
    if isinstance(threading.current_thread(), ServiceThread):
        message = f"a future's callback must not wait for a call; {advice}"
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, message)
