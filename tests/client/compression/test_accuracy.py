"""How far compression takes the weights from exact arithmetic. `pytest -s` shows the figures."""

import uuid

import numpy as np
import pytest

import fanfold
from harness.feedback import heavy_tailed
from harness.rounds import together

WORKERS, STEPS, SIZE = 4, 20, 1 << 16


def by_steps(job, deltas, how):
    job.init(np.zeros(SIZE, np.float32))
    for key, delta in enumerate(deltas):
        _, weights = job.step(delta, key=key, update=fanfold.SGD(lr=1), compress=how)
    return weights


def by_all_reduces(job, deltas, how, feedback, shared=False):
    """With `shared`, a tensor that is 1,000 times as large takes turns with the deltas."""
    weights = np.zeros(SIZE)
    for step, delta in enumerate(deltas):
        weights -= job.all_reduce(delta, "mean", compress=how, feedback=feedback)
        if shared:
            other = 1000 * heavy_tailed(SIZE, [STEPS + step, job.rank])
            job.all_reduce(other, compress=how, feedback=feedback)
    return weights


@pytest.mark.parametrize("steady", [False, True], ids=["independent", "steady"])
@pytest.mark.parametrize(("how", "bound"), [("int8", 0.007), ("int4", 0.07)])
def test_the_error_of_the_weights(client, how, bound, steady):
    seeds = [0] * STEPS if steady else range(STEPS)
    deltas = np.array([[heavy_tailed(SIZE, [s, rank]) for s in seeds] for rank in range(WORKERS)])
    exact = -deltas.sum(axis=(0, 1), dtype=np.float64) / WORKERS

    def error(method, *arguments, **terms):
        name = uuid.uuid4().hex
        jobs = [client.join(name, rank=r, world_size=WORKERS, **terms) for r in range(WORKERS)]
        weights = together(jobs, lambda job: method(job, deltas[job.rank], how, *arguments))[0]
        return np.linalg.norm(weights - exact) / np.linalg.norm(exact)

    errors = {
        "step": error(by_steps, min_workers=WORKERS),
        "all_reduce": error(by_all_reduces, True),
        "without feedback": error(by_all_reduces, False),
        "with a shared remainder": error(by_all_reduces, True, True),
    }
    print(f"\n{how}, {steady=}:", ", ".join(f"{name} {e:.2%}" for name, e in errors.items()))
    assert errors["step"] < bound
    assert errors["step"] < errors["all_reduce"] < errors["without feedback"]
    assert errors["with a shared remainder"] < 4 * errors["without feedback"]


@pytest.mark.parametrize(
    ("how", "bound"), [("bfloat16", 1e-4), ("float16", 1e-4), ("int8", 0.3), ("int4", 0.7)]
)
def test_adam_magnifies_the_error_of_a_blocks_small_elements(client, recwarn, how, bound):
    """The deltas are the same at each step, and their sizes span three decades."""
    delta = (10 ** np.random.default_rng(0).uniform(-3, 0, 4096)).astype(np.float32)

    def train(update, compress):
        with client.join(uuid.uuid4().hex, world_size=1, min_workers=1) as job:
            job.init(np.zeros_like(delta))
            for key in range(200):
                _, weights = job.step(delta, key=key, update=update, compress=compress)
        return weights

    def error(update):
        exact = train(update, None)
        return np.linalg.norm(train(update, how) - exact) / np.linalg.norm(exact)

    sgd, adam = error(fanfold.SGD(lr=0.01)), error(fanfold.Adam(lr=0.01))
    print(f"\n{how}: SGD {sgd:.4%}, Adam {adam:.4%}")
    assert sgd < 0.001 and adam < bound
    warned = [warning for warning in recwarn if f"Adam and {how}" in str(warning.message)]
    assert len(warned) == how.startswith("int")
