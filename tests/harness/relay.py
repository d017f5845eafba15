"""A TCP relay on loopback, as a link that a test can break."""

import contextlib
import math
import socket
import threading


def _shut(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class Relay:
    """Clients dial `target`. `upstream` is the server's, and may be changed, or None."""

    def __init__(self, upstream):
        self.upstream = upstream
        self.resets = 0
        self._budget = math.inf
        self._fault = None
        self._forwarding = threading.Event()
        self._forwarding.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.target = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _shut(*self._sockets)
        self._forwarding.set()

    def silence(self):
        """Passes on nothing more, not even a close."""
        self._forwarding.clear()

    def resume(self):
        """Ends a silence."""
        self._forwarding.set()

    def cut(self):
        """Closes the open connections. New ones are silent until `resume`."""
        self.silence()
        self.reset()

    def reset(self):
        """Closes the open connections. New ones work."""
        self.resets += 1
        _shut(*self._sockets[1:])

    def after(self, uploaded_bytes, fault):
        """Calls `fault` in place of forwarding what would pass this many more bytes upstream."""
        self._fault, self._budget = fault, uploaded_bytes

    def _accept(self):
        with self._listener, contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        with near, socket.socket() as far, contextlib.suppress(OSError):
            if upstream := self.upstream:
                far.connect(("127.0.0.1", int(upstream.rpartition(":")[2])))
                self._sockets += [near, far]
                down = threading.Thread(target=self._copy, args=(far, near, False), daemon=True)
                down.start()
                self._copy(near, far, True)
                down.join()

    def _copy(self, source, sink, upward):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                if upward:
                    self._spend(len(data))
                self._forwarding.wait()
                sink.sendall(data)
        self._forwarding.wait()
        _shut(source, sink)

    def _spend(self, size):
        self._budget -= size
        if self._budget < 0:
            self._budget = math.inf
            self._fault()
