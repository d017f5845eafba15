"""Reuse of large buffers. Writing a fresh page costs several times more than writing a used one."""

import collections
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from fanfold._memory.arrays import Array

# A block that has been idle for this long is freed by the next `trim`.
_IDLE_SECONDS = 10.0
TRIM_INTERVAL_SECONDS = _IDLE_SECONDS / 2

_RESULT_POOL_BYTES = 2 << 30
_ALIGNMENT = 64

# Below this, malloc's memory is warm already, and a copy costs less than tying up a block.
_SMALLEST_POOLED = 512 << 10

# A shared block takes two file descriptors.
_MAX_BLOCKS = 48


class Pool:
    """Lends blocks as byte arrays. A block returns when its array and all views of it are gone."""

    def __init__(self, allocate: Callable[[int], Any], capacity: int) -> None:
        """`allocate` makes a writable buffer of bytes, or returns None."""
        self._allocate = allocate
        self._capacity = capacity
        self._lock = threading.Lock()
        self._idle: list[tuple[Any, float]] = []  # With the time of return, oldest first.
        self._lent: dict[int, weakref.ref[Any]] = {}  # By id.
        # Finalizers run on any thread at any point, so they take no lock and only append here.
        self._returned: collections.deque[tuple[Any, float]] = collections.deque()
        _pools.add(self)

    def borrow(self, size: int) -> Array | None:
        """An array of at least `size` bytes, or None if there is no room."""
        with self._lock:
            self._collect()
            block = self._take_idle(size)
            if block is None:
                block = self._make(size)
            if block is None:
                return None
            self._lent[id(block)] = weakref.ref(block)
            # Views name this array as their base, since the memoryview ends NumPy's search for one.
            lease = np.frombuffer(memoryview(block), np.uint8)
            weakref.finalize(lease, self._give_back, block).atexit = False
            return lease

    def disown(self, lease: Array) -> None:
        """Frees the block behind an array from `borrow` when it returns, instead of keeping it."""
        with self._lock:
            self._lent.pop(id(lease.base.obj), None)  # type: ignore[union-attr]

    def is_crowded(self) -> bool:
        """Whether so much is lent that results should be copied out, not handed to the user."""
        with self._lock:
            self._collect()
            lent = self._lent_sizes()
            return 2 * len(lent) > _MAX_BLOCKS or 2 * sum(lent) > self._capacity

    def trim(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        """Frees the blocks that have not been used for so long."""
        with self._lock:
            self._collect()
            stale = time.monotonic() - idle_seconds
            self._idle = [(block, since) for block, since in self._idle if since > stale]

    def close(self) -> None:
        """Frees the idle blocks now, and each lent one when it returns."""
        with self._lock:
            self._capacity = 0
            self._lent.clear()
            self._idle.clear()
            self._returned.clear()

    def _give_back(self, block: Any) -> None:
        if id(block) in self._lent:
            self._returned.append((block, time.monotonic()))

    def _collect(self) -> None:
        while self._returned:
            entry = self._returned.popleft()
            if self._lent.pop(id(entry[0]), None):
                self._idle.append(entry)

    def _lent_sizes(self) -> list[int]:
        """The size of each lent block. A block whose return was interrupted is forgotten here."""
        sizes = []
        for key, reference in list(self._lent.items()):
            if (block := reference()) is None:
                self._lent.pop(key, None)
            else:
                sizes.append(len(block))
        return sizes

    def _take_idle(self, size: int) -> Any:
        for i in reversed(range(len(self._idle))):
            if size <= len(self._idle[i][0]) <= 2 * size:
                return self._idle.pop(i)[0]
        return None

    def _make(self, size: int) -> Any:
        step = max(4096, 1 << size.bit_length() >> 4)
        size = -(-size // step) * step
        room = self._capacity - sum(self._lent_sizes()) - size
        if room < 0 or len(self._lent) >= _MAX_BLOCKS:
            return None
        while (
            sum(len(block) for block, _ in self._idle) > room
            or len(self._idle) + len(self._lent) >= _MAX_BLOCKS
        ):
            del self._idle[0]
        return self._allocate(size)


def _aligned_block(size: int) -> Array:
    """NumPy aligns only to 16 bytes, and the kernel copies from a socket to such memory slowly."""
    block = np.empty(size + _ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % _ALIGNMENT :][:size]


def new_result_pool() -> Pool:
    """A pool of ordinary memory, for `allocate`."""
    return Pool(_aligned_block, _RESULT_POOL_BYTES)


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], buffers: Pool) -> Array:
    """An uninitialized array, which is borrowed from `buffers` if it is large and there is room."""
    size = math.prod(shape) * dtype.itemsize
    memory = buffers.borrow(size) if size >= _SMALLEST_POOLED else None
    return np.empty(shape, dtype) if memory is None else np.ndarray(shape, dtype, memory)


def is_worth_lending(size: int, block: Array, pool: Pool) -> bool:
    """Whether results of this size should keep the pool's block, and not be copied out of it."""
    return size >= max(_SMALLEST_POOLED, block.size // 8) and not pool.is_crowded()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _disown_lent_blocks() -> None:
    # A forked child sees results in shared memory, so reusing their blocks would change its arrays.
    for pool in list(_pools):
        pool._lent.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_disown_lent_blocks)
