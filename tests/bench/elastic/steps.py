"""Nesterov steps whose result is known in advance."""

import functools
import sys

import numpy as np

import fanfold

NESTEROV = fanfold.SGD(lr=0.7, momentum=0.9, nesterov=True)
TENSOR_ELEMENTS = 1 << 20


@functools.cache
def _pattern():
    return np.resize(np.arange(199, dtype="f4"), TENSOR_ELEMENTS)


def model(size, scale):
    """`size` bytes, as tensors of 4 MiB that each hold `scale` times a pattern."""
    return {f"w{index:03}": _pattern() * scale for index in range(size // (4 * TENSOR_ELEMENTS))}


def check(weights, steps, mean_scale):
    """Exits unless weights that began as 0 have taken that many steps with this mean delta."""
    weight = velocity = 0
    for _ in range(steps):
        velocity = 0.9 * velocity + mean_scale
        weight -= 0.7 * (mean_scale + 0.9 * velocity)
    expected = _pattern() * weight
    if not all(np.allclose(tensor, expected, rtol=1e-4) for tensor in weights.values()):
        sys.exit("a result is wrong")
