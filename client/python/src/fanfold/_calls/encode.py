"""Encodes a request for one connection, choosing how each tensor travels."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fanfold import _protocol
from fanfold._calls.call import Request
from fanfold._calls.operands import Operand, Plain, Resident
from fanfold._memory.arrays import DTYPE_NAMES, DTYPES, Array, wire_dtype
from fanfold._memory.shared_memory import SMALLEST_STAGED, Range, SharedMemory, Space, align
from fanfold._protocol import field_key, pb, serialize, varint

# Up to these sizes, the copies that protobuf makes cost less than another message.
_MAX_INLINE_TENSOR = 128 << 10
_MAX_INLINE_TOTAL = 1 << 20

_KEEP_PROGRAM = serialize(pb.RunRequest, keep_program=True)
_NAME = field_key(pb.Tensor, "name")
_RAW = field_key(pb.Tensor, "raw")
_DESTINATIONS = field_key(pb.RunRequest, "destinations")
_INPUT_KEYS = {
    "run": field_key(pb.RunRequest, "inputs"),
    "explain": field_key(pb.RunRequest, "inputs"),
    "put": field_key(pb.PutRequest, "tensor"),
}
_WITH_OUTPUT_SPACE = {"run": pb.RunRequest, "get": pb.GetRequest}


@dataclass(slots=True)
class Payload:
    """What is sent for a request, and the memory that the server may use until it replies."""

    body: bytes = b""
    chunked: list[Array] = field(default_factory=list)  # Inputs that follow the body in chunks.
    in_place: frozenset[str] = frozenset()  # Outputs that the server writes straight to out=.
    staging: Space | None = None  # Holds copies of the large inputs.
    output_space: Space | None = None  # Where the server may put large outputs.
    signature: Hashable = None  # Equal for requests whose outputs probably have equal sizes.
    asks_to_keep: bool = False  # It asks the server to keep its program.
    by_reference: bool = False  # All arrays are used where they lie, so the body can be sent again.


@functools.lru_cache(maxsize=4096)
def _shared_tensor(
    key: bytes, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], where: Range
) -> bytes:
    tensor = serialize(
        pb.Tensor, name=name, dtype=DTYPE_NAMES[dtype], shape=shape, shared=where.to_message()
    )
    return _protocol.field(key, tensor)


@functools.lru_cache(maxsize=4096)
def _resident_tensor(key: bytes, name: str, resident: str) -> bytes:
    return _protocol.field(key, serialize(pb.Tensor, name=name, resident=resident))


def _tensor(key: bytes, name: str, array: Array, **source: Any) -> bytes:
    dtype = DTYPE_NAMES[array.dtype]
    tensor = serialize(pb.Tensor, name=name, dtype=dtype, shape=array.shape, **source)
    return _protocol.field(key, tensor)


@functools.lru_cache(maxsize=4096)
def _inline_prefix(
    key: bytes, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], size: int
) -> tuple[bytes, bool]:
    """All of an inline tensor but its last `size` bytes, and whether those need swapping."""
    wire_name = DTYPE_NAMES[dtype]
    head = serialize(pb.Tensor, name=name, dtype=wire_name, shape=shape) + _RAW + varint(size)
    return key + varint(len(head) + size) + head, dtype != DTYPES[wire_name]


def _place_inputs(
    arrays: Sequence[tuple[str, Array]], shared: SharedMemory, payload: Payload
) -> dict[str, Range]:
    """Finds the inputs that lie in shared memory, and copies the other large ones there."""
    ranges = {}
    staged = []
    for name, array in arrays:
        if (found := shared.locate(array)) is not None:
            ranges[name] = found
        elif array.nbytes >= SMALLEST_STAGED:
            staged.append((name, array))
    if staged and (space := shared.borrow(sum(align(array.nbytes) for _, array in staged))):
        payload.staging = space
        offset = 0
        for name, array in staged:
            np.copyto(np.ndarray(array.shape, wire_dtype(array), space.memory, offset), array)
            ranges[name] = space.range(offset, array.nbytes)
            offset += align(array.nbytes)
    return ranges


def _place_outputs(
    request: Request, arrays: Sequence[tuple[str, Array]], shared: SharedMemory, payload: Payload
) -> list[bytes]:
    """Points the server at each out= in shared memory, and at room for the other outputs."""
    parts = []
    if request.method == "run":
        for name, array in request.out.items():
            if (found := shared.locate(array)) is not None:
                parts.append(_shared_tensor(_DESTINATIONS, name, array.dtype, array.shape, found))
                payload.in_place |= {name}
    if len(payload.in_place) == len(request.outputs):
        return parts
    operands = [o if type(o) is Resident else o.shape for _, o in request.inputs]  # type: ignore[union-attr]
    sizes = [array.nbytes for _, array in arrays]
    payload.signature = hash((request.head, request.graph, payload.in_place, *operands, *sizes))
    # An elementwise result is as large as an input, and each gradient is as large as its own.
    sizes += [a.nbytes for name, a in request.out.items() if name not in payload.in_place]
    largest = sorted(sizes, reverse=True)[: len(request.outputs)]
    guess = sum(align(size) for size in largest if size >= SMALLEST_STAGED)
    size = shared.expected_output_bytes(payload.signature, guess)
    if size and (space := shared.borrow(size)):
        payload.output_space = space
        whole = space.range(0, space.memory.size).to_message()
        parts.append(serialize(_WITH_OUTPUT_SPACE[request.method], output_space=whole))
    return parts


def encode(request: Request, shared: SharedMemory | None, kept: bytes | None = None) -> Payload:
    """Chunked arrays are read later, as they are uploaded. All others are read now.

    `kept` is the field that names the request's program, if the server keeps it.
    """
    payload = Payload()
    parts = [request.head]
    if (graph := request.graph) and kept:
        parts += (kept, graph.to_changes(request.attributes) if request.attributes else b"")
    elif graph:
        payload.asks_to_keep = graph.is_worth_keeping
        parts += (graph.to_field(request.attributes), _KEEP_PROGRAM * payload.asks_to_keep)
    ranges = {}
    explaining = request.method == "explain"
    if shared and not explaining:
        arrays = [(name, o) for name, o in request.inputs if isinstance(o, np.ndarray)]
        ranges = _place_inputs(arrays, shared, payload)
        if request.outputs:
            parts += _place_outputs(request, arrays, shared, payload)
        all_placed = len(ranges) + len(payload.in_place) == len(arrays) + len(request.outputs)
        payload.by_reference = all_placed and not (payload.staging or request.attributes)

    if len(request.out) > len(payload.in_place) and request.method == "run":
        # The server checks a destination that has no memory, and does so before any update.
        unplaced = request.out.keys() - payload.in_place
        parts += [_tensor(_DESTINATIONS, name, request.out[name]) for name in unplaced]

    key = _INPUT_KEYS.get(request.method, b"")
    room = _MAX_INLINE_TOTAL
    for name, operand in request.inputs:
        if isinstance(operand, Plain):
            parts.append(
                _protocol.field(key, _protocol.field(_NAME, name.encode()) + operand.tensor)
            )
        elif isinstance(operand, Resident):
            parts.append(_resident_tensor(key, name, operand.name))
        elif name in ranges:
            parts.append(_shared_tensor(key, name, operand.dtype, operand.shape, ranges[name]))
        elif explaining and (operand.dtype.kind not in "iu" or operand.size > 1024):
            parts.append(_tensor(key, name, operand))  # It cannot be a shape or a list of axes.
        elif (size := operand.nbytes) <= _MAX_INLINE_TENSOR and (size <= room or size <= 1024):
            prefix, swap = _inline_prefix(key, name, operand.dtype, operand.shape, size)
            parts += (prefix, (operand.byteswap() if swap else operand).tobytes())
            room -= size
        else:
            parts.append(_tensor(key, name, operand, chunked=True))
            payload.chunked.append(operand)
    payload.body = b"".join(parts)
    return payload


def encode_whole(inputs: Sequence[tuple[str, Operand]]) -> bytes:
    """The inputs as part of a serialized RunRequest that holds all of their bytes."""
    payload = encode(Request("run", b"", inputs), None)
    request = pb.RunRequest.FromString(payload.body)
    chunked = [tensor for tensor in request.inputs if tensor.chunked]
    for tensor, array in zip(chunked, payload.chunked, strict=True):
        tensor.raw = np.asarray(array, wire_dtype(array)).tobytes()
    return bytes(request.SerializeToString())
