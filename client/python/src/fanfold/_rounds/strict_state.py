"""Membership of a strict job: every round goes to every server, and any failure ends the job."""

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
        # When the oldest open round became the oldest. Its timeout runs from then, so that a long
        # queue of rounds does not expire while the server works through it.
        self._oldest_since = 0.0
        self._without_compression: int | None = None  # A server that lacks the feature.

    def next_deadline(self) -> float:
        if not self._open or self._closing:
            return math.inf
        return self._oldest_since + self._config.timeout + SERVER_GRACE_SECONDS

    def on_joined(self, server: int, response: Any) -> None:
        if server == 0:
            self.epoch = response.epoch
        if "compression" not in response.features:
            self._without_compression = server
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
                if round_id == next(iter(self._open)):
                    self._oldest_since = now
                self._finish(round_id, None)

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
        message = f"{names} did not end the round within timeout={self._config.timeout} s"
        self.on_abort(Error(grpc.StatusCode.DEADLINE_EXCEEDED, message))

    def on_abort(self, error: Error) -> None:
        self._fail(error, error.message, self._open)

    def _on_opened(self, round_id: int, now: float) -> None:
        if self._without_compression is not None and self._open[round_id].compressed:
            message = self._lacks("the feature compression", self._without_compression)
            self.on_abort(Error(grpc.StatusCode.UNIMPLEMENTED, message))
            return
        if len(self._open) == 1:
            self._oldest_since = now
        self._awaited[round_id] = set(self._servers)
        self._driver.send(round_id, 0)

    def _fail_this_rank(self, cause: Error) -> None:
        error = Error(grpc.StatusCode.ABORTED, f"rank {self.rank} failed: {cause.message}")
        self._fail(error, cause.message, self._open)
