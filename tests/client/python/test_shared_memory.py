"""shared_empty, and the staging that unix: targets get unasked."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

import fanfold
from harness.checks import Code, assert_same, in_shared_memory, invalid, refused, sample
from harness.server import wait_until


@pytest.fixture
def client(server, connect):
    return connect(server.unix)


def test_the_server_works_on_shared_arrays_in_place(start_server, connect):
    server = start_server()
    client = connect(server.unix)
    x, y = client.shared_empty((2, 3), "int32"), client.shared_empty([2, 3], np.int32)
    x[:] = 1
    with server.paused():
        future = client.submit("add", x, 1, out=y)
        x[:] = 10  # Only a server that reads this very memory can see it.
    assert future.result() is y
    assert_same(y, np.full((2, 3), 11, "int32"))


def test_views_of_a_shared_array_in_any_layout(client):
    buffer = client.shared_empty((400, 400))
    buffer[:] = x = sample((400, 400))
    for view in (lambda a: a[7:], lambda a: a.T, lambda a: a[::3], lambda a: a[:0]):
        assert_same(client.run("neg", view(buffer)), -view(x))
    odd = buffer.reshape(-1).view("u1")[1:41].view("i4")
    assert_same(client.run("neg", odd), -odd)

    client.run("add", buffer[:-1], buffer[0], out=buffer[1:])
    assert_same(buffer[1:], x[:-1] + x[0])


def test_a_torch_dtype_gives_a_tensor(client):
    x = client.shared_empty(torch.Size([5]), torch.bfloat16).fill_(3)
    assert client.run("square", x, out=x).tolist() == [9] * 5
    assert in_shared_memory(x.view(torch.int16).numpy())


def test_scalars_and_empty_arrays(client):
    for shape in [(), (0, 3)]:
        x = client.shared_empty(shape, "float64")
        x[...] = 2
        assert_same(client.run("neg", x, out=x), np.full(shape, -2.0))


def test_out_for_grad_and_programs_may_mix_shared_and_ordinary(client):
    x = sample((300, 300))
    shared, ordinary = client.shared_empty(x.shape), np.empty_like(x)
    client.grad("mul", x, x + 1, upstream=2, out=(shared, ordinary))
    assert_same(shared, 2 * (x + 1))
    assert_same(ordinary, 2 * x)

    p = fanfold.Program()
    p.output(a=p.input("x") + 1, b=-p.input("x"), c=abs(p.input("x")))
    results = client.run(p, inputs={"x": x}, out={"c": shared, "a": ordinary})
    assert results["c"] is shared and results["a"] is ordinary
    assert_same(np.stack(list(results.values())), [x + 1, -x, abs(x)])


def test_a_shared_out_of_the_wrong_shape_is_refused(client):
    with invalid("[3]", "[4]"):
        client.run("neg", sample(3), out=client.shared_empty(4))


def test_large_results_come_back_in_shared_memory(client):
    x = sample((1024, 1024))
    assert in_shared_memory(client.run("neg", x))
    # The size of these is known only once the first has come back.
    w = client.put("large", x)
    for call in (lambda: client.run("add", x[:, :1], x[:1]), lambda: client.get(w)):
        first, second = call(), call()
        assert in_shared_memory(second)
        assert_same(second, first)
    client.delete(w)


def test_results_outlive_their_client_and_server(start_server):
    server = start_server()
    with fanfold.connect(server.unix) as client:
        y = client.run("neg", sample(1 << 20))
    wait_until(lambda: server.mapped_regions() == 0)
    server.kill()
    assert_same(y, -sample(1 << 20))


def test_regions_are_reused_and_given_back(start_server, connect):
    server = start_server("--memory-limit=256MiB")
    client = connect(server.unix)
    x = sample(1 << 20)
    for _ in range(30):
        client.run("neg", x)
    staging = server.mapped_regions()
    assert 2 <= staging <= 4

    for _ in range(10):
        client.shared_empty(150 << 20, "uint8")
    wait_until(lambda: server.mapped_regions() == staging)


def test_idle_staging_gives_way_to_what_needs_the_room(start_server, connect):
    client = connect(start_server("--memory-limit=128MiB").unix)
    staged, large = np.ones(24 << 20, "i1"), np.ones(112 << 20, "i1")
    assert [client.run("max", x) for x in (staged, large, staged)] == [1, 1, 1]
    assert client.shared_empty(large.shape, large.dtype).size == large.size


def test_kept_results_use_up_neither_the_servers_memory_nor_descriptors(start_server, connect):
    client = connect(start_server("--memory-limit=64MiB").unix)
    descriptors = len(os.listdir("/proc/self/fd"))
    kept = [client.run("add", np.zeros(1 << 17, "f4"), i) for i in range(300)]
    assert len(os.listdir("/proc/self/fd")) < descriptors + 100
    assert [y[-1] for y in kept] == list(range(300))


def test_shared_arrays_serve_a_restarted_server(start_server, connect):
    server = start_server()
    client = connect(server.unix)
    x = client.shared_empty(8)
    x[:] = 2
    server.kill()
    server = start_server(listen=[server.unix])
    assert client.run("neg", x, out=x).tolist() == [-2] * 8
    assert server.mapped_regions() == 1


def test_without_the_region_socket_calls_use_the_stream(start_server, connect):
    server = start_server()
    os.unlink(server.unix.removeprefix("unix:") + ".shm")
    for target in (server.unix, server.tcp):
        client = connect(target)
        assert_same(client.run("neg", sample(1 << 20)), -sample(1 << 20))
        with refused(Code.FAILED_PRECONDITION, "unix:PATH"):
            client.shared_empty(1)


def test_shared_empty_refuses_bad_sizes(client):
    with refused(Code.RESOURCE_EXHAUSTED, "--memory-limit"):
        client.shared_empty(client.info().limits.memory_limit_bytes + 1, "uint8")
    with refused(Code.RESOURCE_EXHAUSTED):
        client.shared_empty((1 << 40, 1 << 40))
    for shape, dtype in [((-1, 2), "float32"), (2.5, "float32"), (2, "int16")]:
        with invalid():
            client.shared_empty(shape, dtype)


def test_the_server_maps_a_region_of_any_size_where_huge_pages_can_back_it(start_server, connect):
    server = start_server()
    client = connect(server.unix)
    arrays = [client.shared_empty([(2 << 20) + 12_345 * k], "uint8") for k in range(1, 4)]
    maps = Path(f"/proc/{server.process.pid}/maps").read_text().splitlines()
    starts = [int(line.split("-")[0], 16) for line in maps if "memfd:" in line]
    assert [start % (2 << 20) for start in starts] == [0] * len(arrays)
