"""The "fanfold" back end of torch.distributed: a process group that is one strict job."""

import concurrent.futures
import datetime
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import grpc
import torch
import torch.distributed as dist

from fanfold._errors import Error
from fanfold._memory.arrays import DTYPES
from fanfold.torch._futures import to_torch_future
from fanfold.torch._rendezvous import connect_from_environment, join_through

_NAME = "fanfold"

_OPS = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max"}
_DTYPES = {getattr(torch, name) for name in DTYPES}

# The methods of a process group that this one refuses, each with the name that users know. Some
# methods have different names in different versions of PyTorch.
_UNSUPPORTED = {
    "all_gather_single_coalesced": "all_gather_coalesced",
    "all_to_all_single": "all_to_all_single",
    "allgather_coalesced": "all_gather_coalesced",
    "allgather_into_tensor_coalesced": "all_gather_coalesced",
    "allreduce_coalesced": "all_reduce_coalesced",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single",
    "gather": "gather",
    "gather_single": "gather",
    "recv": "recv",
    "recv_anysource": "recv",
    "reduce": "reduce",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "scatter": "scatter",
    "send": "send",
}


class CollectiveError(Error, RuntimeError):
    """A failed collective. It is a RuntimeError too, which code for other back ends catches."""


class UnsupportedError(CollectiveError, NotImplementedError):
    pass


def _unsupported(what: str, offer: str) -> UnsupportedError:
    message = f'the "{_NAME}" back end does not support {what}; it offers {offer}'
    return UnsupportedError(grpc.StatusCode.UNIMPLEMENTED, message)


def _require_recent_torch() -> None:
    """Older versions collect a Work written in Python while C++ still holds it, and DDP hangs."""
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 7):
        raise CollectiveError(
            grpc.StatusCode.FAILED_PRECONDITION,
            f'the "{_NAME}" back end needs PyTorch 2.7 or later, and this is {torch.__version__};'
            " upgrade, or keep another back end and use fanfold.torch.all_reduce_hook for DDP",
        )


class _Work(dist.Work):
    """A running collective.

    `copies` pairs each output that the round could not write in place with what it wrote instead.
    """

    def __init__(
        self,
        ended: concurrent.futures.Future[Any],
        outputs: list[torch.Tensor],
        copies: Sequence[tuple[torch.Tensor, torch.Tensor]] = (),
    ) -> None:
        super().__init__()
        self._outputs = outputs
        self._done: concurrent.futures.Future[Any] = ended
        if copies:
            self._done = concurrent.futures.Future()
            done = self._done
            ended.add_done_callback(lambda _: _copy_back(ended, copies, done))

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        try:
            _outcome(self._done, timeout.total_seconds() if timeout else None)
        except concurrent.futures.TimeoutError:
            message = f"the collective did not finish within {timeout}"
            raise CollectiveError(grpc.StatusCode.DEADLINE_EXCEEDED, message) from None
        return True

    def get_future(self) -> Any:
        return to_torch_future(self._done, self.result)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def is_completed(self) -> bool:
        return self._done.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        return self._done.exception() if self._done.done() else None


def _outcome(future: concurrent.futures.Future[Any], timeout: float | None) -> None:
    try:
        future.result(timeout)
    except Error as error:
        raise CollectiveError(error.code, error.message) from None


def _copy_back(
    ended: concurrent.futures.Future[Any],
    copies: Sequence[tuple[torch.Tensor, torch.Tensor]],
    done: concurrent.futures.Future[Any],
) -> None:
    try:
        ended.result()
        # Unlike no_grad, this also allows writing to tensors that were made for inference.
        with torch.inference_mode():
            for destination, source in copies:
                destination.copy_(source)
    except Exception as error:
        done.set_exception(error)
    else:
        done.set_result(None)


class _ProcessGroup(dist.ProcessGroup):
    def __init__(self, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> None:
        _require_recent_torch()
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name = self._description = ""
        client = self._client = connect_from_environment()
        seconds = timeout.total_seconds()
        self._job = join_through(
            store,
            rank,
            size,
            timeout,
            lambda name: client.join(name, rank=rank, world_size=size, timeout=seconds),
        )

    def getBackendName(self) -> str:
        return _NAME

    # PyTorch asks a group's C++ back end for the following, and this group has no such back end.

    def _get_backend(self, device: torch.device) -> Any:
        return self if device.type == "cpu" else super()._get_backend(device)

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def allreduce(self, tensors: Any, opts: Any = None) -> _Work:  # type: ignore[override]
        op = "SUM" if opts is None else opts.reduceOp.op.name
        if op not in _OPS:
            raise _unsupported(f"ReduceOp.{op}", ", ".join(_OPS))
        tensor = _only(tensors)
        dense = _dense(tensor)
        ended = self._start(self._job.all_reduce, dense, _OPS[op], out=dense)
        return _Work(ended, [tensor], [] if dense is tensor else [(tensor, dense)])

    def broadcast(self, tensors: Any, opts: Any = None) -> _Work:  # type: ignore[override]
        tensor = _only(tensors)
        dense = _dense(tensor)
        root, wire = 0 if opts is None else opts.rootRank, _movable(dense)
        ended = self._start(self._job.broadcast, wire, root, out=wire)
        return _Work(ended, [tensor], [] if dense is tensor else [(tensor, dense)])

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> _Work:
        rows, tensor = list(_only(outputs)), _dense(_only(inputs))
        if len(rows) != self.size() or any(
            (row.dtype, row.numel()) != (tensor.dtype, tensor.numel()) for row in rows
        ):
            raise ValueError(
                f"all_gather needs {self.size()} outputs of the input's dtype and size"
            )
        table = tensor.new_empty((len(rows), *tensor.shape))
        ended = self._start(self._job.all_gather, _movable(tensor), out=_movable(table))
        copies = [(row, own.view(row.shape)) for row, own in zip(rows, table, strict=True)]
        return _Work(ended, rows, copies)

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> _Work:
        tensor, dense = _dense(input), _dense(output)
        if (output.dtype, output.numel()) != (tensor.dtype, self.size() * tensor.numel()):
            raise ValueError(
                f"all_gather needs an output of the input's dtype and {self.size()} times its size"
            )
        table = _movable(dense.view(self.size(), *tensor.shape))
        ended = self._start(self._job.all_gather, _movable(tensor), out=table)
        return _Work(ended, [output], [] if dense is output else [(output, dense)])

    _allgather_base = all_gather_single

    def barrier(self, opts: Any = None) -> _Work:
        return _Work(self._start(self._job.barrier), [])

    def shutdown(self) -> None:
        self._job.leave()
        self._client.close()

    def abort(self) -> None:
        self._client.close()

    def _start(self, verb: Callable[..., Any], *args: Any, **options: Any) -> Any:
        try:
            return verb(*args, **options, wait=False)
        except Error as error:
            raise CollectiveError(error.code, error.message) from None


def _only(tensors: Any) -> Any:
    if isinstance(tensors, torch.Tensor):
        return tensors
    if len(tensors) != 1:
        raise _unsupported(f"{len(tensors)} tensors in one collective", "one at a time")
    return tensors[0]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if a round can write to it, and otherwise a contiguous copy."""
    if not tensor.is_cpu:
        raise _unsupported(f"tensors on {tensor.device}", "the CPU, and all_reduce_hook for DDP")
    if tensor.layout is not torch.strided:
        raise _unsupported("sparse tensors", "dense ones")
    return tensor.resolve_conj().resolve_neg().contiguous()


def _movable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, viewed as bytes if Fanfold lacks its dtype. That suits any copying collective."""
    return tensor if tensor.dtype in _DTYPES else tensor.detach().unsqueeze(-1).view(torch.uint8)


def _refusing(collective: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise _unsupported(collective, "all_reduce, broadcast, all_gather and barrier")

    return refuse


def register() -> None:
    for method, collective in _UNSUPPORTED.items():
        setattr(_ProcessGroup, method, _refusing(collective))
    dist.Backend.register_backend(_NAME, _ProcessGroup, devices=["cpu"])
