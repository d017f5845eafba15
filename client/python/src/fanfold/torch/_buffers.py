"""The tensors of torch.distributed, as flat tensors that a round can read and write.

They are flat because Gloo asks only that the ranks agree on the number of elements.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import dlpack

from fanfold._memory import cuda
from fanfold._memory.arrays import DTYPES
from fanfold.torch._backend import refused, unsupported

_DTYPES = {getattr(torch, name) for name in DTYPES}

# For arithmetic. Narrowing an integer result wraps it, as the narrow arithmetic would have.
_WIDER = {torch.int16: torch.int32, torch.uint16: torch.int32, torch.uint32: torch.int64}

_SIGN_BIT = -1 << 63


class Buffers:
    """Those of one call. `op` is its reduction, as a Job names it, or None if it only copies."""

    def __init__(self, op: str | None = None) -> None:
        self._op = op
        # Each output that the round does not write in place, with what gives its values.
        self._copies: list[tuple[torch.Tensor, Callable[[], torch.Tensor]]] = []

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        return _alias(self._encode(_flat(plain(tensor))))

    def write(self, tensor: torch.Tensor) -> torch.Tensor:
        """A buffer with the tensor's values. `finish` copies it back, if it is other memory."""
        tensor = plain(tensor)
        buffer = self.read(tensor)
        if buffer.data_ptr() != tensor.data_ptr():
            self.copy_later(tensor, buffer)
        return buffer

    def copy_later(self, tensor: torch.Tensor, buffer: torch.Tensor) -> None:
        op = self._op  # The function does not refer to this object, which would be a cycle.
        if tensor.numel():
            self._copies.append(
                (tensor, lambda: _decode(buffer, tensor.dtype, op).view(tensor.shape))
            )

    def finish(self) -> Callable[[Any], None] | None:
        """What writes the outputs once the round has ended, if any need that."""
        copies = self._copies

        def copy(_: Any) -> None:
            while copies:
                assign(*copies.pop())

        return copy if copies else None

    def _encode(self, flat: torch.Tensor) -> torch.Tensor:
        dtype, op = flat.dtype, self._op
        if op in ("and", "or", "xor") and (dtype.is_floating_point or dtype.is_complex):
            raise refused(f"a bitwise ReduceOp takes integers and bools, not {dtype}")
        if dtype in _DTYPES:
            return flat
        if op is None:
            return flat.view(torch.uint8)
        if dtype.is_complex:
            if op not in ("sum", "mean"):
                raise refused(f"only SUM and AVG can reduce {dtype}")
            return torch.view_as_real(flat).view(-1)
        if dtype is torch.uint64 and op != "mean":
            # With the sign bit flipped, the signed order is the unsigned one.
            signed = flat.view(torch.int64)
            return signed ^ _SIGN_BIT if op in ("min", "max") else signed
        if dtype not in _WIDER and not dtype.is_floating_point:
            raise unsupported(f"this reduction of {dtype}", "it for int64")
        return flat.to(_WIDER.get(dtype, torch.float32))


def _decode(buffer: torch.Tensor, dtype: torch.dtype, op: str | None) -> torch.Tensor:
    if dtype is torch.uint64 and op in ("min", "max"):
        buffer = buffer ^ _SIGN_BIT
    same_bytes = op is None or dtype.is_complex or dtype is torch.uint64
    return buffer.view(dtype) if same_bytes else buffer.to(dtype)


def assign(tensor: torch.Tensor, values: Callable[[], torch.Tensor]) -> None:
    """Writes an output from another thread than the caller's, and unseen by autograd."""
    (cuda.write if tensor.is_cuda else cuda.overwrite)(tensor, values)


def plain(tensor: Any) -> Any:
    """The tensor behind the result of a functional collective, once that is ready."""
    waits = type(tensor) is not torch.Tensor and hasattr(tensor, "trigger_wait")
    return tensor.trigger_wait() if waits else tensor


def _alias(flat: torch.Tensor) -> torch.Tensor:
    """The same memory in another storage. A NumPy view would forbid resizing the caller's."""
    if not flat.is_cpu:
        return flat
    return dlpack.from_dlpack(dlpack.to_dlpack(flat))  # type: ignore[attr-defined]


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise unsupported(f"a {type(tensor).__name__}", "tensors that hold their own elements")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise unsupported(f"tensors on {tensor.device}", "the CPU and CUDA")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise unsupported(
            "this collective on a sparse, nested or quantized tensor",
            "all_reduce of sparse COO tensors",
        )
    if (
        tensor.dtype in _DTYPES
        and tensor.is_contiguous()
        and not (tensor.requires_grad or tensor.is_neg())
    ):
        return tensor if tensor.dim() == 1 else tensor.view(-1)
    dense: torch.Tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A lone element counts as contiguous with any stride, which a view as bytes would refuse.
    return dense.as_strided((dense.numel(),), (1,))
