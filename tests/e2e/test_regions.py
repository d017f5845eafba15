"""Shared memory, and clients that misuse it or die with it."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from fanfold._protocol import pb
from harness import raw
from harness.checks import Code
from harness.server import wait_until

MIB = 1 << 20
SEAL_SHRINK, SEAL_WRITE = 2, 8
INVALID_ARGUMENT, NOT_FOUND, RESOURCE_EXHAUSTED = 3, 5, 8


@pytest.fixture
def regions(server):
    regions = raw.RegionSocket(server.unix)
    yield regions
    regions.socket.close()


@pytest.fixture
def stream(server):
    with raw.Stream(server.unix) as stream:
        yield stream


def shared(name, token, offset=0, length=16, count=4, dtype="int32"):
    place = pb.SharedRange(region=token, offset=offset, length=length)
    return pb.Tensor(name=name, dtype=dtype, shape=[count], shared=place)


def test_only_one_sealed_memfd_can_be_attached(regions, tmp_path):
    (tmp_path / "file").write_bytes(bytes(4096))
    with (
        raw.memfd(4096) as good,
        raw.memfd(4096, seals=0) as unsealed,
        raw.memfd(4096, seals=SEAL_SHRINK | SEAL_WRITE) as frozen,
        raw.memfd(0) as empty,
        open(tmp_path / "file", "r+b") as ordinary,
    ):
        for files in ([unsealed], [frozen], [empty], [ordinary], [], [good, good]):
            response = regions.ask([file.fileno() for file in files], attach=True)
            assert response.code == INVALID_ARGUMENT and response.message
        regions.socket.send(b"\xff\xff\xff")
        assert pb.RegionResponse.FromString(regions.socket.recv(4096)).code == INVALID_ARGUMENT
        assert len(regions.ask([good.fileno()], attach=True).region) == 16


def test_refused_descriptors_are_closed(start_server):
    server = start_server("--memory-limit=16MiB")
    regions = raw.RegionSocket(server.unix)
    with raw.memfd(32 * MIB) as large, regions.socket:
        for copies in [1, 3] * 20:
            response = regions.ask([large.fileno()] * copies, attach=True)
            assert response.code == (RESOURCE_EXHAUSTED if copies == 1 else INVALID_ARGUMENT)
        assert "--memory-limit" in regions.ask([large.fileno()], attach=True).message
        assert regions.ask(release=b"unknown").code == NOT_FOUND
        with os.scandir(f"/proc/{server.process.pid}/fd") as entries:
            assert not [entry for entry in entries if "memfd" in os.readlink(entry)]


@pytest.mark.parametrize(
    "place",
    [
        {"offset": 4096},
        {"offset": 4084},
        {"offset": 2**64 - 8},
        {"offset": 2},
        {"length": 12},
        {"length": 2**64 - 1},
        {"length": 8192, "count": 2048},
    ],
    ids=str,
)
def test_a_bad_range_is_refused_as_input_and_as_destination(regions, stream, place):
    token, memory = regions.attach(4096)
    stream.call(1, raw.one_op("neg", shared("x", token, **place)))
    stream.expect(1, Code.INVALID_ARGUMENT)
    x = raw.tensor("x", np.ones(place.get("count", 4), "i4"))
    stream.call(2, raw.one_op("neg", x, destinations=[shared("y", token, **place)]))
    stream.expect(2, Code.INVALID_ARGUMENT)
    assert not any(memory[:])
    stream.assert_open()


def test_outputs_may_not_overlap_each_other_or_leave_their_region(regions, stream):
    token, _ = regions.attach(4096)
    request = raw.one_op("neg", raw.tensor("x", np.ones(4, "i4")))
    request.program.nodes.add(op="abs", inputs=["x"], outputs=["z"])
    request.program.outputs.append("z")
    request.destinations.extend([shared("y", token), shared("z", token, offset=12)])
    stream.call(1, request)
    stream.expect(1, Code.INVALID_ARGUMENT, "overlap")

    large = raw.tensor("x", np.ones(1 << 15, "i4"))
    stream.call(2, raw.one_op("neg", large, output_space=pb.SharedRange(region=token, length=MIB)))
    stream.expect(2, Code.INVALID_ARGUMENT)


def test_a_region_is_known_until_its_own_socket_releases_it(server, regions, stream):
    token, memory = regions.attach(16)
    memory[:] = np.int32([1, 2, 3, 4]).tobytes()
    other = raw.RegionSocket(server.unix)
    with other.socket:
        assert other.ask(release=token).code == NOT_FOUND
    stream.call(1, raw.one_op("sum", shared("x", token)))
    assert raw.to_array(stream.expect(1).run.outputs[0]) == 10

    assert regions.ask(release=token).code == 0
    for unknown in (token, b"", bytes(16)):
        stream.call(2, raw.one_op("sum", shared("x", unknown)))
        stream.expect(2, Code.NOT_FOUND)


def test_a_region_outlives_its_socket_while_a_request_uses_it(start_server):
    server = start_server()
    regions = raw.RegionSocket(server.unix)
    token, memory = regions.attach(16)
    one = pb.Tensor(name="one", dtype="int32", shape=[], chunked=True)
    with raw.Stream(server.unix) as stream:
        request = raw.one_op("add", shared("x", token), one, destinations=[shared("y", token)])
        stream.call(1, request)
        stream.assert_open()
        assert regions.ask(release=token).code == 0
        regions.socket.close()
        stream.send(chunk_tag=1, chunk=np.int32(1).tobytes())
        stream.expect(1)
    assert np.frombuffer(memory, "i4").tolist() == [1] * 4
    wait_until(lambda: server.mapped_regions() == 0)


def test_a_resident_tensor_does_not_follow_the_region_it_came_from(server, connect):
    client = connect(server.unix, namespace="regions")
    x = client.shared_empty(1 << 16)
    x[:] = 1
    put, assigned = client.put("put", x), client.put("assigned", x * 0)
    client.run("assign", assigned, x)
    x[:] = 2
    assert client.run("add", put, assigned).max() == 2


def test_indices_that_change_during_a_request_cannot_reach_outside(server, connect):
    client = connect(server.unix)
    table, indices = np.float32([5, 5]), client.shared_empty((1 << 16, 1), "int64")
    stop = threading.Event()

    def flip():
        while not stop.is_set():
            indices[::1024] = 1 << 40
            indices[::1024] = 1

    flipper = threading.Thread(target=flip)
    flipper.start()
    try:
        futures = [client.submit("gather_nd", table, indices) for _ in range(100)]
        for future in futures:
            if error := future.exception():
                assert error.code == Code.INVALID_ARGUMENT
            else:
                assert (future.result() == 5).all()
    finally:
        stop.set()
        flipper.join()


def test_a_client_killed_mid_request_leaks_nothing(start_server, connect):
    server = start_server("--memory-limit=64MiB")
    script = (
        "import sys, fanfold\n"
        "client = fanfold.connect(sys.argv[1])\n"
        "x = client.shared_empty(12 << 20)\n"
        "futures = [client.submit('tanh', x, out=x) for _ in range(20)]\n"
        "print(flush=True)\n"
        "sys.stdin.read()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, server.unix], **pipes) as victim:
        assert victim.stdout.readline() and server.mapped_regions() >= 1
        victim.send_signal(signal.SIGKILL)
    wait_until(lambda: server.mapped_regions() == 0)
    client = connect(server.tcp)
    wait_until(lambda: client.submit("max", np.ones(48 * MIB, "i1")).exception() is None)


def test_a_region_may_be_refilled_once_the_reply_has_come(regions, stream):
    """The output equals the input, and most of its chunks have yet to be sent by then."""
    size = 64 * MIB
    token, memory = regions.attach(size)
    memory[:] = b"\1" * size
    x = shared("x", token, length=size, count=size, dtype="int8")
    stream.call(1, raw.one_op("stop_gradient", x))
    while not (message := next(stream.messages)).replies:
        pass
    memory[:] = bytes(size)
    chunks = [message.chunk]
    while sum(map(len, chunks)) < size:
        chunks.append(next(stream.messages).chunk)
    assert b"".join(chunks).count(1) == size
