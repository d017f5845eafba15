"""Makes the rounds of a strict job, and sends them in an order that cannot deadlock."""

import collections
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from fanfold._memory.pool import Pool
from fanfold._rounds.compressed_round import CompressedStrictRound
from fanfold._rounds.parted_round import PartedRound, ProbeRound
from fanfold._rounds.promise import Promise
from fanfold._rounds.round import Round, RoundRequest, StrictRound, StrictRoundContext
from fanfold._rounds.server_shard import ServerShard


class StrictSender:
    """Collectives go in call order, so none passes one that awaits the answer to its probe.

    A send or a receive passes them all. Only `new_round` may be called without the member's lock.
    """

    def __init__(
        self, context: StrictRoundContext, buffers: Pool, write: Callable[[int, ServerShard], None]
    ) -> None:
        """`write` gives a shard to the stream of the server with that index."""
        self._context = context
        self._buffers = buffers
        self._write = write
        self._probing: set[int] = set()  # The ids of the rounds whose probes are out.
        self._collective_is_probing = False
        self._held: collections.deque[Round] = collections.deque()  # Behind that collective.
        self._open_collectives: set[int] = set()  # Those that have been sent.

    def new_round(self, request: RoundRequest, promise: Promise, timeout: float) -> Round:
        kind = StrictRound
        if request.probe:
            kind = ProbeRound
        elif request.parts:
            kind = PartedRound
        elif request.encoding:
            kind = CompressedStrictRound
        context = self._context
        # The pipes carry rounds in turn, and a collective in them may wait for a third rank.
        if request.fields.match and self._open_collectives:
            context = dataclasses.replace(context, copier=None)
        return kind(request, promise, self._buffers, context, timeout)

    def send(self, opened: Round) -> None:
        if self._collective_is_probing and not opened.point_to_point:
            opened.caller_waits = False  # The caller will not be there to make the copies.
            self._held.append(opened)
            return
        if not opened.point_to_point:
            self._open_collectives.add(opened.id)
            self._collective_is_probing = isinstance(opened, ProbeRound)
        for server, shard in enumerate(opened.shards(self._context.targets, 0, 0)):
            shard.round_id, shard.point_to_point = opened.id, opened.point_to_point
            # A probe's tag differs from its round's, so that a stream never confuses the two.
            shard.tag = opened.id | (shard.is_probe << 62)
            if shard.is_probe:
                self._probing.add(opened.id)
            self._write(server, shard)
        if self._context.copier and opened.pipe_copy:
            self._context.copier.add(opened.pipe_copy, opened.caller_waits)

    def on_probe_answered(self, probe: Round, answer: Any) -> Round | None:
        """Sends the round that takes the probe's place, and returns it. Raises what making it does.

        Returns None if the probe has been given up.
        """
        assert isinstance(probe, ProbeRound)
        if probe.id not in self._probing:
            return None
        left = probe.deadline - time.monotonic()
        opened = self.new_round(probe.next_request(answer), probe.promise, left)
        opened.id, opened.deadline = probe.id, probe.deadline
        self._probing.remove(probe.id)
        if not probe.point_to_point:
            self._collective_is_probing = False
        self.send(opened)
        while self._held and not self._collective_is_probing:
            self.send(self._held.popleft())
        return opened

    def on_finished(self, round_id: int) -> None:
        self._open_collectives.discard(round_id)

    def give_up_unsent(self) -> list[int]:
        """Forgets the rounds whose elements have yet to go to a stream, and returns their ids."""
        ids = [*self._probing, *(held.id for held in self._held)]
        self._probing.clear()
        self._held.clear()
        return ids
