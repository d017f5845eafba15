"""What keeps a step from ruining a model, as each client's user sees it."""

import math

import numpy as np
import pytest

from harness.checks import Code, invalid, refused
from harness.raw_rounds import wait_for_arrivals
from harness.workers import filled

NEVER = 3600
PLAIN = {"lr": 1.0}
NESTEROV = {"lr": 0.7, "momentum": 0.9, "nesterov": True}


@pytest.fixture
def team(server, new_worker, language, job_name):
    def team(size, **options):
        options = {"world_size": size, "min_workers": size} | options
        return [new_worker(language).join(server.tcp, job_name, **options) for _ in range(size)]

    return team


def vectors(size=1, dtype="float32", **values):
    return {name: filled(value, size, dtype) for name, value in values.items()}


@pytest.mark.parametrize("size", [2, 300_000])
@pytest.mark.parametrize(("value", "first"), [(math.nan, "bad"), (-math.inf, "good")])
def test_a_delta_that_is_not_finite_is_refused_and_the_rest_go_on(
    team, server, connect, job_name, size, value, first
):
    good, bad = team(2, min_workers=1, straggler_wait=NEVER)
    good.call("init", tensors=vectors(size, b=1, w=1))
    step = {"key": 0, "sgd": {"lr": 1.0, "momentum": 0.5}}
    if first == "good":
        good.begin("step", tensors=vectors(size, b=0.25, w=0.25), **step)
        wait_for_arrivals(server.tcp, job_name, [0])
    with invalid("rank 1", '"w"', "not finite"):
        bad.call("step", tensors=vectors(size, b=8, w=value), **step)
    if first == "bad":
        good.begin("step", tensors=vectors(size, b=0.25, w=0.25), **step)
    assert (good.result(), good.contributors) == ({"b": 0.75, "w": 0.75}, [0])
    assert (connect(server.tcp).get(f"{job_name}/optimizer/velocity/w") == 0.25).all()
    assert bad.call("latest") == {"b": 0.75, "w": 0.75}


def test_a_refused_worker_may_fill_the_quorum_with_a_weight_of_0(team):
    good, bad = team(2)
    good.call("init", tensors=vectors(w=1))
    good.begin("step", tensors=vectors(w=0.25), key=0, sgd=PLAIN)
    with invalid("NaN"):
        bad.call("step", tensors=vectors(w=math.nan), key=0, sgd=PLAIN)
    assert bad.call("step", tensors=vectors(w=math.nan), key=0, sgd=PLAIN, weight=0) == {"w": 0.75}
    assert good.result() == {"w": 0.75}


def test_a_timeout_names_the_worker_that_was_refused(team):
    good, bad = team(2, timeout=2)
    good.call("init", tensors=vectors(w=1))
    with invalid():
        bad.call("step", tensors=vectors(w=math.nan), key=0, sgd=PLAIN)
    with refused(Code.ABORTED, "timed out", "rank 1", "not finite"):
        good.call("step", tensors=vectors(w=1), key=0, sgd=PLAIN)


def test_averaged_tensors_get_no_momentum(team):
    workers = team(2)
    counter = {"batches": filled(0, dtype="int64")}
    workers[0].call("init", tensors=vectors(var=1, w=1) | counter)
    weights = workers[0].call("latest")
    for key in range(3):
        for worker, var, average in zip(
            workers, (0.05, 0.15), (["var", "batches"], ["batches", "var", "var"]), strict=True
        ):
            deltas = vectors(var=weights["var"] - var, w=1) | {"batches": filled(-50, 1, "int64")}
            worker.begin("step", tensors=deltas, key=key, sgd=NESTEROV, average=average)
        weights = workers[0].result()
        assert workers[1].result() == weights
        assert weights["var"] == pytest.approx(0.1, rel=1e-6)
    assert weights["batches"] == 150
    assert weights["w"] == pytest.approx(1 - 0.7 * (1.9 + 2.71 + 3.439), rel=1e-6)


def test_average_must_name_weights_and_agree_among_the_workers(team, server, job_name):
    first, second = team(2)
    first.call("init", tensors=vectors(var=1, w=1))
    step = {"tensors": vectors(var=0.5, w=0.5), "key": 0, "sgd": {"lr": 0.5}}
    with invalid('"vra"', "not among the weights"):
        first.call("step", average=["vra"], **step)
    first.begin("step", average=["var"], **step)
    wait_for_arrivals(server.tcp, job_name, [0])
    with invalid('rank 1 gave an average without "var"', "rank 0"):
        second.call("step", **step)
    assert second.call("step", average=["var"], **step) == first.result() == {"var": 0.5, "w": 0.75}


@pytest.mark.parametrize(
    ("weights", "deltas"),
    [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32", "bfloat16")],
)
def test_100_small_steps_add_up(team, weights, deltas):
    (worker,) = team(1)
    worker.call("init", tensors=vectors(1, weights, w=1))
    for key in range(100):
        last = worker.call("step", tensors=vectors(1, deltas, w=0.001), key=key, sgd=PLAIN)["w"]
    exact = 1 - 100 * float(np.array(0.001).astype(deltas))
    assert last.dtype == weights and abs(exact - 0.9) < 1e-4
    assert float(last) == pytest.approx(float(np.array(exact).astype(weights)), abs=1e-5)
    assert worker.call("latest") == {"w": last}


def test_init_warns_of_another_model_and_names_the_differences(team):
    first, second = team(2)
    held = vectors(2, same=1, longer=1, wider=1, dropped=1)
    first.call("init", tensors=held)
    second.call("init", tensors=vectors(2, **dict.fromkeys(held, 5)))
    assert not second.warnings
    other = vectors(2, same=5, added=5) | vectors(3, longer=5) | vectors(2, "float64", wider=5)
    second.call("init", tensors=other)
    (warning,) = second.warnings
    for difference in ('float32[3] "longer"', 'float64[2] "wider"', '"dropped"', '"added"'):
        assert difference in warning
    assert '"same"' not in warning and not first.warnings
    assert second.call("latest") == dict.fromkeys(held, 1)


def test_a_worker_that_is_always_late_is_warned_once(team):
    *quick, slow = team(3, min_workers=2)
    slow.call("init", tensors=vectors(w=0))
    for key in range(8):
        for worker in quick:
            worker.begin("step", tensors=vectors(w=1), key=key, sgd=PLAIN)
        for worker in quick:
            worker.result()
        for _ in range(2):
            slow.call("step", tensors=vectors(w=1), key=key, sgd=PLAIN)
        assert slow.contributors == [0, 1] and len(slow.warnings) == (key >= 2)
    assert "straggler_wait" in slow.warnings[0] and "rank 2" in slow.warnings[0]
    assert not quick[0].warnings and not quick[1].warnings


def test_a_worker_whose_keys_are_always_too_old_is_warned(team):
    quick, slow = team(2, min_workers=1)
    for key in range(15):
        quick.call("all_reduce", tensors=vectors(x=1), key=key)
        if key % 5 == 4:
            with refused(Code.OUT_OF_RANGE):
                slow.call("all_reduce", tensors=vectors(x=1), key=key - 4)
    (warning,) = slow.warnings
    assert "straggler_wait" in warning


def test_workers_that_are_late_in_turn_are_not_warned(team):
    workers = team(2, min_workers=1)
    for key in range(12):
        for worker in workers[:: 1 if key % 4 < 2 else -1]:
            worker.call("all_reduce", tensors=vectors(x=1), key=key)
    assert not workers[0].warnings and not workers[1].warnings
