"""Connecting, losing servers, deadlines and cancellation."""

import concurrent.futures
import gc
import socket
import threading

import numpy as np
import pytest

import fanfold
from harness.checks import Code, assert_same, invalid, refused, sample
from harness.server import wait_until


def test_no_server_is_said_without_waiting_for_the_timeout(new_unix_target):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for target in (f"127.0.0.1:{unused.getsockname()[1]}", new_unix_target()):
            with refused(Code.UNAVAILABLE, "no Fanfold server", target):
                fanfold.connect(target, timeout=3600)


def test_a_silent_listener_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        target = f"127.0.0.1:{silent.getsockname()[1]}"
        with refused(Code.UNAVAILABLE, "no answer", target):
            fanfold.connect(target, timeout=0.1)


@pytest.mark.parametrize("target", ["", "50051", "unix:", "ftp://127.0.0.1:1", [], 50051, [None]])
def test_a_malformed_target_is_named(target):
    with invalid():
        fanfold.connect(target)


def test_the_forms_of_a_target(start_server, connect, new_unix_target, monkeypatch):
    server = start_server(listen=["127.0.0.1:0", new_unix_target() + " é"])
    monkeypatch.setenv("FANFOLD_TARGET", server.tcp)
    url = server.unix.replace("unix:", "unix://")
    for target in (None, server.unix, url, f"{server.tcp}, {server.unix}", (server.tcp,)):
        assert connect(target).run("neg", 1) == -1
    assert connect(url).shared_empty(2).shape == (2,)


def test_a_closed_client_says_so_and_fails_its_open_calls(start_server):
    server = start_server()
    client = fanfold.connect(server.tcp)
    with server.paused(), client:
        future = client.submit("neg", 1)
    with refused(Code.CANCELLED, "closed"):
        future.result()
    for call in (lambda: client.run("neg", 1), client.info):
        with refused(Code.FAILED_PRECONDITION, "closed"):
            call()


def test_a_dropped_client_finishes_its_calls_and_ends_its_threads(server):
    before = set(threading.enumerate())
    future = fanfold.connect(server.unix).submit("neg", sample(1 << 20))
    gc.collect()
    assert_same(future.result(), -sample(1 << 20))
    wait_until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_reconnects_after_a_restart(start_server, connect, transport):
    server = start_server()
    target = getattr(server, transport)
    client = connect(target)
    x = sample(1 << 18)
    earlier = client.run("add", x, 1)
    for stop in ("kill", "stop"):
        getattr(server, stop)()
        with refused(Code.UNAVAILABLE, target):
            client.run("neg", x)
        server = start_server(listen=[target])
        assert_same(client.run("neg", earlier), -(x + 1))
        assert client.list() == []


def test_only_calls_without_updates_are_repeated(start_server, connect):
    first, second = start_server(), start_server()
    client = connect([first.tcp, second.tcp])
    w = client.put("w", np.float32(0))
    x = sample(1 << 18)
    with first.paused():
        reads = [client.submit("add", x, i) for i in range(6)]
        update = client.submit("assign_add", w, 1)
        first.kill()
    for i, future in enumerate(reads):
        assert_same(future.result(), x + i)
    with refused(Code.UNAVAILABLE, "may or may not"):
        update.result()


def test_a_call_whose_out_overlaps_its_input_is_not_repeated(start_server, connect):
    first, second = start_server(), start_server()
    client = connect([first.tcp, second.tcp])
    arrays = [np.float32([1]), np.float32([1])]
    with first.paused():
        futures = [client.submit("neg", x, out=x) for x in arrays]
        first.kill()
    assert sorted(future.exception() is None for future in futures) == [False, True]


def test_a_list_shares_calls_and_keeps_residents_on_the_first(start_server, connect):
    servers = [start_server(), start_server()]
    client = connect([server.tcp for server in servers])
    w = client.put("w", np.float32(2))
    assert [client.run("mul", w, i) for i in range(4)] == [0, 2, 4, 6]
    assert [len(connect(server.tcp).list()) for server in servers] == [1, 0]

    assert [client.run("neg", 1) for _ in servers] == [-1, -1]
    for stalled in servers:
        with stalled.paused():
            futures = [client.submit("neg", 1) for _ in servers]
            done, _ = concurrent.futures.wait(futures, return_when="FIRST_COMPLETED")
            assert len(done) == 1

    servers[0].kill()
    assert [client.run("neg", i) for i in range(4)] == [0, -1, -2, -3]
    with refused(Code.UNAVAILABLE, servers[0].tcp):
        client.get("w")


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_timeouts_hold_when_the_server_is_stalled(start_server, connect, transport):
    server = start_server()
    client = connect(getattr(server, transport))
    x, out = sample(1 << 23), np.zeros(4, "f4")
    with server.paused():
        patient = client.submit("neg", 1, timeout=3600)
        hasty = client.submit("neg", x[:4], out=out, timeout=0.01)
        for call in (
            lambda: client.run("neg", x, timeout=0.05),
            lambda: client.run("neg", 1, timeout=0),
            lambda: client.list(timeout=0.05),
            hasty.result,
        ):
            with refused(Code.DEADLINE_EXCEEDED):
                call()
    assert patient.result() == -1
    assert_same(client.run("neg", x), -x)
    assert not out.any()


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1s"])
def test_a_malformed_timeout_is_named(client, timeout):
    with invalid("timeout"):
        client.run("neg", 1, timeout=timeout)


def test_cancel_reaches_the_server(start_server, connect):
    server = start_server("--max-batch-delay=1h")
    future = connect(server.tcp).submit("neg", np.float32(1))
    wait_until(lambda: server.metric("fanfold_queue_depth") == 1)
    assert future.cancel() and future.cancelled()
    assert concurrent.futures.wait([future]).done == {future}
    wait_until(lambda: server.metric("fanfold_queue_depth") == 0)


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_cancelled_calls_leave_the_others_right(start_server, connect, transport):
    server = start_server()
    client = connect(getattr(server, transport))
    x = sample(1 << 20)
    futures = [client.submit("add", x, i) for i in range(40)]
    for future in futures[::2]:
        future.cancel()
    for i in range(1, 40, 2):
        assert_same(futures[i].result(), x + i)
