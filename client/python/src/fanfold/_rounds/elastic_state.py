"""A worker of an elastic job: rounds match by key, so a call can be sent again after any loss."""

import functools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from fanfold._calls.decode import allocate
from fanfold._calls.dispatcher import Dispatcher
from fanfold._errors import Error, from_wire
from fanfold._memory.arrays import DTYPES, Array
from fanfold._protocol import pb, serialize
from fanfold._rounds import server_shard as wire
from fanfold._rounds.job_member import GRACE_SECONDS, JobMember
from fanfold._rounds.job_stream import JobStream
from fanfold._rounds.promise import Promise
from fanfold._rounds.stripes import stripes_of
from fanfold._rounds.tensors import Tensors, to_dense

_LATEST = pb.Contribution.KIND_LATEST
_STEP = pb.Contribution.KIND_STEP
_ROUNDS = (pb.Contribution.KIND_ALL_REDUCE, _STEP)
_UNAVAILABLE = grpc.StatusCode.UNAVAILABLE

# JoinResponse.features.
_FEATURES = {
    "exactly_once",
    "finite_steps",
    "average",
    "master_weights",
    "narrow_deltas",
    "job_warnings",
}

# Between attempts to join again. The pause doubles, and is drawn so that workers do not keep step.
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1.0


@dataclass(slots=True)
class _Call:
    promise: Promise
    fields: Any
    arrays: dict[str, Array]
    finish: Callable[..., Any]
    deadline: float
    part: wire.ServerShard | None = None  # The latest attempt.
    last_loss: str = ""  # Why the link that last carried it was lost, if one was.
    results: dict[str, Array] = field(default_factory=dict)  # Never out=, which may be the input.

    def explain(self, error: Error) -> Error:
        """A proxy that cuts every attempt would otherwise show only as a timeout."""
        loss = self.last_loss and f"; the call had been cut off: {self.last_loss}"
        return Error(error.code, error.message + loss)


class ElasticWorker(JobMember):
    def __init__(self, client: object, dispatcher: Dispatcher, join: Any, timeout: float) -> None:
        super().__init__(client, dispatcher, join, timeout)
        self._open: dict[Promise, _Call] = {}
        self._any_rank = not join.HasField("rank")
        self._streams = [self._connect(dispatcher.connect_timeout)]
        self.rank, self.epoch = self._streams[0].joined.rank, self._streams[0].joined.epoch
        self._weights_epoch = self.epoch  # In which the caller last got the weights.
        self._loss: Error | None = None  # Set while there is no stream.
        self._lost_at = self._retry_at = 0.0
        self._pause = _FIRST_PAUSE_SECONDS
        self._random = random.Random()  # Drawing from the global one would disturb a seeded run.
        if missing := _FEATURES.difference(self._streams[0].joined.features):
            self.warnings.append(self._lacks(f"the features {', '.join(sorted(missing))}"))
        self._begin()

    def start(
        self, fields: Any, tensors: Tensors, finish: Callable[..., Any], promise: Promise
    ) -> None:
        arrays = {name: to_dense(array) for name, array in tensors.arrays.items()}
        call = _Call(promise, fields, arrays, finish, time.monotonic() + self._timeout)
        with self._lock:
            if refusal := self._refusal() or self._unsupported(call):
                call.promise.set_exception(refusal)
            else:
                self._open[call.promise] = call
                self._send(call)

    def give_up(self, promise: Promise, cause: BaseException) -> None:
        if call := self._open.get(promise):
            self._withdraw(call, Error(grpc.StatusCode.CANCELLED, "the call was interrupted"))

    def _connect(self, timeout: float) -> JobStream:
        target, credentials = self._dispatcher.targets[0], self._dispatcher.credentials
        return JobStream(
            target, credentials, self._join, timeout, self._on_end, self.warnings.append
        )

    def _lacks(self, features: str) -> str:
        target = self._streams[0].target
        return f"the server at {target} is older than this client, and lacks {features}"

    def _unsupported(self, call: _Call, renamed: bool = False) -> Error | None:
        """Why an older server must not get the call. `renamed` says that the rank has changed."""
        features = self._streams[0].joined.features
        if call.fields.average and "average" not in features:
            return Error(grpc.StatusCode.UNIMPLEMENTED, self._lacks("the feature average"))
        if renamed and call.fields.kind in _ROUNDS and "exactly_once" not in features:
            cause = "another worker took this one's rank, under which the call may have counted"
            return Error(
                grpc.StatusCode.ABORTED, f"{cause}; {self._lacks('the feature exactly_once')}"
            )
        return None

    def _send(self, call: _Call) -> None:
        """Requires the lock. With no stream, the call waits for the next one."""
        # After a restart the job may be at an earlier step, which this contribution is not for.
        checking = call.fields.kind == _STEP and self._weights_epoch != self.epoch
        arrays = {} if checking else call.arrays
        tensors, upload = wire.encode_streamed(arrays, stripes_of(arrays.values()))
        head = (
            serialize(pb.Contribution, kind=_LATEST)
            if checking
            else call.fields.SerializeToString()
        )
        head += wire.encode_timeout(call.deadline - time.monotonic())
        tag = next(self._tags)
        call.part = wire.ServerShard(
            tag,
            wire.encode_message(tag, head + tensors),
            upload,
            functools.partial(self._place, call),
            functools.partial(self._on_result, call, checking),
        )
        if not self._streams[0].send(call.part):
            self._chores.put(None)

    def _place(self, call: _Call, result: Any) -> list[Array]:
        call.results = {
            tensor.name: allocate(tuple(tensor.shape), DTYPES[tensor.dtype], self._buffers)
            for tensor in result.tensors
        }
        return [span for own in stripes_of(call.results.values()) for span in own]

    def _on_result(self, call: _Call, checking: bool, result: Any) -> None:
        error = from_wire(result.code, result.message) if result.code else None
        if error and error.code is _UNAVAILABLE:
            return  # The server is draining, and the call is sent again once the stream ends.
        with self._lock:
            if call.promise not in self._open:
                return
            if not error and call.fields.kind in (_LATEST, _STEP):
                self._weights_epoch = self.epoch
                if checking and result.step == call.fields.key:
                    self._send(call)
                    return
            del self._open[call.promise]
            call.part = None
        try:
            if error:
                raise call.explain(error)
            if call.fields.kind in _ROUNDS:
                self.contributors = () if checking else tuple(result.contributors)
            value = call.finish(call.results, result.step)
        except Exception as failure:
            call.promise.set_exception(failure.with_traceback(None))
        else:
            call.results = {}
            call.promise.set_result(value)
        if self._leaving:
            self._chores.put(None)

    def _withdraw(self, call: _Call, error: Error) -> None:
        with self._lock:
            if self._open.pop(call.promise, None) is None:
                return
            if part := call.part:
                call.part = None
                self._streams[0].forget(part.tag)
                # The caller may now change its arrays, and only a lost stream drops half an upload.
                if not part.sent:
                    self._streams[0].cancel()
        self._chores.put(None)
        call.promise.set_exception(call.explain(error))

    def _on_end(self, stream: JobStream) -> None:
        self._chores.put(None)

    def _fail(self, error: Error, tell: str = "") -> None:
        with self._lock:
            self._failure = self._failure or error
            calls = list(self._open.values())
        self.retire()
        for call in calls:
            self._withdraw(call, error)

    def _tend(self) -> float:
        if (error := self._streams[0].error) and not self._loss:
            self._loss, self._lost_at = error, time.monotonic()
            self._retry_at, self._pause = 0.0, _FIRST_PAUSE_SECONDS
            if error.code is _UNAVAILABLE:
                for call in list(self._open.values()):
                    call.last_loss = error.message
        if self._loss and self._loss.code is not _UNAVAILABLE:
            self._fail(self._loss)
            return 0
        deadline = self._expire_calls()
        now = time.monotonic()
        if not self._loss or (self._is_idle() and now > self._lost_at + self._timeout):
            return deadline
        if now < self._retry_at:
            return min(deadline, self._retry_at)
        try:
            self._resume(
                self._rejoin(min(self._dispatcher.connect_timeout, max(0.1, deadline - now)))
            )
        except Error as failure:
            self._loss = Error(failure.code, failure.message)
            self._retry_at = time.monotonic() + self._pause * self._random.uniform(0.5, 1)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return 0

    def _expire_calls(self) -> float:
        """Returns when the next call expires."""
        grace = 0 if self._loss else GRACE_SECONDS
        deadline = self._next_check()
        for call in list(self._open.values()):
            if time.monotonic() < call.deadline + grace:
                deadline = min(deadline, call.deadline + grace)
            elif self._loss:
                message = f"could not join again within timeout={self._timeout} s"
                self._withdraw(call, Error(_UNAVAILABLE, f"{message}: {self._loss.message}"))
            else:
                message = f"{self._streams[0].target} gave no result in timeout={self._timeout} s"
                self._withdraw(call, Error(grpc.StatusCode.DEADLINE_EXCEEDED, message))
        return deadline

    def _rejoin(self, timeout: float) -> JobStream:
        self._join.rank, self._join.rejoin = self.rank, True
        try:
            return self._connect(timeout)
        except Error as error:
            if error.code is not grpc.StatusCode.FAILED_PRECONDITION or not self._any_rank:
                raise
        self._join.ClearField("rank")
        self._join.rejoin = False
        return self._connect(timeout)

    def _resume(self, stream: JobStream) -> None:
        """Sends the open calls again. The server knows which of them have counted."""
        refused = []
        with self._lock:
            renamed = stream.joined.epoch == self.epoch and stream.joined.rank != self.rank
            self.rank, self.epoch = stream.joined.rank, stream.joined.epoch
            self._streams, self._loss = [stream], None
            for call in self._open.values():
                call.part = None
                if error := self._unsupported(call, renamed):
                    refused.append((call, error))
                else:
                    self._send(call)
        for call, error in refused:
            self._withdraw(call, error)
