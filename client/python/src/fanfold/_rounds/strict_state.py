"""Membership of a strict job: every round goes to every server, and any failure ends the job."""

import collections
import heapq
import math
from collections.abc import Sequence
from typing import Any

import grpc

from fanfold._errors import Error
from fanfold._rounds.member_state import SERVER_GRACE_SECONDS, Driver, MemberConfig, MemberState


class StrictState(MemberState):
    def __init__(self, config: MemberConfig, driver: Driver) -> None:
        super().__init__(config, driver)
        self._servers = range(len(config.targets))
        self._awaited: dict[int, set[int]] = {}  # By round, the servers that have yet to answer.
        # The open rounds that have the job's timeout, oldest first. It runs from when one became
        # the oldest, so that a long queue does not expire while the server works through it.
        self._queued: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._oldest_since = 0.0
        # A heap of the other rounds' deadlines and ids. Only its first round is sure to be open.
        self._own_deadlines: list[tuple[float, int]] = []
        self._features: list[frozenset[str]] = []  # By server.

    def next_deadline(self) -> float:
        return math.inf if self._closing else self._next_expiry()[0] + SERVER_GRACE_SECONDS

    def on_joined(self, server: int, response: Any) -> None:
        if server == 0:
            self.epoch = response.epoch
        self._features.append(frozenset(response.features))
        # Servers are joined in order, so the first alone decides between two claims to a rank.
        if server + 1 in self._servers:
            self._driver.connect(server + 1)
        else:
            self._admit()

    def on_shard_done(self, server: int, round_id: int, error: Error | None, now: float) -> None:
        if error:
            self.on_abort(error)
        elif round_id not in self._doomed:
            awaited = self._awaited[round_id]
            awaited.remove(server)
            if not awaited:
                del self._awaited[round_id]
                if round_id == next(iter(self._queued), None):
                    self._oldest_since = now
                self._queued.pop(round_id, None)
                self._finish(round_id, None)
                self._drop_ended_deadlines()

    def _drop_ended_deadlines(self) -> None:
        deadlines = self._own_deadlines
        # Those behind a receive that stays open would otherwise pile up.
        if len(deadlines) > 2 * len(self._open):
            deadlines[:] = sorted(entry for entry in deadlines if entry[1] in self._open)
        while deadlines and deadlines[0][1] not in self._open:
            heapq.heappop(deadlines)

    def on_stream_lost(self, server: int, error: Error, cut_off: Sequence[int], now: float) -> None:
        # A rank that has all its results may leave, and so end the job on this server, while
        # another server is still sending this rank those same results. Such a round goes on.
        self._fail(error, error.message, cut_off)

    def on_cancel(self, round_id: int, error: Error) -> None:
        if round_id in self._open:
            self._fail_this_rank(error)
        else:
            self.on_bad_call(error)

    def on_bad_call(self, error: Error) -> None:
        # The other ranks would wait for the missing round, unless this rank is going anyway.
        if not self._leaving and self._failure is None:
            self._fail_this_rank(error)

    def on_timer(self, now: float) -> None:
        if now < self.next_deadline():
            return
        silent = sorted(set().union(*self._awaited.values()))
        names = ", ".join(self._config.targets[server] for server in silent)
        message = f"{names} did not end the round within timeout={self._next_expiry()[1]} s"
        self.on_abort(Error(grpc.StatusCode.DEADLINE_EXCEEDED, message))

    def on_abort(self, error: Error) -> None:
        self._fail(error, error.message, self._open)

    def _on_opened(self, round_id: int, now: float) -> None:
        info = self._open[round_id]
        for feature in info.features:
            for server, features in enumerate(self._features):
                if feature not in features:
                    message = self._lacks(f"the feature {feature}", server)
                    self.on_abort(Error(grpc.StatusCode.UNIMPLEMENTED, message))
                    return
        if info.own_timeout is None:
            self._oldest_since = self._oldest_since if self._queued else now
            self._queued[round_id] = None
        else:
            heapq.heappush(self._own_deadlines, (info.deadline, round_id))
        self._awaited[round_id] = set(self._servers)
        self._driver.send(round_id, 0)

    def _next_expiry(self) -> tuple[float, float | None]:
        """When the next open round times out, and its timeout."""
        timeout = self._config.timeout
        queued = self._oldest_since + timeout if self._queued else math.inf
        if self._own_deadlines and self._own_deadlines[0][0] < queued:
            deadline, round_id = self._own_deadlines[0]
            return deadline, self._open[round_id].own_timeout
        return queued, timeout

    def _fail_this_rank(self, cause: Error) -> None:
        error = Error(grpc.StatusCode.ABORTED, f"rank {self.rank} failed: {cause.message}")
        self._fail(error, cause.message, self._open)
