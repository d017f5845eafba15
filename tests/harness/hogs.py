"""Clients that take all that they can of a server, and programs that would never end."""

import contextlib
import resource
import socket
import struct

import numpy as np

import fanfold
from harness import raw


def endless_sum():
    """A program of the input "x", and hours of work."""
    p = fanfold.Program()
    p.output(y=p.sum(p.exp(p.broadcast_to(p.input("x"), [1 << 44]))))
    return p


def slipped_step(client, size=1 << 20):
    """A program that updates "w", and its inputs. Its [n,1] - [n] has n * n elements."""
    p = fanfold.Program()
    w, target = p.input("w"), p.input("target")
    (dw,) = p.grad(p.mean(p.square(w - target)), [w])
    p.apply_sgd(w, dw, lr=0.1)
    return p, {"w": client.put("w", np.zeros((size, 1), "f4")), "target": np.ones(size, "f4")}


def high_order_gradient(order):
    """A program of the input "x", whose compile takes about three times as long with each order."""
    p = fanfold.Program()
    x = p.input("x")
    y = p.tanh(p.exp(x) * p.sigmoid(x)) / p.sqrt(x)
    for _ in range(order):
        (y,) = p.grad(p.sum(y), [x])
    p.output(y=y)
    return p


@contextlib.contextmanager
def unread_calls(target, method, request, count, after_each=lambda made: None):
    """Calls on one connection whose replies nobody reads. Yields them, as iterators of bytes."""
    with raw.channel(target) as connection:
        call = connection.unary_stream(f"/fanfold.v1.Runtime/{method}")
        calls = []
        for _ in range(count):
            calls.append(call(request.SerializeToString()))
            after_each(len(calls))
        yield calls


@contextlib.contextmanager
def frozen_call(target, method, request):
    """A call in bare HTTP/2, whose client allows a reply of any size and never reads its socket."""
    data, headers, settings, window_update, end_stream, end_headers = 0, 1, 4, 8, 1, 4

    def frame(kind, flags, stream, payload):
        return struct.pack(">IBBI", len(payload), kind, flags, stream)[1:] + payload

    fields = {":method": "POST", ":scheme": "http", ":path": f"/fanfold.v1.Runtime/{method}"}
    fields |= {":authority": "localhost", "content-type": "application/grpc", "te": "trailers"}
    literals = "".join(
        f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in fields.items()
    )
    with idle_connections(target, 1) as (connection,):
        connection.sendall(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
            + frame(settings, 0, 0, struct.pack(">HI", 4, 1 << 30))  # The initial window.
            + frame(window_update, 0, 0, struct.pack(">I", 1 << 30))
            + frame(headers, end_headers, 1, literals.encode())
            + frame(data, end_stream, 1, struct.pack(">BI", 0, len(request)) + request)
        )
        yield


@contextlib.contextmanager
def idle_connections(target, count):
    """TCP connections that send nothing."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    host, _, port = target.rpartition(":")
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(socket.create_connection((host, port))) for _ in range(count)]
