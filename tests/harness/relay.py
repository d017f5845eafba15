"""A TCP relay on loopback, as a link that a test can break."""

import collections
import contextlib
import math
import socket
import threading

# A lane begins with these bytes, under TLS too.
LANE_PREFACE = b"FANFOLD-LANE/1\r\n"

# Towards the server, and towards the client.
UP, DOWN = "up", "down"


def _shut(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class Connections:
    """Some of a relay's connections, and the faults that befall them together."""

    def __init__(self):
        self.resets = 0
        self.opened = 0
        self.carried = collections.Counter()  # Bytes, by direction.
        self._sockets = []
        self._lock = threading.Lock()
        self._faults = {UP: (math.inf, None), DOWN: (math.inf, None)}
        self._forwarding = {UP: threading.Event(), DOWN: threading.Event()}
        self.resume()

    def silence(self, *directions):
        """Passes on nothing more, not even a close. By default that is in both directions."""
        for direction in directions or (UP, DOWN):
            self._forwarding[direction].clear()

    def resume(self):
        """Ends a silence."""
        for forwarding in self._forwarding.values():
            forwarding.set()

    def cut(self):
        """Closes the open connections. New ones are silent until `resume`."""
        self.silence()
        self.reset()

    def reset(self):
        """Closes the open connections. New ones work."""
        with self._lock:
            self.resets += 1
            sockets, self._sockets = self._sockets, []
        _shut(*sockets)

    def reset_one(self):
        """Closes only the newest connection."""
        _shut(*self._sockets[-2:])

    def after(self, size, fault, direction=UP):
        """Calls `fault` in place of forwarding what would pass this many more bytes."""
        with self._lock:
            self._faults[direction] = self.carried[direction] + size, fault

    def add(self, near, far):
        with self._lock:
            self.opened += 1
            self._sockets += [near, far]

    def admit(self, size, direction):
        """Returns once this many bytes may pass."""
        with self._lock:
            self.carried[direction] += size
            limit, fault = self._faults[direction]
            if due := self.carried[direction] > limit:
                self._faults[direction] = math.inf, None
        if due:
            fault()
        self._forwarding[direction].wait()


class Relay(Connections):
    """Clients dial `target`. `upstream` is the server's, and may be changed, or None.

    The relay's own faults befall every connection, and those of `lanes` spare gRPC's.
    """

    def __init__(self, upstream):
        super().__init__()
        self.upstream = upstream
        self.lanes = Connections()
        self._lane_upstream = lambda: self.upstream
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.target = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _shut(self._listener, *self._sockets)
        self.resume()
        self.lanes.resume()

    def divert_lanes(self, upstream):
        """New lanes go to another server, as a balancer may send them. None closes them at once."""
        self._lane_upstream = lambda: upstream

    def _accept(self):
        with self._listener, contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        with near, socket.socket() as far, contextlib.suppress(OSError):
            first = near.recv(len(LANE_PREFACE), socket.MSG_PEEK | socket.MSG_WAITALL)
            is_lane = first == LANE_PREFACE
            if upstream := self._lane_upstream() if is_lane else self.upstream:
                far.connect(("127.0.0.1", int(upstream.rpartition(":")[2])))
                groups = [self, self.lanes] if is_lane else [self]
                for group in groups:
                    group.add(near, far)
                down = threading.Thread(target=_copy, args=(far, near, DOWN, groups), daemon=True)
                down.start()
                _copy(near, far, UP, groups)
                down.join()


def _copy(source, sink, direction, groups):
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 18):
            for group in groups:
                group.admit(len(data), direction)
            sink.sendall(data)
    for group in groups:
        group.admit(0, direction)
    _shut(source, sink)
