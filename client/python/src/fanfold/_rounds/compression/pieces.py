"""The work on a shard's tensors, cut into pieces that fall due as its bytes move."""

import collections
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fanfold._memory.arrays import Array
from fanfold._rounds.compression.codec import Codec


@dataclass(frozen=True, slots=True)
class PieceWork:
    """What is done to each piece of one tensor."""

    wire: Array  # The tensor's bytes, as they travel.
    piece_bytes: int  # It divides a stripe.
    piece_elements: int
    run: Callable[[Array, slice], None]  # Takes a piece's bytes, and its place in the flat tensor.


def piece_work(codec: Codec, encoded: Array, run: Callable[[Array, slice], None]) -> PieceWork:
    return PieceWork(encoded, codec.piece_bytes, codec.piece_elements, run)


class PieceQueue:
    """The pieces of one shard's upload or download, in order. It is not thread-safe."""

    def __init__(self, tensors: Iterable[tuple[Sequence[Array], PieceWork | None]]) -> None:
        """Takes each tensor's stripes in the shard, which are views of its work's `wire`."""
        # Each piece's first byte and end in the shard, its work, and its first byte in its tensor.
        self._pieces: collections.deque[tuple[int, int, PieceWork, int]] = collections.deque()
        position = 0
        for stripes, work in tensors:
            for stripe in stripes:
                if work:
                    offset = stripe.ctypes.data - work.wire.ctypes.data
                    for at in range(0, stripe.size, work.piece_bytes):
                        end = min(at + work.piece_bytes, stripe.size)
                        self._pieces.append((position + at, position + end, work, offset + at))
                position += stripe.size

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def run_begun(self, size: int = sys.maxsize) -> None:
        """Runs the pieces that begin in the shard's first `size` bytes."""
        while self._pieces and self._pieces[0][0] < size:
            self._run_next()

    def run_complete(self, size: int = sys.maxsize) -> None:
        """Runs the pieces that lie wholly in the shard's first `size` bytes."""
        while self._pieces and self._pieces[0][1] <= size:
            self._run_next()

    def clear(self) -> None:
        self._pieces.clear()

    def _run_next(self) -> None:
        _, _, work, offset = self._pieces.popleft()
        first = offset // work.piece_bytes * work.piece_elements
        elements = slice(first, first + work.piece_elements)
        work.run(work.wire[offset : offset + work.piece_bytes], elements)
