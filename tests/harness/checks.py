"""Assertions and sample data."""

import contextlib

import grpc
import ml_dtypes
import numpy as np
import pytest

import fanfold

Code = grpc.StatusCode

DTYPES = [
    np.dtype(dtype)
    for dtype in ("f4", "f8", "f2", ml_dtypes.bfloat16, "i1", "u1", "i4", "i8", "bool")
]


@contextlib.contextmanager
def refused(code, *words):
    """Expects a fanfold.Error with this code, whose message has each of the words."""
    with pytest.raises(fanfold.Error) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    for word in words:
        assert word in caught.value.message


def invalid(*words):
    return refused(Code.INVALID_ARGUMENT, *words)


def sample(shape, dtype="float32", seed=0):
    values = np.random.default_rng(seed).uniform(-100, 100, shape)
    if np.dtype(dtype).kind in "ub":
        values = np.maximum(values, 0)
    return np.asarray(values).astype(dtype)


def assert_same(actual, expected):
    """The same dtype, shape and bits."""
    expected = np.asarray(expected)
    assert type(actual) is np.ndarray
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    same_bits = actual.tobytes() == expected.tobytes()
    assert same_bits, f"{actual} is not {expected}"


def in_shared_memory(array):
    """Whether the kernel says that the array lies in a memfd."""
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "/memfd:" in line]
    return any(int(start, 16) <= array.ctypes.data < int(end, 16) for start, end in spans)
