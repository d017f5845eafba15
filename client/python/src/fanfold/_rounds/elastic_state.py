"""Membership of an elastic job: calls fail alone, and a worker that loses its server joins again.

Rounds match by key and the server counts each worker once, so any open call can be sent again.

Whether a round keeps its remainder is known only when it ends. A round is therefore held back while
an earlier one has its remainder, so that what it is fed does not depend on timing.
"""

import math
from collections.abc import Sequence
from typing import Any

import grpc

from fanfold._errors import Error
from fanfold._protocol import pb
from fanfold._rounds.member_state import (
    SERVER_GRACE_SECONDS,
    Driver,
    MemberConfig,
    MemberState,
    RoundInfo,
)
from fanfold._transport.backoff import Backoff

_ALL_REDUCE = pb.Contribution.KIND_ALL_REDUCE
_LATEST = pb.Contribution.KIND_LATEST
_STEP = pb.Contribution.KIND_STEP
_UNAVAILABLE = grpc.StatusCode.UNAVAILABLE

# The entries of JoinResponse.features that this client expects.
_FEATURES = frozenset(
    {
        "exactly_once",
        "finite_steps",
        "average",
        "master_weights",
        "narrow_deltas",
        "job_warnings",
        "any_rank",
        "weights_epoch",
    }
)


class ElasticState(MemberState):
    def __init__(self, config: MemberConfig, driver: Driver) -> None:
        super().__init__(config, driver)
        self._features: frozenset[str] = frozenset()
        self._remainder_holders: dict[object, int] = {}  # By remainder, the round that has it.
        # By round, oldest first, its weights' epoch. Some of the rounds may have finished since.
        self._held_back: dict[int, int] = {}
        self._first_epoch = 0
        # By fragment, the epoch in which the caller last got its weights.
        self._weights_epochs: dict[str, int] = {}
        self._loss: Error | None = None  # Why there is no stream, while there is none.
        self._dial_failed = False  # A dial has failed since the last one that succeeded.
        self._lost_at = 0.0  # When the last stream that had joined was lost.
        self._cut_off_by: dict[int, str] = {}  # By round, why its last stream was lost.
        self._dialling = False
        self._next_dial = math.inf
        self._backoff = Backoff(config.join.worker_id)

    def join_request(self) -> Any:
        request = pb.JoinRequest(any_rank=not self._config.join.HasField("rank"))
        request.MergeFrom(self._config.join)
        if self._admitted:
            request.rank, request.rejoin = self.rank, True
        return request

    def next_deadline(self) -> float:
        return math.inf if self._closing else min(self._next_dial, self._next_expiry())

    def on_joined(self, server: int, response: Any) -> None:
        rank_was_taken = response.epoch == self.epoch and response.rank != self.rank
        self.rank, self.epoch = response.rank, response.epoch
        self._features = frozenset(response.features)
        self._held_back.clear()
        self._loss, self._dialling, self._dial_failed = None, False, False
        if self._config.join.durable and "durable" not in self._features:
            self.on_abort(Error(grpc.StatusCode.UNIMPLEMENTED, self._lacks("the feature durable")))
            return
        if not self._admitted:
            self._first_epoch = self.epoch
            if missing := ", ".join(sorted(_FEATURES - self._features)):
                self._driver.warn(self._lacks(f"the features {missing}"))
            self._admit()
        may_count_twice = rank_was_taken and "exactly_once" not in self._features
        for round_id, info in list(self._open.items()):
            if may_count_twice and info.kind in (_ALL_REDUCE, _STEP):
                cause = "another worker took this one's rank, under which the call may have counted"
                message = f"{cause}; {self._lacks('the feature exactly_once')}"
                self._finish(round_id, Error(grpc.StatusCode.ABORTED, message))
            else:
                self._send(round_id, self._weights_epoch_of(round_id))

    def on_shard_done(self, server: int, round_id: int, error: Error | None, now: float) -> None:
        info = self._open.get(round_id)
        # UNAVAILABLE comes from a draining server. The round is sent again after the stream ends.
        if info is None or (error and error.code is _UNAVAILABLE):
            return
        if error is None and info.kind in (_LATEST, _STEP):
            self._weights_epochs[info.fragment] = self.epoch
        self._finish(round_id, error)
        self._send_held_back()

    def on_stream_lost(self, server: int, error: Error, cut_off: Sequence[int], now: float) -> None:
        if error.code is not _UNAVAILABLE or not self._admitted:
            self.on_abort(error)
            return
        had_joined = self._loss is None
        self._loss, self._dialling = error, False
        if had_joined:
            self._lost_at = now
            self._cut_off_by = dict.fromkeys(self._open, error.message)
            self._backoff.reset()
            self._dial()
        else:
            self._dial_failed = True
            self._next_dial = now + self._backoff.next()

    def on_cancel(self, round_id: int, error: Error) -> None:
        if round_id in self._open:
            self._give_up(round_id, error)
            self._send_held_back()

    def on_bad_call(self, error: Error) -> None:
        """Nobody depends on this worker's call, so the job goes on."""

    def on_timer(self, now: float) -> None:
        while now >= self._next_expiry():
            round_id = min(self._open, key=lambda open_id: self._open[open_id].deadline)
            self._give_up(round_id, self._timeout_error(self._open[round_id]))
        self._send_held_back()
        if now >= self._next_dial and not self._closing:
            self._next_dial = math.inf
            # An idle worker stops dialling after the timeout, until its next call.
            if self._open or now <= self._lost_at + self._config.timeout:
                self._dial()

    def on_abort(self, error: Error) -> None:
        self._fail(error, "", doomed=())
        for round_id in list(self._open):
            self._give_up(round_id, error)

    def _on_opened(self, round_id: int, now: float) -> None:
        if self._loss is None:
            self._send(round_id, self._weights_epoch_of(round_id))
        elif len(self._open) == 1 and not self._dialling:
            # A short timeout could otherwise pass within one long pause.
            self._backoff.reset()
            self._dial()

    def _weights_epoch_of(self, round_id: int) -> int:
        return self._weights_epochs.get(self._open[round_id].fragment, self._first_epoch)

    def _dial(self) -> None:
        self._dialling, self._next_dial = True, math.inf
        self._driver.connect(0)

    def _send(self, round_id: int, weights_epoch: int) -> None:
        info = self._open[round_id]
        if feature := next((name for name in info.features if name not in self._features), None):
            message = self._lacks(f"the feature {feature}")
            self._finish(round_id, Error(grpc.StatusCode.UNIMPLEMENTED, message))
            return
        holders = self._remainder_holders
        if info.remainder is not None and holders.setdefault(info.remainder, round_id) != round_id:
            self._held_back[round_id] = weights_epoch
            return
        try:
            self._driver.send(round_id, weights_epoch if info.kind == _STEP else 0)
        except Error as error:
            self._finish(round_id, error.with_traceback(None))

    def _send_held_back(self) -> None:
        """Sends the rounds whose remainders have come free. Without a stream, `on_joined` will."""
        if self._held_back and self._loss is None:
            held_back, self._held_back = self._held_back, {}
            for round_id, weights_epoch in held_back.items():
                if round_id in self._open:
                    self._send(round_id, weights_epoch)

    def _give_up(self, round_id: int, error: Error) -> None:
        self._driver.withdraw(round_id)
        self._finish(round_id, error)

    def _finish(self, round_id: int, error: Error | None) -> None:
        # A proxy that cuts every attempt would otherwise show only as a timeout.
        if (loss := self._cut_off_by.pop(round_id, None)) and error:
            error = Error(error.code, f"{error.message}; the call had been cut off: {loss}")
        if self._remainder_holders.get(remainder := self._open[round_id].remainder) == round_id:
            del self._remainder_holders[remainder]
        super()._finish(round_id, error)

    def _next_expiry(self) -> float:
        """When the next open round times out. A server that cannot be reached gets no grace."""
        if not self._open:
            return math.inf
        deadline = min(info.deadline for info in self._open.values())
        return deadline + (0 if self._dial_failed else SERVER_GRACE_SECONDS)

    def _timeout_error(self, info: RoundInfo) -> Error:
        timeout = (
            f"timeout={self._config.timeout if info.own_timeout is None else info.own_timeout} s"
        )
        if self._loss:
            message = f"could not join again within {timeout}: {self._loss.message}"
            return Error(_UNAVAILABLE, message)
        message = f"{self._config.targets[0]} gave no result in {timeout}"
        return Error(grpc.StatusCode.DEADLINE_EXCEEDED, message)
