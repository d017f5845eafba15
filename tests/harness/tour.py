"""Workers of either client send large tensors in every way, and must get NumPy's bits back."""

import uuid

from harness.rounds import assert_equal, noise, reduced
from harness.workers import filled

# The period is a prime, so that a misplaced piece shows. The tensors end inside frames and stripes.
PERIOD = 1021
REPEATS = {"float32": 1100, "int8": 301, "float16": 555}


def _patterns(seed, dtypes=REPEATS):
    return {dtype: noise(PERIOD, dtype, seed) for dtype in dtypes}


def _tensors(patterns):
    return {dtype: filled(pattern, REPEATS[dtype], dtype) for dtype, pattern in patterns.items()}


def _assert_result(worker, expected):
    assert_equal(dict(sorted(worker.result().items())), dict(sorted(expected.items())))


def join(workers, targets, tls_ca=None, **terms):
    name = uuid.uuid4().hex
    for rank, (worker, target) in enumerate(zip(workers, targets, strict=True)):
        worker.join(target, name, tls_ca, rank=rank, world_size=len(workers), **terms)


def all_reduce(workers, **options):
    parts = [_patterns(worker.rank) for worker in workers]
    for worker, part in zip(workers, parts, strict=True):
        worker.begin("all_reduce", tensors=_tensors(part), period=PERIOD, **options)
    for worker in workers:
        _assert_result(worker, reduced(parts))


def step(workers):
    """From weights of zero, with a rate of 1, the weights become the negated mean delta."""
    parts = [_patterns(worker.rank, ["float32"]) for worker in workers]
    workers[0].call("init", tensors={"float32": filled(0, PERIOD * REPEATS["float32"], "f4")})
    for worker, part in zip(workers, parts, strict=True):
        worker.begin("step", tensors=_tensors(part), key=0, sgd={"lr": 1.0}, period=PERIOD)
    expected = {"float32": -reduced(parts, "mean")["float32"]}
    for worker in workers:
        _assert_result(worker, expected)
        worker.begin("latest", period=PERIOD)
        _assert_result(worker, expected)


def calls(worker):
    patterns = _patterns(0)
    worker.begin("run", op="neg", tensors=_tensors(patterns), period=PERIOD)
    _assert_result(worker, {dtype: -pattern for dtype, pattern in patterns.items()})
    worker.call("put", tensors=_tensors(patterns))
    for dtype, pattern in patterns.items():
        worker.begin("get", name=dtype, period=PERIOD)
        _assert_result(worker, {dtype: pattern})


def everything(workers, targets, tls_ca=None):
    """A strict round, an elastic one, a step, and each worker's own calls."""
    join(workers, targets, tls_ca)
    all_reduce(workers)
    join(workers, targets, tls_ca, min_workers=len(workers))
    all_reduce(workers, key=0)
    step(workers)
    for worker in workers:
        calls(worker)
