"""clip_norm and the median against NumPy, and what the server remembers of each worker."""

import ml_dtypes
import numpy as np
import pytest

import fanfold
from harness import compression
from harness.checks import assert_same, invalid
from harness.raw_rounds import wait_for_arrivals
from harness.rounds import noise, together
from harness.server import PATIENCE, wait_until
from harness.workers import filled

PLAIN = fanfold.SGD(lr=1)


def merged(jobs, deltas, weights=None, **options):
    """What one step subtracts from weights of 0."""
    jobs[0].init({n: np.zeros(x.shape, np.result_type(x, "f4")) for n, x in deltas[0].items()})

    def step(job):
        weight = weights[job.rank] if weights else None
        return job.step(deltas[job.rank], key=0, update=PLAIN, weight=weight, **options)[1]

    return {name: 0 - weight for name, weight in together(jobs, step)[0].items()}


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", ml_dtypes.bfloat16])
@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 10])
def test_the_median_is_numpys(server, join, count, dtype):
    deltas = [{"x": noise(20_011, dtype, rank)} for rank in range(count)]
    actual = merged(join([server.tcp] * count, min_workers=count), deltas, merge="median")["x"]
    exact = np.median([delta["x"].astype("f8") for delta in deltas], axis=0)
    assert_same(actual, exact.astype(actual.dtype) + 0)


def test_the_median_ignores_any_weight_but_0_and_does_not_overflow(server, join):
    values = [3e38, np.nan, 3.2e38, -1, 3.4e38]
    deltas = [{"x": np.full(2, value, "f4")} for value in values]
    jobs = join([server.tcp] * 5, min_workers=5)
    actual = merged(jobs, deltas, weights=[1, 0, 2, 100, 1], merge="median")
    np.testing.assert_allclose(actual["x"], 3.1e38, rtol=1e-6)


def test_the_median_of_integers_is_rounded_toward_0(server, join):
    jobs = join([server.tcp] * 2, min_workers=2)
    jobs[0].init(np.zeros(3, "i8"))
    deltas = [np.int64([1, -1, 2**62 + 1]), np.int64([2, -2, 2**62 + 3])]
    results = together(jobs, lambda j: j.step(deltas[j.rank], key=0, update=PLAIN, merge="median"))
    assert results[0][1].tolist() == [-1, 1, -(2**62) - 2]


@pytest.mark.parametrize("merge", ["mean", "median"])
@pytest.mark.parametrize("compress", [None, "int8"])
def test_clip_norm_scales_all_of_a_workers_floats_together(server, join, merge, compress):
    scales, weights, limit = [0.01, 1000, 0.02], [1, 2, 3], 500
    deltas = [
        {"a": noise(5000, "f4", rank) * scale, "b": noise(7, "f8", rank + 9) * scale}
        for rank, scale in enumerate(scales)
    ]
    jobs = join([server.tcp] * 3, min_workers=3)
    actual = merged(jobs, deltas, weights, clip_norm=limit, merge=merge, compress=compress)

    norms = [np.linalg.norm(np.concatenate(list(delta.values()))) for delta in deltas]
    assert [norm > limit for norm in norms] == [False, True, False]
    for name in "ab":
        clipped = [d[name] * min(1, limit / norm) for d, norm in zip(deltas, norms, strict=True)]
        exact = np.median(clipped, 0) if merge == "median" else np.average(clipped, 0, weights)
        levels = compression.BLOCKS[compress][1] if compress else 1e6
        np.testing.assert_allclose(actual[name], exact, atol=np.abs(clipped).max() / levels)


def test_averaged_tensors_are_scaled_by_the_norm_of_the_others(server, join):
    deltas = [{"w": np.full(4, scale), "variance": np.full(1, 100 * scale)} for scale in (1.0, 1e3)]
    jobs = join([server.tcp] * 2, min_workers=2)
    actual = merged(jobs, deltas, clip_norm=6, average=["variance"])
    np.testing.assert_allclose([actual["w"][0], actual["variance"][0]], [2, 200])


def test_a_norm_past_the_range_of_its_dtype_is_still_clipped(server, join):
    deltas = [{"x": np.full(4, 1e300), "y": np.full(4, 3e38, "f4")}]
    actual = merged(join([server.tcp], min_workers=1), deltas, clip_norm=2)
    np.testing.assert_allclose(actual["x"], 1)


def test_both_clients_pass_the_options_on_and_refuse_bad_ones(
    server, new_worker, language, job_name
):
    terms = {"world_size": 3, "min_workers": 3}
    workers = [new_worker(language).join(server.tcp, job_name, **terms) for _ in range(3)]
    workers[0].call("init", tensors={"w": filled(0, 4)})
    step = {"key": 0, "sgd": {"lr": 1}}
    for bad in [{"merge": "mode"}, {"clip_norm": 0}, {"clip_norm": -1}]:
        with invalid(*bad):
            workers[0].call("step", tensors={"w": filled(1, 4)}, **step, **bad)
    for worker, value in zip(workers, [1, 1000, 2000], strict=True):
        worker.begin("step", tensors={"w": filled(value, 4)}, clip_norm=8, merge="median", **step)
    assert [worker.result() for worker in workers] == [{"w": -4}] * 3


@pytest.mark.parametrize("first_is_new", [True, False])
def test_a_newcomer_without_the_guard_cannot_turn_it_off(server, connect, job_name, first_is_new):
    client = connect(server.tcp)
    terms = {"world_size": 3, "min_workers": 2, "straggler_wait": PATIENCE}
    old = [client.join(job_name, **terms) for _ in range(2)]
    old[0].init(np.zeros(1))
    delta, step = np.array([8.0]), {"update": fanfold.SGD(lr=1), "wait": False}
    for call in [job.step(delta, key=0, clip_norm=1, **step) for job in old]:
        call.result(PATIENCE)

    # A worker that was in the last step may change the job's arguments, and then prevails.
    odd, other = (client.join(job_name, **terms), old[0]) if first_is_new else old
    early = odd.step(delta, key=1, **step)
    wait_for_arrivals(server.tcp, job_name, [odd.rank])
    late = other.step(delta, key=1, clip_norm=1, **step)
    with invalid(f"rank {odd.rank} gave no clip_norm"):
        (early if first_is_new else late).result(PATIENCE)
    if first_is_new:
        odd.leave()
    last = old[1].step(delta, key=1, clip_norm=1 if first_is_new else None, **step)
    assert last.result(PATIENCE)[1].tolist() == [-2 if first_is_new else -9]


def test_the_server_remembers_what_each_worker_did(start_server, connect):
    client = connect(start_server().tcp)
    jobs = [client.join("job", world_size=5, min_workers=3) for _ in range(5)]
    good, also_good, wild, broken, slow = jobs
    good.init(np.zeros(4, "f4"))
    step = {"key": 0, "update": PLAIN, "clip_norm": 10}
    with invalid("not finite"):
        broken.step(np.full(4, np.nan, "f4"), **step)
    scales = {good: 1, also_good: 2, wild: 1000}
    together(scales, lambda job: job.step(np.full(4, scales[job], "f4"), **step))
    slow.step(np.ones(4, "f4"), **step)
    for job in jobs:
        job.leave()

    wait_until(lambda: not client.jobs())
    (info,) = client.jobs(idle=True, history=True)
    assert (info.idle, info.steps, info.completed_rounds) == (True, {"": 1}, 1)
    assert [(w.counted, w.missed, w.refused, w.clipped) for w in info.workers] == [
        (1, 0, 0, 0),
        (1, 0, 0, 0),
        (1, 0, 0, 1),
        (0, 0, 1, 0),
        (0, 1, 0, 0),
    ]
    assert [w.norm for w in info.workers] == [2, 4, 2000, None, None]
    assert [w.norm_ratio for w in info.workers[:3]] == [0.5, 1, 500]
    assert [w.bytes for w in info.workers[1:3]] == [16, 16]
    assert info.workers[4].lateness_seconds >= max(w.lateness_seconds for w in info.workers) > 0
    (past,) = info.history
    outcomes = ["counted", "counted", "clipped", "refused", "late"]
    assert (past.kind, past.key, [e.outcome for e in past.entries]) == ("step", 0, outcomes)

    client.abort("job", remove_weights=True)
    assert client.jobs(idle=True) == []


def test_the_history_is_bounded(client):
    job = client.join("job", world_size=1, min_workers=1)
    for key in range(300):
        job.all_reduce(1.0, key=key)
    (info,) = client.jobs(history=True)
    assert [past.key for past in info.history] == list(range(44, 300))
    assert info.workers[0].counted == 300
