"""Each workload's mathematics, over the functions that NumPy, PyTorch and JAX spell alike.

This is the float64 reference, and what the compiling peers compile. Gradients are written out, so
that no peer pays for a forward pass or a tape. `xp` is the framework's namespace.
"""

import functools
import operator

from bench import model_formulas


def reduced_axes(shape, target):
    lead = len(shape) - len(target)
    return tuple(i for i, n in enumerate(shape) if i < lead or target[i - lead] != n)


def sum_to(xp, x, shape):
    axes = reduced_axes(x.shape, shape)
    return xp.reshape(xp.sum(x, axis=axes), tuple(shape)) if axes else x


def _relu(xp, x):
    return xp.relu(x) if hasattr(xp, "relu") else xp.maximum(x, 0)


def _grad_add(xp, a, b, g):
    return sum_to(xp, g, a.shape), sum_to(xp, g, b.shape)


def _grad_mul(xp, a, b, g):
    return sum_to(xp, g * b, a.shape), sum_to(xp, g * a, b.shape)


def _grad_div(xp, a, b, g):
    quotient = g / b
    return sum_to(xp, quotient, a.shape), -sum_to(xp, quotient * a, b.shape) / b


def _grad_squared_difference(xp, a, b, g):
    half = g * (a - b)
    return 2 * sum_to(xp, half, a.shape), -2 * sum_to(xp, half, b.shape)


def _grad_clip(xp, x, lo, hi, g):
    below, above = x < lo, x > hi
    return (
        xp.where(below | above, 0, g),
        sum_to(xp, xp.where(below, g, 0), lo.shape),
        sum_to(xp, xp.where(above, g, 0), hi.shape),
    )


def _grad_bias_tanh(xp, g, y, _one):
    d = g * (1 - y * y)
    return d, xp.sum(d, axis=0)


def _matmul(xp, a, b, transpose_a=False, transpose_b=False):
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def _apply_adam(xp, w, g, m, v, step, lr, beta1, beta2, epsilon, weight_decay):
    m = (beta1 * m + (1 - beta1) * g) / (1 - beta1 ** (step + 1))
    v = (beta2 * v + (1 - beta2) * g * g) / (1 - beta2 ** (step + 1))
    return w * (1 - lr * weight_decay) - lr * m / (xp.sqrt(v) + epsilon)


def _add_rows(xp, table, ids, rows):
    """Only PyTorch spells this so."""
    return xp.index_add(table, 0, ids[:, 0], rows)


FORMULAS = {
    "add": lambda xp, a, b: a + b,
    "mul": lambda xp, a, b: a * b,
    "div": lambda xp, a, b: a / b,
    "squared_difference": lambda xp, a, b: xp.square(a - b),
    "add relu": lambda xp, a, b: _relu(xp, a + b),
    "add_n": lambda xp, *terms: functools.reduce(operator.add, terms),
    "sum_to": sum_to,
    "add grad": _grad_add,
    "mul grad": _grad_mul,
    "div grad": _grad_div,
    "squared_difference grad": _grad_squared_difference,
    "clip grad": _grad_clip,
    "mul sub mul sum_to": _grad_bias_tanh,
    "matmul": _matmul,
    "scatter_nd_add assign": _add_rows,
    "apply_adam": _apply_adam,
    **model_formulas.FORMULAS,
}


def kind(workload):
    """The key of the workload's formula. By default it is its ops, each with any activation."""
    if "formula" in workload:
        return workload["formula"]
    words = [(n["op"], n["attributes"].get("activation")) for n in workload["nodes"]]
    return " ".join(word for pair in words for word in pair if word)


def bind(function, workload):
    """Gives the function the first node's attributes, so that it takes just the inputs."""
    attributes = {} if "formula" in workload else workload["nodes"][0]["attributes"]
    settings = {name: value for name, value in attributes.items() if name != "activation"}
    return lambda *inputs: function(*inputs, **settings)


def plain(xp, workload):
    return bind(functools.partial(FORMULAS[kind(workload)], xp), workload)


def with_tuned(xp, workload, tuned):
    """The plain formula, and the framework's own faster spellings of it from the table `tuned`."""
    return [plain(xp, workload), *(bind(f, workload) for f in tuned.get(kind(workload), ()))]
