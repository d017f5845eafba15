"""A user's program, written against the first release. It takes a TCP target and a Unix one."""

import concurrent.futures
import sys

import grpc
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import fanfold


def programs(client):
    x, s = np.arange(6, dtype="f4").reshape(2, 3), np.float32([1, 2, 3])
    assert_array_equal(client.run("add", x, s), x + s)
    dx, ds = client.grad("mul", x, s, upstream=np.ones_like(x))
    assert_array_equal(dx, [s, s])
    assert_array_equal(ds, x.sum(0))
    large = np.arange(3 << 20, dtype="i4")
    assert_array_equal(client.submit("neg", large).result(), -large)
    assert client.explain("add", x, s).kernels
    try:
        client.run("add", x, np.ones(4, "f4"))
    except fanfold.Error as error:
        assert error.code == grpc.StatusCode.INVALID_ARGUMENT
    else:
        raise AssertionError("shapes that do not broadcast were accepted")


def resident_tensors(client):
    w = client.put("w", np.zeros(3, "f4"))
    p = fanfold.Program()
    weights = p.input("w")
    (dw,) = p.grad(p.sum(p.square(weights - p.input("target"))), [weights])
    p.apply_sgd(weights, dw, lr=0.25)
    client.run(p, inputs={"w": w, "target": np.float32([2, 4, 6])})
    assert_array_equal(client.get("w"), [1, 2, 3])
    assert [handle.name for handle in client.list()] == ["w"]
    assert client.checkpoint().tensors >= 1
    client.delete(w)
    assert "rounds" in client.info().features


def shared_memory(client):
    x = client.shared_empty(1 << 18)
    x[:] = 3
    client.run("mul", x, x, out=x)
    assert (x == 9).all()


def strict_rounds(client, rank):
    with client.join("strict", rank=rank, world_size=2, timeout=60) as job:
        x = np.full(1 << 20, rank + 1, "f4")
        assert (job.all_reduce({"x": x}, op="mean")["x"] == 1.5).all()
        assert (job.broadcast(x, root=1) == 2).all()
        assert_array_equal(job.all_gather(x[:1]), [[1], [2]])
        job.barrier()


def elastic_rounds(client, rank):
    with client.join("elastic", rank=rank, world_size=3, min_workers=2, timeout=60) as job:
        assert job.all_reduce(np.float32(rank + 1), key=0) == 3
        assert job.contributors == [0, 1]
        job.init({"w": np.ones(4, "f4"), "half": np.ones(2, "f2")})
        step, weights = job.latest()
        for _ in range(2):
            deltas = {name: np.full_like(w, rank / 2) for name, w in weights.items()}
            step, weights = job.step(deltas, key=step, update=fanfold.SGD(lr=1, momentum=0.5))
        assert step == 2 and weights["half"].dtype == np.float16
        for w in weights.values():
            assert_allclose(w, 1 - 0.25 - 0.375)
        assert "elastic" in [listed.name for listed in client.jobs()]


with fanfold.connect(sys.argv[1]) as tcp, fanfold.connect(sys.argv[2]) as unix:
    for client in (tcp, unix):
        programs(client)
        resident_tensors(client)
    shared_memory(unix)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        for rounds in (strict_rounds, elastic_rounds):
            list(threads.map(rounds, (tcp, unix), (0, 1)))
    tcp.abort("elastic", remove_weights=True)
    assert tcp.list() == []
print(fanfold.__file__)
