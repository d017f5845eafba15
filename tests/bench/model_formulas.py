"""The mathematics of the model kernels, in the manner of `formulas`."""

import math

EPSILON = 1e-5
GELU_SCALE, GELU_CUBE = math.sqrt(2 / math.pi), 0.044715


def _along_rows(function, x):
    return function(x, axis=-1, keepdims=True)


def _softmax(xp, x):
    powers = xp.exp(x - _along_rows(xp.amax, x))
    return powers / _along_rows(xp.sum, powers)


def _softmax_grad(xp, x, g):
    y = _softmax(xp, x)
    return y, y * (g - _along_rows(xp.sum, g * y))


def _normalized(xp, x):
    scale = 1 / xp.sqrt(_along_rows(xp.mean, x * x) + EPSILON)
    return x * scale, scale


def _rms_norm(xp, x, w):
    return _normalized(xp, x)[0] * w


def _rms_norm_grad(xp, x, w, g):
    (unit, scale), gw = _normalized(xp, x), g * w
    dx = scale * (gw - unit * _along_rows(xp.mean, gw * unit))
    return unit * w, dx, xp.sum(g * unit, axis=0)


def _layer_norm(xp, x, w, b):
    return _rms_norm(xp, x - _along_rows(xp.mean, x), w) + b


def _layer_norm_grad(xp, x, w, b, g):
    (unit, scale), gw = _normalized(xp, x - _along_rows(xp.mean, x)), g * w
    dx = scale * (gw - _along_rows(xp.mean, gw) - unit * _along_rows(xp.mean, gw * unit))
    return unit * w + b, dx, xp.sum(g * unit, axis=0), xp.sum(g, axis=0)


def _gelu_tanh(xp, u):
    return xp.tanh(GELU_SCALE * (u + GELU_CUBE * u * u * u))


def _bias_gelu(xp, x, b):
    u = x + b
    return 0.5 * u * (1 + _gelu_tanh(xp, u))


def _bias_gelu_grad(xp, x, b, g):
    u = x + b
    t = _gelu_tanh(xp, u)
    dx = g * 0.5 * (1 + t + u * (1 - t * t) * GELU_SCALE * (1 + 3 * GELU_CUBE * u * u))
    return 0.5 * u * (1 + t), dx, xp.sum(dx, axis=0)


def _log_total(xp, x):
    top = _along_rows(xp.amax, x)
    return xp.log(_along_rows(xp.sum, xp.exp(x - top))) + top


def _cross_entropy(xp, x, labels):
    return _log_total(xp, x)[:, 0] - x[xp.arange(x.shape[0]), labels]


def _cross_entropy_grad(xp, x, labels, g):
    log_total = _log_total(xp, x)
    p = xp.exp(x - log_total)
    dx = xp.where(xp.arange(x.shape[1]) == labels[:, None], p - 1, p) * g[:, None]
    return log_total[:, 0] - x[xp.arange(x.shape[0]), labels], dx


FORMULAS = {
    "softmax": _softmax,
    "softmax grad": _softmax_grad,
    "layer_norm": _layer_norm,
    "layer_norm grad": _layer_norm_grad,
    "rms_norm": _rms_norm,
    "rms_norm grad": _rms_norm_grad,
    "bias_gelu": _bias_gelu,
    "bias_gelu grad": _bias_gelu_grad,
    "cross_entropy": _cross_entropy,
    "cross_entropy grad": _cross_entropy_grad,
}
