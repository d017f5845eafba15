"""A strict all-reduce whose tensors travel encoded."""

import collections
import functools
from collections.abc import Container, Sequence

import numpy as np

from fanfold._memory.arrays import Array, wire_dtype
from fanfold._memory.pool import allocate
from fanfold._rounds.compression.decoder import decoding
from fanfold._rounds.compression.encoder import Encoder, Encoding
from fanfold._rounds.compression.pieces import PieceQueue
from fanfold._rounds.placement import Placement, place
from fanfold._rounds.round import RoundRequest, StrictRound, StrictRoundContext
from fanfold._rounds.server_shard import (
    ServerShard,
    ShardTarget,
    encode_streamed,
    stripes_of,
)
from fanfold._rounds.tensors import Tensors, safe_from_results, to_dense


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
        safe = safe_from_results(tensors.arrays, tensors.destinations)
        sources = {name: to_dense(array) for name, array in safe.items()}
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

        placed = placement.sources.items(), placement.results.items()
        for server, target in enumerate(context.targets):
            shard = self._shared_shard(header, target, *placed, originals=sources)
            if shard:
                self._encoder.encode_through(server)
            else:
                shard = encoding_shard(header, sources, uploads, server, target, self._encoder)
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


def encoding_shard(
    header: bytes,
    sources: dict[str, Array],
    stripes: Sequence[Sequence[Sequence[Array]]],
    server: int,
    target: ShardTarget,
    encoder: Encoder,
    tied: Container[str] = (),
) -> ServerShard:
    """A streamed shard of the encoder's bytes, with no download. `stripes` are by server."""
    # A shard that fits in its message is read at once.
    if sum(span.size for own in stripes[server] for span in own) <= target.max_inline_bytes:
        encoder.encode_through(server)
    tensors, upload = encode_streamed(
        sources.items(), stripes[server], target.max_inline_bytes, tied
    )
    encode_through = functools.partial(encoder.encode_through, server)
    return ServerShard(header + tensors, upload, collections.deque(), encode_through=encode_through)
