"""Error feedback: what a worker's encoding has lost, kept so that later rounds make up for it."""

import collections
import threading
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from fanfold._memory.arrays import DTYPE_NAMES, Array
from fanfold._rounds.compression.codec import REMAINDER_MULTIPLE

# How many kinds of all-reduce have a remainder. The least recently used gives way.
_MAX_KEYS = 1024

# The user is warned once this many keys differ only in their shapes, and were each used once.
# A model's first step has fewer.
_SHAPES_TO_WARN_AT = 64

# For each encoded tensor: its shape, and its remainder as a flat, padded float32 array.
ByName = dict[str, tuple[tuple[int, ...], Array]]

# An all-reduce's family, which is its feedback key, names and dtypes, and then its shapes.
_Key = tuple[Hashable, Hashable]


class Turns:
    """The order in which open rounds change a remainder in place."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # Held while encoding, and around `waiting`.
        # For each round, oldest first, a function that encodes all that is left of it.
        self.waiting: collections.deque[Callable[[], None]] = collections.deque()


class Remainder:
    """The remainders of one kind of call."""

    def __init__(self) -> None:
        self.turns = Turns()
        self._arrays: ByName = {}
        # By tag, what the elastic rounds that were sent since `_arrays` changed would leave.
        self._unsettled: dict[int, ByName] = {}

    def get(self, name: str, tensor: Array) -> Array:
        """The array that is kept for a tensor of this name and shape, or else new zeros."""
        if (kept := self._arrays.get(name)) and kept[0] == tensor.shape:
            return kept[1]
        return np.zeros(tensor.size + -tensor.size % REMAINDER_MULTIPLE, np.float32)

    def keep(self, arrays: ByName) -> None:
        self._arrays |= arrays
        self._unsettled.clear()

    def propose(self, tag: int, arrays: ByName) -> None:
        """Holds what an elastic round would leave, until a result says that it was counted.

        The earlier rounds that are still held have failed. The first and the last of them stay:
        the first is the one that counts when a call times out again and again.
        """
        for between in list(self._unsettled)[1:-1]:
            del self._unsettled[between]
        self._unsettled[tag] = arrays

    def settle(self, tag: int, counted_tag: int | None) -> None:
        """Takes the result of the round `tag`, which may have counted an earlier call instead."""
        if counted_tag is not None and counted_tag in self._unsettled:
            self.keep(self._unsettled[counted_tag])
        self._unsettled.pop(tag, None)


class Remainders:
    """All the remainders of one worker in one job. Any thread may use them."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._by_fragment: dict[str, Remainder] = {}
        self._warn: Callable[[str], None] | None = warn  # None once it has been called.
        self._lock = threading.Lock()
        self._by_key: collections.OrderedDict[_Key, Remainder] = collections.OrderedDict()
        self._used_once: set[_Key] = set()

    def of_steps(self, fragment: str) -> Remainder:
        with self._lock:
            return self._by_fragment.setdefault(fragment, Remainder())

    def of_all_reduce(self, feedback: str, arrays: Mapping[str, Array]) -> Remainder:
        """The remainder of the calls that have this `feedback` key, names, dtypes and shapes."""
        family = feedback, *[(name, DTYPE_NAMES[array.dtype]) for name, array in arrays.items()]
        key = family, tuple([array.shape for array in arrays.values()])
        with self._lock:
            if remainder := self._by_key.get(key):
                self._by_key.move_to_end(key)
                self._used_once.discard(key)
                return remainder
            if len(self._by_key) == _MAX_KEYS:
                self._used_once.discard(self._by_key.popitem(last=False)[0])
            remainder = self._by_key[key] = Remainder()
            self._used_once.add(key)
            self._warn_if_shapes_keep_changing(family)
        return remainder

    def _warn_if_shapes_keep_changing(self, family: Hashable) -> None:
        if self._warn and sum(key[0] == family for key in self._used_once) >= _SHAPES_TO_WARN_AT:
            self._warn(
                f"compressed all-reduces have had {_SHAPES_TO_WARN_AT} shapes that no later call"
                " has had again, and the job keeps a float32 remainder for each, up to"
                f" {_MAX_KEYS}; where shapes keep changing, pass feedback=False"
            )
            self._warn = None

    def clear(self) -> None:
        """Later calls start from zeros. Open rounds go on with the remainders that they have."""
        with self._lock:
            self._by_fragment.clear()
            self._by_key.clear()
            self._used_once.clear()
