"""The formats of compression.proto, bit for bit.

A codec works on one piece of a flat tensor at a time: some whole pages, or all that is left at the
tensor's end. No NumPy call then takes long, and each finds its operands in the cache.
"""

import abc
from collections.abc import Iterator
from typing import Any

import numpy as np

from fanfold._memory.arrays import DTYPE_NAMES, Array
from fanfold._protocol import pb
from fanfold._rounds.compression.floats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    MAX_PIECE_ELEMENTS,
    Scratch,
    from_float32,
    to_float32,
)

_FEWEST_ELEMENTS = 1024
_PAGE_BYTES = 16384

# A remainder is padded with zeros to a multiple of this, which is whole blocks in every format.
REMAINDER_MULTIPLE = 256

# The bits of some float32 values.
_MAGNITUDE = np.uint32(0x7FFFFFFF)
_HIGHEST_PEAK = 0x7F7FFFFE
_INFINITY = 0x7F800000
_NAN = 0x7FC00000

_SMALLEST_NORMAL = np.finfo(np.float32).tiny

# The codes of half an int4 block, or all its packed bytes, as one item that NumPy copies whole.
_HALF_BLOCK = np.dtype("V32")

_scratch = Scratch()

# A piece's remainder, and the array for its next one. They may be the same.
Feedback = tuple[Array, Array]


class Codec(abc.ABC):
    """One format. Any number of threads may use it at once."""

    def __init__(self, name: str, page_elements: int, dtypes: set[str]) -> None:
        self.name = name
        self.number: int = _compression_numbers[f"COMPRESSION_{name.upper()}"].number
        self._page_elements = page_elements
        self._dtypes = dtypes
        # A power of two, so that no stripe cuts a piece.
        pages = 1 << (MAX_PIECE_ELEMENTS // page_elements).bit_length() - 1
        self.piece_elements = pages * page_elements
        self.piece_bytes = pages * _PAGE_BYTES

    def applies_to(self, array: Array) -> bool:
        """Whether the array travels encoded, unless it is named in a step's `average`."""
        return array.size >= _FEWEST_ELEMENTS and DTYPE_NAMES[array.dtype] in self._dtypes

    @abc.abstractmethod
    def encoded_bytes(self, elements: int) -> int:
        """The encoded size of a tensor, or of a piece."""

    def encode(self, values: Array, encoded: Array, feedback: Feedback | None = None) -> None:
        with np.errstate(all="ignore"):
            self._encode(values, encoded, feedback)

    def decode(self, encoded: Array, values: Array) -> None:
        """Writes the encoded values, rounded to the dtype of `values`."""
        with np.errstate(all="ignore"):
            wide, first, second, _ = _scratch.arrays(values.size)
            self._decode(encoded, values if values.dtype == FLOAT32 else wide)
            if values.dtype != FLOAT32:
                from_float32(wide, values, (first, second))

    def add_differences(self, encoded: Array, weights: Array, sums: Array) -> None:
        """Writes the weights plus a step's encoded differences to `sums`."""
        with np.errstate(all="ignore"):
            differences, first, second, _ = _scratch.arrays(weights.size)
            self._decode(encoded, differences)
            if weights.itemsize >= FLOAT32.itemsize:
                np.add(weights, differences, out=sums)
            else:
                differences += to_float32(weights, first)
                from_float32(differences, sums, (first, second))

    @abc.abstractmethod
    def _encode(self, values: Array, encoded: Array, feedback: Feedback | None) -> None: ...

    @abc.abstractmethod
    def _decode(self, encoded: Array, values: Array) -> None:
        """Writes float32 `values`, which may be the first row of the scratch."""


class _Quantized(Codec):
    """Blocks of integer codes, with a scale for each block."""

    def __init__(self, name: str, block_elements: int, code_bits: int) -> None:
        self._block_elements = block_elements
        self._block_bytes = 4 + block_elements * code_bits // 8  # With its scale.
        self._largest_code = np.float32((1 << code_bits - 1) - 1)
        self._block_starts = np.arange(0, MAX_PIECE_ELEMENTS, block_elements)
        page_elements = (_PAGE_BYTES - 4) // self._block_bytes * block_elements
        super().__init__(name, page_elements, {"float16", "bfloat16", "float32", "float64"})

    def encoded_bytes(self, elements: int) -> int:
        pages, rest = divmod(elements, self._page_elements)
        blocks = -(-rest // self._block_elements)
        return pages * _PAGE_BYTES + (4 + blocks * self._block_bytes if blocks else 0)

    def _encode(self, values: Array, encoded: Array, feedback: Feedback | None) -> None:
        for elements, scales, zeros, packed in self._runs(encoded):
            padded, codes, quanta, spare = _scratch.arrays(elements.stop - elements.start)
            given = values[elements]
            x = to_float32(given, padded[: given.size])
            if x.size < padded.size:
                padded[: x.size], padded[x.size :] = x, 0
                x = padded
            scale, not_finite = self._scales(x, spare)
            scales[...], zeros[...] = scale.reshape(scales.shape), 0
            np.copyto(self._blocks(quanta), scale[:, None])

            if feedback:
                remainder = feedback[0][elements]
                # Negating twice clamps with one array of bounds.
                np.minimum(remainder, quanta, out=codes)
                np.negative(codes, out=codes)
                np.minimum(codes, quanta, out=codes)
                np.subtract(x, codes, out=codes)
                codes /= quanta
                codes.clip(-self._largest_code, self._largest_code, out=codes)
            else:
                np.divide(x, quanta, out=codes)
            np.rint(codes, out=codes)
            if not scale.min() > 0:
                self._blocks(codes)[~(scale > 0)] = 0
            self._pack(codes, packed, spare)

            if feedback:
                codes *= quanta
                errors = np.subtract(x, codes, out=codes)
                if not_finite is not None:
                    self._blocks(errors)[not_finite] = 0
                np.add(remainder, errors, out=feedback[1][elements])

    def _decode(self, encoded: Array, values: Array) -> None:
        for elements, scales, _, packed in self._runs(encoded):
            _, _, padded, spare = _scratch.arrays(elements.stop - elements.start)
            wanted = values[elements]
            whole = wanted if wanted.size == padded.size else padded
            shape = (*scales.shape, self._block_elements)
            codes = self._unpack(packed, spare).reshape(shape)
            np.multiply(codes, scales[..., None], out=whole.reshape(shape))
            if whole is padded:
                wanted[:] = padded[: wanted.size]

    def _runs(self, encoded: Array) -> Iterator[tuple[slice, Array, Array, Array]]:
        """A piece's full pages, and then its short one.

        Each run is its elements, with the last block's padding, and then views of its scales, its
        bytes of zero and its packed codes, with a row for each page.
        """
        full, rest = divmod(encoded.size, _PAGE_BYTES)
        for first, pages, size in (0, full, _PAGE_BYTES), (full, 1, rest):
            if pages and size:
                table = encoded[first * _PAGE_BYTES :][: pages * size].reshape(pages, size)
                blocks = size // self._block_bytes
                start, end = first * self._page_elements, 4 * blocks
                elements = slice(start, start + pages * blocks * self._block_elements)
                scales = table[:, :end].view(FLOAT32)
                yield elements, scales, table[:, end : end + 4], table[:, end + 4 :]

    def _blocks(self, flat: Array) -> Array:
        return flat.reshape(-1, self._block_elements)

    def _scales(self, x: Array, spare: Array) -> tuple[Array, Array | None]:
        """Each block's scale, and a mask of the blocks that are not finite if there are any."""
        # The bits of magnitudes order as the floats do, with NaN highest, and compare faster.
        magnitudes = np.bitwise_and(x.view(np.uint32), _MAGNITUDE, out=spare.view(np.uint32))
        starts = self._block_starts[: x.size // self._block_elements]
        peaks = np.maximum.reduceat(magnitudes, starts)
        not_finite = None
        if peaks.max() > _HIGHEST_PEAK:
            not_finite = peaks >= _INFINITY
            peaks[peaks > _HIGHEST_PEAK] = _HIGHEST_PEAK
        scale = peaks.view(FLOAT32) / self._largest_code
        scale[scale < _SMALLEST_NORMAL] = 0
        if not_finite is not None:
            scale.view(np.uint32)[not_finite] = _NAN
        return scale, not_finite

    @abc.abstractmethod
    def _pack(self, codes: Array, packed: Array, spare: Array) -> None:
        """Stores codes that are given as float32. `spare` is scratch of the same size."""

    @abc.abstractmethod
    def _unpack(self, packed: Array, spare: Array) -> Array:
        """The codes as int8, which may lie in `spare`."""


class _Int8(_Quantized):
    def __init__(self) -> None:
        super().__init__("int8", block_elements=256, code_bits=8)

    def _pack(self, codes: Array, packed: Array, spare: Array) -> None:
        np.copyto(packed.view(np.int8), codes.reshape(packed.shape), casting="unsafe")

    def _unpack(self, packed: Array, spare: Array) -> Array:
        return packed.view(np.int8)


class _Int4(_Quantized):
    """NumPy is slow on rows of 32 bytes, so the arithmetic runs over flat arrays."""

    def __init__(self) -> None:
        super().__init__("int4", block_elements=64, code_bits=4)

    def _pack(self, codes: Array, packed: Array, spare: Array) -> None:
        low, high, _, _ = spare.view(np.uint8).reshape(4, -1)
        np.copyto(low.view(np.int8), codes, casting="unsafe")
        np.multiply(low[32:], 16, out=high[:-32])
        low &= 15
        low |= high
        packed.view(_HALF_BLOCK)[...] = low.view(_HALF_BLOCK)[::2].reshape(len(packed), -1)

    def _unpack(self, packed: Array, spare: Array) -> Array:
        codes, low, _, _ = spare.view(np.uint8).reshape(4, -1)
        low = np.multiply(packed, 16, out=low[: packed.size].reshape(packed.shape))
        halves = codes.view(_HALF_BLOCK).reshape(len(packed), -1, 2)
        halves[..., 0], halves[..., 1] = low.view(_HALF_BLOCK), packed.view(_HALF_BLOCK)
        signed: Array = codes.view(np.int8)
        signed >>= 4
        return signed


class _Narrowed(Codec):
    """An array of a 16-bit float."""

    def __init__(
        self, dtype: np.dtype[Any], relative: float, least: float, overflow: float
    ) -> None:
        """A quantum is `relative` to its value, but at `least` that. `overflow` rounds to inf."""
        self._dtype, self._overflow = dtype, np.float32(overflow)
        self._relative_quantum, self._least_quantum = np.float32(relative), np.float32(least)
        super().__init__(DTYPE_NAMES[dtype], _PAGE_BYTES // 2, {"float32", "float64"})

    def encoded_bytes(self, elements: int) -> int:
        return 2 * elements

    def _encode(self, values: Array, encoded: Array, feedback: Feedback | None) -> None:
        wide, fed, first, second = _scratch.arrays(values.size)
        x, narrow = to_float32(values, wide), encoded.view(self._dtype)
        if not feedback:
            from_float32(x, narrow, (first, second))
            return
        remainder = feedback[0][: x.size]
        quanta = np.abs(x, out=first)
        quanta *= self._relative_quantum
        if self._least_quantum:
            quanta.clip(self._least_quantum, np.float32(np.inf), out=quanta)
        np.minimum(remainder, quanta, out=fed)
        np.maximum(fed, np.negative(quanta, out=quanta), out=fed)
        unfed = fed == 0
        fed += x
        unfed |= np.abs(fed, out=first) >= self._overflow
        np.copyto(fed, x, where=unfed)
        from_float32(fed, narrow, (first, second))

        errors = np.subtract(x, to_float32(narrow, fed), out=fed)
        if not (finite := np.isfinite(errors)).all():
            errors[~finite] = 0
        np.add(remainder, errors, out=feedback[1][: x.size])

    def _decode(self, encoded: Array, values: Array) -> None:
        to_float32(encoded.view(self._dtype), values)


_compression_numbers = pb.Tensor.DESCRIPTOR.fields_by_name["compression"].enum_type.values_by_name

CODECS: dict[str, Codec] = {
    codec.name: codec
    for codec in (
        _Int8(),
        _Int4(),
        _Narrowed(BFLOAT16, 2**-7, 0, 2**128 - 2**119),
        _Narrowed(FLOAT16, 2**-10, 2**-24, 65520),
    )
}
CODECS_BY_NUMBER = {codec.number: codec for codec in CODECS.values()}
