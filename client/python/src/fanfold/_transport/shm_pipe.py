"""A few slots of shared memory, through which ordinary arrays pass while they are in the cache.

Contribution.ring and Contribution.result_ring in rounds.proto give the protocol.
"""

import collections
import contextlib
import mmap
import select
import socket
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from fanfold._protocol import STRIPE_BYTES, pb, serialize
from fanfold._transport.region_socket import attach, connect

_ATTACH_SECONDS = 1.0

_Bytes = NDArray[np.uint8]

# The bytes of a tensor, and the equally many bytes that receive its result. They may be the same.
Transfer = tuple[_Bytes, _Bytes]


class ShmPipe:
    """One thread at a time may move bytes, in the order of the rounds. Any thread may `stop`.

    A strict job calls `carry` or `exchange`, and an elastic one `write` or `read`.
    """

    def __init__(self, path: str, fd: int, memory: mmap.mmap, for_results: bool = False) -> None:
        """Gives the server at `path` the memfd that `memory` maps, or raises Error or OSError."""
        # The slot that the next stripe goes to is always the first.
        self._slots = collections.deque(np.frombuffer(memory, np.uint8).reshape(-1, STRIPE_BYTES))
        self._broken = False
        self._written = 0  # The slots that `write` has filled, and has not had back.
        self._socket = connect(path)
        try:
            self._socket.settimeout(_ATTACH_SECONDS)
            self.token = attach(self._socket, fd, serialize(pb.RegionRequest, attach_ring=True))
            self._socket.settimeout(None)
            for _ in self._slots if for_results else ():
                self._signal()
        except BaseException:
            self._socket.close()
            raise

    def carry(self, transfers: Iterable[Transfer]) -> bool:
        """Sends each source and fills its destination.

        Returns False if the pipe stops or its connection breaks first. Any other exception, such as
        a signal handler's, is raised. Either leaves the slots out of step with the server's, so
        every later call returns False.
        """
        if self._broken:
            return False
        self._broken = True  # Until the last result is in place.
        in_flight: collections.deque[tuple[_Bytes, _Bytes]] = collections.deque()
        try:
            for source, destination in transfers:
                for start in range(0, len(source), STRIPE_BYTES):
                    if len(in_flight) == len(self._slots):
                        self._collect(*in_flight.popleft())
                    stripe = slice(start, start + STRIPE_BYTES)
                    in_flight.append((self._send(source[stripe]), destination[stripe]))
            for slot, destination in in_flight:
                self._collect(slot, destination)
        except ConnectionError:
            return False
        self._broken = False
        return True

    def exchange(
        self, sources: Iterable[_Bytes], results: "ShmPipe", destinations: Iterable[_Bytes]
    ) -> bool:
        """Sends the sources, and fills the destinations from `results`. It ends as `carry` does."""
        if self._broken:
            return False
        self._broken = True
        stripes = collections.deque(
            source[start : start + STRIPE_BYTES]
            for source in sources
            for start in range(0, len(source), STRIPE_BYTES)
        )
        slotfuls = collections.deque(_pack_into_slots(destinations))
        in_flight = 0
        signals = select.poll()
        for pipe in (self, results):
            signals.register(pipe._socket, select.POLLIN)
        try:
            while stripes or in_flight or slotfuls:
                while stripes and in_flight < len(self._slots):
                    self._send(stripes.popleft())
                    in_flight += 1
                # With only one pipe to wait for, any signal on the other is a later round's.
                ready = [fd for fd, _ in signals.poll()] if in_flight and slotfuls else []
                if results._socket.fileno() in ready or not in_flight:
                    results._unpack(slotfuls.popleft())
                if in_flight and (self._socket.fileno() in ready or not ready):
                    self._await_signal()
                    in_flight -= 1
        except ConnectionError:
            return False
        self._broken = False
        return True

    def write(self, size: int, fill: Callable[[_Bytes], None]) -> None:
        """Sends `size` bytes, which `fill` puts in each slot. A break is a ConnectionError."""
        for start in range(0, size, STRIPE_BYTES):
            if self._written == len(self._slots):
                self._await_signal()
                self._written -= 1
            fill(self._slots[0][: size - start])
            self._slots.rotate(-1)
            self._written += 1
            self._signal()

    def read(self, size: int, take: Callable[[_Bytes], None]) -> None:
        """Gives `take` each slot of the next `size` bytes. A break is a ConnectionError."""
        for start in range(0, size, STRIPE_BYTES):
            self._await_signal()
            take(self._slots[0][: size - start])
            self._slots.rotate(-1)
            # A server that has stopped may have filled the last slots first.
            with contextlib.suppress(ConnectionError):
                self._signal()

    def stop(self) -> None:
        """Ends any wait for this pipe. The server does not notice, so the stream can say why."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        """Lets the server free the pipe. No thread may be using it."""
        self._socket.close()

    def _signal(self) -> None:
        self._socket.send(b"\0", socket.MSG_NOSIGNAL)

    def _await_signal(self) -> None:
        if not self._socket.recv(1):
            raise ConnectionResetError

    def _send(self, stripe: _Bytes) -> _Bytes:
        """Fills the next slot, which must be free, and returns it."""
        slot: _Bytes = self._slots[0][: len(stripe)]
        self._slots.rotate(-1)
        slot[:] = stripe
        self._signal()
        return slot

    def _collect(self, slot: _Bytes, destination: _Bytes) -> None:
        """Waits until the slot holds its result, and copies that out."""
        self._await_signal()
        destination[:] = slot

    def _unpack(self, destinations: list[_Bytes]) -> None:
        """Waits for the next slot of results, copies it out, and hands it back."""
        self._await_signal()
        slot, start = self._slots[0], 0
        self._slots.rotate(-1)
        for destination in destinations:
            destination[:] = slot[start : start + len(destination)]
            start += len(destination)
        self._signal()


def _pack_into_slots(spans: Iterable[_Bytes]) -> Iterator[list[_Bytes]]:
    """Cuts consecutive bytes into runs that each fill a slot, but for the last."""
    run: list[_Bytes] = []
    room = STRIPE_BYTES
    for span in spans:
        while len(span):
            run.append(span[:room])
            span, room = span[room:], room - len(run[-1])
            if not room:
                yield run
                run, room = [], STRIPE_BYTES
    if run:
        yield run
