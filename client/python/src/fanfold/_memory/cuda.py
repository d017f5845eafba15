"""PyTorch's CUDA tensors, on their way to and from the host through pinned memory.

The copies run on side streams, so the caller's stream does not wait for them. Only a host
thread waits: for the copies to the host before it sends, and for those to the device before it
reports a result. That result is then safe to use on any stream.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal


def is_cuda(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and value.is_cuda


@functools.cache
def _copy_stream(device: Any, direction: Literal["to host", "to device"]) -> Any:
    """One for each direction, so that no result queues behind an input that is yet to be made.

    PyTorch deals streams from a pool for each priority, and few programs compute on the high one.
    """
    return sys.modules["torch"].cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def _copying_to(device: Any) -> Iterator[Any]:
    # A new thread is on GPU 0, where it would create a context but for the guard of the device.
    torch = sys.modules["torch"]
    with torch.cuda.device(device), torch.cuda.stream(stream := _copy_stream(device, "to device")):
        yield stream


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
        with _copying_to(self.device):
            tensor = torch.empty(host.shape, dtype=host.dtype, device=self.device)
        self.keep(tensor)
        write(tensor, lambda: _pinned_like(host).copy_(host))
        return tensor

    def keep(self, tensor: Any) -> None:
        """Stops the allocator from reusing a side stream's tensor while the caller's reads it."""
        tensor.record_stream(self.stream)


def write(tensor: Any, values: Callable[[], Any]) -> None:
    """Copies into a CUDA tensor that no kernel is using, and waits for the copy.

    Any kernels that `values` launches run on the copy's stream.
    """
    with _copying_to(tensor.device) as stream:
        overwrite(tensor, values)
        stream.record_event().synchronize()


def overwrite(tensor: Any, values: Callable[[], Any]) -> None:
    """Starts a copy into a tensor on any device, which autograd does not see as a change."""
    torch = sys.modules["torch"]
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        (tensor if tensor.is_sparse else tensor.data).copy_(values(), non_blocking=True)


class Staging:
    """The pinned twins of one call's CUDA tensors. They may be used once `wait` has returned."""

    def __init__(self) -> None:
        # Each tensor is held, so that its memory stays its own while a copy reads it.
        self._twins: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._events: list[tuple[Any, Any]] = []  # Each with its device.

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
            self._events.append((tensor.device, stream.record_event()))
            self._twins[view] = tensor, host
        return self._twins[view][1]

    def wait(self) -> None:
        """Waits for the copies, and for the kernels that were using the tensors at the call."""
        while self._events:
            device, event = self._events.pop()
            with sys.modules["torch"].cuda.device(device):
                event.synchronize()
