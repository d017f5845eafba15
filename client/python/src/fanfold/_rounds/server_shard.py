"""One server's share of one round: what is sent to that server, and where its result goes."""

import collections
import functools
import math
import sys
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np

from fanfold import _protocol
from fanfold._errors import Error
from fanfold._memory.arrays import DTYPE_NAMES, Array, byte_view, fill
from fanfold._memory.shared_memory import SharedMemory
from fanfold._protocol import MAX_MESSAGE_BYTES, STRIPE_BYTES, field_key, pb, serialize, varint
from fanfold._transport.transfers import Download, Upload

_CONTRIBUTIONS = field_key(pb.WorkerMessage, "contributions")
_TAG = field_key(pb.Contribution, "tag")
_LANE_TAG = field_key(pb.Contribution, "lane_tag")
_TIMEOUT = field_key(pb.Contribution, "timeout_micros")
_TENSORS = field_key(pb.Contribution, "tensors")
_DESTINATIONS = field_key(pb.Contribution, "destinations")
_EXPECTED = field_key(pb.Contribution, "expected")
_RAW = field_key(pb.Tensor, "raw")
_SHARED = field_key(pb.Tensor, "shared")
_CHUNKED = serialize(pb.Tensor, chunked=True)

# The most that `ServerShard.message`, and the names of two pipes, add to a shard's fields.
_FRAMING_BYTES = 72

Named = Iterable[tuple[str, Array]]


@dataclass(frozen=True, slots=True)
class ShardTarget:
    """What a round needs to know about one server in order to make its shard."""

    shared: SharedMemory | None
    # Copied from the server's SendPolicy, since reading a protobuf field is slow.
    max_inline_bytes: int
    max_lead_bytes: int  # Never 0, so that it also marks the shards that a lane's window holds.


@dataclass(slots=True)
class ServerShard:
    """The part of a round that goes to one server, and how far its upload and its result have got.

    Its hooks run on the stream's threads, but never once `withdraw` or `close` has returned.
    `encode_through` may run at the same time as the other two.
    """

    fields: bytes  # A serialized Contribution, without its tag.
    upload: collections.deque[Array]  # The bytes that have yet to be sent.
    # The memory that the result has yet to fill, in order.
    download: collections.deque[Array]
    # For a result whose shapes are not known in advance: takes a successful RoundResult, and
    # returns the byte arrays for `download`.
    make_download: Callable[[Any], Iterable[Array]] | None = None
    # Unless 0, how far the upload may run ahead of the download.
    max_lead_bytes: int = 0
    # Gets a rising n before any of the upload's first n bytes is read.
    encode_through: Callable[[int], None] | None = None
    # Gets a rising n once the download's first n bytes are in place, and before the shard is done.
    decode_through: Callable[[int], None] | None = None
    is_probe: bool = False

    round_id: int = 0
    point_to_point: bool = False
    tag: int = 0
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    filled_bytes: int = 0
    sent: bool = False  # Nothing more will be read from the caller's arrays.
    dropped: bool = False  # Nobody wants the result any more.
    accepted: bool = False  # Elastic: the server has room for the upload.
    on_pipes: bool = False  # Elastic: the upload goes through the stream's pipe.
    result: Any = None  # The RoundResult.
    lane_upload: Upload | None = None
    lane_download: Download | None = None

    def __post_init__(self) -> None:
        if len(self.fields) + _FRAMING_BYTES > MAX_MESSAGE_BYTES:
            raise Error(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"the names and shapes of the tensors take {len(self.fields)} bytes, and a message"
                f" holds at most {MAX_MESSAGE_BYTES >> 20} MiB",
            )

    def message(self) -> bytes:
        """A serialized WorkerMessage that holds the Contribution."""
        tags = _TAG + varint(self.tag)
        if self.lane_upload:
            tags += _LANE_TAG + varint(self.lane_upload.tag)
        return _protocol.field(_CONTRIBUTIONS, tags + self.fields)

    def upload_room(self) -> int:
        """How many more bytes may be uploaded before the lead is too long."""
        if not self.max_lead_bytes:
            return sys.maxsize
        return self.max_lead_bytes - (self.uploaded_bytes - self.downloaded_bytes)

    def take_chunk(self, room: int) -> list[memoryview]:
        """Takes up to `room` bytes off the front of the upload. They may span tensors."""
        pieces = []
        while room and self.upload:
            span = self.upload.popleft()
            if len(span) > room:
                self.upload.appendleft(span[room:])
            piece = span[:room].data
            pieces.append(piece)
            room -= len(piece)
            self.uploaded_bytes += len(piece)
        if self.encode_through and pieces:
            self.encode_through(self.uploaded_bytes)
        return pieces

    def fill_slot(self, slot: Array) -> None:
        """Copies the next bytes of the upload to a pipe's slot, unless it has been answered."""
        if self.result is not None:
            return
        if self.dropped:
            raise ConnectionAbortedError  # The server must never take this slot for the tensors.
        unfilled = collections.deque([slot])
        for piece in self.take_chunk(len(slot)):
            fill(unfilled, piece)
        self.sent = not self.upload

    def on_result(self, result: Any) -> None:
        """Takes the RoundResult. The shard is done once `download` is empty."""
        self.result = result
        if result.code or self.dropped:
            self.download.clear()
            return
        if self.make_download:
            self.download.extend(span for span in self.make_download(result) if span.size)
        if not (result.lane_tag or result.ring_bytes or self.is_probe):
            for tensor in result.tensors:
                self._fill(tensor.raw)

    def on_chunk(self, chunk: bytes | memoryview) -> None:
        if self.dropped:
            self.download.clear()
        else:
            self._fill(chunk)

    def _fill(self, data: bytes | memoryview) -> None:
        fill(self.download, data)
        self.filled_bytes += len(data)
        if self.decode_through and data:
            self.decode_through(self.filled_bytes)

    def drop(self) -> None:
        """Discards the result, so that no more of it is written anywhere."""
        self.dropped = True
        if self.lane_download:
            self.lane_download.cancel()

    def cancel_upload(self) -> None:
        """Ends any upload on lanes, so that they read no more of it."""
        if self.lane_upload:
            self.lane_upload.cancel()


def stripes_of(
    arrays: Iterable[Array], server: int = 0, servers: int = 1, rows: int = 1
) -> list[list[Array]]:
    """For each dense array, views of the server's bytes of it, in the order that they travel.

    JoinRequest.servers in rounds.proto gives the rule. The result of an all-gather has one of
    `rows` for each rank, and each row is striped as a contribution is. For a part, subtract its
    number from `server`.
    """
    stripes = []
    first = server  # The position, in the next array, of the server's first stripe.
    for array in arrays:
        flat = byte_view(array)
        if servers == rows == 1:
            stripes.append([flat] if flat.size else [])
            continue
        size = flat.size // rows
        table = flat.reshape(rows, size)
        starts = range(first * STRIPE_BYTES, size, servers * STRIPE_BYTES)
        stripes.append([row for at in starts for row in table[:, at : at + STRIPE_BYTES]])
        first = (first - len(range(0, size, STRIPE_BYTES))) % servers
    return stripes


# Each function below returns fields of a serialized Contribution.


def encode_timeout(seconds: float) -> bytes:
    return _TIMEOUT + varint(max(1, int(seconds * 1e6))) if seconds < math.inf else b""


def encode_shapes(arrays: Mapping[str, Array]) -> bytes:
    """Tensors that have names, dtypes and shapes, but no elements."""
    return b"".join([_tensor(_TENSORS, name, array, b"") for name, array in arrays.items()])


def encode_expected(arrays: Mapping[str, Array]) -> bytes:
    return b"".join([_tensor(_EXPECTED, name, array, b"") for name, array in arrays.items()])


def encode_shared(
    sources: Named,
    results: Named,
    shared: SharedMemory,
    originals: Mapping[str, Array] | None = None,
) -> bytes | None:
    """Tensors and destinations in shared memory, or None unless the server can reach them all.

    Where the arrays hold encoded bytes, `originals` gives the dtypes and shapes.
    """
    entries = [(_TENSORS, *entry) for entry in sources]
    entries += [(_DESTINATIONS, *entry) for entry in results]
    ranges = [shared.locate(array) for _, _, array in entries]
    any_range = next((found for found in ranges if found is not None), None)
    if any_range is None:
        return None
    tensors = []
    for (key, name, array), found in zip(entries, ranges, strict=True):
        if found is None and array.size:
            return None
        # An empty array lies in no region, so it is given an empty range of another array's.
        place = pb.SharedRange(region=any_range.token) if found is None else found.to_message()
        source = _protocol.field(_SHARED, place.SerializeToString())
        tensors.append(_tensor(key, name, originals[name] if originals else array, source))
    return b"".join(tensors)


def encode_streamed(
    arrays: Named,
    spans: Sequence[Sequence[Array]],
    max_inline_bytes: int,
    tied: Container[str] = (),
) -> tuple[bytes, collections.deque[Array]]:
    """Raw or chunked tensors, and what is left to upload. `spans` has each array's stripes.

    Those that are `tied` have none, and get only their names, dtypes and shapes.
    """
    upload = collections.deque([span for own in spans for span in own])
    if sum(map(len, upload)) > max_inline_bytes:
        return b"".join(
            _tensor(_TENSORS, n, a, b"" if n in tied else _CHUNKED) for n, a in arrays
        ), upload
    upload.clear()
    tensors = [
        _tensor(
            _TENSORS,
            name,
            array,
            b"" if name in tied else _protocol.field(_RAW, b"".join([s.data for s in own])),
        )
        for (name, array), own in zip(arrays, spans, strict=True)
    ]
    return b"".join(tensors), upload


@functools.lru_cache(maxsize=16384)
def _tensor_header(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return serialize(pb.Tensor, name=name, dtype=DTYPE_NAMES[dtype], shape=shape)


def _tensor(key: bytes, name: str, array: Array, source: bytes) -> bytes:
    return _protocol.field(key, _tensor_header(name, array.dtype, array.shape) + source)
