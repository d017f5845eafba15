"""A worker for the fault test: python -m harness.ledger_worker TARGET RANK SEED.

The job's weights are a ledger with a row for each step and a column for each rank. A rank's delta
marks its own cell of the step's row, so the weights show whose deltas were applied, and how often.
It prints a line of JSON for each result, and the test judges them.
"""

import contextlib
import hashlib
import json
import random
import sys

import numpy as np

import fanfold
from harness.checks import Code
from harness.server import PATIENCE

STEPS, WORLD = 1000, 4
JOB = {"world_size": WORLD, "min_workers": 2, "straggler_wait": 0.01, "timeout": PATIENCE}


def weight(rank):
    return 2**rank


def contribution(key, rank):
    """For the all-reduce before a step. Some take several chunks."""
    size = 300_000 if key % 50 == 0 else 1 + key
    return np.random.default_rng([key, rank]).standard_normal(size, np.float32)


def digest(array):
    return hashlib.sha1(array.tobytes()).hexdigest()


def _report(job, kind, key, **fields):
    line = {"kind": kind, "key": key, "epoch": job.epoch, "contributors": job.contributors}
    print(json.dumps(line | fields), flush=True)


def _report_weights(job, kind, step, ledger):
    # A step that was applied twice, or lost, leaves a row whose sum is not 1.
    wrong = np.flatnonzero(abs(ledger.sum(axis=1) - (np.arange(STEPS) < step)) > 1e-6).tolist()
    row, earlier = ledger[step - 1].tolist(), digest(ledger[: max(step - 1, 0)])
    _report(job, kind, step - 1, wrong=wrong, row=row, earlier=earlier, all=digest(ledger[:step]))


@contextlib.contextmanager
def _unless_too_old():
    try:
        yield
    except fanfold.Error as error:
        if error.code != Code.OUT_OF_RANGE:
            raise


def _attempt(job, key):
    """Takes part in one key's rounds, and returns the next key."""
    if key % 5 == 0:
        with _unless_too_old():
            total = job.all_reduce(contribution(key, job.rank), key=key, weight=weight(job.rank))
            _report(job, "sum", key, all=digest(total))
    delta = np.zeros((STEPS, WORLD), "f4")
    delta[key, job.rank] = -1
    with _unless_too_old():
        step, ledger = job.step(delta, key=key, update=fanfold.SGD(lr=1.0), weight=weight(job.rank))
        _report_weights(job, "step" if job.contributors else "resumed", step, ledger)
        return step
    return _catch_up(job)


def _catch_up(job):
    step, ledger = job.latest()
    _report_weights(job, "latest", step, ledger)
    return step


def main(target, rank, seed):
    job, dice = fanfold.connect(target).join("ledger", rank=int(rank), **JOB), random.Random(seed)
    job.init(np.zeros((STEPS, WORLD), "f4"))
    key = _catch_up(job)
    while key < STEPS:
        following = _attempt(job, key)
        key = key if following == key + 1 and dice.random() < 0.03 else following


if __name__ == "__main__":
    main(*sys.argv[1:])
