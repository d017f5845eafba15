"""Job, a worker's public handle on a job."""

import contextlib
import functools
import os
import secrets
import socket
import warnings
import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, TypeVar

from fanfold._api.optimizers import SGD, Adam, encode_update
from fanfold._api.round_arguments import (
    to_averaged_names,
    to_codec,
    to_feedback_key,
    to_integer,
    to_number,
    to_timeout,
)
from fanfold._api.round_requests import Caller, with_ties_once
from fanfold._api.strict_verbs import StrictVerbs
from fanfold._calls.dispatcher import Dispatcher
from fanfold._errors import check_text, invalid
from fanfold._memory.cuda import Staging
from fanfold._protocol import pb
from fanfold._rounds.compression.codec import Codec
from fanfold._rounds.compression.encoder import Encoding
from fanfold._rounds.job_member import JobMember, describe_cause
from fanfold._rounds.round import RoundRequest
from fanfold._rounds.tensors import Tensors, deliver, same_bytes, to_tensors, to_tensors_with_out
from fanfold._transport.fork import check_not_forked

_Self = TypeVar("_Self", bound="Job")


def join(
    client: object,
    dispatcher: Dispatcher,
    namespace: str,
    name: str,
    rank: int | None,
    world_size: int,
    min_workers: int | None,
    straggler_wait: float | None,
    timeout: float | None,
) -> "Job":
    """Implements `Client.join`."""
    check_not_forked()
    request = pb.JoinRequest(
        name_space=namespace,
        job=check_text(name, "a job's name"),
        world_size=to_integer(world_size, "world_size"),
        rank=None if rank is None else to_integer(rank, "rank"),
        min_workers=0 if min_workers is None else to_integer(min_workers, "min_workers"),
        host=socket.gethostname(),
        pid=os.getpid(),
        worker_id=secrets.randbits(64),
        outlasts_others=True,
    )
    if straggler_wait is not None:
        if not request.min_workers:
            raise invalid("straggler_wait= is for an elastic job; give min_workers= too")
        seconds = to_number(straggler_wait, "straggler_wait")
        if not seconds >= 0:
            raise invalid(f"straggler_wait must be a number of seconds, not {straggler_wait!r}")
        request.straggler_wait_micros = round(min(seconds, 1e9) * 1e6)
    if rank is None and not request.min_workers:
        raise invalid(
            "a strict job needs rank=; give that, or min_workers= of 1 or more for an elastic job"
        )
    job = Job(request, JobMember(client, dispatcher, request, to_timeout(timeout)))
    job._show_warnings()
    return job


class Job(StrictVerbs):
    """One worker's place in a job, made by `Client.join`. A `with` block leaves at its end.

    A contribution is an array, a number, or a tree of them: any nesting of dicts, lists, tuples and
    JAX pytrees. Its result has the same structure, and is of the same framework. With `wait=False`
    a call returns a `concurrent.futures.Future` at once: leave its tensors and `out` alone until
    that is done. A call's `timeout` replaces the job's.

    `out` receives the result, and may be the contribution itself. It must be contiguous and match
    in dtype and shape. After a failure its contents are undefined.

    Any failure of a call ends a strict job, on every rank.
    """

    __module__ = "fanfold"

    def __init__(self, request: Any, member: JobMember) -> None:
        self._request = request
        self._member = member
        self._elastic = bool(request.min_workers)
        self._weight_form = Tensors()  # The weights as the caller knows them, without arrays.
        self._caller = Caller(
            member.rank,
            request.world_size,
            member.buffers,
            self._elastic,
            member.has_feature("ties"),
        )
        weakref.finalize(self, member.request_leave).atexit = False

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: object, cause: BaseException | None, traceback: object) -> None:
        if cause is None:
            self.leave()
        else:
            self._member.abort_and_leave(describe_cause(cause))

    def __reduce__(self) -> Any:
        raise TypeError("a fanfold.Job cannot be pickled or copied; join in each process")

    def __repr__(self) -> str:
        return f"<fanfold.Job {self.name!r}: rank {self.rank} of {self.world_size}>"

    @property
    def name(self) -> str:
        return str(self._request.job)

    @property
    def rank(self) -> int:
        return self._member.rank

    @property
    def world_size(self) -> int:
        return int(self._request.world_size)

    @property
    def epoch(self) -> int:
        """Random, and new whenever the job starts afresh on its first server."""
        return self._member.epoch

    @property
    def contributors(self) -> list[int]:
        """The sorted ranks that were counted in the round that ended last."""
        return list(self._member.contributors)

    def all_reduce(
        self,
        tensors: Any,
        op: str = "sum",
        *,
        weight: float | None = None,
        key: int | None = None,
        out: Any = None,
        compress: str | None = None,
        feedback: bool | str = True,
        timeout: float | None = None,
        wait: bool = True,
    ) -> Any:
        """The "sum", "mean", "min", "max", "product", "and", "or" or "xor" over the ranks.

        A sum is that of weight times tensor, and a mean is that over the sum of the weights. In an
        elastic job, `key` names the round.

        `compress` is "int8", "int4", "bfloat16" or "float16": the form in which floats travel, both
        ways. What this rank's encoding loses is added to its next call that has the same `feedback`
        key, names, dtypes and shapes. True is the default key, and False feeds nothing back. Nor
        do "min" and "max".
        """

        def prepare(staging: Staging) -> RoundRequest:
            codec, feedback_key = to_codec(compress), to_feedback_key(feedback)
            fields = self._fields("all_reduce", key, weight, codec, op=check_text(op, "op"))

            def encode(request: RoundRequest) -> None:
                if codec:
                    remainders, arrays = self._member.remainders, request.tensors.arrays
                    request.encoding = _encoding(codec, request)
                    adds_up = op not in ("min", "max")
                    if feedback_key is not None and adds_up and _leaves_remainder(request):
                        request.encoding.remainder = remainders.of_all_reduce(feedback_key, arrays)

            return with_ties_once(
                self._caller, fields, to_tensors_with_out(tensors, out, staging), encode
            )

        return self._run(prepare, timeout, wait)

    def init(self, weights: Any, *, timeout: float | None = None) -> None:
        """Gives an elastic job its weights, at step 0, unless it has some already.

        It warns if the job's have other names, dtypes or shapes than these.
        """

        def prepare(staging: Staging) -> RoundRequest:
            fields, tensors = self._fields("init"), to_tensors(weights, staging)
            self._weight_form = replace(tensors, arrays={})
            tied = tensors.ties if self._caller.can_share_ties else {}
            return RoundRequest(fields, tensors, lambda arrays, step: None, tied=tied)

        self._run(prepare, timeout, True)

    def latest(self, *, timeout: float | None = None) -> tuple[int, Any]:
        """The step and the weights of an elastic job, in the form that `init` was given."""
        latest: tuple[int, Any] = self._run(
            lambda _: _returning_weights(self._fields("latest"), self._weight_form), timeout, True
        )
        return latest

    def step(
        self,
        deltas: Any,
        *,
        key: int | None = None,
        update: SGD | Adam,
        weight: float | None = None,
        average: Collection[str] | None = None,
        compress: str | None = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> Any:
        """Applies `update` to the mean of the ranks' deltas, once. Returns (key + 1, weights).

        `key` is the step of the weights that the deltas belong to. If the server has restarted at
        another step, this returns that step and its weights instead, with no contributors.

        The weights named in `average` have the mean subtracted from them, with no optimizer, as
        BatchNorm's statistics need. Deltas that are not finite are refused, unless `weight` is 0.

        `compress` is as for `all_reduce`, with error feedback by each delta's name. The job then
        keeps a copy of the weights, so that the server can send only how they have changed.
        """

        def prepare(staging: Staging) -> RoundRequest:
            codec = to_codec(compress)
            fields, tensors = self._fields("step", key, weight, codec), to_tensors(deltas, staging)
            fields.MergeFromString(encode_update(update))
            fields.average.extend(to_averaged_names(average))
            self._weight_form = _form_after_step(self._weight_form, tensors)
            request = _returning_weights(fields, replace(self._weight_form, arrays=tensors.arrays))
            if self._caller.can_share_ties:
                request.tied = _tied_deltas(request, tensors.ties, readable=not staging.pending)
            if codec:
                request.encoding = _encoding(codec, request)
                if _leaves_remainder(request):
                    request.encoding.remainder = self._member.remainders.of_steps
            return request

        return self._run(prepare, timeout, wait)

    def leave(self) -> None:
        """Waits for the open rounds, and leaves. It does not fail, and may be repeated."""
        self._member.drain_and_leave()
        self._show_warnings(stacklevel=3)

    def _forget_remainders(self) -> None:
        """Makes the error feedback of later calls start afresh."""
        self._member.remainders.clear()

    def _show_warnings(self, stacklevel: int = 4) -> None:
        """Warns on the caller's thread, so that its filters apply and its line is named."""
        while self._member.warnings:
            with contextlib.suppress(IndexError):  # Another thread took the last.
                warnings.warn(self._member.warnings.popleft(), stacklevel=stacklevel)

    def _fields(
        self,
        verb: str,
        key: Any = None,
        weight: Any = None,
        codec: Codec | None = None,
        **fields: Any,
    ) -> Any:
        """The Contribution for a verb, without tensors. It refuses what this kind of job lacks."""
        if self._elastic and verb in ("send", "recv"):
            raise invalid(f"{verb} is not for an elastic job, whose ranks come and go")
        if self._elastic and verb not in ("all_reduce", "init", "latest", "step"):
            raise invalid(
                f"{verb.removeprefix('uneven_')} needs every rank, so it is not for an elastic job"
            )
        if not self._elastic and verb in ("init", "latest", "step"):
            raise invalid(f"{verb} is for an elastic job; join with min_workers=")
        if self._elastic and verb in ("all_reduce", "step"):
            if key is None:
                raise invalid(f"{verb} needs key= in an elastic job, to name the round")
            fields["key"] = to_integer(key, "key", range(1 << 64))
        elif verb in ("send", "recv"):
            fields["key"] = to_integer(key, "tag", range(1 << 64))
        elif key is not None:
            raise invalid("key= is for an elastic job; strict rounds match by their order")
        if weight is not None:
            fields["weight"] = to_number(weight, "weight")
        if codec:
            fields["compression"] = codec.number
        if key is None and weight is None:
            return _constant_fields(verb, **fields)
        return pb.Contribution(kind=f"KIND_{verb.upper()}", **fields)

    def _run(
        self, prepare: Callable[[Staging], RoundRequest], timeout: float | None, wait: bool
    ) -> Any:
        def checked(staging: Staging) -> tuple[RoundRequest, float | None]:
            seconds = None if timeout is None else to_timeout(timeout)
            return prepare(staging), seconds

        check_not_forked()
        try:
            return self._member.perform(checked, wait)
        finally:
            self._show_warnings()


@functools.lru_cache(maxsize=256)
def _constant_fields(verb: str, **fields: Any) -> Any:
    """A Contribution that many rounds share, and so must not change. Making one is slow."""
    return pb.Contribution(kind=f"KIND_{verb.upper()}", **fields)


def _returning_weights(fields: Any, tensors: Tensors) -> RoundRequest:
    return RoundRequest(fields, tensors, lambda arrays, step: (step, deliver(tensors, arrays)))


def _form_after_step(known: Tensors, deltas: Tensors) -> Tensors:
    """The weights come back like the deltas. A tree whose deltas leave some out stays as it was."""
    left_out = {name: kind for name, kind in known.kinds.items() if name not in deltas.kinds}
    keeps_tree = left_out and known.structure and not known.structure.is_flat_dict
    structure = known.structure if keeps_tree else deltas.structure
    return Tensors(deltas.kinds | left_out, structure=structure, ties=known.ties)


def _tied_deltas(step: RoundRequest, aliases: dict[str, str], readable: bool) -> dict[str, str]:
    """The ties of the weights that hold for their deltas too.

    `aliases` has the deltas that are one array. Most are separate arrays, so those that are
    `readable` are compared.
    """
    deltas, averaged = step.tensors.arrays, set(step.fields.average)
    return {
        name: first
        for name, first in step.tensors.ties.items()
        if {name, first} <= deltas.keys()
        and (name in averaged) == (first in averaged)
        and (aliases.get(name) == first or (readable and same_bytes(deltas[name], deltas[first])))
    }


def _encoding(codec: Codec, request: RoundRequest) -> Encoding:
    """The request's encoding, without error feedback."""
    averaged = set(request.fields.average)
    sizes = {
        name: codec.encoded_bytes(array.size)
        for name, array in request.tensors.arrays.items()
        if codec.applies_to(array) and name not in averaged
    }
    return Encoding(codec, sizes)


def _leaves_remainder(request: RoundRequest) -> bool:
    """Whether the request has encoded tensors that the server will read."""
    unread = request.fields.HasField("weight") and request.fields.weight == 0
    return bool(request.encoding and request.encoding.sizes) and not unread
