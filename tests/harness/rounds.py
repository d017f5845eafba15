"""Threads as the ranks of a job, and what their rounds should give, by NumPy."""

import concurrent.futures
import functools
import re
import threading

import ml_dtypes
import numpy as np

import fanfold
from harness.checks import assert_same
from harness.server import PATIENCE

KIB, MIB = 1 << 10, 1 << 20


def begin(function, *arguments, **options):
    """Calls on a thread that a hung call cannot keep alive, and returns a future."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def together(jobs, call):
    """What `call(job)` returns on each rank."""
    return [future.result(PATIENCE) for future in [begin(call, job) for job in jobs]]


def failures(jobs, call):
    """The fanfold.Error that `call(job)` must raise on each rank."""
    errors = [future.exception(PATIENCE) for future in [begin(call, job) for job in jobs]]
    assert all(isinstance(error, fanfold.Error) for error in errors), errors
    return errors


def ranks_named(message):
    """The numbers in each "rank 2" and "ranks 1, 2 and 5" of a message."""
    lists = re.findall(r"\branks? ((?:\d+(?:, and |, | and )?)+)", message)
    return {int(number) for found in lists for number in re.findall(r"\d+", found)}


def assert_equal(actual, expected):
    """As assert_same, for a tensor or a dict of them."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for name in expected:
            assert_same(actual[name], expected[name])
    else:
        assert_same(actual, expected)


def noise(shape, dtype, seed):
    """Integers over their whole range, or floats whose sums need rounding."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.asarray(random.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    return np.asarray(random.standard_normal(shape) * 100).astype(dtype)


def reduced(parts, op="sum", weights=None):
    """The all-reduce of tensors or dicts that are given in rank order."""
    if isinstance(parts[0], dict):
        return {name: reduced([part[name] for part in parts], op, weights) for name in parts[0]}
    dtype, shape = parts[0].dtype, parts[0].shape
    counted = [(w, x.ravel()) for w, x in zip(weights or [1] * len(parts), parts, strict=True) if w]
    if dtype.kind == "b":
        op = {"sum": "max", "mean": "min", "product": "min"}.get(op, op)
    if op in ("min", "max"):
        result = functools.reduce(getattr(np, f"{op}imum"), [x for _, x in counted])
    elif op in ("and", "or", "xor"):
        result = functools.reduce(getattr(np, f"bitwise_{op}"), [x for _, x in counted])
    elif op == "product":
        wide = "i8" if dtype.kind in "iu" else "f8"
        with np.errstate(over="ignore"):
            result = _round_once(
                functools.reduce(np.multiply, [x.astype(wide) for _, x in counted]), dtype
            )
    elif dtype.kind in "iu":
        result = _integers(counted, op).astype(dtype)
    else:
        total = functools.reduce(np.add, [w * x.astype("f8") for w, x in counted])
        result = _round_once(total / sum(w for w, _ in counted) if op == "mean" else total, dtype)
    return result.reshape(shape)


def _integers(counted, op):
    if op == "sum":
        return sum(int(w) * x.astype("i8") for w, x in counted)
    total = sum(int(w) * x.astype(object) for w, x in counted)
    magnitude = abs(total) // sum(int(w) for w, _ in counted)
    return np.where(total < 0, -magnitude, magnitude)


def _round_once(values, dtype):
    if dtype != ml_dtypes.bfloat16:
        return values.astype(dtype)
    # ml_dtypes goes through float32, which would round twice.
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 256), exponent - 8).astype(dtype)
