"""What a Python caller sees of lanes. The faults of both clients are in tests/rounds."""

import concurrent.futures
import gc
import os
import signal
import socket
import ssl
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest

from fanfold._transport.lane_group import LaneGroup
from harness.certificates import Authority
from harness.checks import Code, assert_same, refused
from harness.commands import output_of, python
from harness.relay import DOWN, LANE_PREFACE, UP, Relay
from harness.rounds import MIB, assert_equal, noise, reduced, together
from harness.server import PATIENCE, wait_until

X = noise(6 * MIB, "f4", seed=0)


@pytest.fixture
def relay(server):
    with Relay(server.tcp) as relay:
        yield relay


def stall_lanes(relay, direction):
    """Returns an event that is set once the lanes have stalled, a MiB into their next transfer."""
    stalled = threading.Event()
    relay.lanes.after(MIB, lambda: (relay.lanes.silence(direction), stalled.set()), direction)
    return stalled


def test_info_names_the_path(server, start_server, relay, connect):
    assert connect(server.tcp).info().path == "lanes"
    assert connect(f"ipv4:{server.tcp}").info().path == "lanes"
    assert connect(server.tcp.replace("127.0.0.1", "localhost")).info().path == "lanes"
    assert connect(server.unix).info().path == "shared_memory"
    assert connect(start_server("--lanes=off").tcp).info().path == "chunks"
    relay.divert_lanes(None)
    assert connect(relay.target).info().path == "chunks"


@pytest.mark.parametrize("lanes", ["on", "off"])
def test_arrays_of_any_layout_and_any_number(start_server, connect, lanes):
    server = start_server(f"--lanes={lanes}")
    clients = [connect(server.tcp) for _ in range(2)]
    table = X.reshape(2048, -1)
    for array in (table.T, table[::-1, ::2], table.astype(">f4")):
        assert_same(clients[0].run("neg", array), -array.astype("<f4", order="C"))
    assert_same(clients[0].run("neg", own := X.copy(), out=own), -X)

    parts = [{f"{i:04}": noise(i % 700, "f4", i + r) for i in range(3000)} for r in range(2)]
    for name, terms, key in [("strict", {}, {}), ("elastic", {"min_workers": 2}, {"key": 0})]:
        jobs = [c.join(name, rank=rank, world_size=2, **terms) for rank, c in enumerate(clients)]
        for total in together(jobs, lambda job, key=key: job.all_reduce(parts[job.rank], **key)):
            assert_equal(total, reduced(parts))
    moved = server.moved_bytes()
    assert moved["lane" if lanes == "on" else "grpc"] > 0.99 * moved.total()


def test_a_download_may_end_before_the_streams_reader_goes_on(start_server, connect, monkeypatch):
    receive = LaneGroup.receive

    def receive_and_pause(*arguments):
        download = receive(*arguments)
        time.sleep(0.2)
        return download

    monkeypatch.setattr(LaneGroup, "receive", receive_and_pause)
    server = start_server()
    client = connect(server.tcp)
    for _ in range(2):
        assert_same(client.run("neg", X), -X)
    # A new stream would ask for Info again.
    assert server.metric("fanfold_requests_total", method="Info") == 1


def test_rounds_complete_in_order_though_small_results_come_first(relay, join):
    (job,), order = join([relay.target]), []
    stalled = stall_lanes(relay, DOWN)
    futures = [job.all_gather(X[:MIB], wait=False), job.all_reduce(X[:4], wait=False)]
    for future in futures:
        future.add_done_callback(order.append)
    assert stalled.wait(PATIENCE)
    assert not concurrent.futures.wait(futures, timeout=0.3).done
    relay.lanes.resume()
    wait_until(lambda: len(order) == 2)
    assert order == futures
    assert_same(futures[0].result()[0], X[:MIB])


def test_a_callback_may_not_wait_and_a_slow_one_holds_up_no_lane(relay, connect, job_name):
    client = connect(relay.target, namespace=job_name)
    called, stored = threading.Event(), threading.Event()

    def callback(_):
        with refused(Code.FAILED_PRECONDITION, "must not wait"):
            client.info()
        called.set()
        stored.wait()

    stalled = stall_lanes(relay, DOWN)
    client.submit("neg", X).add_done_callback(callback)
    assert stalled.wait(PATIENCE)
    relay.lanes.resume()
    try:
        assert called.wait(PATIENCE)
        client.put("x", X, timeout=PATIENCE)
    finally:
        stored.set()


@pytest.mark.serial
def test_a_put_that_times_out_in_its_upload_never_stores_later_changes(relay, connect, job_name):
    client, x = connect(relay.target, namespace=job_name), X.copy()
    assert client.info().path == "lanes"
    stall_lanes(relay, UP)
    with refused(Code.DEADLINE_EXCEEDED):
        client.put("x", x, timeout=0.5)
    x[:] = 0
    relay.lanes.resume()
    assert_same(client.run("neg", X), -X)
    assert client.list() == []
    assert relay.opened - relay.lanes.opened == 1


@pytest.mark.serial
@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_a_call_that_ends_in_its_download_leaves_out_alone(relay, connect, how):
    client, out = connect(relay.target), np.zeros_like(X[:MIB])
    assert client.info().path == "lanes"
    stalled = stall_lanes(relay, DOWN)
    future = client.submit("neg", X[:MIB], out=out, timeout=1 if how == "timeout" else None)
    assert stalled.wait(PATIENCE)
    assert future.cancel() if how == "cancel" else future.exception().code is Code.DEADLINE_EXCEEDED
    out[:] = 0
    relay.lanes.resume()
    assert_same(client.run("neg", X), -X)
    assert not out.any()


@pytest.mark.serial
@pytest.mark.parametrize(
    ("direction", "code"), [(UP, Code.ABORTED), (DOWN, Code.DEADLINE_EXCEEDED)]
)
def test_an_elastic_call_that_times_out_on_its_lanes_fails_alone(relay, join, direction, code):
    (job,), x = join([relay.target], min_workers=1, timeout=1), X[:MIB].copy()
    stall_lanes(relay, direction)
    with refused(code):
        job.all_reduce(x, key=0, out=x)
    x[:] = 0
    relay.lanes.resume()
    assert_same(job.all_reduce(X[:MIB], key=1), X[:MIB])
    assert not x.any()


def test_a_refused_upload_ends_and_the_next_goes_on(start_server, connect):
    client = connect(start_server("--memory-limit=64MiB").tcp)
    for _ in range(3):
        with refused(Code.RESOURCE_EXHAUSTED):
            client.put("huge", np.zeros(128 * MIB, "u1"))
    assert_same(client.run("neg", X[:MIB]), -X[:MIB])


def test_calls_keep_their_order_while_the_first_lanes_open(relay, connect, job_name):
    handle = connect(relay.upstream, namespace=job_name).put("w", np.zeros(MIB, "f4"))
    relay.lanes.silence()
    client = connect(relay.target, namespace=job_name)
    update = client.submit("apply_sgd", handle, np.ones(MIB, "f4"), lr=1)
    total = client.submit("sum", handle)
    assert client.run("neg", 1) == -1
    relay.lanes.resume()
    assert total.result(PATIENCE) == -MIB and update.result()


@pytest.mark.serial
def test_a_short_timeout_does_not_wait_for_lanes_that_never_open(relay, connect):
    relay.lanes.silence()
    assert_same(connect(relay.target).run("neg", X[:MIB], timeout=1.9), -X[:MIB])


def test_a_client_that_is_dropped_finishes_its_calls_and_frees_everything(server):
    script = """
        import gc, signal, threading, time
        signal.alarm(30)
        def held():
            return threading.active_count(), len(os.listdir("/proc/self/fd"))
        def work():
            client = fanfold.connect(sys.argv[1])
            client.join(str(os.getpid()), rank=0, world_size=1).leave()
            return [client.submit("neg", np.ones(1 << 22)) for _ in range(4)]
        kept = fanfold.connect(sys.argv[1])
        kept.run("neg", np.ones(1 << 16))
        before = held()
        print([float(future.result().max()) for future in work()])
        while held()[0] > before[0] or held()[1] > before[1]:
            gc.collect()
            time.sleep(0.01)
    """
    assert output_of(python(script, server.tcp)) == str([-1.0] * 4)


def test_no_array_outlives_its_call(client, job_name):
    job = client.join(job_name, rank=0, world_size=1)
    gc.disable()
    try:
        for call in (lambda x: client.run("neg", x, out=x), lambda x: job.all_reduce(x, out=x)):
            reference = weakref.ref(call(X.copy()))
            wait_until(lambda reference=reference: reference() is None)
    finally:
        gc.enable()


def test_a_forked_child_keeps_no_lane_open(start_server):
    server = start_server()
    script = """
        import socket
        client = fanfold.connect(sys.argv[1])
        job, x = client.join("job", rank=0, world_size=1), np.ones(1 << 20)
        assert client.info().path == "lanes"
        future = client.submit("neg", x)
        if os.fork() == 0:
            for fd in map(int, os.listdir("/proc/self/fd")):
                try:
                    family = socket.socket(fileno=os.dup(fd)).family
                except OSError:
                    continue
                assert family == socket.AF_UNIX
            client.close()
            os._exit(0)
        print(os.wait()[1], future.result().max(), job.all_reduce(x).max())
    """
    assert output_of(python(script, server.tcp)) == "0 -1.0 1.0"


@pytest.mark.serial
def test_a_client_that_was_paused_does_not_blame_its_lanes(relay):
    """The client's clock runs ten times as fast, so the pause outlasts only its own patience."""
    script = """
        import signal, time
        from fanfold._transport import lane_group
        lane_group._TICKS_PER_KEEPALIVE *= 10
        out = np.zeros(1 << 18)
        future = fanfold.connect(sys.argv[1]).submit("neg", np.ones_like(out), out=out)
        while not out.any():
            time.sleep(0.01)
        signal.raise_signal(signal.SIGSTOP)
        print(future.result().max())
    """
    stalled = stall_lanes(relay, DOWN)
    process = python(script, relay.target)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    relay.upstream = None  # A second attempt would hide the failure of the first.
    time.sleep(3)
    process.send_signal(signal.SIGCONT)
    assert stalled.wait(PATIENCE)
    time.sleep(0.3)
    relay.lanes.resume()
    assert output_of(process) == "-1.0"


@pytest.fixture
def pki(tmp_path):
    authority = Authority(tmp_path, "ca")
    server, client = authority.issue("server", "DNS:fanfold.test"), authority.issue("client")
    flags = [f"--tls-cert={server.cert}", f"--tls-key={server.key}"]
    return types.SimpleNamespace(authority=authority, ca=authority.cert, client=client, flags=flags)


def test_lanes_present_the_clients_certificate_even_once_its_files_are_gone(
    start_server, connect, pki
):
    server = start_server(*pki.flags, f"--tls-client-ca={pki.ca}")
    identity = {"tls_cert": pki.client.cert, "tls_key": pki.client.key}
    client = connect(server.tcp, tls_ca=pki.ca, tls_server_name="fanfold.test", **identity)
    for path in (pki.ca, *pki.client):
        path.unlink()
    assert_same(client.run("neg", X), -X)
    parts = {f"{i:04}": X[i : 2 * i] for i in range(1500)}
    assert_equal(client.join("job", rank=0, world_size=1).all_reduce(parts), parts)
    moved = server.moved_bytes()
    assert moved["lane"] > 0.99 * moved.total()


def test_the_switch_interval_is_short_only_during_transfers_under_tls(start_server, connect, pki):
    usual = sys.getswitchinterval()
    with Relay(start_server(*pki.flags).tcp) as relay:
        client = connect(relay.target, tls_ca=pki.ca, tls_server_name="fanfold.test")
        for end in (relay.lanes.resume, client.close):
            stalled = stall_lanes(relay, DOWN)
            future = client.submit("neg", X)
            assert stalled.wait(PATIENCE)
            wait_until(lambda: sys.getswitchinterval() < usual)
            end()
            future.exception(PATIENCE)
            wait_until(lambda: sys.getswitchinterval() == usual)


def test_lanes_trust_the_default_authorities_of_grpc(start_server, pki):
    server = start_server(*pki.flags)
    script = """
        os.environ["GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"] = sys.argv[2]
        print(fanfold.connect(sys.argv[1], tls_server_name="fanfold.test").info().path)
    """
    assert output_of(python(script, server.tcp, str(pki.ca))) == "lanes"


@pytest.mark.parametrize("certificate", ["right", "for another name", "from another authority"])
def test_a_lane_checks_the_servers_certificate(start_server, connect, pki, tmp_path, certificate):
    signer = Authority(tmp_path, "other") if "authority" in certificate else pki.authority
    cert, key = signer.issue("lane", "DNS:x.test" if "name" in certificate else "DNS:fanfold.test")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    server = start_server(*pki.flags)
    with Relay(server.tcp) as relay, socket.create_server(("127.0.0.1", 0)) as listener:
        relay.divert_lanes(f"127.0.0.1:{listener.getsockname()[1]}")
        client = connect(relay.target, tls_ca=pki.ca, tls_server_name="fanfold.test")
        with listener.accept()[0] as lane:
            assert lane.recv(16, socket.MSG_WAITALL) == LANE_PREFACE
            try:
                with context.wrap_socket(lane, server_side=True) as secured:
                    ticket = secured.recv(16)
            except OSError:
                ticket = b""
        assert len(ticket) == (16 if certificate == "right" else 0)
        assert client.info().path == "chunks"
