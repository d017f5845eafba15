"""Eager PyTorch, with temporaries updated in place and with autograd's own backward kernels."""

import functools

import ml_dtypes
import numpy as np
import torch

from bench import fitness, formulas, processes
from bench.torch_models import FUSED

VERSION = torch.__version__
torch.set_num_threads(processes.threads())
fitness.check_torch(processes.threads())


def tensor(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)


def array(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _add_n(first, second, *rest):
    total = first + second
    for term in rest:
        total += term
    return total


_ones = functools.lru_cache(maxsize=1)(torch.ones)


def _sum_to(x, shape):
    """A product with ones where that is the same sum, since BLAS is faster on narrow rows."""
    if x.ndim != 2 or x.itemsize < 4 or len(axes := formulas.reduced_axes(x.shape, shape)) != 1:
        return x.sum_to_size(shape)
    ones = _ones(x.shape[axes[0]], dtype=x.dtype)
    return ones @ x if axes == (0,) else x @ ones


def _grad_squared_difference(a, b, g):
    half = (a - b).mul_(g)
    return 2 * half.sum_to_size(a.shape), -2 * half.sum_to_size(b.shape)


def _grad_bias_tanh(g, y, _one):
    d = torch.ops.aten.tanh_backward(g, y)
    return d, d.sum(0)


@functools.lru_cache(maxsize=1)
def _fused_adamw(w, g, m, v, step, lr, beta1, beta2, epsilon, weight_decay):
    w.grad = g
    optimizer = torch.optim.AdamW([w], lr, (beta1, beta2), epsilon, weight_decay, fused=True)
    optimizer.state[w] = {"step": step.float(), "exp_avg": m, "exp_avg_sq": v}
    return optimizer


def _apply_adam(w, *others, **settings):
    _fused_adamw(w, *others, **settings).step()
    return w


TUNED = {
    "add relu": [lambda a, b: (a + b).relu_()],
    "add_n": [_add_n],
    "sum_to": [_sum_to],
    "squared_difference grad": [_grad_squared_difference],
    "mul sub mul sum_to": [_grad_bias_tanh],
    **FUSED,
}


def spellings(workload):
    if formulas.kind(workload) == "apply_adam":
        return [formulas.bind(_apply_adam, workload)]
    return formulas.with_tuned(torch, workload, TUNED)
