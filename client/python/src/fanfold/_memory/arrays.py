"""NumPy views of PyTorch and JAX arrays, and the way back.

A framework is looked up in sys.modules and never imported: whoever holds its arrays has done so.
"""

import collections
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import grpc
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fanfold._errors import Error, invalid
from fanfold._memory import cuda

Array = NDArray[Any]
Kind = Literal["numpy", "torch", "jax"] | cuda.CudaPlace

DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype("<f4"),
    "float64": np.dtype("<f8"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "int8": np.dtype("i1"),
    "uint8": np.dtype("u1"),
    "int32": np.dtype("<i4"),
    "int64": np.dtype("<i8"),
    "bool": np.dtype("?"),
}

# The wire name of each dtype, in either byte order.
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
DTYPE_NAMES |= {dtype.newbyteorder(): name for name, dtype in DTYPES.items() if dtype.kind in "fi"}

# Up to this size a memoryview copies faster than NumPy, and holding the GIL does no harm.
_SMALL_COPY_BYTES = 16 << 10


def _unsupported(dtype: object) -> Exception:
    return invalid(f"dtype {dtype} is not supported; use one of {', '.join(DTYPES)}")


def is_torch_dtype(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "dtype", ()))


def dtype_name(dtype: Any) -> str:
    """The wire name of a name, or of a NumPy, PyTorch or JAX dtype."""
    if is_torch_dtype(dtype):
        name = str(dtype).removeprefix("torch.")
    elif isinstance(dtype, str):
        name = dtype.lower()
    else:
        try:
            name = np.dtype(dtype).name if dtype is not None else ""
        except TypeError:
            name = ""
    if name not in DTYPES:
        raise _unsupported(dtype)
    return name


def _twin(tensor: Any, staging: cuda.Staging | None, *, filled: bool) -> Any:
    """A CUDA tensor's pinned twin. With no `staging` to wait for later, it is ready at once."""
    if staging:
        return staging.twin(tensor, filled=filled)
    staging = cuda.Staging()
    twin = staging.twin(tensor, filled=filled)
    staging.wait()
    return twin


def _check_dense(torch: Any, tensor: Any) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise invalid("the tensor is sparse or nested; only dense tensors are supported")


def _view_of_tensor(torch: Any, tensor: Any) -> Array:
    if not tensor.is_cpu:
        raise invalid(f"the tensor is on {tensor.device}; call .cpu() first")
    try:
        if tensor.dtype is torch.bfloat16:
            tensor = tensor.detach().resolve_neg().view(torch.int16)
            array: Array = tensor.numpy().view(DTYPES["bfloat16"])
        else:
            array = tensor.numpy(force=True)
    except TypeError:
        raise _unsupported(tensor.dtype) from None
    return array


def to_numpy(value: Any, staging: cuda.Staging | None = None) -> tuple[Array, Kind]:
    """A view of `value`, in its own layout and byte order, and the framework that it came from.

    For a CUDA tensor it is a copy, which is filled once `staging` has been waited for.
    """
    kind: Kind = "numpy"
    if type(value) is np.ndarray:
        array = value
    elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        _check_dense(torch, value)
        kind = "torch"
        if value.is_cuda:
            value, kind = _twin(value, staging, filled=True), cuda.CudaPlace.of(value)
        array = _view_of_tensor(torch, value)
    elif (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        if isinstance(value, jax.core.Tracer):
            raise invalid(
                "the JAX array is being traced; under jit, use fanfold.jax.all_reduce, or make the"
                " call in jax.experimental.io_callback(..., ordered=True), which JAX neither"
                " drops nor reorders, and keep it outside grad and vmap"
            )
        array, kind = np.asarray(value), "jax"
    elif isinstance(value, np.ma.MaskedArray):
        raise invalid("a masked array would lose its mask; call .filled() first")
    elif hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
    else:
        hint = "; client.handle(name) stands for a resident one" if isinstance(value, str) else ""
        raise invalid(f"expected an array, not {type(value).__name__}{hint}")
    if array.dtype not in DTYPE_NAMES:
        raise _unsupported(array.dtype)
    return array, kind


def from_numpy(array: Array, kind: Kind) -> Any:
    """`array` as the framework's type, sharing its memory where the framework can."""
    if kind == "numpy":
        return array
    if isinstance(kind, cuda.CudaPlace):
        return kind.copy_of(from_numpy(array, "torch"))
    framework = sys.modules[kind]
    if kind == "jax":
        return framework.device_put(array, framework.devices("cpu")[0])
    if array.dtype == DTYPES["bfloat16"]:
        return framework.from_numpy(array.view(np.int16)).view(framework.bfloat16)
    return framework.from_numpy(array)


def to_destination(value: Any, staging: cuda.Staging | None = None) -> Array:
    """An array through which a result can be written to `value`. `filled_out` must follow."""
    if cuda.is_cuda(value):
        _check_dense(sys.modules["torch"], value)
        value = _twin(value, staging, filled=False)
    return check_writable(value, *to_numpy(value))


def check_writable(value: Any, array: Array, kind: Kind) -> Array:
    """Returns `array`, which `to_numpy` has made of `value`, if a result can go there."""
    if kind == "jax" or not array.flags.writeable:
        raise invalid("out= is read-only")
    if not (isinstance(value, np.ndarray) or (kind == "torch" and not value.is_neg())):
        raise invalid(f"out= must be a NumPy array or a PyTorch tensor, not {type(value).__name__}")
    if not array.flags.c_contiguous:
        raise invalid("out= must be contiguous, in row-major order")
    if not is_dense(array):
        raise invalid("out= must be little-endian")
    return array


def to_destinations(outs: Mapping[str, Any]) -> dict[str, Array]:
    """As `to_destination` for each entry. No two may overlap."""
    arrays = {name: to_destination(out) for name, out in outs.items()}
    check_apart(arrays, outs)
    return arrays


def filled_out(out: Any, destination: Array) -> Any:
    """Returns `out`, once it has what was written to its destination."""
    if cuda.is_cuda(out):
        cuda.write(out, lambda: from_numpy(destination, "torch"))
    return out


def check_apart(arrays: Mapping[str, Array], outs: Mapping[str, Any]) -> None:
    """Requires that the destinations do not overlap, nor the CUDA `outs` that they stand for."""

    def start(name: str) -> int:
        on_gpu = cuda.is_cuda(out := outs[name]) and out.is_contiguous()
        return int(out.data_ptr() if on_gpu else arrays[name].ctypes.data)

    if len(arrays) > 1:
        starts = sorted((start(name), name) for name, array in arrays.items() if array.size)
        for (first, a), (second, b) in itertools.pairwise(starts):
            if first + arrays[a].nbytes > second:
                raise invalid(f"out= for {a!r} overlaps that for {b!r}")


def wire_dtype(array: Array) -> np.dtype[Any]:
    return DTYPES[DTYPE_NAMES[array.dtype]]


def is_dense(array: Array) -> bool:
    """Whether the array's memory is its wire form."""
    return array.flags.c_contiguous and array.dtype == wire_dtype(array)


def byte_view(array: Array) -> Array:
    """The bytes of a dense array, as a flat view."""
    return array.reshape(-1).view(np.uint8)


def wire_slabs(array: Array, limit: int = 8 << 20) -> Iterator[Array]:
    """The array's wire form as consecutive byte arrays, copying at most `limit` bytes at once."""
    if array.nbytes <= limit or is_dense(array):
        yield byte_view(np.ascontiguousarray(array, wire_dtype(array)))
    elif rows := limit // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield from wire_slabs(array[start : start + rows], limit)
    else:
        for row in array:
            yield from wire_slabs(row, limit)


def fill(download: collections.deque[Array], chunk: bytes | memoryview) -> None:
    """Copies the chunk into the first of these byte arrays, and removes the bytes it has filled."""
    if download and len(chunk) == download[0].size <= _SMALL_COPY_BYTES:
        download.popleft().data[:] = chunk
        return
    data = np.frombuffer(chunk, np.uint8)
    while data.size:
        if not download:
            raise Error(grpc.StatusCode.INTERNAL, "the server sent more than it announced")
        destination = download.popleft()
        count = min(data.size, destination.size)
        destination[:count] = data[:count]  # Unlike a memoryview, NumPy releases the GIL.
        if count < destination.size:
            download.appendleft(destination[count:])
        data = data[count:]


def describe(dtype: str, shape: Any) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"
