"""Job, a worker's public handle on a job."""

import contextlib
import functools
import os
import secrets
import socket
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from fanfold._api.round_arguments import (
    to_codec,
    to_feedback_key,
    to_integer,
    to_number,
    to_timeout,
)
from fanfold._api.round_requests import Caller, encoding_of, leaves_remainder, with_ties_once
from fanfold._api.strict_verbs import StrictVerbs
from fanfold._api.weight_verbs import WeightVerbs
from fanfold._calls.dispatcher import Dispatcher
from fanfold._errors import check_text, invalid
from fanfold._memory.cuda import Staging
from fanfold._protocol import pb
from fanfold._rounds.compression.codec import Codec
from fanfold._rounds.fragment_members import FragmentMembers
from fanfold._rounds.job_member import JobMember, describe_cause
from fanfold._rounds.round import RoundRequest
from fanfold._rounds.tensors import to_tensors_with_out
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
    durable: bool,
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
        durable=bool(durable),
    )
    if durable and not request.min_workers:
        raise invalid("durable= is for an elastic job; give min_workers= too")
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
    job = Job(request, FragmentMembers(client, dispatcher, request, to_timeout(timeout)))
    job._show_warnings()
    return job


class Job(StrictVerbs, WeightVerbs):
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

    def __init__(self, request: Any, members: FragmentMembers) -> None:
        self._request = request
        self._members = members
        self._member = member = members.first
        self._elastic = bool(request.min_workers)
        self._forms = {}
        self._caller = Caller(
            member.rank,
            request.world_size,
            member.buffers,
            self._elastic,
            member.has_feature("ties"),
        )
        weakref.finalize(self, members.request_leave).atexit = False

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: object, cause: BaseException | None, traceback: object) -> None:
        if cause is None:
            self.leave()
        else:
            for member in self._members.all():
                member.abort_and_leave(describe_cause(cause))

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
        return list(self._members.news.contributors)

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
                    request.encoding = encoding_of(codec, request)
                    adds_up = op not in ("min", "max")
                    if feedback_key is not None and adds_up and leaves_remainder(request):
                        request.encoding.remainder = remainders.of_all_reduce(feedback_key, arrays)

            return with_ties_once(
                self._caller, fields, to_tensors_with_out(tensors, out, staging), encode
            )

        return self._run(prepare, timeout, wait)

    def leave(self) -> None:
        """Waits for the open rounds, and leaves. It does not fail, and may be repeated."""
        for member in self._members.all():
            member.drain_and_leave()
        self._show_warnings(stacklevel=3)

    def _forget_remainders(self) -> None:
        """Makes the error feedback of later calls start afresh."""
        self._member.remainders.clear()

    def _show_warnings(self, stacklevel: int = 4) -> None:
        """Warns on the caller's thread, so that its filters apply and its line is named."""
        while self._members.news.warnings:
            with contextlib.suppress(IndexError):  # Another thread took the last.
                warnings.warn(self._members.news.warnings.popleft(), stacklevel=stacklevel)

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
        if key is None and weight is None and verb not in ("init", "latest"):
            return _constant_fields(verb, **fields)
        return pb.Contribution(kind=f"KIND_{verb.upper()}", **fields)

    def _run(
        self,
        prepare: Callable[[Staging], RoundRequest],
        timeout: float | None,
        wait: bool,
        member: JobMember | None = None,
        stacklevel: int = 4,
    ) -> Any:
        def checked(staging: Staging) -> tuple[RoundRequest, float | None]:
            seconds = None if timeout is None else to_timeout(timeout)
            return prepare(staging), seconds

        check_not_forked()
        try:
            return (member or self._member).perform(checked, wait)
        finally:
            self._show_warnings(stacklevel)


@functools.lru_cache(maxsize=256)
def _constant_fields(verb: str, **fields: Any) -> Any:
    """A Contribution that many rounds share, and so must not change. Making one is slow."""
    return pb.Contribution(kind=f"KIND_{verb.upper()}", **fields)
