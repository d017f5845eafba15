"""PyTorch's CUDA tensors, on their way to and from the host through pinned memory.

The copies run on streams of their own, so the caller's stream never waits for one. Only a host
thread waits: for the copies to the host before it sends, and for those to the device before it
reports a result. That result is then safe to use on any stream.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


def is_cuda(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and value.is_cuda


@functools.cache
def _copy_stream(device: Any, direction: Literal["to host", "to device"]) -> Any:
    """One for each direction, so that no result queues behind an input that is yet to be made."""
    return sys.modules["torch"].cuda.Stream(device)


def _pinned_like(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


@dataclass(frozen=True)
class CudaPlace:
    """A device, and the stream that the caller was using on it."""

    device: Any
    stream: Any

    @staticmethod
    def of(tensor: Any) -> "CudaPlace":
        return CudaPlace(tensor.device, sys.modules["torch"].cuda.current_stream(tensor.device))

    def __reduce__(self) -> Any:
        """Another process has no such stream, and takes its results on the CPU."""
        return str, ("torch",)

    def copy_of(self, host: Any) -> Any:
        """A new tensor on the device."""
        torch = sys.modules["torch"]
        with torch.cuda.stream(_copy_stream(self.device, "to device")):
            tensor = torch.empty(host.shape, dtype=host.dtype, device=self.device)
        # The allocator must not reuse the memory while the caller's kernels have yet to read it.
        tensor.record_stream(self.stream)
        write(tensor, lambda: _pinned_like(host).copy_(host))
        return tensor


def write(tensor: Any, values: Callable[[], Any]) -> None:
    """Copies into a CUDA tensor that no kernel is using, and waits for the copy.

    Any kernels that `values` launches run on the copy's stream.
    """
    torch, stream = sys.modules["torch"], _copy_stream(tensor.device, "to device")
    with torch.cuda.stream(stream), torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values(), non_blocking=True)
    stream.record_event().synchronize()


class Staging:
    """The pinned twins of one call's CUDA tensors. They may be used once `wait` has returned."""

    def __init__(self) -> None:
        # Each tensor is held, so that its memory stays its own while a copy reads it.
        self._twins: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._events: list[Any] = []

    @property
    def pending(self) -> bool:
        return bool(self._events)

    def twin(self, tensor: Any, *, filled: bool) -> Any:
        """A pinned tensor, the same one for the same view. It starts the copy if `filled`.

        Ask for all the filled ones first.
        """
        view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if view not in self._twins:
            torch, host = sys.modules["torch"], _pinned_like(tensor)
            stream = _copy_stream(tensor.device, "to host")
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
            if filled:
                with torch.cuda.stream(stream):
                    host.copy_(tensor.detach(), non_blocking=True)
            self._events.append(stream.record_event())
            self._twins[view] = tensor, host
        return self._twins[view][1]

    def wait(self) -> None:
        """Waits for the copies, and for the kernels that were using the tensors at the call."""
        while self._events:
            self._events.pop().synchronize()
