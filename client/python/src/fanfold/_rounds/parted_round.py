"""Strict rounds in which ranks give and receive different parts, and probes."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from fanfold._memory.arrays import Array, byte_view
from fanfold._memory.shared_memory import SMALLEST_STAGED, SharedMemory, align
from fanfold._protocol import pb, serialize
from fanfold._rounds.parts import Part
from fanfold._rounds.pipe_copier import PipeCopy
from fanfold._rounds.placement import Placement
from fanfold._rounds.round import RoundRequest, StrictRound, StrictRoundContext
from fanfold._rounds.server_shard import (
    ServerShard,
    ShardTarget,
    encode_expected,
    encode_shapes,
    encode_streamed,
    stripes_of,
)
from fanfold._rounds.tensors import Tensors, safe_from_results, to_dense

_PROBE = serialize(pb.Contribution, probe=True)


class ProbeRound(StrictRound):
    """Asks the first server what a round's result will be. That round then takes its place."""

    def _make_shards(
        self, request: RoundRequest, header: bytes, context: StrictRoundContext
    ) -> None:
        assert request.probe is not None
        self._placement = Placement({}, {})
        shapes = b"".join(map(encode_shapes, request.probe.given))
        fields = header + _PROBE + shapes + serialize(pb.Contribution, ties=request.probe.ties)
        self._shards = [
            ServerShard(fields, collections.deque(), collections.deque(), is_probe=True)
        ]

    def next_request(self, answer: Any) -> RoundRequest:
        assert self._request is not None
        assert self._request.probe is not None
        return self._request.probe.then(answer)


class PartedRound(StrictRound):
    """A round whose request has `parts`, with the memory for its results."""

    def _make_shards(
        self, request: RoundRequest, header: bytes, context: StrictRoundContext
    ) -> None:
        assert request.parts is not None
        results = request.parts.received
        sources = _safe_parts(request.parts.given, results)
        self._placement = Placement({}, {})
        self._copies_out: list[tuple[Array, Array]] = []  # From the staging to the results.
        header += b"".join(map(encode_expected, results.values()))

        if shared := context.shared_memory():
            given, received = _arrays(sources), _arrays(results)
            copier = context.copier
            suits = copier and any(copier.suits(arrays, shared) for arrays in (given, received))
            if copier and suits and copier.open(for_results=True):
                self.pipe_copy = PipeCopy(
                    list(map(byte_view, given)), list(map(byte_view, received))
                )
                fields = (
                    header + copier.two_pipes_field + b"".join(map(encode_shapes, sources.values()))
                )
                self._shards = [ServerShard(fields, collections.deque(), collections.deque())]
                return
            if sum(array.nbytes for array in given + received) >= SMALLEST_STAGED:
                sources, results = self._stage(sources, results, shared)

        count = len(context.targets)
        for server, target in enumerate(context.targets):
            shard = self._shared_shard(header, target, _named(sources), _named(results))
            self._shards.append(
                shard or _streamed_shard(header, target, sources, results, server, count)
            )

    def _stage(
        self, sources: dict[int, Part], results: dict[int, Part], shared: SharedMemory
    ) -> tuple[dict[int, Part], dict[int, Part]]:
        """Gives the arrays that are not in shared memory a place there, if there is room."""
        arrays = _arrays(sources) + _arrays(results)
        unshared = {id(a): a for a in arrays if a.size and shared.locate(a) is None}
        size = sum(align(array.nbytes) for array in unshared.values())
        space = shared.borrow(size) if size else None
        if size and space is None:
            return sources, results
        self._placement = Placement({}, {}, True, space.memory if space else None, shared.pool)
        places, offset = {}, 0
        for key, array in unshared.items():
            places[key] = np.ndarray(array.shape, array.dtype, self._placement.staging, offset)
            offset += align(array.nbytes)
        for array in _arrays(sources):
            if id(array) in places:
                np.copyto(places[id(array)], array)
        self._copies_out = [(a, places[id(a)]) for a in _arrays(results) if id(a) in places]

        def staged(parts: dict[int, Part]) -> dict[int, Part]:
            return {
                number: {name: places.get(id(array), array) for name, array in part.items()}
                for number, part in parts.items()
            }

        return staged(sources), staged(results)

    def _take_results(self, tensors: Tensors) -> dict[str, Array]:
        while self._copies_out:
            np.copyto(*self._copies_out.pop())
        del self._placement
        return {}

    def _abandon(self) -> None:
        self._copies_out.clear()
        super()._abandon()


def _named(parts: Mapping[int, Part]) -> list[tuple[str, Array]]:
    return [entry for part in parts.values() for entry in part.items()]


def _arrays(parts: Mapping[int, Part]) -> list[Array]:
    return [array for part in parts.values() for array in part.values()]


def _safe_parts(given: Mapping[int, Part], results: Mapping[int, Part]) -> dict[int, Part]:
    """The given parts, dense and safe from being overwritten by the results."""

    def flat(parts: Mapping[int, Part]) -> dict[tuple[int, str], Array]:
        return {(number, name): a for number, part in parts.items() for name, a in part.items()}

    safe = safe_from_results(flat(given), flat(results))
    return {n: {name: to_dense(safe[n, name]) for name in part} for n, part in given.items()}


def _streamed_shard(
    header: bytes,
    target: ShardTarget,
    sources: Mapping[int, Part],
    results: Mapping[int, Part],
    server: int,
    count: int,
) -> ServerShard:
    def stripes(parts: Mapping[int, Part]) -> list[list[Array]]:
        return [
            own
            for number, part in parts.items()
            for own in stripes_of(part.values(), (server - number) % count, count)
        ]

    tensors, upload = encode_streamed(_named(sources), stripes(sources), target.max_inline_bytes)
    download = collections.deque([span for own in stripes(results) for span in own])
    return ServerShard(header + tensors, upload, download)
