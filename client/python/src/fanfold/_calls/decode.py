"""The tensors of a reply, as arrays."""

import collections
import math
from typing import Any

import grpc
import numpy as np

from fanfold._calls.encode import Payload, Request
from fanfold._errors import Error, invalid
from fanfold._memory.arrays import DTYPE_NAMES, DTYPES, Array, byte_view, describe
from fanfold._memory.pool import Pool
from fanfold._memory.shared_memory import SMALLEST_STAGED, SharedMemory, align

# Below this, malloc's memory is warm already, and a copy costs less than tying up a block.
_SMALLEST_POOLED = 512 << 10


class Results:
    """One array for each output, or None for an absent gradient; whole once `complete`."""

    __slots__ = ("_unfilled", "arrays", "response")

    def __init__(
        self,
        request: Request,
        payload: Payload,
        response: Any,
        buffers: Pool,
        shared: SharedMemory | None,
    ) -> None:
        self.response = response
        self.arrays: dict[str, Array | None] = {}
        self._unfilled: collections.deque[Array] = collections.deque()
        if not request.outputs:
            return
        tensors = [response.tensor] if request.method == "get" else response.outputs

        large_bytes = 0
        for name, tensor in zip(request.outputs, tensors, strict=True):
            out = request.out.get(name)
            source = tensor.WhichOneof("source")
            if source == "absent" or name in payload.in_place:
                self.arrays[name] = None if source == "absent" else out
                continue
            if out is not None:
                _check_destination(out, tensor)
            dtype, shape = DTYPES[tensor.dtype], tuple(tensor.shape)
            if source == "chunked":
                array = allocate(shape, dtype, buffers) if out is None else out
                if array.size:
                    self._unfilled.append(byte_view(array))
            elif source == "shared" and shared and payload.output_space:
                space = payload.output_space.memory
                array = np.ndarray(shape, dtype, space, tensor.shared.offset)
                if out is not None or not is_worth_lending(array.nbytes, space, shared.pool):
                    array = _copy(array, allocate(shape, dtype, buffers) if out is None else out)
            else:
                array = np.ndarray(shape, dtype, tensor.raw)
                array = array.copy() if out is None else _copy(array, out)
            self.arrays[name] = array
            if array.nbytes >= SMALLEST_STAGED:
                large_bytes += align(array.nbytes)
        if shared and payload.signature is not None:
            shared.remember_output_bytes(payload.signature, large_bytes)

    @property
    def complete(self) -> bool:
        return not self._unfilled

    def receive(self, chunk: bytes | memoryview) -> None:
        fill(self._unfilled, chunk)


def fill(unfilled: collections.deque[Array], chunk: bytes | memoryview) -> None:
    """Copies the chunk to the front of these byte arrays, and takes what it filled off them."""
    data = np.frombuffer(chunk, np.uint8)
    while data.size:
        if not unfilled:
            raise Error(grpc.StatusCode.INTERNAL, "the server sent more than it announced")
        destination = unfilled.popleft()
        count = min(data.size, destination.size)
        destination[:count] = data[:count]  # Unlike a memoryview, NumPy releases the GIL.
        if count < destination.size:
            unfilled.appendleft(destination[count:])
        data = data[count:]


def is_worth_lending(size: int, block: Array, pool: Pool) -> bool:
    """Whether results of this size should keep the pool's block, and not be copied out of it."""
    return size >= max(_SMALLEST_POOLED, block.size // 8) and not pool.is_crowded()


def _check_destination(out: Array, tensor: Any) -> None:
    given = describe(DTYPE_NAMES[out.dtype], out.shape)
    needed = describe(tensor.dtype, tensor.shape)
    if given != needed:
        raise invalid(f"out= is {given}, but the tensor is {needed}")


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], buffers: Pool) -> Array:
    size = math.prod(shape) * dtype.itemsize
    memory = buffers.borrow(size) if size >= _SMALLEST_POOLED else None
    return np.empty(shape, dtype) if memory is None else np.ndarray(shape, dtype, memory)


def _copy(source: Array, destination: Array) -> Array:
    np.copyto(destination, source)
    return destination
