"""A round of an elastic job."""

import collections
from collections.abc import Sequence

from fanfold._memory.arrays import DTYPES, Array
from fanfold._memory.pool import Pool, allocate
from fanfold._protocol import pb, serialize
from fanfold._rounds.compressed_round import encoding_shard
from fanfold._rounds.compression.decoder import ElasticDecoder, HeldWeights
from fanfold._rounds.compression.encoder import Encoder
from fanfold._rounds.promise import Promise
from fanfold._rounds.round import Round, RoundRequest
from fanfold._rounds.server_shard import (
    ServerShard,
    ShardTarget,
    encode_streamed,
    encode_timeout,
    stripes_of,
)
from fanfold._rounds.tensors import Tensors, any_overlap, tie_indices, to_dense

_ALL_REDUCE = pb.Contribution.KIND_ALL_REDUCE
_LATEST = pb.Contribution.KIND_LATEST
_STEP = pb.Contribution.KIND_STEP


class ElasticRound(Round):
    """A round that is sent again on each new stream, with the same bytes.

    So if `out` overlaps its input, its results go to new arrays, and to `out` only at the end.
    """

    def __init__(
        self, request: RoundRequest, promise: Promise, buffers: Pool, held: dict[str, HeldWeights]
    ) -> None:
        """`held` is the worker's, and has a fragment from its first compressed step on."""
        super().__init__(request, promise, buffers)
        self._header: bytes = request.fields.SerializeToString()
        self._kind: int = request.fields.kind
        self._fragment: str = request.fields.fragment
        self._held = held
        self._sources = {name: to_dense(array) for name, array in request.tensors.arrays.items()}
        destinations = request.tensors.destinations
        self._destinations = {} if any_overlap(self._sources, destinations) else destinations
        self._encoding = request.encoding
        self._tied = request.tied
        if self._tied:
            self._header += serialize(pb.Contribution, ties=tie_indices(self._sources, self._tied))
        if request.tensors.ties:
            self._header += serialize(pb.Contribution, takes_ties=True)
        if self._encoding and self._tied:
            sizes = self._encoding.sizes
            self._encoding.sizes = {n: size for n, size in sizes.items() if n not in self._tied}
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
            version = self._held.setdefault(self._fragment, HeldWeights()).version
            header += serialize(pb.Contribution, held_version=version)
        shard = self._upload_shard(header, targets[0])
        held = self._held.get(self._fragment) if self._kind in (_LATEST, _STEP) else None
        decoder = self._decoder = ElasticDecoder(self._buffers, held, self._destinations)
        shard.make_download, shard.decode_through = decoder.make_download, decoder.decode_through
        return [shard]

    def _upload_shard(self, header: bytes, target: ShardTarget) -> ServerShard:
        if self._stripes is None:
            self._stripes = self._prepare_upload()
        if self._encoder:
            return encoding_shard(
                header, self._sources, [self._stripes], 0, target, self._encoder, self._tied
            )
        tensors, upload = encode_streamed(
            self._sources.items(), self._stripes, target.max_inline_bytes, self._tied
        )
        return ServerShard(header + tensors, upload, collections.deque())

    def _prepare_upload(self) -> list[list[Array]]:
        """The stripes to send. The encoder waits until here, when it has the remainder alone."""
        if self._encoding is None:
            return self._untied_stripes(self._sources)
        wire = self._sources | {
            name: allocate((size,), DTYPES["uint8"], self._buffers)
            for name, size in self._encoding.sizes.items()
        }
        stripes = self._untied_stripes(wire)
        self._encoder = Encoder(self._encoding, self._sources, wire, [stripes], in_place=False)
        if self._encoding.remainder:
            self._encoding.remainder.propose(self.id, self._encoder.next_remainders)
        return stripes

    def _untied_stripes(self, arrays: dict[str, Array]) -> list[list[Array]]:
        stripes = zip(arrays, stripes_of(arrays.values()), strict=True)
        return [[] if name in self._tied else own for name, own in stripes]

    def on_shard_done(self, shard: ServerShard) -> Sequence[int] | None:
        result = shard.result
        self._step = result.step
        if self._encoding and self._encoding.remainder:
            counted_tag = result.counted_tag if result.HasField("counted_tag") else None
            self._encoding.remainder.settle(self.id, counted_tag)
        if self._decoder and self._decoder.next_held:
            self._held[self._fragment] = self._decoder.next_held
        return tuple(result.contributors) if self._kind in (_ALL_REDUCE, _STEP) else None

    def _take_results(self, tensors: Tensors) -> dict[str, Array]:
        assert self._decoder is not None
        results, self._decoder.results = self._decoder.results, {}
        for name, first in self._decoder.ties.items():
            # Tensors that are equal by chance must not become one.
            if tensors.ties.get(name) != first:
                results[name] = results[first].copy()
        self._abandon()
        return results

    def _abandon(self) -> None:
        if self._encoder:
            self._encoder.close()
        self._sources = self._destinations = {}
        self._stripes = self._encoding = self._encoder = self._decoder = None
