"""Compressed all-reduces from Python, against the reference."""

import gc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from harness import compression
from harness.checks import Code, assert_same, invalid, refused
from harness.compression import FORMATS
from harness.feedback import Rounds, heavy_tailed
from harness.raw_rounds import wait_for_arrivals
from harness.relay import DOWN, UP, Relay
from harness.rounds import MIB, assert_equal, failures, noise, together
from harness.server import PATIENCE, Server, wait_until

# A tensor that fits in its contribution's message, and one that does not.
SIZES = pytest.mark.parametrize("size", [2000, 300_001], ids=["raw", "chunked"])

# Each path lists its servers' transports. Only the last server has no lanes.
PATHS = ["tcp", "chunks", "unix", "tcp,tcp,chunks", "unix,unix", "tcp,unix", "elastic"]


@pytest.fixture(scope="module")
def servers(server, new_unix_target):
    second = Server(listen=["127.0.0.1:0", new_unix_target()])
    without_lanes = Server("--lanes=off")
    yield server, second, without_lanes
    second.kill()
    without_lanes.kill()


class Team:
    """Two workers, driven by one thread."""

    def __init__(self, jobs, elastic):
        self.jobs, self._elastic, self._key = jobs, elastic, 0

    def begin(self, values, in_place=False, weights=(None, None), **options):
        self._key += 1
        options |= {"key": self._key if self._elastic else None, "wait": False}
        return [
            job.all_reduce(x, weight=weight, out=x if in_place else None, **options)
            for job, x, weight in zip(self.jobs, values, weights, strict=True)
        ]

    def all_reduce(self, values, **options):
        return results(self.begin(values, **options))


def results(futures):
    return [future.result(PATIENCE) for future in futures]


@pytest.fixture
def new_team(servers, join):
    def new_team(path):
        if path == "elastic":
            return Team(join([servers[0].tcp] * 2, min_workers=2), elastic=True)
        targets = [
            servers[-1].tcp if transport == "chunks" else getattr(servers[i], transport)
            for i, transport in enumerate(path.split(","))
        ]
        return Team(join([targets] * 2), elastic=False)

    return new_team


@pytest.fixture(params=PATHS)
def each_path(request, new_team):
    return new_team(request.param)


@pytest.fixture(params=["tcp", "elastic"])
def team(request, new_team):
    return new_team(request.param)


def vectors(size, seed, scale=1):
    return [{"x": heavy_tailed(size, [seed, rank]) * scale} for rank in range(2)]


def assert_all_equal(actual, expected):
    for each in actual:
        assert_equal(each, expected)


@pytest.mark.parametrize("how", FORMATS)
def test_a_mixed_tree_has_the_references_bits_on_every_path(each_path, how):
    # The largest tensor is just over two stripes, so it reaches each of three servers.
    large = 2 * MIB * 10_000 // compression.encoded_size(how, 10_000) + 20_000

    def tree(seed):
        return {
            "bfloat16": heavy_tailed((3, 700), [seed, 1], "bfloat16"),
            "count": noise(5000, "int32", seed),
            "empty": np.zeros((0, 3), np.float32),
            "float16": heavy_tailed(70_001, [seed, 2], "float16"),
            "float64": heavy_tailed(1024, [seed, 3], "float64"),
            "large": np.resize(heavy_tailed(100_003, [seed, 4]), large),
            "small": heavy_tailed(1023, [seed, 5]),
        }

    trees, rounds = [tree(0), tree(1)], Rounds()
    for in_place in False, True:
        expected = rounds.all_reduce(how, dict(enumerate(trees)), "mean")
        means = each_path.all_reduce(trees, op="mean", compress=how, in_place=in_place)
        assert_all_equal(means, expected)
    assert_all_equal(trees, expected)


def test_open_rounds_are_fed_as_if_each_had_ended_before_the_next(each_path):
    """The formats differ, so some rounds are raw or in shared memory, and others are streamed."""
    calls = [(how, vectors(100_000, seed)) for seed, how in enumerate(FORMATS * 3)]
    futures = [each_path.begin(trees, compress=how) for how, trees in calls]
    rounds = Rounds()
    for (how, trees), pair in zip(calls, futures, strict=True):
        assert_all_equal(results(pair), rounds.all_reduce(how, dict(enumerate(trees))))


@SIZES
def test_a_weight_of_0_leaves_the_remainder_alone(team, size):
    rounds = Rounds()
    for seed, weights in enumerate([[1, 3], [0, 2], [1, 1]]):
        trees = vectors(size, seed)
        expected = rounds.all_reduce("int4", dict(enumerate(trees)), "mean", weights)
        actual = team.all_reduce(trees, op="mean", compress="int4", weights=weights, in_place=True)
        assert_all_equal(actual, expected)


@pytest.mark.parametrize("op", ["min", "max"])
def test_min_and_max(team, op):
    trees = vectors(5000, 0)
    expected = Rounds().all_reduce("int8", dict(enumerate(trees)), op)
    assert_all_equal(team.all_reduce(trees, op=op, compress="int8"), expected)


def test_each_key_and_outline_has_its_own_remainder(team):
    def outlines(seed):
        for x in (tree["x"] for tree in vectors(2048, seed)):
            yield [{"x": x}, {"y": x}, {"x": x.reshape(2, -1)}, {"x": x.astype("f8")}]

    models = {}
    for seed in range(3):
        for feedback in True, "a", "b", False:
            for outline, trees in enumerate(zip(*outlines(seed), strict=True)):
                rounds = models.setdefault((feedback, outline), Rounds()) if feedback else Rounds()
                expected = rounds.all_reduce("int4", dict(enumerate(trees)))
                assert_all_equal(
                    team.all_reduce(trees, compress="int4", feedback=feedback), expected
                )


def test_only_the_1024_keys_that_were_used_last_keep_a_remainder(server, join):
    (job,) = join([server.tcp])
    x = heavy_tailed(1024, 0)

    def reduce(key):
        return job.all_reduce(x, compress="int4", feedback=str(key), wait=False)

    fresh, *_ = results([reduce(key) for key in range(1024)])
    fed, _, forgotten, kept = results([reduce(key) for key in (0, 1024, 1, 3)])
    assert not np.array_equal(fed, fresh)
    assert_same(forgotten, fresh)
    assert_same(kept, fed)


@pytest.mark.parametrize("how", FORMATS)
def test_feedback_keeps_the_sum_of_many_rounds_close(server, join, how):
    """One worker's values are on the format's grid, so the result's encoding loses little."""
    (job,) = join([server.tcp])
    x = heavy_tailed(4096, 0)

    def error(feedback):
        total = sum(job.all_reduce(x, compress=how, feedback=feedback) / 1.0 for _ in range(32))
        return np.linalg.norm(total / 32 - x)

    assert error(True) < error(False) / 8


@pytest.mark.parametrize(("how", "block", "largest"), [("int8", 256, 127), ("int4", 64, 7)])
def test_a_large_tensors_remainder_moves_a_small_one_by_one_quantum_at_most(
    server, join, how, block, largest
):
    (job,) = join([server.tcp])
    for seed in range(8):
        x = heavy_tailed((64, block), seed) * (1e-6 if seed % 2 else 1e6)
        quanta = np.abs(x).max(axis=1, keepdims=True) / largest
        # The worker's encoding may be off by 1.5 quanta, and the server's by another half.
        assert (np.abs(job.all_reduce(x, compress=how) - x) <= 2.001 * quanta).all()


@pytest.mark.parametrize("how", FORMATS)
def test_what_is_not_finite_reaches_every_rank_and_no_later_round(team, how):
    rounds = Rounds()
    for seed in range(3):
        trees = vectors(5000, seed)
        if seed == 1:
            trees[0]["x"][10], trees[1]["x"][[1000, 4999]] = np.nan, (np.inf, -np.inf)
        expected = rounds.all_reduce(how, dict(enumerate(trees)))
        assert_all_equal(team.all_reduce(trees, compress=how), expected)
        spoiled = ~np.isfinite(expected["x"])
        assert spoiled[[10, 1000, 4999]].all() if seed == 1 else not spoiled.any()


def test_other_frameworks_and_layouts(each_path):
    x = heavy_tailed((300, 400), 0)
    given = {
        "big_endian": x.astype(">f4"),
        "jax": jnp.asarray(x),
        "torch": torch.from_numpy(x).bfloat16().requires_grad_(),
        "transposed": x.T,
    }
    plain = {"big_endian": x, "jax": x, "torch": x.astype("bfloat16"), "transposed": x.T}
    expected = Rounds().all_reduce("int8", {0: plain, 1: plain})
    for total in each_path.all_reduce([given] * 2, compress="int8"):
        assert isinstance(total["jax"], jnp.ndarray) and total["torch"].dtype is torch.bfloat16
        total["jax"] = np.asarray(total["jax"])
        total["torch"] = total["torch"].view(torch.int16).numpy().view("bfloat16")
        assert_equal(total, expected)


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_out_may_overlap_other_inputs_and_lie_in_shared_memory(
    server, connect, job_name, transport
):
    client, size = connect(getattr(server, transport)), 1_500_000
    memory = (client.shared_empty if transport == "unix" else np.empty)(size + 2000, "float32")
    memory[:] = heavy_tailed(memory.size, 0)
    given = {"a": memory[:size], "b": memory[size:][:1000], "c": memory[size + 1000 :]}
    out = {"a": memory[2000:], "b": memory[:1000]}
    expected = Rounds().all_reduce("float16", {0: given})
    with client.join(job_name, rank=0, world_size=1) as job:
        total = job.all_reduce(given, out=out, compress="float16")
    assert total["a"] is out["a"] and total["b"] is out["b"]
    assert_equal(total, expected)


@pytest.mark.parametrize("how", FORMATS)
def test_only_the_encoded_bytes_travel_and_on_lanes(server, join, how):
    x = heavy_tailed(2 * MIB, 0)
    with Relay(server.tcp) as relay:
        join([relay.target])[0].all_reduce(x, compress=how)
        for direction in UP, DOWN:
            size = compression.encoded_size(how, x.size)
            assert size <= relay.lanes.carried[direction] <= relay.carried[direction] < 1.02 * size


def test_a_round_that_has_ended_keeps_no_tensor_alive(each_path):
    trees = vectors(300_000, 0)
    gc.disable()
    try:
        sums = each_path.all_reduce(trees, compress="int8")
        references = [weakref.ref(tree["x"]) for tree in trees + sums]
        del trees, sums
        wait_until(lambda: not any(reference() is not None for reference in references))
    finally:
        gc.enable()


@pytest.mark.parametrize("compress", ["int2", "INT8", "", True, np.float16, torch.int8, ["int8"]])
def test_a_bad_format_is_named_with_the_good_ones(server, join, compress):
    (job,) = join([server.tcp], min_workers=1)
    with invalid("compress=", repr(compress), *FORMATS):
        job.all_reduce(1.0, key=0, compress=compress)
    with invalid("feedback=", repr([compress])):
        job.all_reduce(1.0, key=0, compress="int8", feedback=[compress])


def test_ranks_that_differ_in_format_fail(server, join):
    def reduce(job):
        job.all_reduce(heavy_tailed(2000, 0), compress=["bfloat16", "float16"][job.rank])

    for error in failures(join([server.tcp] * 2), reduce):
        assert error.code is Code.ABORTED and "bfloat16" in error.message


def test_a_strict_job_can_be_joined_again_after_it_fails_with_rounds_open(server, join):
    trees = vectors(MIB, 0)
    first, second = join([server.tcp] * 2)
    futures = [first.all_reduce(trees[0], compress="int8", wait=False) for _ in range(3)]
    second.leave()
    assert [future.exception(PATIENCE).code for future in futures] == [Code.ABORTED] * 3
    sums = together(join([server.tcp] * 2), lambda j: j.all_reduce(trees[j.rank], compress="int8"))
    assert_all_equal(sums, Rounds().all_reduce("int8", dict(enumerate(trees))))


@SIZES
def test_an_elastic_call_that_is_late_repeated_or_refused_keeps_no_remainder(server, join, size):
    prompt, late = join([server.tcp] * 2, min_workers=1)
    rounds, trees = Rounds(), [vectors(size, seed)[0] for seed in range(6)]

    def reduce(job, index, key, **options):
        return job.all_reduce(trees[index], key=key, compress="int4", **options)

    assert_equal(reduce(late, 0, key=0), first := rounds.all_reduce("int4", {1: trees[0]}))
    assert_equal(reduce(late, 1, key=0), first)
    assert late.contributors == [1]
    assert_equal(reduce(prompt, 2, key=1), second := rounds.all_reduce("int4", {0: trees[2]}))
    assert_equal(reduce(late, 3, key=1), second)
    with invalid("max"):
        reduce(late, 4, key=1, op="max")
    assert_equal(reduce(late, 5, key=2), rounds.all_reduce("int4", {1: trees[5]}))


@SIZES
def test_a_new_process_keeps_no_remainder_for_its_ranks_earlier_contribution(
    server, connect, job_name, size
):
    def join(rank):
        return connect(server.tcp).join(job_name, rank=rank, world_size=2, min_workers=1)

    stayer, trees = join(0), vectors(size, 0)
    with join(1) as before:
        before.all_reduce(trees[0], key=0, compress="int4")
    after = join(1)
    after.all_reduce(trees[0], key=0, compress="int4")
    assert after.contributors == [1]
    expected = Rounds().all_reduce("int4", {1: trees[1]})
    assert_equal(after.all_reduce(trees[1], key=1, compress="int4"), expected)
    stayer.leave()


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_contribution_that_is_sent_again_has_the_same_bytes(server, join, direction):
    rounds = Rounds()
    with Relay(server.tcp) as relay:
        team = Team(join([relay.target, server.tcp], min_workers=2), elastic=True)
        for seed in range(3):
            if seed == 1:
                relay.after(MIB // 2, relay.reset, direction)
            trees = vectors(MIB, seed)
            expected = rounds.all_reduce("int8", dict(enumerate(trees)))
            assert_all_equal(team.all_reduce(trees, compress="int8", in_place=True), expected)
        assert relay.resets == 1


def test_elastic_calls_with_other_feedback_keys_may_come_in_any_order(server, join, job_name):
    first, second = join([server.tcp] * 2, min_workers=2)
    x = heavy_tailed(2000, 0)

    def reduce(job, key):
        return job.all_reduce(x, key=key, compress="int8", feedback=str(key), wait=False)

    futures = [reduce(first, 0), reduce(first, 1)]
    assert_same(*results([futures[1], reduce(second, 1)]))
    wait_for_arrivals(server.tcp, job_name, [0])
    assert_same(*results([futures[0], reduce(second, 0)]))


def test_leaving_by_an_exception_fails_a_call_that_is_held_back(server, join):
    job, _ = join([server.tcp] * 2, min_workers=2)
    x = heavy_tailed(2000, 0)
    with pytest.raises(ZeroDivisionError), job:
        futures = [job.all_reduce(x, key=key, compress="int8", wait=False) for key in range(2)]
        raise ZeroDivisionError
    for future in futures:
        with refused(Code.CANCELLED, "ZeroDivisionError"):
            future.result(PATIENCE)
