"""The model kernels through PyTorch's own fused ops. Backward ops are called with no tape."""

import torch
from torch.nn import functional

from bench.model_formulas import EPSILON

aten = torch.ops.aten
_NO_REDUCTION, _NO_IGNORED_LABEL = 0, -100


def _softmax_grad(x, g):
    y = torch.softmax(x, -1)
    return y, aten._softmax_backward_data(g, y, -1, x.dtype)


def _layer_norm_grad(x, w, b, g):
    y, mean, scale = aten.native_layer_norm(x, w.shape, w, b, EPSILON)
    return y, *aten.native_layer_norm_backward(g, x, w.shape, mean, scale, w, b, [True] * 3)


def _bias_gelu_grad(x, b, g):
    u = x + b
    dx = aten.gelu_backward(g, u, approximate="tanh")
    return functional.gelu(u, approximate="tanh"), dx, dx.sum(0)


def _cross_entropy_grad(x, labels, g):
    log_p = torch.log_softmax(x, -1)
    settings = labels, None, _NO_REDUCTION, _NO_IGNORED_LABEL
    loss, weight = aten.nll_loss_forward(log_p, *settings)
    d_log_p = aten.nll_loss_backward(g, log_p, *settings, weight)
    return loss, aten._log_softmax_backward_data(d_log_p, log_p, -1, x.dtype)


FUSED = {
    "softmax": [lambda x: torch.softmax(x, -1)],
    "softmax grad": [_softmax_grad],
    "layer_norm": [lambda x, w, b: functional.layer_norm(x, w.shape, w, b, EPSILON)],
    "layer_norm grad": [_layer_norm_grad],
    "rms_norm": [lambda x, w: functional.rms_norm(x, w.shape, w, EPSILON)],
    "bias_gelu": [lambda x, b: functional.gelu(x + b, approximate="tanh")],
    "bias_gelu grad": [_bias_gelu_grad],
    "cross_entropy": [lambda x, labels: functional.cross_entropy(x, labels, reduction="none")],
    "cross_entropy grad": [_cross_entropy_grad],
}
