"""One server's part of one round: what is sent to it, and where its result goes."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fanfold import _protocol
from fanfold._memory.arrays import DTYPE_NAMES, Array
from fanfold._protocol import field_key, pb, serialize, varint

# Up to this size a part's bytes go inside its message, so that many parts can share one.
MAX_INLINE_BYTES = 64 << 10

TENSORS = field_key(pb.Contribution, "tensors")
DESTINATIONS = field_key(pb.Contribution, "destinations")

_CONTRIBUTIONS = field_key(pb.WorkerMessage, "contributions")
_TAG = field_key(pb.Contribution, "tag")
_TIMEOUT = field_key(pb.Contribution, "timeout_micros")
_RAW = field_key(pb.Tensor, "raw")
_SHARED = field_key(pb.Tensor, "shared")
_CHUNKED = serialize(pb.Tensor, chunked=True)


@dataclass(slots=True)
class ServerShard:
    tag: int
    message: bytes  # A serialized WorkerMessage that holds the Contribution.
    upload: collections.deque[Array]  # Bytes still to be sent in chunks.

    # From the RoundResult, the memory that its bytes are to fill, in order.
    place: Callable[[Any], Iterable[Array]]

    # Gets the RoundResult on the stream's thread, once all its bytes are in place.
    done: Callable[[Any], object]

    paced: bool = False  # The upload is held close to the result, which is of the same size.
    lead: int = 0  # Bytes uploaded, less those downloaded. It is the sender's to change.
    sent: bool = False  # Nothing more will be read from the caller's arrays.
    result: Any = None
    unfilled: collections.deque[Array] = field(default_factory=collections.deque)


def encode_timeout(seconds: float) -> bytes:
    return _TIMEOUT + varint(max(1, int(seconds * 1e6))) if seconds < math.inf else b""


def encode_message(tag: int, fields: bytes) -> bytes:
    return _protocol.field(_CONTRIBUTIONS, _TAG + varint(tag) + fields)


@functools.lru_cache(maxsize=16384)
def _head(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return serialize(pb.Tensor, name=name, dtype=DTYPE_NAMES[dtype], shape=shape)


def _tensor(key: bytes, name: str, array: Array, source: bytes) -> bytes:
    return _protocol.field(key, _head(name, array.dtype, array.shape) + source)


def encode_shapes(arrays: Mapping[str, Array]) -> bytes:
    return b"".join([_tensor(TENSORS, name, array, b"") for name, array in arrays.items()])


def encode_shared(key: bytes, arrays: Mapping[str, Array], ranges: Sequence[Any]) -> bytes:
    """`ranges` has each array's SharedRange."""
    return b"".join(
        _tensor(key, name, array, _protocol.field(_SHARED, found.SerializeToString()))
        for (name, array), found in zip(arrays.items(), ranges, strict=True)
    )


def encode_streamed(
    arrays: Mapping[str, Array], spans: Sequence[Sequence[Array]]
) -> tuple[bytes, collections.deque[Array]]:
    """The tensors, and what is left to upload. `spans` has the bytes to send of each array."""
    upload = collections.deque([span for own in spans for span in own])
    if sum(map(len, upload)) > MAX_INLINE_BYTES:
        return b"".join(_tensor(TENSORS, *entry, _CHUNKED) for entry in arrays.items()), upload
    upload.clear()
    tensors = [
        _tensor(TENSORS, name, array, _protocol.field(_RAW, b"".join([s.data for s in own])))
        for (name, array), own in zip(arrays.items(), spans, strict=True)
    ]
    return b"".join(tensors), upload
