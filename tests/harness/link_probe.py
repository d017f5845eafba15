"""What bare TCP gets from a link: python link_probe.py serve|measure ADDRESS [SECONDS].

`serve` prints a line once it listens, echoes, and ends when its input closes. `measure` prints as
JSON the shortest round trip, and the rate of an echo that fills the link in both directions.
"""

import contextlib
import json
import socket
import sys
import threading
import time

PORT = 5001

# One connection's send buffer may hold less than a long link does.
CONNECTIONS = 4


def _in_background(function, *arguments):
    def run():
        with contextlib.suppress(OSError):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()


def _serve(address):
    def echo(connection):
        while data := connection.recv(1 << 18):
            connection.sendall(data)

    def accept(listener):
        while True:
            _in_background(echo, listener.accept()[0])

    _in_background(accept, socket.create_server((address, PORT)))
    print(flush=True)
    sys.stdin.read()


def _round_trip_ms(connection):
    start = time.perf_counter()
    connection.sendall(b"?")
    connection.recv(1)
    return 1e3 * (time.perf_counter() - start)


def _megabits(connections, seconds):
    """Over the second half of the time, when TCP has found the rate."""
    received = [0] * len(connections)

    def send(connection):
        while True:
            connection.sendall(bytes(1 << 18))

    def receive(index):
        while data := connections[index].recv(1 << 18):
            received[index] += len(data)

    for index, connection in enumerate(connections):
        _in_background(send, connection)
        _in_background(receive, index)
    time.sleep(seconds / 2)
    before, start = sum(received), time.perf_counter()
    time.sleep(seconds / 2)
    return (sum(received) - before) * 8e-6 / (time.perf_counter() - start)


def _measure(address, seconds):
    connections = [socket.create_connection((address, PORT)) for _ in range(CONNECTIONS)]
    round_trip_ms = min(map(_round_trip_ms, connections))
    megabits = _megabits(connections, float(seconds))
    print(json.dumps({"round_trip_ms": round_trip_ms, "megabits": megabits}))


if __name__ == "__main__":
    {"serve": _serve, "measure": _measure}[sys.argv[1]](*sys.argv[2:])
