"""Memory that can be shared with a server on this host."""

import bisect
import mmap
import os
import threading
import weakref

import numpy as np

from fanfold._memory.arrays import Array, is_dense
from fanfold._memory.memfd import sealed_memfd


class Region(mmap.mmap):
    """A sealed memfd, which stays open so that a restarted server can be given it again."""

    fd: int
    address: int
    tokens: weakref.WeakKeyDictionary[object, bytes]  # By the RegionSocket that attached it.


class Regions:
    """A client's regions, found by address so that any framework's view of one is recognized."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sorted: list[tuple[int, weakref.ref[Region]]] = []  # Replaced, never changed.

    def create(self, size: int) -> Region:
        fd = sealed_memfd(size)
        try:
            region = Region(fd, size)
        except BaseException:
            os.close(fd)
            raise
        weakref.finalize(region, os.close, fd).atexit = False
        region.fd = fd
        region.address = np.frombuffer(region, np.uint8).ctypes.data
        region.tokens = weakref.WeakKeyDictionary()
        with self._lock:
            entries = [entry for entry in self._sorted if entry[1]() is not None]
            bisect.insort(entries, (region.address, weakref.ref(region)), key=lambda e: e[0])
            self._sorted = entries
        return region

    def find(self, array: Array) -> tuple[Region, int] | None:
        """The region that holds an array and its offset there, if it is dense and not empty."""
        entries = self._sorted
        if not entries or not array.size or not is_dense(array):
            return None
        address = array.ctypes.data
        i = bisect.bisect(entries, address, key=lambda entry: entry[0])
        region = entries[i - 1][1]() if i else None
        if region is None or address + array.nbytes > region.address + len(region):
            return None
        return region, address - region.address
