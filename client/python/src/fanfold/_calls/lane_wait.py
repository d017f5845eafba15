"""The calls that wait, on a new stream, to learn whether their bytes can go by lanes."""

import math

from fanfold._calls.call_attempt import CallAttempt


class LaneWait:
    """Holds large uploads, gets, and the calls on resident tensors that come behind those.

    It does no I/O, and is not thread-safe.
    """

    def __init__(self, until: float) -> None:
        self.until = until  # When the wait ends, at the latest.
        self.attempts: list[CallAttempt] = []

    def hold(self, attempt: CallAttempt, now: float) -> bool:
        """Returns false if the attempt need not wait."""
        call = attempt.call
        is_behind = call.request.resident and any(a.call.request.resident for a in self.attempts)
        if not (attempt.payload.chunked or call.request.method == "get" or is_behind):
            return False
        self.attempts.append(attempt)
        if call.deadline < math.inf:  # The call keeps half of its time for going by chunks.
            self.until = min(self.until, (now + call.deadline) / 2)
        return True
