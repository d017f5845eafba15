"""The socket over which a thread that waits for its run makes that run itself.

A call on the stream wakes the writer's thread, gRPC's and the reader's, which takes longer than all
the rest of a call whose tensors are in shared memory. See RegionRequest.open_calls in tensor.proto.
"""

import contextlib
import socket
import threading

from fanfold._errors import Error
from fanfold._protocol import MAX_PACKET_BYTES, pb, serialize
from fanfold._transport import region_socket


class CallSocket:
    """Connects on first use, and serves one run at a time. Any thread may use it."""

    def __init__(self, path: str, authorization: str) -> None:
        self._path = path
        self._opening = serialize(pb.RegionRequest, open_calls=authorization)
        self._busy = threading.RLock()
        self._socket: socket.socket | None = None
        self._in_step = False  # The socket is open, and has no reply left to read.
        self._closed = False

    def exchange(self, message: bytes) -> bytes | None:
        """Sends a serialized StreamRequest, and returns the Reply, which is empty if it was lost.

        It returns None, with nothing sent, if the socket is busy or unusable.
        """
        try:
            if len(message) > MAX_PACKET_BYTES or not self._busy.acquire(blocking=False):
                return None
            return self._exchange(message)
        finally:
            # An interrupt can come between taking the lock and noting that it was taken.
            try:  # noqa: SIM105 (contextlib.suppress would add to every call's time)
                self._busy.release()
            except RuntimeError:
                pass

    def close(self) -> None:
        """Ends any wait, and so cancels its run. A reply that has arrived already is still read."""
        self._closed = True
        self._hang_up()
        if self._socket and self._busy.acquire(blocking=False):
            self._socket.close()
            self._busy.release()

    def _exchange(self, message: bytes) -> bytes | None:
        sent = False
        try:
            if not self._in_step and not self._closed:
                self._connect()
            if self._closed or not self._socket:
                return None
            self._in_step = False
            self._socket.send(message, socket.MSG_NOSIGNAL)
            sent = True
            reply = self._socket.recv(MAX_PACKET_BYTES)
            self._in_step = bool(reply)
        except (OSError, Error) as error:
            if isinstance(error, OSError) and error.errno is None:
                raise  # A signal's handler raised it, as one for a timeout may.
            self._closed = True
            return b"" if sent else None
        finally:
            if not self._in_step or self._closed:
                self._hang_up()
                if self._socket:
                    self._socket.close()
        return reply

    def _connect(self) -> None:
        try:
            self._socket = region_socket.connect(self._path)
        except OSError:
            self._closed = True
        else:
            if not self._closed:
                region_socket.ask(self._socket, self._opening)

    def _hang_up(self) -> None:
        if connection := self._socket:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
