"""`connect`, and the methods of the Client that it returns."""

import builtins
import math
import operator
import os
import queue
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar, overload

import grpc
import numpy as np

from fanfold._api.binding import Binder, Outputs, Versions
from fanfold._api.files import read_tensors
from fanfold._api.job import Job, join
from fanfold._api.program import Program
from fanfold._api.reports import (
    Checkpoint,
    JobInfo,
    Plan,
    ServerInfo,
    to_job_info,
    to_plan,
    to_server_info,
)
from fanfold._api.reruns import Reruns
from fanfold._calls.call import Call, CallFuture, Outcome, Request, Results, to_deadline
from fanfold._calls.dispatcher import Dispatcher
from fanfold._calls.operands import Handle, Resident, check_named, to_operand
from fanfold._errors import Error, check_text, invalid
from fanfold._memory.arrays import (
    DTYPES,
    describe,
    dtype_name,
    filled_out,
    from_numpy,
    is_torch_dtype,
    to_destination,
)
from fanfold._protocol import pb, serialize
from fanfold._rounds.job_member import close_members_of
from fanfold._transport.address import parse_targets
from fanfold._transport.credentials import Credentials, File, credentials_from_environment
from fanfold._transport.fork import check_not_forked
from fanfold._transport.service_thread import check_may_wait

_Self = TypeVar("_Self", bound="Client")


def connect(
    target: str | Sequence[str] | None = None,
    *,
    namespace: str = "",
    timeout: float = 5.0,
    token: str | None = None,
    tls_ca: File | None = None,
    tls_cert: File | None = None,
    tls_key: File | None = None,
    tls_server_name: str | None = None,
) -> "Client":
    """Connects to "HOST:PORT", "unix:PATH" or a list of them, and fails if no server answers.

    The default target is FANFOLD_TARGET, or else 127.0.0.1:50051. With a list, resident tensors
    live on the first server, and other calls take turns among the servers that are up. `timeout`
    bounds each attempt to connect, now and after a loss; it does not bound calls.

    `token` goes with every call. A grpcs:// or https:// target uses TLS, and so does every TCP
    target once any `tls_` setting is given. Three of those are PEM files: the authority that signed
    the server's certificate, and this client's own certificate and key. `tls_server_name` is the
    name to expect, if it is not the target's host.
    With no target and none of these, they come from FANFOLD_TOKEN_FILE and FANFOLD_TLS_*.
    """
    if timeout is None or to_deadline(timeout) == math.inf:
        raise invalid(f"the timeout for connecting must be finite, not {timeout!r}")
    given = (token, tls_ca, tls_cert, tls_key, tls_server_name)
    if target is None and all(setting is None for setting in given):
        credentials = credentials_from_environment()
    else:
        credentials = Credentials(*given)
    dispatcher = Dispatcher(parse_targets(target), credentials, timeout)
    binder = Binder(namespace, dispatcher.ops)
    dispatcher.stream(first=False)
    return Client(dispatcher, binder)


class Client:
    """Made by `connect`. Any number of threads may share one. Every `timeout` is in seconds."""

    __module__ = "fanfold"

    def __init__(self, dispatcher: Dispatcher, binder: Binder) -> None:
        self._dispatcher = dispatcher
        self._binder = binder
        self._reruns = Reruns()
        weakref.finalize(self, dispatcher.retire).atexit = False

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a fanfold.Client cannot be pickled or copied; connect in each process")

    @property
    def namespace(self) -> str:
        return self._binder.namespace

    def close(self) -> None:
        """Leaves its jobs and disconnects. Open calls fail with CANCELLED; arrays stay valid."""
        close_members_of(self._dispatcher)
        self._dispatcher.close()

    @overload
    def run(
        self,
        op: Program,
        /,
        *,
        inputs: Mapping[str, Any] | None = None,
        out: Mapping[str, Any] | None = None,
        if_version: Versions | None = None,
        timeout: float | None = None,
    ) -> Outputs: ...

    @overload
    def run(
        self,
        op: str,
        /,
        *operands: Any,
        out: Any = None,
        if_version: Versions | None = None,
        timeout: float | None = None,
        **attributes: Any,
    ) -> Any: ...

    def run(
        self,
        op: str | Program,
        /,
        *operands: Any,
        inputs: Mapping[str, Any] | None = None,
        out: Any = None,
        if_version: Versions | None = None,
        timeout: float | None = None,
        **attributes: Any,
    ) -> Any:
        """Runs one op on `operands`, or a program on `inputs`.

        An op gives an array of the kind that it was given, or a tuple if it has several results;
        an update gives a new handle of its first operand. A program gives its outputs by name.

        `out` receives results. It must be contiguous, match in dtype and shape, and may overlap an
        input. After a failure its contents are undefined.
        """
        plain = not (operands or attributes) and if_version is None and timeout is None
        graph = op._to_graph() if plain and isinstance(op, Program) else None
        if graph and (outputs := self._reruns.run(graph, inputs, out)) is not None:
            return outputs
        request, finish = self._binder.run("run", op, operands, inputs, out, if_version, attributes)
        results = self._wait(request, timeout)
        if graph and results.resend and len(self._dispatcher.endpoints) == 1:
            self._reruns.add(graph, inputs, out, results.resend)
        return finish(results)

    def submit(
        self,
        op: str | Program,
        /,
        *operands: Any,
        inputs: Mapping[str, Any] | None = None,
        out: Any = None,
        if_version: Versions | None = None,
        timeout: float | None = None,
        **attributes: Any,
    ) -> Future[Any]:
        """As `run`, without waiting. Leave the operands and `out` alone until the future is done.

        Calls that touch the same resident tensor take effect in the order submitted. The future's
        callbacks run on the client's own threads: they may submit, but must not wait.
        """
        request, finish = self._binder.run("run", op, operands, inputs, out, if_version, attributes)
        return CallFuture(request, timeout, finish, self._dispatcher.start)

    def grad(
        self,
        op: str,
        /,
        *operands: Any,
        upstream: Any = None,
        out: Any = None,
        if_version: Versions | None = None,
        timeout: float | None = None,
        **attributes: Any,
    ) -> tuple[Any, ...]:
        """Each operand's gradient, or None where there is none. `upstream` is 1 by default."""
        request, finish = self._binder.grad(op, operands, upstream, out, if_version, attributes)
        gradients: tuple[Any, ...] = finish(self._wait(request, timeout))
        return gradients

    def explain(
        self,
        op: str | Program,
        /,
        *operands: Any,
        inputs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        **attributes: Any,
    ) -> Plan:
        """The plan that `run` would follow. Nothing runs, and large inputs are not sent."""
        request, _ = self._binder.run("explain", op, operands, inputs, None, None, attributes)
        return to_plan(self._wait(request, timeout).response)

    def shared_empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Any:
        """An array that the server reads and writes in place, over a unix: target.

        It is a PyTorch tensor if `dtype` is PyTorch's, and otherwise a NumPy array. It counts
        against the server's memory limit until it and its views are gone.
        """
        name = dtype_name(dtype)
        sizes = _to_shape(shape)
        stream = self._dispatcher.stream(first=True)
        if stream.shared is None:
            raise Error(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"cannot share memory with {stream.target}: that takes Linux, a unix:PATH target"
                " and access to PATH.shm",
            )
        size = max(1, math.prod(sizes) * DTYPES[name].itemsize)
        try:
            region = self._dispatcher.regions.create(size)
        except (OSError, OverflowError) as error:
            message = f"cannot allocate {describe(name, sizes)} in shared memory: {error}"
            raise Error(grpc.StatusCode.RESOURCE_EXHAUSTED, message) from None
        stream.shared.attach(region)
        array = np.ndarray(sizes, DTYPES[name], np.frombuffer(region, np.uint8))
        return from_numpy(array, "torch" if is_torch_dtype(dtype) else "numpy")

    def put(
        self,
        name: Handle | str,
        value: Any,
        *,
        if_absent: bool = False,
        if_version: Versions | None = None,
        timeout: float | None = None,
    ) -> Handle:
        """Stores a tensor on the server. With `if_absent`, one that is already there is kept."""
        operand, kind = to_operand(value)
        if isinstance(operand, Resident):
            raise invalid("put takes an array; to copy a resident tensor, get it first")
        head = self._put_head(if_absent, if_version)
        inputs = [(self._binder.name_of(name), operand)]
        results = self._wait(Request("put", head, inputs, resident=True, updates=True), timeout)
        return self._binder.handle(results.response.info, kind or "numpy")

    def put_zeros(
        self,
        name: Handle | str,
        shape: int | Sequence[int],
        dtype: Any = "float32",
        *,
        if_absent: bool = False,
        if_version: Versions | None = None,
        timeout: float | None = None,
    ) -> Handle:
        """As `put`, of zeros that the server makes, such as an optimizer's state."""
        tensor = pb.Tensor(
            name=self._binder.name_of(name), dtype=dtype_name(dtype), shape=_to_shape(shape)
        )
        head = self._put_head(if_absent, if_version) + serialize(
            pb.PutRequest, tensor=tensor, zeros=True
        )
        results = self._wait(Request("put", head, resident=True, updates=True), timeout)
        return self._binder.handle(
            results.response.info, "torch" if is_torch_dtype(dtype) else "numpy"
        )

    def put_all(
        self,
        tensors: Mapping[str, Any] | File,
        *,
        if_absent: bool = False,
        timeout: float | None = None,
    ) -> dict[str, Handle]:
        """Puts each tensor of a dict, or of a .safetensors or .npz file, under its own name.

        All are checked before the first is sent. A later failure names the tensor, and leaves the
        earlier ones stored. `timeout` bounds the whole call.
        """
        deadline = to_deadline(timeout)
        if isinstance(tensors, str | os.PathLike):
            tensors = read_tensors(tensors, self.namespace)
        handles: dict[str, Handle] = {}
        for name, value in check_named(tensors).items():
            left = None if timeout is None else max(0.0, deadline - time.monotonic())
            try:
                handles[name] = self.put(name, value, if_absent=if_absent, timeout=left)
            except Error as error:
                where = f"cannot put {name!r}, after {len(handles)} of {len(tensors)} tensors"
                raise Error(error.code, f"{where}: {error.message}") from None
        return handles

    def get(self, name: Handle | str, *, out: Any = None, timeout: float | None = None) -> Any:
        """A copy of a resident tensor: of the kind that was put for a handle, or a NumPy array."""
        key = self._binder.name_of(name)
        head = serialize(pb.GetRequest, name_space=self.namespace, name=key)
        outs = {} if out is None else {key: to_destination(out)}
        results = self._wait(Request("get", head, (), [key], outs, resident=True), timeout)
        array = results.arrays[key]
        if array is None:
            return out
        if out is not None:
            return filled_out(out, array)
        return from_numpy(array, name._kind if isinstance(name, Handle) else "numpy")

    def delete(
        self,
        name: Handle | str,
        *,
        if_version: Versions | None = None,
        timeout: float | None = None,
    ) -> None:
        head = serialize(
            pb.DeleteRequest,
            name_space=self.namespace,
            name=self._binder.name_of(name),
            if_version=self._binder.guards(if_version),
        )
        self._wait(Request("remove", head, resident=True, updates=True), timeout)

    def list(self, *, timeout: float | None = None) -> builtins.list[Handle]:
        """The namespace's resident tensors, sorted by name."""
        return [self._binder.handle(info) for info in self._list("", timeout)]

    def handle(self, name: Handle | str, *, timeout: float | None = None) -> Handle:
        """A handle of an existing tensor, with its present dtype, shape and version."""
        key = self._binder.name_of(name)
        # List starts after a given name, so pass one that sorts just before the wanted name.
        last = ord(key[-1]) if key else 0
        before = key[:-1] + (f"{chr(last - 1)}\U0010ffff" if last not in (0, 0xE000) else "")
        info = next((t for t in self._list(before, timeout) if t.name >= key), None)
        if info is None or info.name != key:
            raise Error(grpc.StatusCode.NOT_FOUND, f"there is no resident tensor {key!r}")
        return self._binder.handle(info, name._kind if isinstance(name, Handle) else "numpy")

    def checkpoint(self, *, timeout: float | None = None) -> Checkpoint:
        """Saves all namespaces under the server's --state-dir, and returns once that is durable."""
        response = self._wait(Request("checkpoint", b"", resident=True), timeout).response
        return Checkpoint(response.tensors, response.bytes)

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """Describes the first server, and the path that large tensors take to it."""
        deadline = to_deadline(timeout)
        response = self._wait(Request("info", b"", resident=True), timeout).response
        stream = self._dispatcher.stream(first=True, deadline=deadline)
        return to_server_info(response, stream.path(deadline))

    def join(
        self,
        job: str,
        *,
        rank: int | None = None,
        world_size: int,
        min_workers: int | None = None,
        straggler_wait: float | None = None,
        timeout: float | None = 300,
        durable: bool = False,
    ) -> Job:
        """Joins a job of this namespace as one of its workers, without waiting for the others.

        By default the job is strict: every rank contributes to every round, and large tensors are
        striped over the client's servers. `min_workers` makes it elastic, and `rank` optional: a
        round then closes `straggler_wait` seconds (0 by default) after that many are in, or as
        soon as every connected rank is. `timeout` bounds each round, and each wait for a restart.

        With `durable`, each step is on the server's disk before it is answered.
        """
        self._dispatcher.check_open()
        settings = rank, world_size, min_workers, straggler_wait, timeout, durable
        return join(self, self._dispatcher, self.namespace, job, *settings)

    def jobs(
        self, *, idle: bool = False, history: bool = False, timeout: float | None = None
    ) -> builtins.list[JobInfo]:
        """The namespace's jobs on the first server, with their workers and open rounds.

        `idle` adds the jobs that have weights and no workers, and `history` their last rounds.
        """
        request = serialize(
            pb.ListJobsRequest, name_space=self.namespace, idle=bool(idle), history=bool(history)
        )
        response = pb.ListJobsResponse.FromString(
            self._ask_rounds(0, "ListJobs", request, to_deadline(timeout))
        )
        return [to_job_info(job) for job in response.jobs]

    def abort(
        self, job: str, *, remove_weights: bool = False, timeout: float | None = None
    ) -> None:
        """Ends a job on every server, with ABORTED. Its weights stay, unless they are removed."""
        request = serialize(
            pb.AbortJobRequest,
            name_space=self.namespace,
            job=check_text(job, "a job's name"),
            remove_weights=bool(remove_weights),
        )
        deadline = to_deadline(timeout)
        servers = range(len(self._dispatcher.endpoints))
        found = False
        errors = []
        for server in servers:
            try:
                self._ask_rounds(server, "AbortJob", request, deadline)
                found = True
            except Error as error:
                if server == 0 or remove_weights:
                    errors.append(error)
                elif error.code is not grpc.StatusCode.NOT_FOUND:
                    # The first server alone can end a strict job, or one with no fragments.
                    warnings.warn(f"any fragments on one server go on: {error}", stacklevel=2)
        failures = [error for error in errors if error.code is not grpc.StatusCode.NOT_FOUND]
        if failures or not found:
            raise (failures or errors)[0]

    def _put_head(self, if_absent: bool, if_version: Versions | None) -> bytes:
        guards = self._binder.guards(if_version)
        return serialize(
            pb.PutRequest, name_space=self.namespace, if_absent=bool(if_absent), if_version=guards
        )

    def _ask_rounds(self, server: int, method: str, request: bytes, deadline: float) -> bytes:
        check_not_forked()
        stream = self._dispatcher.endpoints[server].open_stream(deadline)
        return stream.ask(f"/fanfold.v1.Rounds/{method}", request, deadline)

    def _list(self, after: str, timeout: float | None) -> Iterator[Any]:
        deadline = to_deadline(timeout)
        while True:
            head = serialize(pb.ListRequest, name_space=self.namespace, after=after)
            page = self._wait(Request("list", head, resident=True), timeout).response
            yield from page.tensors
            if not page.more:
                return
            after = page.tensors[-1].name
            timeout = max(0.0, deadline - time.monotonic())

    def _wait(self, request: Request, timeout: float | None) -> Results:
        check_may_wait("use submit")
        mailbox: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        call = Call(request, timeout, mailbox.put)
        try:
            self._dispatcher.start(call, waits=timeout is None and request.method == "run")
            outcome = mailbox.get()
        except BaseException:
            call.cancel()
            raise
        if isinstance(outcome, Results):
            return outcome
        try:
            raise outcome
        finally:
            del outcome  # It would form a cycle with this frame, which holds the operands.


def _to_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise invalid(f"shape {shape!r} is not a list of integers") from None
    if any(size < 0 for size in sizes):
        raise invalid(f"shape {list(sizes)} has a negative size")
    if any(size >= 1 << 63 for size in sizes):
        raise invalid(f"shape {list(sizes)} has a size that int64 cannot hold")
    return sizes
