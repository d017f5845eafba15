"""A process group of torch.distributed that is one strict job.

It takes the place of PyTorch's whole ProcessGroup, and is not a Backend inside one. PyTorch hands
on only `wait` and `get_future` of a Work that comes from a Backend written in Python.
"""

import collections
import concurrent.futures
import datetime
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.profiler import record_function

from fanfold._errors import Error
from fanfold.torch._arguments import (
    Tensors,
    by_position,
    one_per_rank,
    only,
    require_like,
    require_same_dtypes,
    split_runs,
    to_list,
    to_lists,
)
from fanfold.torch._backend import NAME, ArgumentError, CollectiveError, refused
from fanfold.torch._buffers import Buffers, plain
from fanfold.torch._options import Options, to_options
from fanfold.torch._rendezvous import connect_from_environment, join_through
from fanfold.torch._sparse import entries_of, summing_into
from fanfold.torch._work import Work


def _collective(arguments: int) -> Callable[[Callable[..., Work]], Any]:
    """Makes a method of the group out of one that takes so many arguments and then Options."""

    def wrap(method: Callable[..., Work]) -> Any:
        @functools.wraps(method)
        def call(self: "ProcessGroup", *given: Any, **named: Any) -> Work:
            if named:
                given = by_position(given, named)
            options = to_options(given[arguments:])
            if options.timeout is None and self._timeout != self._job_timeout:
                options.timeout = self._timeout
            self._check_rank(options.root, "root")
            try:
                if not torch._C._autograd._profiler_enabled():
                    return method(self, *given[:arguments], options)
                with record_function(f"{NAME}:{method.__name__}") as span:
                    work = method(self, *given[:arguments], options)
                    work.end_span_when_done(span)
                return work
            except CollectiveError:
                raise
            except Error as error:
                raise ArgumentError(error.code, error.message) from None

        # Dynamo would otherwise trace the client, in calls that DDP makes inside a compiled model.
        return torch.compiler.disable(call)  # type: ignore[no-untyped-call]

    return wrap


class ProcessGroup(dist.ProcessGroup):
    """Where PyTorch has renamed a method, the group has it under each name."""

    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False

    def __init__(self, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._rank, self._size = rank, size  # Asking the base class is slow.
        self._name = self._description = ""
        self._store = store
        self._timeout = self._job_timeout = timeout.total_seconds()
        self._receives: set[concurrent.futures.Future[Any]] = set()  # Those that are open.
        # DDP's `join` counts the ranks with an all-reduce of one element, and keeps only the C++
        # half of its Work until the backward pass. Without the Python half, `wait` never returns.
        self._counts: collections.deque[Work] = collections.deque(maxlen=1024)
        client = self._client = connect_from_environment()
        self._job = join_through(
            store,
            rank,
            size,
            timeout,
            lambda name: client.join(name, rank=rank, world_size=size, timeout=self._timeout),
        )
        self._job._member.bad_calls_end_the_job = False

    # What PyTorch would otherwise ask of a Backend

    def getBackendName(self) -> str:
        return NAME

    _get_backend_name = getBackendName

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]

    def _get_backend(self, device: torch.device) -> Any:
        return self if device.type in ("cpu", "cuda") else super()._get_backend(device)

    get_backend = _get_backend

    def get_group_store(self) -> Any:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._timeout = timeout.total_seconds()

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        """Waits for the open rounds, unless one is a receive, for which nobody may ever send."""
        if all(receive.done() for receive in list(self._receives)):
            self._job.leave()
        self._client.close()

    def abort(self) -> None:
        self._client.close()

    # Reductions

    @_collective(1)
    def allreduce(self, tensors: Any, options: Options) -> Work:
        tensor = plain(only(tensors))
        if tensor.layout is torch.strided:
            work = self._all_reduce([tensor], options)
            if tensor.numel() == 1 and tensor._base is None and not tensor.requires_grad:
                self._counts.append(work)
            return work
        if options.op != "sum" or options.weight is not None:
            raise refused("a sparse all_reduce takes only ReduceOp.SUM")
        ended = self._job.all_gather(
            entries_of(tensor), stack=False, timeout=options.timeout, wait=False
        )
        return Work(ended, [tensor], summing_into(tensor))

    @_collective(1)
    def allreduce_coalesced(self, tensors: Tensors, options: Options) -> Work:
        return self._all_reduce(list(tensors), options)

    def _all_reduce(self, tensors: Tensors, options: Options) -> Work:
        buffers = _reducing(options, tensors)
        flat = _tree([buffers.write(tensor) for tensor in tensors])
        ended = self._job.all_reduce(
            flat, options.op, weight=options.weight, out=flat, timeout=options.timeout, wait=False
        )
        return Work(ended, tensors, buffers.finish())

    @_collective(1)
    def reduce(self, tensors: Any, options: Options) -> Work:
        tensor = only(tensors)
        buffers, at_root = _reducing(options, [tensor]), options.root == self._rank
        flat = buffers.write(tensor) if at_root else buffers.read(tensor)
        ended = self._exchange("reduce", [[flat]], [[flat]] * at_root, options)
        return Work(ended, [tensor], buffers.finish())

    @_collective(2)
    def reduce_scatter(self, outputs: Any, inputs: Any, options: Options) -> Work:
        outputs, inputs = to_list(outputs), to_lists(inputs)
        if len(outputs) != len(inputs):
            raise refused("reduce_scatter needs a list of inputs for each output")
        buffers = _reducing(options, outputs)
        pieces = [
            [buffers.read(t) for t in one_per_rank(own, self._size, "reduce_scatter")]
            for own in inputs
        ]
        require_like("reduce_scatter", outputs, [own[self._rank] for own in inputs])
        return self._reduce_scatter(outputs, pieces, buffers, options)

    @_collective(2)
    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, options: Options) -> Work:
        outputs, inputs = to_list(outputs), to_list(inputs)
        require_like("reduce_scatter_tensor", inputs, outputs, self._size)
        buffers = _reducing(options, outputs)
        pieces = [list(self._table(buffers.read(tensor))) for tensor in inputs]
        return self._reduce_scatter(outputs, pieces, buffers, options)

    reduce_scatter_single = reduce_scatter_single_coalesced
    reduce_scatter_tensor_coalesced = _reduce_scatter_base = reduce_scatter_single_coalesced

    def _reduce_scatter(
        self,
        outputs: Tensors,
        pieces: Sequence[Sequence[torch.Tensor]],
        buffers: Buffers,
        options: Options,
    ) -> Work:
        given = [[own[rank] for own in pieces] for rank in range(self._size)]
        received = [[buffers.write(tensor) for tensor in outputs]]
        return Work(
            self._exchange("reduce_scatter", given, received, options), outputs, buffers.finish()
        )

    # Copies

    @_collective(1)
    def broadcast(self, tensors: Any, options: Options) -> Work:
        tensor, buffers = only(tensors), Buffers()
        flat = buffers.write(tensor)
        ended = self._job.broadcast(
            flat, options.root, out=flat, timeout=options.timeout, wait=False
        )
        return Work(ended, [tensor], buffers.finish())

    @_collective(2)
    def allgather(self, outputs: Any, inputs: Any, options: Options) -> Work:
        rows, tensor = (
            one_per_rank(only(to_lists(outputs)), self._size, "all_gather"),
            only(inputs),
        )
        if any((row.dtype, row.numel()) != (tensor.dtype, tensor.numel()) for row in rows):
            return self._gather("uneven_all_gather", [[row] for row in rows], [tensor], options)
        buffers = Buffers()
        flat = buffers.read(tensor)
        table = flat.new_empty((len(rows), len(flat)))
        for row, own in zip(rows, table, strict=True):
            buffers.copy_later(row, own)
        ended = self._job.all_gather(flat, out=table, timeout=options.timeout, wait=False)
        return Work(ended, rows, buffers.finish())

    @_collective(2)
    def allgather_coalesced(self, outputs: Any, inputs: Tensors, options: Options) -> Work:
        return self._gather(
            "uneven_all_gather",
            one_per_rank(outputs, self._size, "all_gather_coalesced"),
            inputs,
            options,
        )

    @_collective(2)
    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, options: Options) -> Work:
        outputs, inputs, buffers = to_list(outputs), to_list(inputs), Buffers()
        require_like("all_gather_into_tensor", outputs, inputs, self._size)
        flat = _tree([buffers.read(tensor) for tensor in inputs])
        tables = _tree([self._table(buffers.write(tensor)) for tensor in outputs])
        ended = self._job.all_gather(flat, out=tables, timeout=options.timeout, wait=False)
        return Work(ended, outputs, buffers.finish())

    all_gather_single = all_gather_single_coalesced
    allgather_into_tensor_coalesced = _allgather_base = all_gather_single_coalesced

    @_collective(2)
    def gather(self, outputs: Any, inputs: Any, options: Options) -> Work:
        at_root = options.root == self._rank
        rows = one_per_rank(only(to_lists(outputs)), self._size, "gather") if at_root else []
        return self._gather("gather", [[row] for row in rows], [only(inputs)], options)

    @_collective(2)
    def gather_single(self, output: torch.Tensor, tensor: torch.Tensor, options: Options) -> Work:
        buffers, rows = Buffers(), []
        if options.root == self._rank:
            require_like("gather_into_tensor", [output], [tensor], self._size)
            rows = [[row] for row in list(self._table(buffers.write(output)))]
        ended = self._exchange("gather", [[buffers.read(tensor)]], rows, options)
        return Work(ended, [output], buffers.finish())

    gather_into_tensor = gather_single

    def _gather(self, verb: str, by_rank: list[Tensors], inputs: Tensors, options: Options) -> Work:
        if by_rank:
            require_like(verb.removeprefix("uneven_"), by_rank[self._rank], inputs)
        for own in by_rank:
            require_same_dtypes(verb.removeprefix("uneven_"), own, inputs)
        buffers = Buffers()
        received = [[buffers.write(tensor) for tensor in own] for own in by_rank]
        ended = self._exchange(
            verb, [[buffers.read(tensor) for tensor in inputs]], received, options
        )
        return Work(ended, [*itertools.chain(*by_rank)], buffers.finish())

    @_collective(2)
    def scatter(self, outputs: Any, inputs: Any, options: Options) -> Work:
        output, buffers, given = only(outputs), Buffers(), []
        if options.root == self._rank:
            rows = one_per_rank(only(to_lists(inputs)), self._size, "scatter")
            require_like("scatter", [output], [rows[self._rank]])
            given = [[buffers.read(row)] for row in rows]
        ended = self._exchange("scatter", given, [[buffers.write(output)]], options)
        return Work(ended, [output], buffers.finish())

    @_collective(2)
    def alltoall(self, outputs: Tensors, inputs: Tensors, options: Options) -> Work:
        buffers = Buffers()
        given = [buffers.read(tensor) for tensor in one_per_rank(inputs, self._size, "all_to_all")]
        received = [
            buffers.write(tensor) for tensor in one_per_rank(outputs, self._size, "all_to_all")
        ]
        return Work(self._all_to_all(given, received, options), list(outputs), buffers.finish())

    @_collective(4)
    def all_to_all_single(
        self,
        output: torch.Tensor,
        tensor: torch.Tensor,
        output_rows: Any,
        input_rows: Any,
        options: Options,
    ) -> Work:
        buffers = Buffers()
        given = split_runs(tensor, buffers.read(tensor), input_rows, self._size, "input")
        received = split_runs(output, buffers.write(output), output_rows, self._size, "output")
        return Work(self._all_to_all(given, received, options), [output], buffers.finish())

    alltoall_base = all_to_all_single

    def _all_to_all(self, given: Tensors, received: Tensors, options: Options) -> Any:
        require_like(
            "all_to_all, from this rank to itself,", [received[self._rank]], [given[self._rank]]
        )
        return self._exchange("all_to_all", [[t] for t in given], [[t] for t in received], options)

    # Point-to-point

    @_collective(3)
    def send(self, tensors: Tensors, peer: int, tag: int, options: Options) -> Work:
        tensor = only(tensors)
        self._check_peer(peer)
        ended = self._exchange("send", [[Buffers().read(tensor)]], [], options, peer=peer, tag=tag)
        return Work(ended, [tensor])

    @_collective(3)
    def recv(self, tensors: Tensors, peer: int, tag: int, options: Options) -> Work:
        self._check_peer(peer)
        return self._recv(only(tensors), options, peer=peer, tag=tag)

    @_collective(2)
    def recv_anysource(self, tensors: Tensors, tag: int, options: Options) -> Work:
        if self._size == 1:
            raise refused("the group has no other rank to receive from")
        return self._recv(only(tensors), options, tag=tag)

    recvAnysource = recv_anysource

    def _recv(self, tensor: torch.Tensor, options: Options, **fields: int) -> Work:
        buffers = Buffers()
        ended = self._exchange("recv", [], [[buffers.write(tensor)]], options, **fields)
        self._receives.add(ended)
        ended.add_done_callback(self._receives.discard)
        return Work(ended, [tensor], buffers.finish())

    # Barriers

    @_collective(0)
    def barrier(self, options: Options) -> Work:
        return Work(self._job.barrier(timeout=options.timeout, wait=False), [])

    def monitored_barrier(
        self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """As in Gloo, only rank 0 keeps the time. The error names every rank that is missing."""
        self.barrier(timeout if self._rank == 0 else None).wait()

    def _exchange(
        self,
        verb: str,
        given: list[Tensors],
        received: list[Tensors],
        options: Options,
        **fields: Any,
    ) -> Any:
        if verb.startswith("reduce"):
            fields |= {"op": options.op, "weight": options.weight}
        return self._job._start_between_buffers(
            verb, given, received, timeout=options.timeout, root=options.root, **fields
        )

    def _check_rank(self, rank: int, what: str) -> None:
        if not 0 <= rank < self._size:
            raise refused(f"the {what} is rank {rank}, which is not from 0 to {self._size - 1}")

    def _check_peer(self, peer: int) -> None:
        self._check_rank(peer, "peer")
        if peer == self._rank:
            raise refused(f"the peer is rank {peer} itself")

    def _table(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.view(self._size, len(flat) // self._size)


def _tree(tensors: Tensors) -> Any:
    return tensors[0] if len(tensors) == 1 else {str(i): t for i, t in enumerate(tensors)}


def _reducing(options: Options, tensors: Tensors) -> Buffers:
    if options.weight is not None and not all(t.is_floating_point() for t in tensors):
        raise refused("PREMUL_SUM takes only floats")
    return Buffers(options.op)
