"""One call of a Job: its tensors, how they travel to each server, and where its results go."""

import abc
import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fanfold._errors import Error
from fanfold._memory.arrays import DTYPES, Array, byte_view, wire_dtype
from fanfold._memory.pool import Pool, allocate
from fanfold._memory.shared_memory import SharedMemory
from fanfold._protocol import pb, serialize
from fanfold._rounds.compression.decoder import ElasticDecoder, HeldWeights, decoding
from fanfold._rounds.compression.encoder import Encoder, Encoding
from fanfold._rounds.compression.pieces import PieceQueue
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
from fanfold._rounds.tensors import Tensors, safe_from_results, to_dense

_ALL_REDUCE = pb.Contribution.KIND_ALL_REDUCE
_ALL_GATHER = pb.Contribution.KIND_ALL_GATHER
_BROADCAST = pb.Contribution.KIND_BROADCAST
_LATEST = pb.Contribution.KIND_LATEST
_STEP = pb.Contribution.KIND_STEP


@dataclass(slots=True)
class RoundRequest:
    """What the caller asked for."""

    fields: Any  # A Contribution, without tag, tensors or timeout.
    tensors: Tensors
    # Makes the call's return value from the results by name and the job's step.
    to_value: Callable[[dict[str, Array], int], Any]
    encoding: Encoding | None = None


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
    ) -> None:
        super().__init__(request, promise, buffers)
        self._contributors = context.ranks
        header = request.fields.SerializeToString() + context.timeout_field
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

        if not (copier and shared and kind == _ALL_REDUCE and _suits_pipe(tensors, copier, shared)):
            copier = None
        # A result with no out= can stay in the staging, which saves the pipe's second copy. Such a
        # round takes the pipe only if there is no room to stage it.
        if copier and len(tensors.destinations) == len(tensors.arrays) and copier.open():
            shared = None
        sources = safe_from_results(tensors) if sends else {}
        self._placement = place(tensors, sources, leading, shared, buffers)
        if copier and not self._placement.is_shared and copier.open():
            self._shards = [self._piped_shard(header + copier.contribution_field)]
            return

        if not sends:
            header += encode_shapes(tensors.arrays)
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

    def _shared_shard(
        self, header: bytes, target: ShardTarget, originals: dict[str, Array] | None = None
    ) -> ServerShard | None:
        """A shard that the server reads and writes in place, if it can reach the memory."""
        placement = self._placement
        if target.shared is None or target.shared.closed:
            return None
        ranges = encode_shared(placement.sources, placement.results, target.shared, originals)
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


class CompressedStrictRound(StrictRound):
    """An all-reduce whose encoded tensors each have one buffer, for the upload and then the result.

    A streamed shard is encoded and decoded as its bytes move. A shard in shared memory is encoded
    by the caller's thread, and decoded when the round ends.
    """

    def _make_shards(
        self, request: RoundRequest, header: bytes, context: StrictRoundContext
    ) -> None:
        encoding, tensors, count = request.encoding, request.tensors, len(context.targets)
        assert encoding is not None
        sources = {name: to_dense(array) for name, array in safe_from_results(tensors).items()}
        placement = self._placement = self._place(tensors, sources, encoding, context)
        self._decoded = {
            name: tensors.destinations[name]
            if name in tensors.destinations
            else allocate(sources[name].shape, wire_dtype(sources[name]), self._buffers)
            for name in encoding.sizes
        }
        decodings = [
            decoding(encoding.codec, wire, self._decoded[name]) if name in self._decoded else None
            for name, wire in placement.results.items()
        ]
        uploads = [stripes_of(placement.sources.values(), k, count) for k in range(count)]
        downloads = [stripes_of(placement.results.values(), k, count) for k in range(count)]
        self._encoder = Encoder(encoding, sources, placement.sources, uploads, in_place=True)
        self._decoders = [PieceQueue(zip(own, decodings, strict=True)) for own in downloads]

        for server, target in enumerate(context.targets):
            shard = self._shared_shard(header, target, sources) if placement.is_shared else None
            if shard:
                self._encoder.encode_through(server)
            else:
                shard = _encoding_shard(header, sources, uploads, server, target, self._encoder)
                shard.download.extend(span for own in downloads[server] for span in own)
                shard.decode_through = self._decoders[server].run_complete
                shard.max_lead_bytes = target.max_lead_bytes
            self._shards.append(shard)

    def _place(
        self,
        tensors: Tensors,
        sources: dict[str, Array],
        encoding: Encoding,
        context: StrictRoundContext,
    ) -> Placement:
        """Places each encoded tensor as a result of bytes, which is then its own source."""
        sizes = encoding.sizes
        outlines = {name: np.broadcast_to(np.uint8(0), size) for name, size in sizes.items()}
        destinations = {n: array for n, array in tensors.destinations.items() if n not in sizes}
        on_wire = Tensors({}, tensors.arrays | outlines, {}, destinations)
        plain = {name: array for name, array in sources.items() if name not in sizes}
        placement = place(on_wire, plain, (), context.shared_memory(), self._buffers)
        placement.sources = placement.results | placement.sources
        return placement

    def _take_results(self, tensors: Tensors) -> dict[str, Array]:
        for decoder in self._decoders:
            decoder.run_complete()
        decoded = self._close()
        for name in decoded:
            del self._placement.results[name]
        return super()._take_results(tensors) | decoded

    def _abandon(self) -> None:
        self._close()
        super()._abandon()

    def _close(self) -> dict[str, Array]:
        """Lets go of the caller's memory, and returns the decoded tensors."""
        self._encoder.close()
        decoded, self._decoded, self._decoders = self._decoded, {}, []
        return decoded


def _encoding_shard(
    header: bytes,
    sources: dict[str, Array],
    stripes: Sequence[Sequence[Sequence[Array]]],
    server: int,
    target: ShardTarget,
    encoder: Encoder,
) -> ServerShard:
    """A streamed shard of the encoder's bytes, with no download. `stripes` are by server."""
    # A shard that fits in its message is read at once.
    if sum(span.size for own in stripes[server] for span in own) <= target.max_inline_bytes:
        encoder.encode_through(server)
    tensors, upload = encode_streamed(sources, stripes[server], target.max_inline_bytes)
    encode_through = functools.partial(encoder.encode_through, server)
    return ServerShard(header + tensors, upload, collections.deque(), encode_through=encode_through)


@dataclass(slots=True)
class ElasticRoundContext:
    """What the rounds of an elastic worker pass on to each other."""

    held: HeldWeights | None = None  # None until the first compressed step.


class ElasticRound(Round):
    """A round that is sent again on each new stream, with the same bytes.

    So its results go to new arrays, and only at the end to any `out`, which may be its input.
    """

    def __init__(
        self, request: RoundRequest, promise: Promise, buffers: Pool, context: ElasticRoundContext
    ) -> None:
        super().__init__(request, promise, buffers)
        self._header: bytes = request.fields.SerializeToString()
        self._kind: int = request.fields.kind
        self._context = context
        self._sources = {name: to_dense(array) for name, array in request.tensors.arrays.items()}
        self._encoding = request.encoding
        self._stripes: list[list[Array]] | None = None  # Set when the round is first sent.
        self._encoder: Encoder | None = None
        self._decoder: ElasticDecoder | None = None  # That of the latest attempt.

    def shards(
        self, targets: Sequence[ShardTarget], timeout: float, weights_epoch: int
    ) -> list[ServerShard]:
        header = self._header + encode_timeout(timeout)
        if weights_epoch:
            header += serialize(pb.Contribution, weights_epoch=weights_epoch)
        if self._encoding and self._kind == _STEP:
            self._context.held = self._context.held or HeldWeights()
            header += serialize(pb.Contribution, held_version=self._context.held.version)
        shard = self._upload_shard(header, targets[0])
        held = self._context.held if self._kind in (_LATEST, _STEP) else None
        decoder = self._decoder = ElasticDecoder(self._buffers, held)
        shard.make_download, shard.decode_through = decoder.make_download, decoder.decode_through
        return [shard]

    def _upload_shard(self, header: bytes, target: ShardTarget) -> ServerShard:
        if self._stripes is None:
            self._stripes = self._prepare_upload()
        if self._encoder:
            return _encoding_shard(header, self._sources, [self._stripes], 0, target, self._encoder)
        tensors, upload = encode_streamed(self._sources, self._stripes, target.max_inline_bytes)
        return ServerShard(header + tensors, upload, collections.deque())

    def _prepare_upload(self) -> list[list[Array]]:
        """The stripes to send. The encoder waits until here, when it has the remainder alone."""
        if self._encoding is None:
            return stripes_of(self._sources.values())
        wire = self._sources | {
            name: allocate((size,), DTYPES["uint8"], self._buffers)
            for name, size in self._encoding.sizes.items()
        }
        stripes = stripes_of(wire.values())
        self._encoder = Encoder(self._encoding, self._sources, wire, [stripes], in_place=False)
        if self._encoding.remainder:
            self._encoding.remainder.propose(self.id, self._encoder.next_remainders)
        return stripes

    def on_shard_done(self, shard: ServerShard) -> Sequence[int] | None:
        result = shard.result
        self._step = result.step
        if self._encoding and self._encoding.remainder:
            counted_tag = result.counted_tag if result.HasField("counted_tag") else None
            self._encoding.remainder.settle(self.id, counted_tag)
        if self._decoder and self._decoder.next_held:
            self._context.held = self._decoder.next_held
        return tuple(result.contributors) if self._kind in (_ALL_REDUCE, _STEP) else None

    def _take_results(self, tensors: Tensors) -> dict[str, Array]:
        assert self._decoder is not None
        results, self._decoder.results = self._decoder.results, {}
        self._abandon()
        return results

    def _abandon(self) -> None:
        if self._encoder:
            self._encoder.close()
        self._sources = {}
        self._stripes = self._encoding = self._encoder = self._decoder = None
