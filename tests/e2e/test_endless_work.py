"""Requests of a few bytes and hours of work: each can be stopped, and leaves its tensors whole."""

import time

import numpy as np
import pytest

import fanfold
from harness.checks import Code, assert_same, refused
from harness.server import PATIENCE, wait_until

ENDLESS = 1 << 44
SIZE = 1 << 20
TIMEOUT = 0.3


def reduction(op, dtype):
    return lambda p: getattr(p, op)(p.broadcast_to(np.ones(1, dtype), [ENDLESS]))


def product(dtype):
    def formula(p):
        a = p.broadcast_to(np.ones((8, 1), dtype), [8, ENDLESS])
        return a @ p.broadcast_to(np.ones((1, 8), dtype), [ENDLESS, 8])

    return formula


FORMULAS = {
    "sum": reduction("sum", "f4"),
    "max": reduction("max", "i4"),
    "a hundred million tasks": reduction("sum", "f8"),
    "matmul": product("f4"),
    "integer matmul": product("i8"),
}


def time_out(server, client, program, **inputs):
    """Runs the program to its timeout, and waits until the server has ended the run too."""
    with refused(Code.DEADLINE_EXCEEDED):
        client.run(program, inputs=inputs, timeout=TIMEOUT)
    wait_until(lambda: is_idle(server))


def is_idle(server):
    before = server.cpu_seconds()
    time.sleep(0.3)
    return server.cpu_seconds() - before < 0.015


@pytest.mark.parametrize("formula", FORMULAS)
def test_endless_work_ends_at_its_timeout(start_server, connect, formula):
    server = start_server("--device=cpu", "--memory-limit=4GiB")
    p = fanfold.Program()
    p.output(y=FORMULAS[formula](p))
    time_out(server, connect(server.tcp), p)
    assert server.stop() == 0


def test_endless_work_takes_turns_with_other_work(start_server, connect):
    server = start_server("--device=cpu", "--threads=1")
    p = fanfold.Program()
    p.output(y=FORMULAS["sum"](p))
    started = server.cpu_seconds()
    endless = connect(server.tcp).submit(p)
    wait_until(lambda: server.cpu_seconds() > started + 0.1)
    ones = np.ones(SIZE, "f4")
    assert connect(server.tcp).run("sum", ones, timeout=PATIENCE) == SIZE
    assert not endless.done()


def slip(p, w, v):
    (dw,) = p.grad(p.mean(p.square(w - p.input("target"))), [w])
    p.apply_sgd(w, dw, v, lr=0.25, momentum=0.5)


def beside_the_update(p, w, v):
    p.apply_sgd(w, w, v, lr=0.25, momentum=0.5)
    p.output(y=p.mean(p.input("target") * p.reshape(p.input("target"), [-1, 1])))


def after_the_update(p, w, v):
    p.output(y=p.mean(p.apply_sgd(w, w, v, lr=0.25, momentum=0.5) - p.input("target")))


@pytest.mark.parametrize(
    ("step", "finished"),
    [(slip, (0.375, 2.5)), (beside_the_update, (0.625, 1.5)), (after_the_update, (0.625, 1.5))],
)
def test_a_step_is_stopped_whole_or_finished_whole(start_server, connect, step, finished):
    server = start_server("--device=cpu")
    client = connect(server.tcp)
    p = fanfold.Program()
    step(p, p.input("w"), p.input("v"))

    def inputs(size):
        ones = np.ones((size, 1), "f4")
        target = np.full(size, 1 - size, "f4")
        return {"w": client.put("w", ones), "v": client.put("v", ones), "target": target}

    large = inputs(SIZE)
    time_out(server, client, p, **large)
    for name in ("w", "v"):
        assert_same(client.get(large[name], timeout=PATIENCE), np.ones((SIZE, 1), "f4"))

    small = inputs(64)
    client.run(p, inputs=small)
    for name, value in zip(("w", "v"), finished, strict=True):
        assert_same(client.get(name), np.full((64, 1), value, "f4"))
    assert server.stop() == 0
