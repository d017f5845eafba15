"""Kept programs, and the call socket."""

import gc
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fanfold
from fanfold._protocol import pb
from harness.checks import Code, assert_same, refused, sample
from harness.server import PATIENCE, wait_until


def long_program(nodes, name="y"):
    p = fanfold.Program()
    x = p.input("x")
    for _ in range(nodes):
        x = -x
    p.output(**{name: x})
    return p


def bytes_sent(server, run):
    before = server.metric("fanfold_wire_bytes_total", path="grpc_in")
    run()
    return server.metric("fanfold_wire_bytes_total", path="grpc_in") - before


@pytest.mark.parametrize("target", ["tcp", "unix"])
def test_a_program_is_sent_once_and_again_after_an_edit_or_a_restart(
    start_server, connect, new_port, new_unix_target, target
):
    listen = [f"127.0.0.1:{new_port()}", new_unix_target()]
    server = start_server(listen=listen)
    client, p = connect(getattr(server, target)), long_program(1000)

    def run():
        assert client.run(p, inputs={"x": np.float32(3)})["y"] == 3

    assert bytes_sent(server, run) > 20_000 and bytes_sent(server, run) < 200
    p.output(z=p.input("x") * p.input("x"))
    assert bytes_sent(server, run) > 20_000 and bytes_sent(server, run) < 200
    server.kill()
    server = start_server(listen=listen)
    assert bytes_sent(server, run) > 20_000 and bytes_sent(server, run) < 200


def test_a_kept_program_takes_each_runs_attributes(each_client):
    p = fanfold.Program()
    x = p.input("x")
    p.output(norm=p.rms_norm(x, 1, epsilon=p.input("epsilon")), sums=p.cumsum(x, p.input("axis")))
    x = sample((2, 3), "f8")
    runs = [{"x": x, "epsilon": e, "axis": axis} for e, axis in [(1, 0), (2.5, 0), (1, 1), (1, 0)]]
    futures = [each_client.submit(p, inputs=inputs) for inputs in runs]
    results = [f.result() for f in futures] + [each_client.run(p, inputs=i) for i in runs]
    for inputs, result in zip(runs * 2, results, strict=True):
        assert_same(result["sums"], x.cumsum(inputs["axis"]))
        scale = np.sqrt((x * x).mean(1, keepdims=True) + inputs["epsilon"])
        np.testing.assert_allclose(result["norm"], x / scale)


def test_programs_past_the_limit_still_run_and_a_dropped_one_makes_room(start_server, connect):
    server = start_server()
    client = connect(server.tcp)

    def is_kept(p):
        client.run(p, inputs={"x": 1})
        return bytes_sent(server, lambda: client.run(p, inputs={"x": 1})) < 200

    programs = [long_program(20_000) for _ in range(4)]
    kept = [is_kept(p) for p in programs]
    assert kept[0] and not kept[-1]
    del programs[:-1]
    gc.collect()
    assert is_kept(programs[0])


@pytest.fixture
def call_socket():
    """Opens a call socket by hand, and returns it with the server's answer."""
    opened = []

    def open_calls(server, authorization=""):
        opened.append(connection := socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        connection.settimeout(PATIENCE)
        connection.connect(server.unix.removeprefix("unix:") + ".shm")
        connection.send(pb.RegionRequest(open_calls=authorization).SerializeToString())
        return connection, pb.RegionResponse.FromString(connection.recv(1000))

    yield open_calls
    for connection in opened:
        connection.close()


def ask(connection, **run):
    connection.send(pb.StreamRequest(calls=[{"run": run}]).SerializeToString())
    return pb.Reply.FromString(connection.recv(1 << 17))


def ones(count):
    node = {
        "op": "fill",
        "inputs": ["x"],
        "outputs": ["y"],
        "attributes": [{"name": "shape", "ints": [count]}],
    }
    return {
        "program": {"nodes": [node], "outputs": ["y"]},
        "inputs": [{"name": "x", "floats": [1]}],
    }


def test_a_call_socket_refuses_what_it_cannot_serve_and_goes_on(server, call_socket):
    connection, _ = call_socket(server)
    assert ask(connection, **ones(1 << 20)).code == Code.ABORTED.value[0]
    assert ask(connection, kept_program=b"unknown").code == Code.ABORTED.value[0]
    assert "need a kept_program" in ask(connection, **ones(1), changes=[{}]).message
    assert list(ask(connection, **ones(2)).run.outputs[0].floats) == [1, 1]
    for packet in (b"\xff", pb.StreamRequest(calls=[{"info": {}}]).SerializeToString()):
        connection, _ = call_socket(server)
        connection.send(packet)
        assert connection.recv(100) == b""


def test_a_call_socket_needs_a_token_and_keeps_to_its_scope(
    start_server, connect, call_socket, tmp_path
):
    token = "0123456789abcdef0123"
    (tmp_path / "tokens").write_text(f"{token} namespace=a\n")
    server = start_server(f"--token-file={tmp_path / 'tokens'}")
    assert call_socket(server, "Bearer wrong")[1].code == Code.UNAUTHENTICATED.value[0]
    connection, _ = call_socket(server, f"Bearer {token}")
    assert ask(connection, **ones(1), name_space="b").code == Code.PERMISSION_DENIED.value[0]
    assert ask(connection, **ones(1), name_space="a").code == 0
    client = connect(server.unix, token=token, namespace="a")
    threads = server.count("task")
    assert client.run("neg", 1) == -1 and server.count("task") > threads


def test_a_result_too_large_for_a_packet_comes_by_the_stream_and_counts_once(start_server, connect):
    server = start_server()
    client = connect(server.unix)
    w = client.put("w", np.float32(0))
    p = fanfold.Program()
    p.output(y=p.broadcast_to(p.assign_add(w, 1), p.input("shape")))
    for step, size in enumerate([1, 2, 100_000], 1):
        assert (client.run(p, inputs={"shape": [size]})["y"] == step).all()
    assert server.metric("fanfold_requests_total", method="Run") == 3


def test_a_run_does_not_overtake_submitted_ones_and_threads_get_their_own_results(server, connect):
    client = connect(server.unix, namespace="overtaking")
    w = client.put("w", np.int64(0))
    for step in range(1, 100):
        client.submit("assign_add", w, 1)
        assert client.run("neg", w) == -step
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: client.run("neg", i), range(500))) == [
            -i for i in range(500)
        ]


@pytest.mark.parametrize("ending", ["close", "drain", "kill"])
def test_a_waiting_run_ends_with_its_client_or_its_server(start_server, connect, ending):
    server = start_server("--max-batch-delay=1h")
    client = connect(server.unix)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.run, "neg", 1)
        wait_until(lambda: server.metric("fanfold_queue_depth") == 1)
        {"close": client.close, "drain": server.stop, "kill": server.kill}[ending]()
        if ending == "drain":
            assert waiting.result(PATIENCE) == -1
        else:
            with refused(Code.CANCELLED if ending == "close" else Code.UNAVAILABLE, ""):
                waiting.result(PATIENCE)


def test_a_run_on_the_same_shared_buffers_sees_every_change(start_server, connect):
    client = connect(start_server().unix)
    p = fanfold.Program()
    p.output(y=p.sum(p.input("x") * p.input("w"), axes=[-1], keepdims=True))
    x, y, w = (
        client.shared_empty([2, 4]),
        client.shared_empty([2, 1]),
        client.put("w", np.float32(1)),
    )

    def run():
        outputs = client.run(p, inputs={"x": x, "w": w}, out={"y": y})
        assert outputs["y"] is y and outputs.updated == {} and outputs.batch_size == 1
        return y.ravel().tolist()

    for value in range(4):
        x[...] = value
        assert run() == [4 * value] * 2
    client.put("w", np.float32(2))
    assert run() == [24, 24]
    client.delete("w")
    with refused(Code.NOT_FOUND, "w"):
        run()
    client.put("w", np.float32(1))
    assert run() == run() == [12, 12]
    y.flags.writeable = False
    with refused(Code.INVALID_ARGUMENT, "read-only"):
        run()
    y.flags.writeable = True
    x.resize(4, 2, refcheck=False)
    with refused(Code.INVALID_ARGUMENT, "[4,1]"):
        run()
    x.resize(2, 4, refcheck=False)
    p.output(z=p.input("x"))
    assert "z" in client.run(p, inputs={"x": x, "w": w}, out={"y": y})


def test_a_repeated_run_reads_small_arrays_and_attributes_anew(start_server, connect):
    client = connect(start_server().unix)
    p = fanfold.Program()
    p.output(y=p.dropout(p.input("x"), p.input("seed"), rate=p.input("rate")))
    x, y, seed = (
        client.shared_empty([999]),
        client.shared_empty([999]),
        client.shared_empty([], "int64"),
    )
    x[...], seed[...], rate = 1, 5, np.array(0.0)
    for rate[...], kept in [(0, 1), (0, 1), (0, 1), (0.5, 2), (0.75, 4)]:
        client.run(p, inputs={"x": x, "seed": seed, "rate": rate}, out={"y": y})
        assert y.max() == kept

    p, small = long_program(1), np.zeros(999, np.float32)
    for small[...] in range(4):
        assert_same(client.run(p, inputs={"x": small}, out={"y": y})["y"], -small)


def test_a_repeated_run_outlives_its_server_and_holds_no_memory(
    start_server, connect, new_unix_target
):
    listen = [new_unix_target()]
    server = start_server(listen=listen)
    client, p = connect(server.unix), long_program(1)
    x, y = client.shared_empty([1 << 20]), client.shared_empty([1 << 20])
    for value in range(8):
        if value == 4:
            server.kill()
            server = start_server(listen=listen)
        x[...] = value
        client.run(p, inputs={"x": x}, out={"y": y})
        assert (y == -value).all()
    alive = [weakref.ref(x), weakref.ref(y)]
    del x, y
    assert [ref() for ref in alive] == [None, None]
