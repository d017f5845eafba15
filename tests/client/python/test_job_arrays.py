"""What a job takes and returns: kinds, layouts, dicts, out= and shared memory."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fanfold
from fanfold._rounds import job_stream
from fanfold._rounds.server_shard import ShardTarget
from harness.checks import assert_same, in_shared_memory, invalid
from harness.rounds import KIB, MIB, assert_equal, noise, reduced, together
from harness.server import PATIENCE, Server

SIZES = pytest.mark.parametrize("size", [6, 3 * MIB // 4 + 6], ids=["small", "large"])


@pytest.fixture(scope="module")
def second(new_unix_target):
    server = Server(listen=["127.0.0.1:0", new_unix_target()])
    yield server
    server.kill()


@pytest.fixture(params=["tcp", "unix", "unix,unix", "tcp,unix"])
def jobs(request, server, second, join):
    transports = request.param.split(",")
    return join([list(map(getattr, (server, second), transports))] * 2)


def results(futures):
    return [future.result(PATIENCE) for future in futures]


@SIZES
def test_each_entry_comes_back_as_its_kind_in_the_callers_order(jobs, size):
    def state(rank):
        entries = {
            "torch": torch.full((size,), rank + 1, dtype=torch.bfloat16, requires_grad=True),
            "numpy": np.full(size, rank + 1, "i1"),
            "jax": jnp.full(size, rank + 1.0),
            "empty": np.zeros((0, 3)),
            "count": rank + 1,
            "loss": rank + 0.1,
        }
        return dict(reversed(entries.items())) if rank else entries

    sums = together(jobs, lambda job: job.all_reduce(state(job.rank)))
    assert [list(total) for total in sums] == [list(state(0)), list(state(1))]
    for total in sums:
        assert torch.equal(total["torch"], torch.full((size,), 3, dtype=torch.bfloat16))
        assert isinstance(total["jax"], jnp.ndarray) and (total["jax"] == 3).all()
        assert_same(total["numpy"], np.full(size, 3, "i1"))
        assert_same(total["empty"], np.zeros((0, 3)))
        assert_same(total["count"], np.int64(3))
        assert_same(total["loss"], np.float64(0.1 + 1.1))
    assert together(jobs, lambda job: job.all_reduce({})) == [{}, {}]


@SIZES
def test_any_layout_is_read_and_left_alone(jobs, size):
    x = noise((size // 2, 2), "f4", 0)
    frozen = x.copy()
    frozen.flags.writeable = False
    layouts = [np.asfortranarray(x), x.astype(">f4"), x[::-1].copy()[::-1], frozen]
    for layout in layouts:
        for total in together(jobs, lambda job, layout=layout: job.all_reduce(layout)):
            assert_same(total, x + x)
        for table in together(jobs, lambda job, layout=layout: job.all_gather(layout)):
            assert_same(table, np.stack([x, x]))
        assert np.array_equal(layout, x)


@SIZES
def test_out_may_overlap_the_inputs_in_any_way(jobs, size):
    def run(job):
        shifted, a, b = (noise(n, "f4", job.rank + n) for n in (size + 1, size, size))
        b += 1
        table = np.stack([a, a])
        sums = job.all_reduce(
            {"shifted": shifted[:-1], "a": a, "b": b, "kept": a[::-1]},
            out={"shifted": shifted[1:], "a": b, "b": a, "kept": None},
        )
        assert sums["a"] is b and sums["b"] is a
        assert job.all_gather(table[1 - job.rank], out=table) is table
        return sums, table

    shifted = [noise(size + 1, "f4", rank + size + 1)[:-1] for rank in range(2)]
    a = [noise(size, "f4", rank + size) for rank in range(2)]
    expected = {"shifted": reduced(shifted), "a": reduced(a), "b": reduced([x + 1 for x in a])}
    for sums, table in together(jobs, run):
        assert_equal(sums, expected | {"kept": reduced(a)[::-1]})
        assert_same(table, np.stack(a))


def test_a_broadcast_fills_a_model_in_place(jobs):
    models = [torch.nn.Sequential(torch.nn.Linear(900, 900), torch.nn.BatchNorm1d(9)) for _ in jobs]
    expected = {name: tensor.clone() for name, tensor in models[1].state_dict().items()}
    states = [model.state_dict() for model in models]
    results([job.broadcast(s, 1, out=s, wait=False) for job, s in zip(jobs, states, strict=True)])
    for model in models:
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_results_that_are_kept_never_change(jobs):
    """More of them than the pools have blocks."""
    x = np.ones(160 * KIB, "f4")
    kept = results([job.all_reduce(x, weight=i, wait=False) for i in range(60) for job in jobs])
    kept += [
        r for i in range(60, 90) for r in results([j.all_reduce(x * i, wait=False) for j in jobs])
    ]
    assert [(total.min(), total.max()) for total in kept[::2]] == [
        (2 * i, 2 * i) for i in range(90)
    ]


def test_a_striped_upload_goes_on_past_the_credits_and_its_lead(server, second, join):
    jobs = join([[server.tcp, second.tcp]] * 2)
    x = {f"t{i}": noise(size, "f4", i) for i, size in enumerate([5 * MIB + 1, 3, 70 * KIB] * 2)}
    for total in results([job.all_reduce(x, wait=False) for job in jobs]):
        assert_equal(total, reduced([x, x]))


def test_more_rounds_in_flight_than_the_server_allows(server, join):
    jobs = join([server.tcp] * 2)
    futures = [[job.all_reduce(i, wait=False) for i in range(2500)] for job in jobs]
    for own in futures:
        assert results(own) == list(range(0, 5000, 2))


def test_shared_memory_is_used_and_reused(start_server, join):
    server = start_server()
    (job,) = join([server.unix])
    x = noise(MIB, "f4", 0)
    assert in_shared_memory(job.all_reduce(x))
    for _ in range(10):
        job.broadcast(x, wait=False).result(PATIENCE)
    assert server.mapped_regions() == 1
    for _ in range(10):
        job.all_reduce(x, out=x)
    assert server.mapped_regions() == 2, "the staging and the ring"


def test_a_shared_array_needs_no_staging(start_server, connect):
    server = start_server()
    client = connect(server.unix)
    x = client.shared_empty((2, MIB), torch.float32).fill_(1)
    with client.join("job", rank=0, world_size=1) as job:
        job.all_reduce(x[0], weight=2, out=x[0])
        job.all_reduce(np.ones(MIB, "f4"), weight=3, out=x[1])
    assert x.unique(dim=1).tolist() == [[2], [3]]
    assert server.mapped_regions() == 1


def test_what_cannot_be_staged_goes_over_the_stream(start_server, join):
    jobs = join([start_server("--memory-limit=64MiB").unix] * 2)
    x = noise(5 * MIB, "f4", 0)
    for total in together(jobs, lambda job: job.broadcast(x + x)):
        assert_same(total, x + x)
        assert not in_shared_memory(total)


def test_weights_come_back_in_the_kind_and_order_of_init(client):
    with client.join("job", world_size=2, min_workers=1) as job:
        job.init({"w": torch.ones(2), "steps": torch.tensor(7), "b": torch.ones(1)})
        step, weights = job.latest()
        assert step == 0 and list(weights) == ["w", "steps", "b"]
        deltas = {"b": weights["b"], "w": weights["w"]}
        step, weights = job.step(deltas, key=0, update=fanfold.SGD(lr=0.25))
        assert step == 1 and job.contributors == [0]
        expected = {
            "b": torch.tensor([0.75]),
            "w": torch.full((2,), 0.75),
            "steps": torch.tensor(7),
        }
        torch.testing.assert_close(weights, expected)
        with client.join("job", world_size=2, min_workers=1) as newcomer:
            assert_equal(newcomer.latest()[1], {k: expected[k].numpy() for k in sorted(expected)})


def test_an_elastic_job_takes_a_lone_tensor_and_out(client):
    x = np.ones(MIB, "f4")
    with client.join("job", world_size=1, min_workers=1) as job:
        assert job.all_reduce(x, key=2**64 - 1, weight=3, out=x) is x
        job.init(x)
        future = job.step(x, key=0, update=fanfold.SGD(lr=2), wait=False)
        assert_same(future.result(PATIENCE)[1], np.full(MIB, -3, "f4"))


X = np.ones(4, "f4")


@pytest.mark.parametrize(
    ("value", "options", "words"),
    [
        ({"a": {"b": X}, "a/b": X}, {}, ["'a/b'", "two leaves"]),
        ({"": X}, {}, ["name", "empty"]),
        ({"a": {3.5: X}}, {}, ["name in 'a'", "float"]),
        ({"layers": [X, "relu"]}, {}, ["'layers/1'", "str"]),
        (None, {}, ["None"]),
        (X.astype("i2"), {}, ["int16"]),
        (X, {"out": np.ones(4)}, ["float64[4]", "float32[4]"]),
        (X, {"out": {"a": X}}, ["out=", "dict"]),
        ({"a": X}, {"out": {"b": X}}, ["unknown name 'b'"]),
        ({"a": X, "b": X + 1}, {"out": {"a": X, "b": X}}, ["overlaps"]),
        (X, {"weight": "2"}, ["weight", "'2'"]),
        (X, {"op": np.add}, ["op", "str"]),
        (X, {"key": -1}, ["key", "range"]),
        (X, {"key": 1.5}, ["key", "integer"]),
        (X, {"key": None}, ["key="]),
    ],
)
def test_a_bad_argument_is_named_and_spares_an_elastic_job(client, value, options, words):
    with client.join("job", world_size=1, min_workers=1) as job:
        with invalid(*words):
            job.all_reduce(value, **{"key": 0, "wait": False} | options)
        assert_same(job.all_reduce(X, key=0), X)


def test_only_large_rounds_are_staged_if_the_server_sends_no_policy(
    start_server, join, monkeypatch
):
    monkeypatch.setattr(job_stream, "ShardTarget", lambda shared, *_: ShardTarget(shared, 0, 0))
    server = start_server()
    (job,) = join([server.unix])
    for size, regions in [(4, 0), ((64 << 10) - 1, 0), (64 << 10, 1)]:
        assert_same(job.all_reduce(np.ones(size, "u1"), "max"), np.ones(size, "u1"))
        assert server.mapped_regions() == regions
