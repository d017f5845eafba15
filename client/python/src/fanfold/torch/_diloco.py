"""Streaming DiLoCo around the user's own loop and optimizer."""

import threading
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import grpc
import torch
from torch import nn

from fanfold._api.job import Job
from fanfold._api.optimizers import SGD, Adam, encode_update
from fanfold._api.round_arguments import (
    to_averaged_names,
    to_codec,
    to_integer,
    to_merge_fields,
)
from fanfold._errors import Error, invalid
from fanfold.torch._model_fragments import cut_evenly, live_tensors, shared_tensors

Weights = dict[str, torch.Tensor]

_DEFAULT_OUTER = SGD(lr=0.7, momentum=0.9, nesterov=True)


@dataclass(slots=True)
class _InFlight:
    """A fragment's step, from its sending until its result is taken."""

    future: Future[Any]
    counted: threading.Event
    due: int  # The DiLoCo.step at which the result is taken.
    sent: Weights  # The parameters as they were, if training goes on meanwhile.


@dataclass(slots=True)
class _Fragment:
    name: str
    names: list[str]  # Of its tensors.
    averaged: list[str]
    # It is sent after the loop's steps from `start` to `end` of each period.
    start: int
    end: int

    key: int = 0
    weights: Weights = field(default_factory=dict)  # The job's at `key`, on the CPU.
    in_flight: _InFlight | None = None


class DiLoCo:
    """Trains `model` together with the other workers of an elastic job, which may come and go.

        with fanfold.torch.DiLoCo(job, model, optimizer, sync_every=100, fragments=4, overlap=5):
            for batch in batches:
                ...
                optimizer.step()

    The model starts from the job's weights, or sets them, and holds the job's again on leaving. It
    is cut into `fragments`, each of which is sent once in `sync_every` calls of `optimizer.step`.
    The result is taken `overlap` calls later, and training goes on meanwhile.

    The server applies `outer` to the parameters, and averages the buffers. Frozen parameters stay
    home. The other arguments are those of `Job.step`.

    `step` counts this loop's calls of `optimizer.step`. `job_step` is the job's position in the
    same unit, so it starts above 0 in a job that is under way, and jumps when this worker catches
    up.
    """

    __module__ = "fanfold.torch"

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        sync_every: int = 100,
        fragments: int = 1,
        overlap: int = 0,
        *,
        outer: SGD | Adam = _DEFAULT_OUTER,
        compress: str | None = None,
        clip_norm: float | None = None,
        merge: str = "mean",
        weight: float | None = None,
        average: Collection[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        if not isinstance(job, Job) or not job._caller.elastic:
            raise invalid("DiLoCo needs an elastic job; join with min_workers=")
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise invalid(
                "DiLoCo takes the place of DistributedDataParallel; give it the bare model"
            )
        # Accelerate and Lightning wrap the optimizer that has the hooks.
        optimizer = getattr(optimizer, "optimizer", optimizer)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise invalid(f"DiLoCo needs a torch.optim.Optimizer, not {type(optimizer).__name__}")
        self._period = _to_count(sync_every, "sync_every", 1)
        self._overlap = _to_count(overlap, "overlap", 0, self._period)
        count = _to_count(fragments, "fragments", 1, self._period)
        # A bad option would otherwise show only after the first period.
        encode_update(outer)
        to_codec(compress)
        to_merge_fields(clip_norm, merge)

        self.step = self.job_step = 0
        self.weight = weight
        self._job, self._model, self._timeout = job, model, timeout
        self._options: dict[str, Any] = {
            "update": outer,
            "compress": compress,
            "clip_norm": clip_norm,
            "merge": merge,
        }
        tensors = shared_tensors(model)
        self._fragments = _plan(tensors, count, self._period, to_averaged_names(average))
        for fragment in self._fragments:
            initial = {name: tensors[name].detach().cpu() for name in fragment.names}
            job._run_on(fragment.name, job._init_request(initial, needs_same_model=True), timeout)
        for fragment in self._fragments:
            self._adopt(fragment, *self._latest(fragment), {})
        self._align()
        self._hook: Any = optimizer.register_step_post_hook(lambda *_: self._after_step())

    def __enter__(self) -> "DiLoCo":
        return self

    def __exit__(self, kind: object, cause: BaseException | None, traceback: object) -> None:
        if cause is None:
            self.close()
        else:
            self._unhook()

    def close(self) -> None:
        """Waits for the fragments in flight, and gives the model the job's weights.

        What the model has learned since a fragment was last sent is dropped.
        """
        if self._unhook():
            for fragment in self._fragments:
                if fragment.in_flight and (result := self._await_result(fragment)):
                    fragment.key, fragment.weights = result
                key, weights = self._latest(fragment, unless_at_step=fragment.key)
                self._adopt(fragment, key, fragment.weights if weights is None else weights, {})
            self._align()

    def _unhook(self) -> bool:
        hook, self._hook = self._hook, None
        if hook:
            hook.remove()
        return bool(hook)

    def _after_step(self) -> None:
        self.step += 1
        self.job_step += 1
        self._take_due_results()
        for fragment in self._fragments:
            if (
                not fragment.in_flight
                and self.job_step >= self._period_start(fragment) + fragment.end
            ):
                self._send(fragment)
        self._take_due_results()

    def _period_start(self, fragment: _Fragment) -> int:
        """The `job_step` at which the period of the fragment's next sending starts."""
        return (fragment.key + bool(fragment.in_flight)) * self._period

    def _send(self, fragment: _Fragment) -> None:
        tensors = live_tensors(self._model)
        sent, deltas = {}, {}
        for name, weight in fragment.weights.items():
            now = tensors[name].detach()
            keeps = self._overlap > 0 and name not in fragment.averaged
            now = now.to("cpu", memory_format=torch.contiguous_format, copy=keeps)
            deltas[name] = _distance(weight, now)
            if keeps:
                sent[name] = now
        counted = threading.Event()
        future = self._job.step(
            deltas,
            key=fragment.key,
            fragment=fragment.name,
            average=fragment.averaged,
            weight=self.weight,
            timeout=self._timeout,
            wait=False,
            _on_counted=counted.set,
            **self._options,
        )
        fragment.in_flight = _InFlight(future, counted, self.step + self._overlap, sent)

    def _take_due_results(self) -> None:
        for fragment in self._fragments:
            if (call := fragment.in_flight) and self.step >= call.due:
                expected = fragment.key + 1
                if result := self._await_result(fragment):
                    self._adopt(fragment, *result, call.sent)
                if not call.counted.is_set():
                    self._catch_up(has_jumped=fragment.key != expected)

    def _await_result(self, fragment: _Fragment) -> tuple[int, Weights] | None:
        """The step and the weights, or None if the job has left this worker far behind."""
        call, fragment.in_flight = fragment.in_flight, None
        assert call is not None
        try:
            result: tuple[int, Weights] = call.future.result()
        except Error as error:
            if error.code is not grpc.StatusCode.OUT_OF_RANGE:
                raise
            return None
        finally:
            self._job._show_warnings()
        return result

    def _catch_up(self, has_jumped: bool) -> None:
        """Takes the weights of the fragments that have moved without this worker."""
        for fragment in self._fragments:
            if not fragment.in_flight:
                key, weights = self._latest(fragment, unless_at_step=fragment.key)
                if weights is not None:
                    self._adopt(fragment, key, weights, {})
                    has_jumped = True
        if has_jumped:
            self._align()

    def _latest(self, fragment: _Fragment, **fields: Any) -> tuple[int, Any]:
        request = self._job._latest_request(holds=bool(self._options["compress"]), **fields)
        latest: tuple[int, Any] = self._job._run_on(fragment.name, request, self._timeout)
        return latest

    def _align(self) -> None:
        """Moves `job_step` to where the job took its last step."""
        self.job_step = min(self._period_start(f) + f.start for f in self._fragments)

    def _adopt(self, fragment: _Fragment, key: int, weights: Weights, sent: Weights) -> None:
        """A parameter keeps what it has learned since it was `sent`, which its next delta has."""
        fragment.key, fragment.weights = key, weights
        tensors = live_tensors(self._model)
        for name, weight in weights.items():
            tensor = tensors[name].detach()
            if name in sent:
                tensor.copy_(weight + _distance(tensor.cpu(), sent[name]))
            else:
                tensor.copy_(weight)


def _to_count(value: Any, what: str, least: int, sync_every: int | None = None) -> int:
    count = to_integer(value, what)
    if count < least:
        raise invalid(f"{what} must be at least {least}, not {count}")
    if sync_every is not None and count > sync_every:
        raise invalid(
            f"{what} is {count}, and cannot be more than sync_every, which is {sync_every}"
        )
    return count


def _plan(tensors: Weights, count: int, period: int, average: list[str]) -> list[_Fragment]:
    """Fragments of about equal size, in the model's order, which take equal turns in a period."""
    if unknown := set(average) - tensors.keys():
        raise invalid(f"average= names {min(unknown)!r}, which is no tensor that DiLoCo shares")
    names = list(tensors)
    runs = cut_evenly([tensors[name].nbytes for name in names], min(count, len(names)))
    fragments = []
    for index, run in enumerate(runs):
        own = names[run.start : run.stop]
        averaged = [n for n in own if n in average or not isinstance(tensors[n], nn.Parameter)]
        start, end = (turn * period // len(runs) for turn in (index, index + 1))
        fragments.append(_Fragment(str(index) if len(runs) > 1 else "", own, averaged, start, end))
    return fragments


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a - b, with no rounding to 16 bits. It is 0 where both are one infinity, as in a mask."""
    if not a.is_floating_point():
        return a - b
    wide = torch.promote_types(a.dtype, torch.float32)
    distance = a.to(wide) - b.to(wide)
    return distance if distance.sum().isfinite() else distance.masked_fill_(a == b, 0)
