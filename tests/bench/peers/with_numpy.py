"""NumPy, with temporaries updated in place and with einsum, which sums a product as it goes."""

import numpy as np

from bench import fitness, formulas

VERSION = np.__version__
fitness.check_numpy()

tensor = array = np.asarray


def _einsum_to(shape, *factors):
    """The product of equally shaped factors, summed to `shape`."""
    axes = range(factors[0].ndim)
    reduced = formulas.reduced_axes(factors[0].shape, shape)
    operands = [item for factor in factors for item in (factor, list(axes))]
    return np.einsum(*operands, [axis for axis in axes if axis not in reduced]).reshape(shape)


def _sum_to(x, shape):
    if x.itemsize > 2:
        return _einsum_to(shape, x)
    return x.sum(formulas.reduced_axes(x.shape, shape), np.float32).astype(x.dtype)


def _add_relu(a, b):
    y = a + b
    return np.maximum(y, 0, out=y)


def _add_n(first, second, *rest):
    total = first + second
    for term in rest:
        total += term
    return total


def _grad_div(a, b, g):
    da = g / b
    return da, -_einsum_to(b.shape, da, a) / b


def _grad_squared_difference(a, b, g):
    half = a - b
    half *= g
    return 2 * _einsum_to(a.shape, half), -2 * _einsum_to(b.shape, half)


def _grad_clip(x, lo, hi, g):
    below, above = x < lo, x > hi
    return g * ~(below | above), _einsum_to(lo.shape, g, below), _einsum_to(hi.shape, g, above)


def _grad_bias_tanh(g, y, _one):
    d = y * y
    np.subtract(1, d, out=d)
    d *= g
    return d, d.sum(0)


TUNED = {
    "add relu": [_add_relu],
    "add_n": [_add_n],
    "sum_to": [_sum_to],
    "mul grad": [lambda a, b, g: (g * b, _einsum_to(b.shape, g, a))],
    "div grad": [_grad_div],
    "squared_difference grad": [_grad_squared_difference],
    "clip grad": [_grad_clip],
    "mul sub mul sum_to": [_grad_bias_tanh],
}


def spellings(workload):
    return formulas.with_tuned(np, workload, TUNED)
