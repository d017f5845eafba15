"""The socket, PATH.shm, that gives a server regions. The server drops them when it closes."""

import contextlib
import os
import queue
import socket
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Protocol

import grpc

from fanfold._errors import Error, from_wire
from fanfold._protocol import pb, serialize

# A function for the socket's thread to call, and the queue, if any, that gets its Error or None.
_Task = tuple[Callable[[], object], "queue.SimpleQueue[Error | None] | None"]


class Attachable(Protocol):
    """A memfd, which remembers its token on each RegionSocket that has attached it."""

    fd: int
    tokens: weakref.WeakKeyDictionary[object, bytes]


class RegionSocket:
    """Attaches and releases regions. Any thread may ask, but only its own thread uses the socket.

    Responses match requests by order alone, so a KeyboardInterrupt between a send and its receive
    would give every later region the token of another.
    """

    def __init__(self, path: str) -> None:
        self._socket = connect(path)
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._closed = False
        self._stalled = False  # A task has timed out, so later ones fail without waiting.
        threading.Thread(target=self._serve, name="fanfold-regions", daemon=True).start()

    def token(self, region: Attachable, timeout: float) -> bytes:
        """The server's name for the region, which is attached first if need be."""
        if self not in region.tokens:
            self._wait_for(partial(self._attach, region), timeout)
        return region.tokens[self]

    def flush(self, timeout: float) -> None:
        """Waits until the server has released the regions that this process no longer has."""
        with contextlib.suppress(Error):
            self._wait_for(lambda: None, timeout)

    def close(self) -> None:
        self._closed = True
        self._tasks.put(None)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _wait_for(self, task: Callable[[], object], timeout: float) -> None:
        if self._closed:
            raise _unavailable("the connection is lost")
        mailbox: queue.SimpleQueue[Error | None] = queue.SimpleQueue()
        self._tasks.put((task, mailbox))
        try:
            error = mailbox.get(timeout=0 if self._stalled else timeout)
        except queue.Empty:
            self._stalled = True
            self._tasks.put((partial(setattr, self, "_stalled", False), None))
            raise _unavailable("the server does not answer") from None
        if error:
            raise Error(error.code, error.message)

    def _serve(self) -> None:
        with self._socket:
            while self._run_task(self._tasks.get()):
                pass

    def _run_task(self, item: _Task | None) -> bool:
        if item is None:
            return False
        task, mailbox = item
        failure = None
        try:
            task()
        except Error as error:
            failure = Error(error.code, error.message)  # Its traceback would hold the region.
        except OSError as error:
            failure = _unavailable(str(error))
        if mailbox:
            mailbox.put(failure)
        return True

    def _attach(self, region: Attachable) -> None:
        if self in region.tokens:
            return
        token = attach(self._socket, region.fd, serialize(pb.RegionRequest, attach=True))
        region.tokens[self] = token
        release = (partial(self._release, token), None)
        weakref.finalize(region, self._tasks.put, release).atexit = False

    def _release(self, token: bytes) -> None:
        ask(self._socket, serialize(pb.RegionRequest, release=token))


def connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(5)
        connection.connect(path)
        connection.settimeout(None)
    except OSError:
        connection.close()
        raise
    _connections.add(connection)
    return connection


def attach(connection: socket.socket, fd: int, request: bytes) -> bytes:
    """Sends a memfd with a serialized RegionRequest, and returns its token."""
    socket.send_fds(connection, [request], [fd])
    return _receive(connection)


def ask(connection: socket.socket, request: bytes) -> None:
    """Sends a serialized RegionRequest that has no descriptor, and raises if it is refused."""
    connection.send(request)
    _receive(connection)


def _receive(connection: socket.socket) -> bytes:
    packet = connection.recv(1 << 16)
    if not packet:
        raise _unavailable("the connection is lost")
    response = pb.RegionResponse.FromString(packet)
    if response.code:
        raise from_wire(response.code, response.message)
    return bytes(response.region)


def _unavailable(cause: str) -> Error:
    return Error(grpc.StatusCode.UNAVAILABLE, f"cannot share memory: {cause}")


_connections: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited_connections() -> None:
    # The child would otherwise keep its parent's regions alive on the server.
    for connection in list(_connections):
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_connections)
