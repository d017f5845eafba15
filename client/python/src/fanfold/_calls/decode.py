"""Turns the tensors of a reply into arrays."""

import collections
from typing import Any

import numpy as np

from fanfold._calls.call import Request, Results
from fanfold._calls.encode import Payload
from fanfold._errors import invalid
from fanfold._memory.arrays import DTYPE_NAMES, DTYPES, Array, byte_view, describe
from fanfold._memory.pool import Pool, allocate, is_worth_lending
from fanfold._memory.shared_memory import SMALLEST_STAGED, SharedMemory, align


def decode(
    request: Request, payload: Payload, response: Any, buffers: Pool, shared: SharedMemory | None
) -> tuple[Results, collections.deque[Array]]:
    """The results, and the parts of their memory that the following chunks must fill, in order."""
    results = Results(response, {})
    download: collections.deque[Array] = collections.deque()
    if not request.outputs:
        return results, download
    tensors = [response.tensor] if request.method == "get" else response.outputs

    large_bytes = 0
    for name, tensor in zip(request.outputs, tensors, strict=True):
        out = request.out.get(name)
        source = tensor.WhichOneof("source")
        if source == "absent" or name in payload.in_place:
            results.arrays[name] = None if source == "absent" else out
            continue
        if out is not None:
            _check_destination(out, tensor)
        dtype, shape = DTYPES[tensor.dtype], tuple(tensor.shape)
        if source == "chunked":
            array = allocate(shape, dtype, buffers) if out is None else out
            if array.size:
                download.append(byte_view(array))
        elif source == "shared" and shared and payload.output_space:
            space = payload.output_space.memory
            array = np.ndarray(shape, dtype, space, tensor.shared.offset)
            if out is not None or not is_worth_lending(array.nbytes, space, shared.pool):
                array = _copy(array, allocate(shape, dtype, buffers) if out is None else out)
        else:
            array = np.ndarray(shape, dtype, tensor.raw)
            array = array.copy() if out is None else _copy(array, out)
        results.arrays[name] = array
        if array.nbytes >= SMALLEST_STAGED:
            large_bytes += align(array.nbytes)
    if shared and payload.signature is not None:
        shared.remember_output_bytes(payload.signature, large_bytes)
    return results, download


def _check_destination(out: Array, tensor: Any) -> None:
    given = describe(DTYPE_NAMES[out.dtype], out.shape)
    needed = describe(tensor.dtype, tensor.shape)
    if given != needed:
        raise invalid(f"out= is {given}, but the tensor is {needed}")


def _copy(source: Array, destination: Array) -> Array:
    np.copyto(destination, source)
    return destination
