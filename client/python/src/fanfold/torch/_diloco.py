"""Streaming DiLoCo around the user's own loop and optimizer."""

import collections
import concurrent.futures
import statistics
import time
import warnings
from collections.abc import Collection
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
from fanfold.torch._model_fragments import check_optimizer, cut_evenly, live_tensors, shared_tensors

Weights = dict[str, torch.Tensor]

_DEFAULT_OUTER = SGD(lr=0.7, momentum=0.9, nesterov=True)

# How often a worker that waits for a result looks for a restart of a server.
_RESTART_CHECK_SECONDS = 0.5


@dataclass(slots=True)
class _InFlight:
    """A fragment's step, from its sending until its result is taken."""

    future: concurrent.futures.Future[Any]
    lateness: list[float]  # It has the seconds by which the step missed its round, if it did.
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

    @property
    def next_key(self) -> int:
        return self.key + bool(self.in_flight)


class _Pace:
    """How long the loop's steps take, without the time that DiLoCo adds."""

    def __init__(self) -> None:
        self._begun = time.monotonic()
        self._seconds: collections.deque[float] = collections.deque(maxlen=32)

    def on_step_begun(self) -> None:
        self._begun = time.monotonic()

    def on_step_ended(self) -> None:
        self._seconds.append(time.monotonic() - self._begun)

    def steps_in(self, seconds: float) -> int:
        return max(0, round(seconds / max(statistics.median(self._seconds), 1e-6)))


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
    up. Workers that end their loops on `job_step` end together.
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
        check_optimizer(optimizer, model)
        self._fragments = _plan(tensors, count, self._period, to_averaged_names(average))
        for fragment in self._fragments:
            initial = {name: tensors[name].detach().cpu() for name in fragment.names}
            job._run_on(fragment.name, job._init_request(initial, needs_same_model=True), timeout)
        for fragment in self._fragments:
            self._adopt(fragment, *self._latest(fragment), {})
        self._warn_of_lost_fragments()
        self._align()
        self._frozen = {n: x for n, x in model.named_parameters() if not x.requires_grad}
        self._epochs = job._members.epochs()
        self._has_sent = self._in_step = False
        self._pace = _Pace()
        self._hooks = [
            optimizer.register_step_pre_hook(lambda *_: setattr(self, "_in_step", True)),
            optimizer.register_step_post_hook(lambda *_: self._after_step()),
        ]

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
        if not self._unhook():
            return
        if not self._has_sent and (self.step or self._has_changed()):
            warnings.warn(
                f"DiLoCo drops what the model has learned, since the loop ended after {self.step}"
                " steps of the optimizer that DiLoCo was given, before anything was sent;"
                f" sync_every is {self._period}",
                stacklevel=3,
            )
        for fragment in self._fragments:
            if fragment.in_flight and self._await(fragment) and (result := self._take(fragment)):
                fragment.key, fragment.weights = result
            fragment.in_flight = None
            key, weights = self._latest(fragment, unless_at_step=fragment.key)
            self._adopt(fragment, key, fragment.weights if weights is None else weights, {})
        self._align()

    def _has_changed(self) -> bool:
        tensors = live_tensors(self._model)
        return any(
            not torch.equal(tensors[name].cpu(), weight)
            for fragment in self._fragments
            for name, weight in fragment.weights.items()
            if name not in fragment.averaged
        )

    def _warn_of_lost_fragments(self) -> None:
        """Fragments take their steps in turn, so none is two steps behind unless it was lost."""
        newest = max(fragment.key for fragment in self._fragments)
        for fragment in self._fragments:
            if newest > 1 and fragment.key == 0 == self._latest(fragment, unless_at_step=0)[0]:
                warnings.warn(
                    f"fragment {fragment.name} starts afresh, and others are at step {newest}; its"
                    " server has lost its weights, or they were removed",
                    stacklevel=3,
                )

    def _unhook(self) -> bool:
        hooks, self._hooks = self._hooks, []
        for hook in hooks:
            hook.remove()
        return bool(hooks)

    def _after_step(self) -> None:
        # PyTorch runs the hooks twice for an optimizer whose `step` calls its base class's.
        if not self._in_step:
            return
        self._in_step = False
        self.step += 1
        self.job_step += 1
        self._pace.on_step_ended()
        self._take_due_results()
        for fragment in self._fragments:
            if not fragment.in_flight and self.job_step >= self._sent_at(fragment):
                self._send(fragment)
        self._take_due_results()
        self._pace.on_step_begun()

    def _sent_at(self, fragment: _Fragment) -> int:
        """The `job_step` at which the deltas for the fragment's `key` go."""
        return fragment.key * self._period + fragment.end

    def _send(self, fragment: _Fragment) -> None:
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise invalid(
                    f"{name!r} was frozen when DiLoCo began, and so is not shared. To freeze it for"
                    " a while, do that once DiLoCo has begun"
                )
        tensors = live_tensors(self._model)
        sent, deltas = {}, {}
        for name, weight in fragment.weights.items():
            now = tensors[name].detach()
            keeps = self._overlap > 0 and name not in fragment.averaged
            now = now.to("cpu", memory_format=torch.contiguous_format, copy=keeps)
            deltas[name] = _distance(weight, now)
            if keeps:
                sent[name] = now
            # An overflow that a GradScaler skips still reaches BatchNorm's statistics.
            if not isinstance(tensors[name], nn.Parameter) and not deltas[name].isfinite().all():
                warnings.warn(f"the buffer {name!r} is not finite, and is reset", stacklevel=1)
                deltas[name].zero_()
        lateness: list[float] = []
        future = self._job.step(
            deltas,
            key=fragment.key,
            fragment=fragment.name,
            average=fragment.averaged,
            weight=self.weight,
            timeout=self._timeout,
            wait=False,
            _on_missed=lateness.append,
            **self._options,
        )
        fragment.in_flight = _InFlight(future, lateness, self.step + self._overlap, sent)
        self._has_sent = True

    def _take_due_results(self) -> None:
        for fragment in self._fragments:
            if not (call := fragment.in_flight) or self.step < call.due:
                continue
            if not self._await(fragment):
                call.due = self.step + self._sent_at(fragment) - self.job_step + self._overlap
                continue
            expected = fragment.next_key
            if result := self._take(fragment):
                self._adopt(fragment, *result, call.sent)
            if call.lateness or not result:
                self._catch_up(fragment.key != expected, sum(call.lateness))

    def _await(self, fragment: _Fragment) -> bool:
        """Returns false if the job has gone back, since the others may then need this worker."""
        assert fragment.in_flight is not None
        while concurrent.futures.wait([fragment.in_flight.future], _RESTART_CHECK_SECONDS).not_done:
            if (epochs := self._job._members.epochs()) == self._epochs:
                continue
            settled = [f for f in self._fragments if not f.in_flight or f.in_flight.future.done()]
            if len(settled) >= len(self._fragments) - 1:
                self._epochs = epochs
            if sum(self._go_back(other) for other in settled if other is not fragment):
                self._align()
                return False
        return True

    def _go_back(self, fragment: _Fragment) -> bool:
        """Takes the fragment's weights if a restart has lost some of its steps."""
        key, weights = self._latest(fragment, unless_at_step=fragment.next_key)
        if key >= fragment.next_key:
            return False
        fragment.in_flight = None
        self._adopt(fragment, key, weights, {})
        return True

    def _take(self, fragment: _Fragment) -> tuple[int, Weights] | None:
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

    def _catch_up(self, has_jumped: bool, lateness: float) -> None:
        """Takes the weights of the fragments that have moved without this worker."""
        for fragment in self._fragments:
            if not fragment.in_flight:
                key, weights = self._latest(fragment, unless_at_step=fragment.key)
                if weights is not None:
                    self._adopt(fragment, key, weights, {})
                    has_jumped = True
        if has_jumped:
            self._align()
            return
        # The worker is out of phase. It skips ahead, to the middle of the others' wait for it.
        seconds = lateness - self._job._request.straggler_wait_micros / 2e6
        self.job_step += min(self._pace.steps_in(seconds), self._period // len(self._fragments))

    def _latest(self, fragment: _Fragment, **fields: Any) -> tuple[int, Any]:
        request = self._job._latest_request(holds=bool(self._options["compress"]), **fields)
        latest: tuple[int, Any] = self._job._run_on(fragment.name, request, self._timeout)
        return latest

    def _align(self) -> None:
        """Moves `job_step` to where the job took its last step."""
        self.job_step = min(f.next_key * self._period + f.start for f in self._fragments)

    def _adopt(self, fragment: _Fragment, key: int, weights: Weights, sent: Weights) -> None:
        """A parameter keeps what it has learned since it was `sent`, which its next delta has."""
        if key < fragment.key:
            warnings.warn(
                f"the job has gone back from step {fragment.key} to step {key}, and the model with"
                " it. A server keeps every step only with --state-dir and join(durable=True)",
                stacklevel=1,
            )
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
