"""A shorter interval between hand-overs of the GIL, for as long as lanes need it.

The ssl module gives up the GIL for each record of 16 KiB that it decrypts. Beside a thread that
runs only Python code, each record would then wait for a whole interval, which is 5 ms by default.
"""

import math
import os
import sys
import threading

_SHORT_SECONDS = 1e-4

_lock = threading.Lock()
_holders: set[object] = set()
_usual = 0.0  # The interval to go back to.


def shorten(holder: object) -> None:
    global _usual
    with _lock:
        if not _holders:
            _usual = sys.getswitchinterval()
            if _usual > _SHORT_SECONDS:
                _set(_SHORT_SECONDS)
        _holders.add(holder)


def restore(holder: object) -> None:
    """The last holder restores the interval, unless the user has set another meanwhile."""
    with _lock:
        if holder in _holders:
            _holders.remove(holder)
            _restore_if_unheld()


def _restore_if_unheld() -> None:
    if not _holders and math.isclose(sys.getswitchinterval(), _SHORT_SECONDS):
        _set(_usual)


def _set(seconds: float) -> None:
    sys.setswitchinterval(seconds + 5e-7)  # It rounds down to whole microseconds.


def _restore_in_child() -> None:
    if _holders:
        _holders.clear()
        _restore_if_unheld()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)
