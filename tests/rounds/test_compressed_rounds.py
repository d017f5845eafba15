"""Both clients give the reference's bits over rounds with error feedback, in one job too."""

import pytest

from harness.compression import FORMATS
from harness.feedback import Rounds, Steps, heavy_tailed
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
