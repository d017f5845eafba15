"""What strict and elastic membership share: the open rounds, failing, and leaving.

A state does no I/O, and has no thread, lock or clock. Its driver feeds it one event at a time, and
carries out the actions that it asks for. Times are seconds on the driver's monotonic clock.
"""

import abc
import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import grpc

from fanfold._errors import Error

# How long past its timeout a round waits for the server's own verdict, which names the late ranks.
SERVER_GRACE_SECONDS = 2.0


@dataclass(frozen=True)
class MemberConfig:
    join: Any  # The first JoinRequest.
    timeout: float  # For each round, and for each wait for a server to come back.
    targets: Sequence[str]  # The servers' names. An elastic job has one.


@dataclass(slots=True)
class RoundInfo:
    """What a state knows of a round. It never sees the tensors."""

    kind: int  # A Contribution.Kind.
    deadline: float
    features: Sequence[str] = ()  # Those of JoinResponse.features that it needs.
    remainder: object = None  # Stands for the round's remainder, if it has error feedback.
    # Set if the round's deadline is its own: it was given a timeout, or is point-to-point.
    own_timeout: float | None = None
    fragment: str = ""


class Driver(Protocol):
    """The actions that a state asks for. An action never feeds an event back while it runs."""

    def connect(self, server: int) -> None:
        """Dials a server with `join_request()`. The answer is `on_joined` or `on_stream_lost`."""

    def send(self, round_id: int, weights_epoch: int) -> None:
        """Sends a shard of the round to every server. Only a step has a `weights_epoch`.

        Raises Error if an elastic round is too large to send. A strict one has been checked before.
        """

    def withdraw(self, round_id: int) -> None:
        """Stops using an elastic round's tensors, and cuts the stream if that is the only way."""

    def finish(self, round_id: int, error: Error | None) -> None:
        """Gives the caller the round's outcome. Each started round is finished exactly once."""

    def warn(self, text: str) -> None:
        """Shows the user a warning."""

    def admit(self) -> None:
        """Lets `join` return: every server has admitted the worker, for the first time."""

    def close_streams(self, failure: str) -> None:
        """Tells the servers any `failure`, and leaves. The answer is `on_streams_closed`."""

    def report_ended(self, error: Error | None) -> None:
        """The last action. If `admit` never came, `join` fails with the error."""


class MemberState(abc.ABC):
    """One worker's membership of a job. Rounds are known by ids, which rise in call order.

    A failure dooms some or all of the open rounds. The streams close once the others have ended.
    Only then do the doomed rounds finish: by that time no server writes to their memory, and the
    job's name is free for the caller to join again.
    """

    def __init__(self, config: MemberConfig, driver: Driver) -> None:
        self.rank: int = config.join.rank
        self.epoch = 0
        self._config = config
        self._driver = driver
        self._open: collections.OrderedDict[int, RoundInfo] = collections.OrderedDict()
        self._doomed: set[int] = set()
        self._admitted = False
        self._failure: Error | None = None  # The first one, which every later round gets.
        self._failure_text = ""  # What the servers are told of it.
        self._leaving = False
        self._closing = False

    def start(self) -> None:
        """Begins to join."""
        if not self._closing:
            self._driver.connect(0)

    def join_request(self) -> Any:
        """The JoinRequest for the next dial, without its `server_index`."""
        return self._config.join

    @abc.abstractmethod
    def next_deadline(self) -> float:
        """When `on_timer` is next due. Any event may change it, and an early call is harmless."""

    @abc.abstractmethod
    def on_joined(self, server: int, response: Any) -> None:
        """A server has answered a dial with this JoinResponse."""

    def on_round_started(self, round_id: int, info: RoundInfo, now: float) -> None:
        if self._leaving:
            left = Error(grpc.StatusCode.FAILED_PRECONDITION, "this worker has left the job")
            self._driver.finish(round_id, left)
        elif self._failure:
            self._driver.finish(round_id, self._failure)
        else:
            self._open[round_id] = info
            self._on_opened(round_id, now)

    @abc.abstractmethod
    def on_shard_done(self, server: int, round_id: int, error: Error | None, now: float) -> None:
        """One server's whole result is in place, or that server has refused the round."""

    @abc.abstractmethod
    def on_stream_lost(self, server: int, error: Error, cut_off: Sequence[int], now: float) -> None:
        """A stream has ended, or a dial has failed. `cut_off` has its unanswered rounds."""

    @abc.abstractmethod
    def on_cancel(self, round_id: int, error: Error) -> None:
        """The caller has stopped waiting for a round, which may have finished already."""

    @abc.abstractmethod
    def on_bad_call(self, error: Error) -> None:
        """A call has failed before it could start its round."""

    @abc.abstractmethod
    def on_timer(self, now: float) -> None:
        """Time has passed."""

    def on_leave(self) -> None:
        """Ends the membership once the open rounds have ended."""
        self._leaving = True
        self._close_if_done()

    @abc.abstractmethod
    def on_abort(self, error: Error) -> None:
        """Ends the membership at once, and fails the open rounds."""

    def on_streams_closed(self) -> None:
        while self._open:
            round_id, _ = self._open.popitem(last=False)
            self._driver.finish(round_id, self._failure)
        self._doomed.clear()
        self._driver.report_ended(self._failure)

    @abc.abstractmethod
    def _on_opened(self, round_id: int, now: float) -> None:
        """Sends a round that has just been opened, now or once it can be sent."""

    def _admit(self) -> None:
        self._admitted = True
        self._driver.admit()

    def _lacks(self, features: str, server: int = 0) -> str:
        target = self._config.targets[server]
        return f"the server at {target} is older than this client, and lacks {features}"

    def _finish(self, round_id: int, error: Error | None) -> None:
        del self._open[round_id]
        self._driver.finish(round_id, error)
        self._close_if_done()

    def _fail(self, error: Error, text: str, doomed: Iterable[int]) -> None:
        """Fails the membership. `text` is for the servers, which pass it on to the other ranks."""
        if self._failure is None:
            self._failure, self._failure_text = error, text
        self._doomed.update(round_id for round_id in doomed if round_id in self._open)
        self._close_if_done()

    def _close_if_done(self) -> None:
        ending = self._leaving or self._failure is not None
        if ending and not self._closing and len(self._doomed) == len(self._open):
            self._closing = True
            self._driver.close_streams(self._failure_text)
