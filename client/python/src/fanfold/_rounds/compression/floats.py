"""Conversions between float32 and the other floats, and the scratch memory of the codecs.

NumPy's own float16 casts take up to 80 ns for a subnormal, which many gradients are. The ones here
give the same bits, in a time that does not depend on the values.
"""

import functools
import threading

import numpy as np

from fanfold._memory.arrays import DTYPES, Array

FLOAT16, BFLOAT16, FLOAT32 = DTYPES["float16"], DTYPES["bfloat16"], DTYPES["float32"]

# The most values that are worked on at once. The arrays of such a piece stay in the cache.
MAX_PIECE_ELEMENTS = 1 << 16

_CACHE_LINE_BYTES = 64

# The bits of the one NaN that each 16-bit dtype is given.
_NANS = {FLOAT16: 0x7E00, BFLOAT16: 0x7FC0}

# The biased float32 exponent of the smallest normal float16.
_LEAST_EXPONENT = 113


class Scratch(threading.local):
    """Each thread's float32 arrays, of one piece each."""

    def arrays(self, count: int) -> Array:
        """Four rows of `count` elements, which are the same memory at every call."""
        if not hasattr(self, "_rows"):
            size = 4 * MAX_PIECE_ELEMENTS * FLOAT32.itemsize
            memory = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
            start = -memory.ctypes.data % _CACHE_LINE_BYTES
            self._rows: Array = memory[start : start + size].view(FLOAT32).reshape(4, -1)
        return self._rows[:, :count]


def to_float32(values: Array, out: Array) -> Array:
    """The values as float32: in `out`, unless they have that dtype already."""
    if values.dtype == FLOAT32:
        return values
    if values.dtype == FLOAT16:
        _float16_values().take(values.view(np.uint16), out=out, mode="wrap")
    else:
        np.copyto(out, values, casting="unsafe")
    return out


def from_float32(values: Array, out: Array, spare: tuple[Array, Array]) -> None:
    """Rounds the values into `out`. It overwrites `spare`, which are float32 of the same size."""
    if out.dtype == FLOAT16:
        _round_to_float16(values, out.view(np.uint16), *spare)
    else:
        np.copyto(out, values, casting="unsafe")
    if out.dtype in _NANS and np.isnan(values.max()):
        out.view(np.uint16)[np.isnan(values)] = _NANS[out.dtype]


@functools.cache
def _float16_values() -> Array:
    """Every float16 as a float32, by its bits."""
    return np.arange(1 << 16, dtype=np.uint16).view(FLOAT16).astype(FLOAT32)


def _round_to_float16(values: Array, bits: Array, magnitudes: Array, addends: Array) -> None:
    """Lets a float32 addition do the rounding.

    Each magnitude gets an addend that is 2^13 times as large, so that the sum's last place is the
    float16's. The addend's low bits hold the float16's exponent, so the sum's are the float16.
    """
    words = addends.view(np.uint32)
    np.abs(values, out=magnitudes)
    magnitudes.clip(np.float32(0), np.float32(1 << 16), out=magnitudes)
    np.right_shift(magnitudes.view(np.uint32), 23, out=words)
    words.clip(np.uint32(_LEAST_EXPONENT), np.uint32(255), out=words)
    words *= np.uint32((1 << 23) + (1 << 10))
    words += np.uint32((13 << 23) - (_LEAST_EXPONENT << 10))
    magnitudes += addends
    np.right_shift(values.view(np.uint32), 16, out=words)
    words &= np.uint32(0x8000)
    words |= magnitudes.view(np.uint32)
    np.copyto(bits, words, casting="unsafe")
