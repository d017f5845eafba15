"""Chooses a server for each call, and retries the calls that are safe to retry."""

import itertools
import math
import time
from collections.abc import Sequence

import grpc

from fanfold._calls.call import Call
from fanfold._calls.call_stream import CallStream
from fanfold._calls.endpoint import Endpoint
from fanfold._calls.op_table import OpTable
from fanfold._errors import Error
from fanfold._memory.region import Regions
from fanfold._transport.channel_factory import ChannelFactory
from fanfold._transport.credentials import Credentials
from fanfold._transport.fork import check_not_forked


class Dispatcher:
    """A client's endpoints, one for each target. It is thread-safe."""

    def __init__(
        self, targets: Sequence[str], credentials: Credentials, connect_timeout: float
    ) -> None:
        self.connect_timeout = connect_timeout
        self.regions = Regions()
        self.ops = OpTable()
        self.endpoints = [
            Endpoint(
                ChannelFactory(target, credentials),
                connect_timeout,
                self.regions,
                self.ops,
                self._on_unavailable,
            )
            for target in targets
        ]
        self._turns = itertools.count()
        self._closed = False

    def stream(self, *, first: bool, deadline: float = math.inf) -> CallStream:
        """A usable stream: to the first server, or else to the next in turn that answers."""
        check_not_forked()
        if first or len(self.endpoints) == 1:
            return self.endpoints[0].open_stream(deadline)
        failures = []
        for endpoint in self._in_turn():
            try:
                return endpoint.open_stream(deadline)
            except Error as error:
                if error.code is not grpc.StatusCode.UNAVAILABLE:
                    raise
                failures.append(error.message)
        raise Error(grpc.StatusCode.UNAVAILABLE, "; ".join(failures))

    def start(self, call: Call, waits: bool = False) -> None:
        """As `CallStream.start`. It does not raise: any failure becomes the call's outcome."""
        call.attempts += 1
        try:
            while not self.stream(first=call.request.resident, deadline=call.deadline).start(
                call, waits
            ):
                pass
        except Exception as error:
            call.fail(error)

    def retire(self) -> None:
        """Lets the open calls finish, and then disconnects. Safe in a finalizer."""
        self._closed = True
        for endpoint in self.endpoints:
            endpoint.retire()

    def close(self) -> None:
        """Fails the open calls, and disconnects."""
        # No endpoint may take a new call while another is closing and runs its calls' callbacks.
        self.retire()
        for endpoint in self.endpoints:
            endpoint.close()

    def check_open(self) -> None:
        self.endpoints[0].check_open()

    def _in_turn(self) -> Sequence[Endpoint]:
        turn = next(self._turns) % len(self.endpoints)
        now = time.monotonic()
        rotated = self.endpoints[turn:] + self.endpoints[:turn]
        return sorted(rotated, key=lambda endpoint: endpoint.avoid_until > now)

    def _on_unavailable(self, call: Call, error: Error) -> None:
        may_retry = not (self._closed or call.ended) and call.attempts <= len(self.endpoints)
        if may_retry and call.request.is_repeatable():
            self.start(call)
        else:
            call.fail(error)
