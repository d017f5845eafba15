"""Encodes one round's tensors as their bytes are about to leave."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fanfold._memory.arrays import Array
from fanfold._rounds.compression.codec import Codec
from fanfold._rounds.compression.pieces import PieceQueue, PieceWork, piece_work
from fanfold._rounds.compression.remainders import ByName, Remainder, Turns


@dataclass(slots=True)
class Encoding:
    """How one call is compressed."""

    codec: Codec
    sizes: dict[str, int]  # The encoded bytes of each tensor that the codec applies to.
    remainder: Remainder | None = None  # None if the call has no error feedback.


class Encoder:
    """Encodes each piece once, however often it is sent. Any thread may use the encoder."""

    def __init__(
        self,
        encoding: Encoding,
        sources: Mapping[str, Array],
        wire: Mapping[str, Array],
        stripes: Sequence[Sequence[Sequence[Array]]],
        in_place: bool,
    ) -> None:
        """Will encode the dense `sources` into `wire`, whose stripes are by server and by tensor.

        A round that is sure to count changes its remainder `in_place`. It first finishes the
        earlier such rounds, so what it is fed does not depend on how far they have been sent.
        Any other round must have the remainder to itself, and leaves `next_remainders` beside it.
        """
        self._codec, self._remainder = encoding.codec, encoding.remainder
        self._turns = self._remainder.turns if self._remainder and in_place else Turns()
        self.next_remainders: ByName = {}
        with self._turns.lock:
            work = [
                self._work(name, source, wire[name], in_place) if name in encoding.sizes else None
                for name, source in sources.items()
            ]
            self._queues = [PieceQueue(zip(own, work, strict=True)) for own in stripes]
            self._turns.waiting.append(self._encode_rest)
            if self._remainder and in_place:
                self._remainder.keep(self.next_remainders)

    def encode_through(self, server: int, size: int = sys.maxsize) -> None:
        """Makes the first `size` bytes of one server's shard ready to send."""
        with self._turns.lock:
            if self._queues[server]:
                while self._turns.waiting[0] != self._encode_rest:
                    self._turns.waiting.popleft()()
                self._queues[server].run_begun(size)

    def close(self) -> None:
        """Once this returns, the sources are not read, even for a later round's turn."""
        with self._turns.lock:
            for queue in self._queues:
                queue.clear()
            self.next_remainders = {}
            with contextlib.suppress(ValueError):  # A later round has finished this one.
                self._turns.waiting.remove(self._encode_rest)

    def _encode_rest(self) -> None:
        for queue in self._queues:
            queue.run_begun()

    def _work(self, name: str, source: Array, encoded: Array, in_place: bool) -> PieceWork:
        codec, values = self._codec, source.reshape(-1)
        if self._remainder is None:
            return piece_work(codec, encoded, lambda piece, at: codec.encode(values[at], piece))
        old = self._remainder.get(name, source)
        new = old if in_place else np.zeros(old.size, old.dtype)
        self.next_remainders[name] = source.shape, new
        return piece_work(
            codec, encoded, lambda piece, at: codec.encode(values[at], piece, (old[at], new[at]))
        )
