"""Decodes one round's result as its bytes arrive."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np

from fanfold._errors import Error
from fanfold._memory.arrays import DTYPES, Array, byte_view
from fanfold._memory.pool import Pool, allocate
from fanfold._protocol import STRIPE_BYTES, tied_names
from fanfold._rounds.compression.codec import CODECS_BY_NUMBER, Codec
from fanfold._rounds.compression.pieces import PieceQueue, PieceWork, piece_work


@dataclass(frozen=True, slots=True)
class HeldWeights:
    """A worker's private copy of the job's weights, which never changes. Version 0 is no copy."""

    version: int = 0
    arrays: dict[str, Array] = field(default_factory=dict)


def decoding(codec: Codec, encoded: Array, result: Array) -> PieceWork:
    """The work that decodes an all-reduce's tensor into the dense `result`."""
    values = result.reshape(-1)
    return piece_work(codec, encoded, lambda piece, at: codec.decode(piece, values[at]))


class ElasticDecoder:
    """Takes one attempt's result of an elastic round, whose tensors are not known in advance."""

    def __init__(
        self, buffers: Pool, held: HeldWeights | None, destinations: Mapping[str, Array]
    ) -> None:
        """With `held`, the result is weights: encoded tensors are differences to add to those.

        A tensor goes straight to the destination of its name, if there is one that fits.
        """
        self.results: dict[str, Array] = {}
        self.ties: dict[str, str] = {}  # The tensors that `results` lacks, with their equals.
        self.next_held: HeldWeights | None = None  # With `held`, a copy of the result.
        self._buffers = buffers
        self._held = held
        self._destinations = destinations
        self._queue = PieceQueue(())

    def make_download(self, result: Any) -> Iterable[Array]:
        """The memory for the bytes of a RoundResult."""
        if self._held and result.tensors:
            self.next_held = HeldWeights(result.weights_version)
        self.ties = tied_names([tensor.name for tensor in result.tensors], result)
        tensors = [self._receive(t) for t in result.tensors if t.name not in self.ties]
        if self.next_held:
            held = self.next_held.arrays
            held |= {name: held[first] for name, first in self.ties.items()}
        self._queue = PieceQueue([([wire], work) for wire, work in tensors])
        return [wire for wire, _ in tensors]

    def decode_through(self, size: int) -> None:
        self._queue.run_complete(size)

    def _receive(self, tensor: Any) -> tuple[Array, PieceWork | None]:
        """Where a tensor's bytes go, and what is then done to them."""
        shape, dtype = tuple(tensor.shape), DTYPES[tensor.dtype]
        result = self._destinations.get(tensor.name)
        if result is None or (result.shape, result.dtype) != (shape, dtype):
            result = allocate(shape, dtype, self._buffers)
        self.results[tensor.name] = result
        copy = None
        if self.next_held:
            copy = self.next_held.arrays[tensor.name] = np.empty(shape, dtype)
        if not tensor.compression:
            wire = byte_view(result)
            return wire, None if copy is None else _copying(wire, byte_view(copy))
        codec = CODECS_BY_NUMBER[tensor.compression]
        wire = allocate((codec.encoded_bytes(result.size),), DTYPES["uint8"], self._buffers)
        if self._held is None or copy is None:
            return wire, decoding(codec, wire, result)
        old = self._held.arrays.get(tensor.name)
        if old is None or (old.shape, old.dtype) != (shape, dtype):
            message = f"the server sent differences for {tensor.name!r}, which this worker lacks"
            raise Error(grpc.StatusCode.INTERNAL, message)
        return wire, _adding(codec, wire, old.reshape(-1), copy.reshape(-1), result.reshape(-1))


def _copying(wire: Array, copy: Array) -> PieceWork:
    return PieceWork(wire, STRIPE_BYTES, STRIPE_BYTES, lambda piece, at: np.copyto(copy[at], piece))


def _adding(codec: Codec, encoded: Array, old: Array, copy: Array, result: Array) -> PieceWork:
    def add(piece: Array, at: slice) -> None:
        codec.add_differences(piece, old[at], copy[at])
        result[at] = copy[at]

    return piece_work(codec, encoded, add)
