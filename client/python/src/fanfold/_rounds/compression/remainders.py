"""Error feedback: what a worker's encoding has lost, kept so that later rounds make up for it."""

import collections
import threading
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from fanfold._memory.arrays import DTYPE_NAMES, Array
from fanfold._rounds.compression.codec import REMAINDER_MULTIPLE

# How many kinds of all-reduce have a remainder. The least recently used gives way.
_MAX_KEYS = 1024


class Turns:
    """The order in which open rounds change a remainder in place."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # Held while encoding, and around `waiting`.
        # For each round, oldest first, a function that encodes all that is left of it.
        self.waiting: collections.deque[Callable[[], None]] = collections.deque()


class Remainder:
    """The remainders of one kind of call: a flat, padded float32 array for each encoded tensor."""

    def __init__(self) -> None:
        self.turns = Turns()
        self._arrays: dict[str, tuple[tuple[int, ...], Array]] = {}  # With the tensor's shape.

    def get(self, name: str, tensor: Array) -> Array:
        """The array that is kept for a tensor of this name and shape, or else new zeros."""
        if (kept := self._arrays.get(name)) and kept[0] == tensor.shape:
            return kept[1]
        return np.zeros(tensor.size + -tensor.size % REMAINDER_MULTIPLE, np.float32)

    def keep(self, name: str, tensor: Array, array: Array) -> None:
        self._arrays[name] = tensor.shape, array


class Remainders:
    """All the remainders of one worker in one job. Any thread may use them."""

    def __init__(self) -> None:
        self.of_steps = Remainder()
        self._lock = threading.Lock()
        self._by_key: collections.OrderedDict[Hashable, Remainder] = collections.OrderedDict()

    def of_all_reduce(self, feedback: str, arrays: Mapping[str, Array]) -> Remainder:
        """The remainder of the calls that have this `feedback` key, names, dtypes and shapes."""
        key = feedback, *[(n, DTYPE_NAMES[array.dtype], array.shape) for n, array in arrays.items()]
        with self._lock:
            if (remainder := self._by_key.get(key)) is None:
                remainder = self._by_key[key] = Remainder()
            self._by_key.move_to_end(key)
            if len(self._by_key) > _MAX_KEYS:
                self._by_key.popitem(last=False)
        return remainder

    def clear(self) -> None:
        """Later calls start from zeros. Open rounds go on with the remainders that they have."""
        with self._lock:
            self.of_steps = Remainder()
            self._by_key.clear()
