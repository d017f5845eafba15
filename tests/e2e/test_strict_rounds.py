"""What strict rounds compute, bit for bit, by every route that the bytes can take."""

import functools
import itertools

import numpy as np
import pytest

from harness.checks import DTYPES, assert_same
from harness.raw_rounds import wait_for_arrivals
from harness.rounds import KIB, MIB, assert_equal, begin, noise, reduced, together
from harness.server import PATIENCE, Server

WORLD = 3
OPS = ["sum", "mean", "min", "max"]
SIZES = ["small", "large"]


@pytest.fixture(scope="module")
def servers(new_unix_target):
    servers = [Server(listen=["127.0.0.1:0", new_unix_target()]) for _ in range(3)]
    yield servers
    assert [server.stop() for server in servers] == [0, 0, 0]


@pytest.fixture(params=["tcp", "unix", "mixed", "striped tcp", "striped unix", "striped mixed"])
def jobs(request, servers, join):
    a, b, c = servers
    routes = {
        "tcp": [a.tcp] * WORLD,
        "unix": [a.unix] * WORLD,
        "mixed": [a.tcp, a.unix, a.tcp],
        "striped tcp": [[a.tcp, b.tcp, c.tcp]] * WORLD,
        "striped unix": [[a.unix, b.unix]] * WORLD,
        "striped mixed": [[a.unix, b.tcp, c.unix]] * WORLD,
    }
    return join(routes[request.param])


@functools.cache
def state_dicts(size):
    """One for each rank, with every dtype. Large tensors end just past a step or a stripe."""
    if size == "small":
        layout = {dtype.name: ((3, 37), dtype) for dtype in DTYPES}
    else:
        layout = {dtype.name: (256 * KIB // dtype.itemsize + 3, dtype) for dtype in DTYPES}
        layout |= {"one stripe": (MIB // 8, "f8"), "three stripes": ((3, 180_001), "f4")}
    layout |= {"scalar": ((), "f4"), "empty": ((0, 5), "i4"), "a/b\né": (1, "f2")}
    return [
        {name: noise(*layout[name], seed=[rank, i]) for i, name in enumerate(layout)}
        for rank in range(WORLD)
    ]


@functools.cache
def expected(size, op):
    return reduced(state_dicts(size), op)


@pytest.mark.parametrize("size", SIZES)
def test_all_reduce_of_every_dtype_with_every_op(jobs, size):
    parts = state_dicts(size)
    for results in together(jobs, lambda j: [j.all_reduce(parts[j.rank], op=op) for op in OPS]):
        for op, result in zip(OPS, results, strict=True):
            assert_equal(result, expected(size, op))


@pytest.mark.parametrize("size", SIZES)
def test_broadcast_and_all_gather_of_every_dtype(jobs, size):
    parts = state_dicts(size)
    gathered = {name: np.stack([part[name] for part in parts]) for name in parts[0]}

    def work(job):
        return (
            job.broadcast(parts[job.rank], root=1),
            job.barrier(),
            job.all_gather(parts[job.rank]),
        )

    for copy, _, stack in together(jobs, work):
        assert_equal(copy, parts[1])
        assert_equal(stack, gathered)


def test_rounds_in_flight_match_by_call_order(jobs):
    sizes = [1, 700_000, 0, 5, 70_000, 1_300_000, *[100] * 30]
    parts = [[noise(n, "f4", [rank, i]) for rank in range(WORLD)] for i, n in enumerate(sizes)]

    def work(job):
        futures = [job.all_reduce(part[job.rank], wait=False) for part in parts]
        return [future.result(PATIENCE) for future in reversed(futures)][::-1]

    for results in together(jobs, work):
        for result, part in zip(results, parts, strict=True):
            assert_same(result, reduced(part))


def test_a_result_may_replace_its_input(jobs):
    parts = [noise(900_001, "f4", rank) for rank in range(WORLD)]
    total = reduced(parts)
    together(jobs, lambda job: job.all_reduce(parts[job.rank], out=parts[job.rank]))
    for part in parts:
        assert_same(part, total)


def test_shared_buffers_are_reduced_in_place_beside_a_remote_rank(server, connect, job_name):
    clients = [connect(target) for target in (server.unix, server.tcp, server.unix)]
    jobs = [client.join(job_name, rank=r, world_size=3) for r, client in enumerate(clients)]
    parts = [noise(900_001, "f4", rank) for rank in range(3)]
    mean = reduced(parts, "mean")
    for rank in (0, 2):
        parts[rank], values = clients[rank].shared_empty(mean.shape, "float32"), parts[rank]
        parts[rank][:] = values
    together(jobs, lambda job: job.all_reduce(parts[job.rank], op="mean", out=parts[job.rank]))
    for part in parts:
        assert_same(part, mean)


@pytest.mark.parametrize("arrivals", [(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 3, 1)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sums_run_in_rank_order_whoever_comes_first(server, join, job_name, arrivals, dtype):
    parts = list(np.array(list(itertools.permutations([1e30, 1, -1e30, 3])), dtype).T)
    assert not np.array_equal(reduced(parts), reduced(parts[::-1]))
    jobs, futures = join([server.tcp] * 4), []
    for count, rank in enumerate(arrivals):
        if count:
            wait_for_arrivals(server.tcp, job_name, sorted(arrivals[:count]))
        futures.append(jobs[rank].all_reduce(parts[rank], wait=False))
    for future in futures:
        assert_same(future.result(PATIENCE), reduced(parts))


@pytest.mark.parametrize(
    ("dtype", "op", "values", "result"),
    [
        ("f4", "sum", [2**24, 1, 1], 2**24 + 2),
        ("f2", "mean", [60000, 60000, 60000], 60000),
        ("f2", "sum", [1, 2**-11, 2**-24], 1 + 2**-10),
        ("bfloat16", "sum", [1, 2**-8, 2**-40], 1 + 2**-7),
        ("f4", "sum", [np.inf, 1, -np.inf], np.nan),
        ("f4", "max", [1, np.nan, 2], np.nan),
        ("f4", "min", [np.nan, 1, -np.inf], np.nan),
        ("i8", "sum", [2**53, 1, 2], 2**53 + 3),
        ("i8", "mean", [2**63 - 1] * 3, 2**63 - 1),
        ("i1", "sum", [127, 1, 1], -127),
        ("i4", "mean", [-1, -2, -2], -1),
    ],
)
def test_sums_at_the_edges_of_a_dtype(server, join, dtype, op, values, result):
    def work(job):
        return job.all_reduce(np.full(35, values[job.rank], dtype), op=op)

    for actual in together(join([server.tcp] * 3), work):
        assert actual.dtype == dtype
        np.testing.assert_equal(actual.tolist(), [result] * 35)


@pytest.mark.parametrize("op", ["sum", "mean"])
def test_weights_count_and_a_weight_of_zero_hides_even_nan(server, join, op):
    weights = [2, 0, 1, 4]
    parts = [
        {dtype.name: noise(40_000, dtype, rank) for dtype in DTYPES if dtype.kind != "b"}
        for rank in range(4)
    ]
    parts[1]["float32"][:] = np.nan
    jobs = join([server.tcp, server.unix] * 2)
    results = together(jobs, lambda j: j.all_reduce(parts[j.rank], op=op, weight=weights[j.rank]))
    for result in results:
        assert_equal(result, reduced(parts, op, weights))


def test_weights_may_be_any_fraction(server, join):
    weights, parts = [0.1, 1 / 3, 7.7], [noise(1000, "f8", rank) for rank in range(3)]
    jobs = join([server.tcp] * 3)
    means = together(jobs, lambda j: j.all_reduce(parts[j.rank], op="mean", weight=weights[j.rank]))
    np.testing.assert_allclose(means[0], np.average(parts, 0, weights), rtol=0, atol=1e-12)


def test_a_barrier_holds_until_the_last_rank(server, join, job_name):
    jobs = join([server.tcp] * 3)
    early = [begin(job.barrier) for job in jobs[1:]]
    wait_for_arrivals(server.tcp, job_name, [1, 2])
    assert not any(future.done() for future in early)
    jobs[0].barrier()
    assert [future.exception(PATIENCE) for future in early] == [None, None]


def test_a_world_of_one(server, join):
    (job,), x = join([server.tcp]), noise(500_000, "f4", 0)
    assert_same(job.all_reduce(x, op="mean", weight=4), x)
    assert_same(job.broadcast(x, root=0), x)
    assert_same(job.all_gather(x), x[None])


def test_namespaces_keep_jobs_of_one_name_apart(server, connect, job_name):
    jobs = [
        connect(server.tcp, namespace=space).join(job_name, rank=rank, world_size=2)
        for rank in (0, 1)
        for space in ("a", "b")
    ]
    sums = together(range(4), lambda i: jobs[i].all_reduce(np.int32([10**i])).item())
    assert sums == [101, 1010, 101, 1010]


def test_striping_shares_the_bytes_evenly(servers, join):
    def received():
        return np.array([s.metric("fanfold_moved_bytes_total", path="wire_in") for s in servers])

    jobs, before = join([[server.tcp for server in servers]] * 2), received()
    together(jobs, lambda job: job.all_reduce(np.ones(6 * MIB, "i1")))
    assert (received() - before).tolist() == pytest.approx([4 * MIB] * 3, abs=KIB)
