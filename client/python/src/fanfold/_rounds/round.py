"""One call of a Job: its tensors, how they travel to each server, and where its results go."""

import abc
import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fanfold._errors import Error
from fanfold._memory.arrays import DTYPES, Array, byte_view
from fanfold._memory.pool import Pool, allocate
from fanfold._memory.shared_memory import SharedMemory
from fanfold._protocol import pb, serialize
from fanfold._rounds.pipe_copier import PipeCopier, PipeCopy
from fanfold._rounds.placement import Placement, place
from fanfold._rounds.promise import Promise
from fanfold._rounds.server_shard import (
    ServerShard,
    ShardTarget,
    encode_shapes,
    encode_shared,
    encode_streamed,
    encode_timeout,
    stripes_of,
)
from fanfold._rounds.tensors import Tensors, to_dense

_ALL_REDUCE = pb.Contribution.KIND_ALL_REDUCE
_ALL_GATHER = pb.Contribution.KIND_ALL_GATHER
_BROADCAST = pb.Contribution.KIND_BROADCAST
_STEP = pb.Contribution.KIND_STEP


@dataclass(slots=True)
class RoundRequest:
    """What the caller asked for."""

    fields: Any  # A Contribution, without tag, tensors or timeout.
    tensors: Tensors
    # Makes the call's return value from the results by name and the job's step.
    to_value: Callable[[dict[str, Array], int], Any]


class Round(abc.ABC):
    """A round from its call until its promise is kept. Its JobMember serializes all use of it."""

    id = 0
    deadline = 0.0
    pipe_copy: PipeCopy | None = None  # Set if the tensors travel through the pipe.

    def __init__(self, request: RoundRequest, promise: Promise, buffers: Pool) -> None:
        self._request: RoundRequest | None = request
        self._promise = promise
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

    def complete(self, error: Error | None) -> None:
        """Keeps the promise, which runs the callbacks of a future. No lock may be held."""
        request, self._request = self._request, None
        assert request is not None
        if error:
            self._abandon()
            self._promise.set_exception(Error(error.code, error.message))
            return
        try:
            value = request.to_value(self._take_results(request.tensors), self._step)
        except Exception as failure:
            self._promise.set_exception(failure.with_traceback(None))
        else:
            del request  # The tensors are let go before the caller wakes and asks for more memory.
            self._promise.set_result(value)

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
    timeout_field: bytes  # The timeout, as part of a serialized Contribution.
    targets: Sequence[ShardTarget]  # By server.
    copier: PipeCopier | None  # None unless the server offers the pipe.


class StrictRound(Round):
    """A round that is sent only once, so the caller's thread makes its shards, with no lock."""

    def __init__(
        self,
        request: RoundRequest,
        promise: Promise,
        buffers: Pool,
        context: StrictRoundContext,
    ) -> None:
        super().__init__(request, promise, buffers)
        fields, tensors = request.fields, request.tensors
        targets, copier = context.targets, context.copier
        self._contributors = context.ranks
        header = fields.SerializeToString() + context.timeout_field
        shared = None
        for target in targets:
            if target.shared and not target.shared.closed:
                shared = target.shared
                break
        kind = fields.kind
        sends = kind != _BROADCAST or fields.root == context.rank
        leading = (len(context.ranks),) if kind == _ALL_GATHER else ()

        if not (copier and shared and kind == _ALL_REDUCE and _suits_pipe(tensors, copier, shared)):
            copier = None
        # A result with no out= can stay in the staging, which saves the pipe's second copy. Such a
        # round takes the pipe only if there is no room to stage it.
        if copier and len(tensors.destinations) == len(tensors.arrays) and copier.open():
            shared = None
        self._placement = place(tensors, sends, leading, shared, buffers)
        if copier and not self._placement.is_shared and copier.open():
            self._shards = [self._piped_shard(header + copier.contribution_field)]
            return

        if not sends:
            header += encode_shapes(tensors.arrays)
        self._shards = []
        for server, target in enumerate(targets):
            shard = self._shared_shard(header, target) if self._placement.is_shared else None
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

    def _piped_shard(self, header: bytes) -> ServerShard:
        sources, results = self._placement.sources, self._placement.results
        self.pipe_copy = PipeCopy([(byte_view(sources[n]), byte_view(results[n])) for n in sources])
        fields = header + encode_shapes(sources)
        return ServerShard(fields, collections.deque(), collections.deque())

    def _shared_shard(self, header: bytes, target: ShardTarget) -> ServerShard | None:
        """A shard that the server reads and writes in place, if it can reach the memory."""
        placement = self._placement
        if target.shared is None or target.shared.closed:
            return None
        ranges = encode_shared(placement.sources, placement.results, target.shared)
        if ranges is None:
            return None
        return ServerShard(header + ranges, collections.deque(), collections.deque())

    def _streamed_shard(
        self, header: bytes, target: ShardTarget, server: int, count: int, leading: tuple[int, ...]
    ) -> ServerShard:
        """A shard of the stripes that belong to one of `count` servers."""
        sources, results = self._placement.sources, self._placement.results
        stripes = stripes_of(sources.values(), server, count)
        tensors, upload = encode_streamed(sources, stripes, target.max_inline_bytes)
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


def _suits_pipe(tensors: Tensors, copier: PipeCopier, shared: SharedMemory) -> bool:
    """Whether the tensors are large and in ordinary memory. Shared ones are used in place."""
    arrays = tensors.arrays.values()
    if not copier.is_worthwhile([array.nbytes for array in arrays]):
        return False
    return not any(map(shared.locate, [*arrays, *tensors.destinations.values()]))


class ElasticRound(Round):
    """A round that is sent again on each new stream.

    So its results go to new arrays, and only at the end to any `out`, which may be its input.
    """

    def __init__(self, request: RoundRequest, promise: Promise, buffers: Pool) -> None:
        super().__init__(request, promise, buffers)
        self._header: bytes = request.fields.SerializeToString()
        self._has_contributors = request.fields.kind in (_ALL_REDUCE, _STEP)
        self._sources = {name: to_dense(array) for name, array in request.tensors.arrays.items()}
        self._results: dict[str, Array] = {}

    def shards(
        self, targets: Sequence[ShardTarget], timeout: float, weights_epoch: int
    ) -> list[ServerShard]:
        stripes = stripes_of(self._sources.values())
        inline_bytes = targets[0].max_inline_bytes
        tensors, upload = encode_streamed(self._sources, stripes, inline_bytes)
        header = self._header + encode_timeout(timeout)
        if weights_epoch:
            header += serialize(pb.Contribution, weights_epoch=weights_epoch)
        return [ServerShard(header + tensors, upload, collections.deque(), self._make_download)]

    def _make_download(self, result: Any) -> list[Array]:
        self._results = {
            tensor.name: allocate(tuple(tensor.shape), DTYPES[tensor.dtype], self._buffers)
            for tensor in result.tensors
        }
        return [byte_view(array) for array in self._results.values()]

    def on_shard_done(self, shard: ServerShard) -> Sequence[int] | None:
        self._step = shard.result.step
        return tuple(shard.result.contributors) if self._has_contributors else None

    def _take_results(self, tensors: Tensors) -> dict[str, Array]:
        results, self._results, self._sources = self._results, {}, {}
        return results

    def _abandon(self) -> None:
        self._results, self._sources = {}, {}
