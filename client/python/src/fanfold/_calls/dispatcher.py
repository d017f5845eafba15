"""Chooses a server for each call, reconnects, and repeats what is safe to repeat."""

import itertools
import math
import threading
import time
from collections.abc import Sequence

import grpc

from fanfold._calls.call import Call
from fanfold._calls.call_stream import CallStream
from fanfold._calls.op_table import OpTable
from fanfold._errors import Error
from fanfold._memory.region import Regions
from fanfold._transport.channel_factory import no_answer
from fanfold._transport.credentials import Credentials
from fanfold._transport.fork import check_not_forked


class Endpoint:
    def __init__(self, target: str) -> None:
        self.target = target
        self.lock = threading.Lock()  # Held while connecting.
        self.session: CallStream | None = None
        self.shunned_until = -math.inf  # Until then, other servers are tried first.


class Dispatcher:
    def __init__(
        self, targets: Sequence[str], credentials: Credentials, connect_timeout: float
    ) -> None:
        self.targets = targets
        self.credentials = credentials
        self.connect_timeout = connect_timeout
        self.regions = Regions()
        self.ops = OpTable()
        self._servers = [Endpoint(target) for target in targets]
        self._turns = itertools.count()
        self._sessions: list[CallStream] = []  # Retired ones too, which may still have open calls.
        self._closed = False

    def session(self, *, first: bool, deadline: float = math.inf) -> CallStream:
        """A live connection: to the first server, or to whichever has its turn and answers."""
        if first or len(self._servers) == 1:
            return self.session_at(0, deadline)
        check_not_forked()
        failures = []
        for server in self._in_turn():
            session = server.session
            if session and session.usable:
                return session
            try:
                return self._connect(server, deadline)
            except Error as error:
                if error.code is not grpc.StatusCode.UNAVAILABLE:
                    raise
                failures.append(error.message)
        raise Error(grpc.StatusCode.UNAVAILABLE, "; ".join(failures))

    def session_at(self, index: int, deadline: float = math.inf) -> CallStream:
        check_not_forked()
        session = self._servers[index].session
        return (
            session if session and session.usable else self._connect(self._servers[index], deadline)
        )

    def start(self, call: Call) -> None:
        """Sends the call. Every failure from here on is the call's outcome."""
        call.attempts += 1
        try:
            while not self.session(first=call.request.resident, deadline=call.deadline).start(call):
                pass
        except Exception as error:
            call.fail(error)

    def retire(self) -> None:
        """Lets the open calls finish, and then disconnects. Safe in a finalizer."""
        self._closed = True
        for session in self._sessions:
            session.retire()

    def close(self) -> None:
        self._closed = True
        for session in self._sessions[:]:
            session.abort()

    def _in_turn(self) -> Sequence[Endpoint]:
        turn = next(self._turns) % len(self._servers)
        now = time.monotonic()
        rotated = self._servers[turn:] + self._servers[:turn]
        return sorted(rotated, key=lambda server: server.shunned_until > now)

    def _connect(self, server: Endpoint, deadline: float) -> CallStream:
        started = time.monotonic()
        limit = min(started + self.connect_timeout, deadline)
        timed_out = no_answer(server.target, limit - started)
        if limit == deadline:
            timed_out = Error(grpc.StatusCode.DEADLINE_EXCEEDED, timed_out.message)
        if not server.lock.acquire(timeout=max(0, limit - started)):
            raise timed_out
        try:
            self.check_open()
            if server.session and server.session.usable:
                return server.session
            try:
                session = CallStream(
                    server.target,
                    self.credentials,
                    self.regions,
                    limit - time.monotonic(),
                    self._on_unavailable,
                )
            except Error as error:
                # A host that is slow to fail is tried less often.
                now = time.monotonic()
                server.shunned_until = now + max(1.0, 10 * (now - started))
                raise (
                    timed_out if error.code is grpc.StatusCode.DEADLINE_EXCEEDED else error
                ) from None
            self.ops.learn(session.info)
            server.session = session
            self._sessions.append(session)
            for old in [s for s in self._sessions if s.ended and s.target == server.target]:
                self._sessions.remove(old)
            if self._closed:
                session.retire()
            return session
        finally:
            server.lock.release()

    def check_open(self) -> None:
        if self._closed:
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, "the client is closed")

    def _on_unavailable(self, call: Call, error: Error) -> None:
        if not self._closed and call.attempts <= len(self._servers) and call.can_repeat():
            self.start(call)
        else:
            call.fail(error)
