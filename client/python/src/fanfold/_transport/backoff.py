"""The pauses between attempts to reach a server that is gone."""

import random

_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1.0


class Backoff:
    """Pauses that double. Each is cut by up to half at random, so workers do not dial in step."""

    def __init__(self, seed: int) -> None:
        # Drawing from the global generator would disturb a seeded training run.
        self._random = random.Random(seed)
        self._pause = _FIRST_PAUSE_SECONDS

    def next(self) -> float:
        """The next pause, in seconds."""
        pause = self._pause * self._random.uniform(0.5, 1)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return pause

    def reset(self) -> None:
        self._pause = _FIRST_PAUSE_SECONDS
