"""Both clients give the reference's bits over rounds with error feedback, in one job too."""

import numpy as np
import pytest

from harness.checks import Code, invalid, refused
from harness.compression import FORMATS
from harness.feedback import Rounds, Steps, heavy_tailed
from harness.raw_rounds import wait_for_arrivals
from harness.rounds import assert_equal
from harness.workers import filled

# Over a page of int4, and too large to go in a contribution's message as a 16-bit float.
SIZE = 40_001

TEAMS = pytest.mark.parametrize("languages", ["cpp,cpp", "python,cpp"])


def tree(*seed, dtypes=("float32",)):
    return {
        dtype: heavy_tailed(SIZE if dtype == "float32" else 1500, seed, dtype) for dtype in dtypes
    }


def told(arrays):
    return {name: filled(array, 1, array.dtype) for name, array in arrays.items()}


def perform(workers, call, trees, expected, weights=(1, 1), **options):
    for worker, arrays, weight in zip(workers, trees.values(), weights, strict=True):
        worker.begin(call, tensors=told(arrays), weight=weight, period=SIZE, **options)
    for worker in workers:
        assert_equal(worker.result(), expected)


@pytest.fixture
def team(server, new_worker, job_name):
    def team(languages, transport="tcp", **options):
        target = getattr(server, transport)
        return [
            new_worker(language).join(target, job_name, rank=rank, world_size=2, **options)
            for rank, language in enumerate(languages.split(","))
        ]

    return team


@TEAMS
@pytest.mark.parametrize("kind", ["tcp", "unix", "elastic"])
def test_all_reduces(team, languages, kind):
    elastic = kind == "elastic"
    workers = team(languages, min_workers=2) if elastic else team(languages, kind)
    models = {True: Rounds(), "other": Rounds()}
    calls = [(how, True, [1, 2]) for how in FORMATS * 2]
    calls[2:2] = [("int4", key, [1, 1]) for key in ("other", False, "other")]
    calls[6:6] = [("int4", True, [1, 0])]
    for key, (how, feedback, weights) in enumerate(calls):
        trees = {
            r: tree(key, r, dtypes=["bfloat16", "float16", "float32", "float64"]) for r in (0, 1)
        }
        expected = models.get(feedback, Rounds()).all_reduce(how, trees, "mean", weights)
        options = {"op": "mean", "compress": how, "feedback": feedback}
        options |= {"key": key} if elastic else {}
        perform(workers, "all_reduce", trees, expected, weights, **options)


@TEAMS
def test_steps(team, languages):
    workers, model = team(languages, min_workers=2), Steps(tree(99))
    workers[0].call("init", tensors=told(model.weights))
    for key, how in enumerate(FORMATS * 2):
        trees = {rank: tree(key, rank) for rank in range(2)}
        expected = model.step(how, trees)
        perform(workers, "step", trees, expected, key=key, sgd={"lr": 1.0}, compress=how)
    for worker in workers:
        assert_equal(worker.call("latest", period=SIZE), expected)


def test_a_late_or_repeated_call_keeps_no_remainder(team, language):
    workers, rounds, results = team(f"python,{language}", min_workers=1), Rounds(), {}
    for seed, (rank, key) in enumerate([(1, 0), (1, 0), (0, 1), (1, 1), (1, 2)]):
        if key not in results:
            results[key] = rounds.all_reduce("int4", {rank: tree(seed)})
        options = {"key": key, "compress": "int4", "period": SIZE}
        actual = workers[rank].call("all_reduce", tensors=told(tree(seed)), **options)
        assert_equal(actual, results[key])


@pytest.mark.serial
@pytest.mark.parametrize(("refusals", "timeouts"), [(0, 1), (0, 3), (2, 1)])
def test_a_call_that_timed_out_but_was_counted_keeps_its_remainder(
    server, new_worker, job_name, language, refusals, timeouts
):
    terms = {"world_size": 2, "min_workers": 2}
    hasty = new_worker(language).join(server.tcp, job_name, rank=0, timeout=0.5, **terms)
    slow, rounds = new_worker("cpp").join(server.tcp, job_name, rank=1, **terms), Rounds()

    def options(key, *seed):
        return {"tensors": told(tree(*seed)), "key": key, "compress": "int4", "period": SIZE}

    for attempt in range(refusals):
        with invalid("median"):
            hasty.call("all_reduce", op="median", **options(0, 9, attempt))
    for attempt in range(timeouts):
        with refused(Code.ABORTED, "timed out"):
            hasty.call("all_reduce", **options(0, 0, attempt))
    expected = rounds.all_reduce("int4", {0: tree(0, 0), 1: tree(1)})
    assert_equal(slow.call("all_reduce", **options(0, 1)), expected)
    for _ in range(2):
        assert_equal(hasty.call("all_reduce", **options(0, 2)), expected)

    slow.begin("all_reduce", **options(1, 3))
    wait_for_arrivals(server.tcp, job_name, [1])
    expected = rounds.all_reduce("int4", {0: tree(4), 1: tree(3)})
    assert_equal(hasty.call("all_reduce", **options(1, 4)), expected)
    assert_equal(slow.result(), expected)


@pytest.fixture
def alone(server, new_worker, job_name, language):
    return new_worker(language).join(server.tcp, job_name, rank=0, world_size=1)


def test_min_and_max_neither_take_nor_leave_a_remainder(alone):
    rounds = Rounds()
    for seed, op in enumerate(["sum", "max", "min", "sum"]):
        expected = rounds.all_reduce("int4", {0: tree(seed)}, op)
        perform([alone], "all_reduce", {0: tree(seed)}, expected, [1], op=op, compress="int4")


@pytest.mark.parametrize(
    ("how", "largest", "unit"),
    [("float16", 65504, 1), ("bfloat16", 2**128 - 2**120, 2**115)],
    ids=["float16", "bfloat16"],
)
def test_a_remainder_makes_no_value_overflow(alone, how, largest, unit):
    for excess in 15, 15, 15, 6:
        for sign in 1, -1:
            x = filled(float(sign * (largest + excess * unit)), 2048, "float32")
            total = alone.call("all_reduce", tensors={"x": x}, compress=how, feedback=str(sign))
            assert total["x"] == np.float32(float(sign * largest))


def test_shapes_that_keep_changing_get_one_warning(alone):
    def reduce(sizes, **options):
        for size in sizes:
            x = filled(1, 1024 + size, "float32")
            alone.call("all_reduce", tensors={"x": x}, compress="int8", **options)

    # Shapes that come again are a model's, and those under another key are another call's.
    reduce([*range(63), *range(63), *range(100, 163)])
    reduce([200], feedback="other")
    reduce([201], feedback=False)
    reduce([202], op="max")
    assert not alone.warnings
    reduce([203])
    assert len(alone.warnings) == 1 and "feedback=False" in alone.warnings[0]
    reduce(range(300, 370))
    assert len(alone.warnings) == 1


def test_a_key_used_again_in_another_format_names_the_earlier_call(server, join):
    (job,), x = join([server.tcp], min_workers=1), np.ones(SIZE, "f4")
    job.all_reduce(x, key=0, compress="int4")
    with invalid("compression none, but its earlier call in this round gave compression int4"):
        job.all_reduce(x, key=0)
