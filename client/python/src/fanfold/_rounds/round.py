"""One call of a Job: its tensors, how they travel to each server, and where its results go."""

import abc
import collections
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fanfold._errors import Error
from fanfold._memory.arrays import Array, byte_view
from fanfold._memory.pool import Pool
from fanfold._memory.shared_memory import SharedMemory
from fanfold._protocol import pb
from fanfold._rounds.compression.encoder import Encoding
from fanfold._rounds.parts import Part, Parts
from fanfold._rounds.pipe_copier import PipeCopier, PipeCopy
from fanfold._rounds.placement import Placement, place
from fanfold._rounds.promise import Promise
from fanfold._rounds.server_shard import (
    Named,
    ServerShard,
    ShardTarget,
    encode_shapes,
    encode_shared,
    encode_streamed,
    encode_timeout,
    stripes_of,
)
from fanfold._rounds.tensors import Tensors, safe_from_results

_ALL_REDUCE = pb.Contribution.KIND_ALL_REDUCE
_ALL_GATHER = pb.Contribution.KIND_ALL_GATHER
_BROADCAST = pb.Contribution.KIND_BROADCAST

POINT_TO_POINT = (pb.Contribution.KIND_SEND, pb.Contribution.KIND_RECV)


_KIND_FEATURES = {
    number: name.removeprefix("KIND_").lower()
    for name, number in pb.Contribution.Kind.items()
    if number >= pb.Contribution.KIND_REDUCE
}


def needed_features(fields: Any) -> list[str]:
    """The entries of JoinResponse.features that a Contribution needs."""
    features = ["average"] if fields.average else []
    if fields.compression:
        features.append("compression")
    if fields.fragment or fields.needs_same_model:
        features.append("fragments")
    if fields.HasField("clip_norm"):
        features.append("clip_norm")
    if fields.merge:
        features.append("median")
    if feature := _KIND_FEATURES.get(fields.kind):
        features.append(feature)
    if (op := fields.op.lower()) in ("product", "and", "or", "xor"):
        features.append(op)
    return features


@dataclass(slots=True)
class Probe:
    """The question that a round must ask first. Contribution.probe in rounds.proto describes it."""

    given: Sequence[Part]  # In the order of their numbers.
    ties: Sequence[int]
    then: Callable[[Any], "RoundRequest"]  # Makes the round's own request from the RoundResult.


@dataclass(slots=True)
class RoundRequest:
    """What the caller asked for."""

    fields: Any  # A Contribution, without tag, tensors or timeout.
    tensors: Tensors
    # Makes the call's return value from the results by name and the job's step.
    to_value: Callable[[dict[str, Array], int], Any]
    encoding: Encoding | None = None
    parts: Parts | None = None  # If set, it takes the place of `tensors`.
    probe: Probe | None = None  # If set, only `fields` counts besides.
    # Elastic: the tensors that are not uploaded, each with the earlier one that has its elements.
    tied: dict[str, str] = field(default_factory=dict)
    # Elastic: called before the call returns, with its lateness in seconds, if it was not counted.
    on_missed: Callable[[float], None] | None = None


class Round(abc.ABC):
    """A round from its call until its promise is kept. Its JobMember serializes all use of it."""

    id = 0
    deadline = 0.0
    caller_waits = False
    pipe_copy: PipeCopy | None = None  # Set if the tensors travel through the pipe.

    def __init__(self, request: RoundRequest, promise: Promise, buffers: Pool) -> None:
        self._request: RoundRequest | None = request
        self.promise = promise
        self.point_to_point = request.fields.kind in POINT_TO_POINT
        self._buffers = buffers
        self._step = 0

    @abc.abstractmethod
    def shards(
        self, targets: Sequence[ShardTarget], timeout: float, weights_epoch: int
    ) -> list[ServerShard]:
        """One shard for each server. `timeout` is what is left until the round's deadline."""

    @abc.abstractmethod
    def on_shard_done(self, shard: ServerShard) -> Sequence[int] | None:
        """Takes a successful shard. Returns the round's contributors, if its kind has any."""

    def on_missed(self, lateness: float) -> None:
        if self._request and self._request.on_missed:
            self._request.on_missed(lateness)

    def complete(self, error: Error | None) -> None:
        """Keeps the promise, which runs the callbacks of a future. No lock may be held."""
        request, self._request = self._request, None
        assert request is not None
        if error:
            self._abandon()
            self.promise.set_exception(Error(error.code, error.message))
            return
        try:
            value = request.to_value(self._take_results(request.tensors), self._step)
        except Exception as failure:
            self.promise.set_exception(failure.with_traceback(None))
        else:
            del request  # The tensors are let go before the caller wakes and asks for more memory.
            self.promise.set_result(value)

    @abc.abstractmethod
    def _take_results(self, tensors: Tensors) -> dict[str, Array]:
        """The results by name. The round keeps no memory afterwards."""

    @abc.abstractmethod
    def _abandon(self) -> None:
        """Lets go of the memory of a round that has failed."""


@dataclass(frozen=True, slots=True)
class StrictRoundContext:
    """What every round needs to know of a worker that a strict job has admitted."""

    rank: int
    ranks: range  # Those of the whole job.
    targets: Sequence[ShardTarget]  # By server.
    copier: PipeCopier | None  # None unless the server offers the pipe.

    def shared_memory(self) -> SharedMemory | None:
        """That of the first server that has any."""
        for target in self.targets:
            if target.shared and not target.shared.closed:
                return target.shared
        return None


class StrictRound(Round):
    """A round that is sent only once, so the caller's thread makes its shards, with no lock."""

    def __init__(
        self,
        request: RoundRequest,
        promise: Promise,
        buffers: Pool,
        context: StrictRoundContext,
        timeout: float,
    ) -> None:
        super().__init__(request, promise, buffers)
        self._contributors = None if self.point_to_point else context.ranks
        header = request.fields.SerializeToString() + encode_timeout(timeout)
        self._shards: list[ServerShard] = []
        self._make_shards(request, header, context)

    def _make_shards(
        self, request: RoundRequest, header: bytes, context: StrictRoundContext
    ) -> None:
        fields, tensors, buffers = request.fields, request.tensors, self._buffers
        targets, copier, shared = context.targets, context.copier, context.shared_memory()
        kind = fields.kind
        sends = kind != _BROADCAST or fields.root == context.rank
        leading = (len(context.ranks),) if kind == _ALL_GATHER else ()

        if not (copier and shared and _suits_pipe(tensors, leading, copier, shared)):
            copier = None
        two_pipes = kind != _ALL_REDUCE
        # A result with no out= can stay in the staging, which saves the pipe's second copy. Such a
        # round takes the pipe only if there is no room to stage it.
        if copier and len(tensors.destinations) == len(tensors.arrays) and copier.open(two_pipes):
            shared = None
        sources = safe_from_results(tensors.arrays, tensors.destinations) if sends else {}
        self._placement = place(tensors, sources, leading, shared, buffers)
        if copier and not self._placement.is_shared and copier.open(two_pipes):
            pipes = copier.two_pipes_field if two_pipes else copier.one_pipe_field
            self._shards = [self._piped_shard(header + pipes, tensors, two_pipes, leading)]
            return

        if not sends:
            header += encode_shapes(tensors.arrays)
        placed = self._placement.sources.items(), self._placement.results.items()
        for server, target in enumerate(targets):
            shard = self._shared_shard(header, target, *placed)
            if shard is None:
                shard = self._streamed_shard(header, target, server, len(targets), leading)
                if kind == _ALL_REDUCE:
                    shard.max_lead_bytes = target.max_lead_bytes
            self._shards.append(shard)

    def shards(
        self, targets: Sequence[ShardTarget], timeout: float, weights_epoch: int
    ) -> list[ServerShard]:
        shards, self._shards = self._shards, []
        return shards

    def on_shard_done(self, shard: ServerShard) -> Sequence[int] | None:
        return self._contributors

    def _piped_shard(
        self, header: bytes, tensors: Tensors, two_pipes: bool, leading: tuple[int, ...]
    ) -> ServerShard:
        sources = [byte_view(array) for array in self._placement.sources.values() if array.size]
        stripes = stripes_of(self._placement.results.values(), 0, 1, *leading)
        destinations = [span for own in stripes for span in own]
        self.pipe_copy = PipeCopy(sources, destinations, in_place=not two_pipes)
        fields = header + encode_shapes(tensors.arrays)
        return ServerShard(fields, collections.deque(), collections.deque())

    def _shared_shard(
        self,
        header: bytes,
        target: ShardTarget,
        sources: Named,
        results: Named,
        originals: dict[str, Array] | None = None,
    ) -> ServerShard | None:
        """A shard that the server reads and writes in place, if it can reach the memory."""
        if not self._placement.is_shared or target.shared is None or target.shared.closed:
            return None
        ranges = encode_shared(sources, results, target.shared, originals)
        if ranges is None:
            return None
        return ServerShard(header + ranges, collections.deque(), collections.deque())

    def _streamed_shard(
        self, header: bytes, target: ShardTarget, server: int, count: int, leading: tuple[int, ...]
    ) -> ServerShard:
        """A shard of the stripes that belong to one of `count` servers."""
        sources, results = self._placement.sources, self._placement.results
        stripes = stripes_of(sources.values(), server, count)
        tensors, upload = encode_streamed(sources.items(), stripes, target.max_inline_bytes)
        stripes = stripes_of(results.values(), server, count, *leading)
        download = collections.deque([span for own in stripes for span in own])
        return ServerShard(header + tensors, upload, download)

    def _take_results(self, tensors: Tensors) -> dict[str, Array]:
        placement: Placement = self._placement
        del self._placement
        return placement.take_results(tensors, self._buffers)

    def _abandon(self) -> None:
        self._placement.abandon()
        del self._placement


def _suits_pipe(
    tensors: Tensors, leading: tuple[int, ...], copier: PipeCopier, shared: SharedMemory
) -> bool:
    """Whether the results are large, and all is in ordinary memory. Shared arrays stay in place."""
    suits = copier.suits(tensors.arrays.values(), shared, math.prod(leading))
    return suits and not any(map(shared.locate, tensors.destinations.values()))
